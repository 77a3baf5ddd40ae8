"""Layers of bytecode. It is compiled once for each wheel and Python, and kept in the cache.

It has layers of its own, because a compiler's output would make a wheel's digest vary.
"""

import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from zipfile import ZipFile

from imagebuild.engine.client import Engine
from imagebuild.engine.interface import ContainerSpec
from imagebuild.model import layout
from imagebuild.model.steps import Layer, LayerKind
from imagebuild.model.versions import minor_of
from imagebuild.oci import store, tars
from imagebuild.oci.streams import as_stream, chunks_of
from imagebuild.site.locks import named_lock

_SCRIPT = Path(__file__).with_name("compile_bytecode.py")
_OUTPUT = "/imagebuild-bytecode"
_STANDARD_LIBRARY = "_python"  # no wheel can have this name


def bytecode_layers(
    groups: Sequence[Sequence[Layer]], python: str, engine: Engine, image: Callable[[], str]
) -> list[store.CachedLayer]:
    """Return a layer for each group of layers. What is missing is compiled in `image()`."""
    packages = [_cache_keys(group, python) for group in groups]
    names = [store.key_of("bytecode-layer", keys) for keys in packages]
    with named_lock("bytecode", minor_of(python)):
        made = [store.find_layer(name) for name in names]
        needed = [keys for keys, layer in zip(packages, made, strict=True) if layer is None]
        missing = {n: key for keys in needed for n, key in keys.items() if not store.find_file(key)}
        if missing:
            _compile(missing, [name for keys in packages for name in keys], engine, image())
        return [
            layer or store.keep_tar(_tar_of(keys.values()), name)
            for layer, keys, name in zip(made, packages, names, strict=True)
        ]


def _cache_keys(layers: Iterable[Layer], python: str) -> dict[str, str]:
    """Return the name in the cache of each package's bytecode, by the package's name."""
    keys = {}
    for layer in layers:
        if layer.kind is LayerKind.PYTHON:
            keys[_STANDARD_LIBRARY] = store.key_of("bytecode", [f.sha256 for f in layer.files])
        else:
            keys |= {
                f.name: store.key_of("bytecode", f.sha256, minor_of(python)) for f in layer.files
            }
    return keys


def _compile(
    wanted: Mapping[str, str], everything: Sequence[str], engine: Engine, image: str
) -> None:
    python = (layout.PYTHON, "-I", "-S", "-W", "ignore", "-c", _SCRIPT.read_text())
    arguments = (_OUTPUT, _STANDARD_LIBRARY, " ".join(wanted), " ".join(everything))
    environment = {"NVIDIA_VISIBLE_DEVICES": "void", "LANG": "C.UTF-8"}
    spec = ContainerSpec(image, (*python, *arguments), environment=environment)
    with (
        store.scratch_folder() as scratch,
        engine.folder_made_by(spec, _OUTPUT) as chunks,
        tarfile.open(fileobj=as_stream(chunks), mode="r|") as archive,
    ):
        for entry in archive:
            if content := archive.extractfile(entry):
                file = store.write_temporary(scratch, chunks_of(content))
                store.keep(file, wanted[Path(entry.name).name])


def _tar_of(keys: Iterable[str]) -> Iterator[bytes]:
    def entries() -> Iterator[tuple[str, Iterator[bytes]]]:
        for path in filter(None, map(store.find_file, keys)):
            with ZipFile(path) as archive:
                for each in archive.infolist():
                    name = each.filename
                    yield name, tars.file_entry(name, each.file_size, [archive.read(each)])

    yield from tars.with_folders(entries())
    yield tars.END
