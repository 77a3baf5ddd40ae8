"""Small stacks for the tests of spliced layers."""

import gzip
import hashlib
import io
import tarfile
from types import SimpleNamespace

from imagebuild.model.cell import Cell
from imagebuild.model.locked import LockedFile
from imagebuild.model.steps import Layer, LayerKind


def locked(wheel):
    data = wheel.read_bytes()
    name, version = wheel.name.split("-")[:2]
    sha256 = hashlib.sha256(data).hexdigest()
    return LockedFile(name.replace("_", "-"), version, wheel.name, sha256, len(data))


def layer_of(*wheels, kind=LayerKind.PACKAGES):
    files = tuple(map(locked, wheels))
    return Layer(files[0].name, kind, files)


def recipe_of(*layers, python="3.12"):
    """As much of a recipe as its stack depends on."""
    return SimpleNamespace(layers=layers, cell=Cell("torch", "2.8.0", "12.8", python))


def tar_files(data):
    """Each path of a tar, gzipped or not, with its mode and its content (None: not a file)."""
    data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        entries = archive.getmembers()
        assert len({entry.name for entry in entries}) == len(entries), "a path comes twice"
        return {
            entry.name: (
                entry.mode & 0o7777,
                archive.extractfile(entry).read() if entry.isfile() else None,
            )
            for entry in entries
        }


def import_files(engine, reference, files):
    """Make an image of one layer, and return its id."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    engine.api.import_image_from_data(buffer.getvalue(), *reference.split(":"))
    return engine.find_image(reference).id


def image_files(engine, reference):
    """The files that a container of the image would see. Nothing runs."""
    container = engine.api.create_container(reference, ["none"], network_disabled=True)
    try:
        return tar_files(b"".join(engine.api.export(container)))
    finally:
        engine.api.remove_container(container)
