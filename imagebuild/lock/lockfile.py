"""The lock file: its schema, reading it, writing it, and describing its changes."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote, unquote, urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from imagebuild.fetch import names
from imagebuild.fetch.names import checked_file, is_source
from imagebuild.lock.downloads import DownloadForm, download_json
from imagebuild.matrix.own_bases import OwnBaseForm, own_base_json
from imagebuild.model.cell import SourcePackage
from imagebuild.model.downloads import LockedDownload
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.finding import Cause, Finding, Severity
from imagebuild.model.locked import (
    LOCK_FORMAT,
    Inputs,
    Lock,
    LockedFile,
    LockedImage,
    LockedSource,
    NeedKind,
    SystemLibrary,
    UndeclaredNeed,
)
from imagebuild.model.origins import CONDA_FORGE
from imagebuild.model.own_base import OwnBase
from imagebuild.model.sizes import MIB, human_size
from imagebuild.model.stack import ForwardDriver, GpuCode, Stack
from imagebuild.util.files import decode

Name = Annotated[str, Field(pattern=f"^{names.NAME}$")]
VersionText = Annotated[str, Field(pattern=f"^{names.VERSION}$")]
Release = Annotated[str, Field(pattern=r"^[0-9][A-Za-z0-9.]{0,40}$")]
Checksum = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
Digest = Annotated[str, Field(pattern=f"^sha256:{names.SHA256}$")]
Key = str  # SOURCE/FILENAME, which `files` describes
LARGEST_LOCK = 64 * MIB
_MOST_SHOWN = 8


class _Form(BaseModel):
    """The schema of one JSON object in the lock file."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class _FileForm(_Form):
    name: str
    version: str
    sha256: str
    size: int
    address: str = ""


class _InputsForm(_Form):
    python: Checksum
    compiler: Checksum
    packages: Checksum
    format: Literal[1, 2] = LOCK_FORMAT


class _StackForm(_Form):
    framework: Name
    version: Release | Literal[""] = ""
    variant: Release
    cuda: Release
    cudnn: Release
    nccl: Release | None = None
    python: Release
    linked_in: tuple[Literal["cudart", "cudnn", "nccl"], ...] = ()
    gpu_code: Annotated[str, Field(pattern=r"^((sm|compute)_[0-9]{2,3}[af]? ?)*$")] = ""
    lowest_driver: Annotated[str, Field(pattern=r"^[0-9.]{0,20}$")] = ""
    forward_driver: str = ""


class _SourceForm(_Form):
    version: VersionText
    archive: Key | None = None
    build_wheels: tuple[Key, ...] = ()
    sees: tuple[Name, ...] | None = None
    # Of a package that the matrix does not list under `source`:
    git: str | None = None
    commit: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")] | None = None
    revision: Annotated[str, Field(pattern=r"^[A-Za-z0-9_./+-]{0,201}$")] = ""
    path: str | None = None
    subdirectory: Annotated[str, Field(pattern=r"^[A-Za-z0-9_./-]{0,500}$")] = ""
    cuda: bool = False


class _SystemLibraryForm(_Form):
    package: Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.+()-]{0,199}$")]
    soname: Annotated[str, Field(pattern=r"^[\w.+-]{1,200}$")]
    needed_by: Name


class _NeedForm(_Form):
    needed_by: Name | Literal[""] = ""  # none for the project's own code
    kind: NeedKind
    name: Annotated[str, Field(pattern=r"^\w[\w./+<>=!,-]{0,199}$")]
    package: Annotated[str, Field(pattern=r"^([A-Za-z0-9/][\w./+()-]{0,199})?$")] = ""


class _ImageForm(_Form):
    inputs: _InputsForm
    stack: _StackForm
    overrides: tuple[Name, ...] = ()
    own_base: str = ""  # its key. The lists of files then hold only what the image adds
    downloads: tuple[str, ...] = ()  # their addresses
    wheels: tuple[Key, ...] = ()
    left_out: dict[Name, Name | Literal[""]] = {}
    excused: tuple[Name, ...] = ()
    system_libraries: tuple[_SystemLibraryForm, ...] = ()
    needs: tuple[_NeedForm, ...] = ()
    sources: dict[Name, _SourceForm] = {}
    python: tuple[Key, ...] = ()
    compiler: tuple[Key, ...] = ()
    forward_driver: tuple[Key, ...] = ()
    clients: Annotated[tuple[Key, ...], Field(min_length=1)]


class _FindingForm(_Form):
    cause: Cause
    severity: Severity
    message: str
    remedy: str


class _DroppedForm(_Form):
    inputs: _InputsForm
    findings: tuple[_FindingForm, ...]


class _LockForm(_Form):
    version: Literal[2]
    bases: dict[str, Digest] = {}
    own_bases: tuple[OwnBaseForm, ...] = ()
    downloads: tuple[DownloadForm, ...] = ()
    images: dict[str, _ImageForm]
    dropped: dict[str, _DroppedForm] = {}
    files: dict[Key, _FileForm]


class NewerFormatError(ValueError):
    """The lock has a later format than this imagebuild reads."""


def read_lock(path: Path) -> Lock | None:
    """Return the lock, or None if there is no such file. Raise InputError if it is damaged."""
    try:
        with path.open("rb") as stream:
            return parse_lock(stream.read(LARGEST_LOCK + 1), path.absolute().parent)
    except FileNotFoundError:
        return None
    except NewerFormatError as error:
        raise InputError(f"{path} {error}.", "Upgrade imagebuild.") from error
    except ValueError as error:
        raise InputError(
            f"{path} is damaged: {error}.",
            "Restore it from version control, or delete it and run `imagebuild lock`.",
        ) from error


def parse_lock(data: bytes, folder: Path = Path("/")) -> Lock:
    """Read a lock, or raise ValueError. `locking` adds what only the matrix says."""
    form = _read_form(data)
    files = {key: _read_file(key, file, folder) for key, file in form.files.items()}
    entries: dict[str, _ImageForm | _DroppedForm] = {**form.images, **form.dropped}
    downloads = [each.as_download() for each in form.downloads]
    own_bases = {base.key: base for base in map(OwnBaseForm.as_base, form.own_bases)}
    images = {}
    for id_, image in form.images.items():
        images[id_] = _read_image(id_, image, files, folder, own_bases, downloads)
    dropped = {}
    for id_, cell in form.dropped.items():
        dropped[id_] = tuple(Finding(**dict(finding)) for finding in cell.findings)
    return Lock(
        images=images,
        dropped=dropped,
        inputs={id_: Inputs(**dict(entry.inputs)) for id_, entry in entries.items()},
        bases=form.bases,
        downloads={each.origin: each for each in downloads},
        own_bases=own_bases,
    )


def format_lock(lock: Lock, folder: Path = Path("/")) -> str:
    """Return the text of the lock file, in which each file is described once, on one line."""
    images = {}
    for id_ in sorted(lock.images):
        images[id_] = _image_json(lock.images[id_], lock.inputs[id_], folder)
    dropped = {}
    for id_, findings in sorted(lock.dropped.items()):
        dropped[id_] = {
            "inputs": _inputs_json(lock.inputs[id_]),
            "findings": [finding.as_json() for finding in findings],
        }
    document = {
        "version": LOCK_FORMAT,
        "bases": dict(sorted(lock.bases.items())),
        "own_bases": [own_base_json(lock.own_bases[key]) for key in sorted(lock.own_bases)],
        "downloads": [download_json(lock.downloads[each]) for each in sorted(lock.downloads)],
        "images": images,
        "dropped": dropped,
    }
    head = json.dumps(_without_empty(document), indent=2).removesuffix("\n}")
    lines = [
        f"    {json.dumps(key)}: {json.dumps(_file_json(file, folder))}"
        for key, file in sorted(_all_files(lock).items())
    ]
    return head + ',\n  "files": {\n' + ",\n".join(lines) + "\n  }\n}\n"


def describe_changes(before: Lock, after: Lock) -> Iterator[str]:
    """Yield a line for each image that was removed or changed, and for each newly pinned base."""
    for id_ in sorted(before.images.keys() - after.images.keys()):
        yield f"{id_}: removed"
    for id_ in sorted(before.images.keys() & after.images.keys()):
        if changes := _version_changes(
            versions_in(before.images[id_]), versions_in(after.images[id_])
        ):
            if len(changes) > _MOST_SHOWN:
                changes[_MOST_SHOWN:] = [f"and {len(changes) - _MOST_SHOWN} more"]
            yield f"{id_}: {', '.join(changes)}"
    for base, digest in after.bases.items():
        if before.bases.get(base) != digest:
            yield f"{base}: pinned to {digest}"


def package_names(image: LockedImage) -> set[str]:
    """Return the names of all that an image is made from."""
    return {*versions_in(image)}


def _read_form(data: bytes) -> _LockForm:
    if len(data) > LARGEST_LOCK:
        raise ValueError(f"it is larger than {human_size(LARGEST_LOCK)}")
    text = decode(data)
    if re.search(r"^<{7} ", text, re.MULTILINE):
        raise ValueError("it holds an unresolved merge conflict")
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not valid JSON") from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    version = document.get("version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > LOCK_FORMAT:
        raise NewerFormatError(
            f"has format {version}, and this imagebuild reads format {LOCK_FORMAT}"
        )
    if version == 1:
        _migrate(document)
    try:
        return _LockForm.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        place = " > ".join(map(str, first["loc"]))[:300] or "the top level"
        raise ValueError(f"{place}: {first['msg']}") from error


def _migrate(document: dict[str, Any]) -> None:
    """Convert a lock of format 1 to today's. Each cell notes the format of its checksums."""
    document["version"] = LOCK_FORMAT
    for part in ("images", "dropped"):
        with suppress(AttributeError, KeyError, TypeError):  # the schema names the damage
            for cell in document[part].values():
                cell["inputs"]["format"] = 1


def _read_file(key: Key, form: _FileForm, folder: Path) -> LockedFile:
    source, _, filename = key.partition("/")
    if not is_source(source, form.address) or ("/" in filename) != (source == CONDA_FORGE):
        raise ValueError(f"{key[:300]!r} is not a file of a known source")
    address = form.address and _read_address(form.address, folder)
    return checked_file(
        LockedFile(form.name, form.version, filename, form.sha256, form.size, source, address)
    )


def _read_address(text: str, folder: Path) -> str:
    """Return an address. The file holds a path in the matrix's folder relative to that."""
    address = text
    if "://" not in text:
        address = Path(os.path.normpath(folder / _relative(unquote(text)))).as_uri()
    if not re.fullmatch(names.ADDRESS, address):
        raise ValueError(f"{text[:80]!r} is not a valid address")
    return address


def _address_json(address: str, folder: Path) -> str:
    home = folder.as_uri().rstrip("/")
    if address == home:
        return "."
    return address.removeprefix(f"{home}/")


def _relative(path: str) -> str:
    """Return a path that may start with `..`, as that of another part of a workspace does."""
    _inside(re.sub(r"^(\.\.(/|$))+", "", path))
    return path


def _inside(path: str) -> str:
    if path.startswith("/") or ".." in path.split("/"):
        raise ValueError(f"the path {path[:80]!r} leads out of its folder")
    return path


def _read_image(
    id_: str,
    form: _ImageForm,
    files: Mapping[Key, LockedFile],
    folder: Path,
    own_bases: Mapping[str, OwnBase],
    downloads: Sequence[LockedDownload],
) -> LockedImage:
    def listed(keys: Sequence[Key], *endings: str) -> tuple[LockedFile, ...]:
        for key in keys:
            if key not in files:
                raise ValueError(f"{id_[:200]} names {key[:300]!r}, which `files` lacks")
            if not key.endswith(endings):
                raise ValueError(f"{id_[:200]} lists {key!r} among files of another kind")
        return tuple(files[key] for key in keys)

    python = listed(form.python, ".conda", ".tar.bz2")
    own_base = own_bases.get(form.own_base)
    has_python = ("python", form.stack.python) in {(file.name, file.version) for file in python}
    if own_base is None and not (has_python and form.wheels):
        lacking = "wheels" if has_python else f"Python {form.stack.python}"
        raise ValueError(f"{id_[:200]} lacks its {lacking}")
    stack = replace(
        Stack(**dict(form.stack)),
        gpu_code=GpuCode.parse(form.stack.gpu_code),
        forward_driver=ForwardDriver.parse(form.stack.forward_driver),
    )
    if stack.forward_driver and not (own_base or form.forward_driver):
        raise ValueError(f"{id_[:200]} lacks its forward-compatibility driver")
    sources = []
    for name, source in form.sources.items():
        package = SourcePackage(
            name,
            git=source.git and _read_address(source.git, folder),
            commit=source.commit,
            path=source.path and _relative(source.path),
            cuda=source.cuda,
            revision=source.revision,
            subdirectory=_inside(source.subdirectory),
        )
        archive = listed([source.archive], "")[0] if source.archive else None
        build_wheels = listed(source.build_wheels, ".whl")
        sources.append(LockedSource(package, source.version, archive, build_wheels, source.sees))
    return LockedImage(
        id=id_,
        stack=stack,
        base_digest=None,
        python=python,
        wheels=listed(form.wheels, ".whl"),
        clients=listed(form.clients, ".whl"),
        overrides=form.overrides,
        compiler=listed(form.compiler, ".conda", ".tar.bz2"),
        sources=tuple(sources),
        system_libraries=tuple(SystemLibrary(**dict(each)) for each in form.system_libraries),
        left_out=tuple(form.left_out.items()),
        excused=form.excused,
        needs=tuple(UndeclaredNeed(**dict(each)) for each in form.needs),
        downloads=tuple(each for each in downloads if each.origin.address in form.downloads),
        own_base=own_base,
        forward_driver=listed(form.forward_driver, ".conda"),
    )


def _files_of(image: LockedImage) -> list[LockedFile]:
    files = [*image.wheels, *image.python, *image.compiler, *image.forward_driver, *image.clients]
    for source in image.sources:
        files += filter(None, [source.archive, *source.build_wheels])
    return files


def _all_files(lock: Lock) -> dict[str, LockedFile]:
    files: dict[str, LockedFile] = {}
    for image in lock.images.values():
        for file in _files_of(image):
            if files.setdefault(_file_key(file), file).sha256 != file.sha256:
                raise FailedError(
                    f"{file.filename} from {file.source} has another hash than when it was locked.",
                    "Find out why it changed. To accept it, run `imagebuild lock --upgrade`.",
                )
    return files


def _inputs_json(inputs: Inputs) -> dict[str, Any]:
    values = asdict(inputs)
    if inputs.format == LOCK_FORMAT:
        del values["format"]
    return values


def _source_json(source: LockedSource, folder: Path) -> dict[str, Any]:
    values = _without_empty(
        {
            "version": source.version,
            "archive": source.archive and _file_key(source.archive),
            "build_wheels": _file_keys(source.build_wheels),
            **_place_json(source.package, folder),
        }
    )
    if source.sees is not None:
        values["sees"] = source.sees
    return values


def _image_json(image: LockedImage, inputs: Inputs, folder: Path) -> dict[str, Any]:
    sources = {source.package.name: _source_json(source, folder) for source in image.sources}
    return _without_empty(
        {
            "inputs": _inputs_json(inputs),
            "stack": _stack_json(image.stack),
            "own_base": image.own_base and image.own_base.key,
            "downloads": sorted({each.origin.address for each in image.downloads}),
            "overrides": image.overrides,
            "wheels": _file_keys(image.wheels),
            "left_out": dict(image.left_out),
            "excused": image.excused,
            "system_libraries": list(map(asdict, image.system_libraries)),
            "needs": [_without_empty(asdict(need)) for need in image.needs],
            "sources": sources,
            "python": _file_keys(image.python),
            "compiler": _file_keys(image.compiler),
            "forward_driver": _file_keys(image.forward_driver),
            "clients": _file_keys(image.clients),
        }
    )


def _stack_json(stack: Stack) -> dict[str, Any]:
    texts = {"gpu_code": str(stack.gpu_code), "forward_driver": str(stack.forward_driver or "")}
    return _without_empty(asdict(stack) | texts)


def _without_empty(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def _file_key(file: LockedFile) -> str:
    """Return SOURCE/FILENAME, since two indexes may hold different builds under one name."""
    return f"{file.source}/{file.filename}"


def _file_keys(files: Iterable[LockedFile]) -> list[str]:
    return list(map(_file_key, files))


def _file_json(file: LockedFile, folder: Path) -> dict[str, Any]:
    facts = {"name": file.name, "version": file.version, "sha256": file.sha256, "size": file.size}
    address = file.address
    if address.startswith("file:"):
        address = quote(os.path.relpath(unquote(urlsplit(address).path), folder))
    return facts | _without_empty({"address": address})


def _place_json(package: SourcePackage, folder: Path) -> dict[str, Any]:
    keys = ("commit", "revision", "path", "subdirectory", "cuda")
    return {"git": _address_json(package.git or "", folder)} | {
        k: getattr(package, k) for k in keys
    }


def versions_in(image: LockedImage) -> dict[str, str]:
    """Return the versions by name. A wheel wins over a build tool or conda package of its name."""
    trees = {s.package.name: (s.package.commit or "")[:12] or s.version for s in image.sources}
    versions = {each.origin.name: each.version for each in image.downloads}
    if base := image.own_base:
        versions |= {f"{name} (system)": each for name, each in base.system_packages.items()}
        versions |= {**base.conda_packages, **base.packages}
    tools = {file.name: file.version for file in reversed(_files_of(image))}
    return tools | versions | {wheel.name: wheel.version for wheel in image.wheels} | trees


def _version_changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    changes = []
    for name in sorted(old.keys() & new.keys()):
        if old[name] != new[name]:
            changes.append(f"{name} {old[name]} -> {new[name]}")
    for name in sorted(new.keys() - old.keys()):
        changes.append(f"+{name} {new[name]}")
    for name in sorted(old.keys() - new.keys()):
        changes.append(f"-{name}")
    return changes
