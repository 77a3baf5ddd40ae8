"""The files of a build context beside the Dockerfile, and the hashes of a recipe's content.

A hash must not change with a refactoring, a comment in our own scripts, or the version of Python.
"""

import hashlib
import io
import json
import os
import re
import subprocess
import tarfile
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit
from urllib.request import url2pathname

from imagebuild.addons import content_of
from imagebuild.fetch.conda import INSTALL_SCRIPT
from imagebuild.model.cell import Cell, Content, FileCopy, SourcePackage
from imagebuild.model.dependencies import Dependencies
from imagebuild.model.downloads import LockedDownload
from imagebuild.model.errors import InputError
from imagebuild.model.locked import LockedImage
from imagebuild.model.recipe import ContextFile, ContextFiles, CopiedFile
from imagebuild.model.service import Service
from imagebuild.model.sizes import MIB, human_size
from imagebuild.model.steps import Layer, LayerKind
from imagebuild.projects.copies import checked_chunks, checked_link, copied
from imagebuild.projects.local_files import LocalFiles, path_inside
from imagebuild.render.stages import is_local, stage_name
from imagebuild.util.files import atomic_writer, write_atomically

_LARGEST = 100 * MIB

# Quoted and escaped text is matched first, so that a `#` in it is kept. Here-documents are not
# understood, and our scripts have none.
_SHELL_COMMENT = re.compile(r"""(\\.|'[^']*'|"(?:\\.|[^"\\])*"|\A#!)|(?<!\S)#[^\n]*""", re.DOTALL)


@cache
def our_script(name: str) -> ContextFile:
    """Return one of the scripts, or of the files of settings, that come with imagebuild."""
    path = files("imagebuild.render") / "scripts" / name
    if name == INSTALL_SCRIPT.name:
        path = INSTALL_SCRIPT
    return ContextFile(path.read_bytes(), executable=name.endswith(".sh"))


@cache
def our_script_names() -> frozenset[str]:
    """Return the names of the scripts that steps can use."""
    return frozenset(path.name for path in (files("imagebuild.render") / "scripts").iterdir())


def script_code(name: str) -> str:
    """Return as much of one of our scripts as counts in a hash: all but its comments."""
    text = our_script(name).data.decode()
    if name.endswith(".sh"):
        return shell_code(text)
    return text


def copies_of(folder: Path, copies: tuple[FileCopy, ...]) -> list[tuple[str, str]]:
    """Return the source and target of each `COPY`. Sources are numbered, to need no quoting."""
    return [(f"files/{n}", _destination(folder, copy)) for n, copy in enumerate(copies, start=1)]


def user_files(local: LocalFiles, cell: Cell, locked: LockedImage) -> ContextFiles:
    """Return the user's files, wheels and source packages, by their paths in the build context."""
    found: dict[str, ContextFile | CopiedFile] = {}
    copies = content_of(cell).files
    places = copies_of(local.folder, copies)
    for copy, (path, _) in zip(copies, places, strict=True):
        found |= _read_local(local, copy.source, path)
    for source in locked.sources:
        package = source.package
        path = f"sources/{stage_name(package.name)}"
        if package.path and path_in_project(package, cell) is None:
            found |= _read_local(local, package.path, path)
        elif package.git and package.commit and not package.remote_git:
            found |= _read_commit(package.git, package.commit, path)
    for file in filter(is_local, (*locked.wheels, *(each.archive for each in locked.sources))):
        assert file is not None
        place = _local_path(file.address)
        is_outside = _is_outside(os.path.relpath(place, local.folder))
        path_here = path_inside(place.parent if is_outside else local.folder, place)
        found[f"wheels/{file.filename}"] = replace(copied(path_here), mode=0o644)
    return found


def local_repositories(locked: LockedImage) -> dict[str, Path]:
    """Return this machine's Git repositories that packages come from, by path in the context."""
    found = {}
    for source in locked.sources:
        package = source.package
        if package.git and not package.remote_git:
            found[f"sources/{stage_name(package.name)}"] = _local_path(package.git).resolve()
    return found


def local_paths(cell: Cell, locked: LockedImage) -> list[str]:
    """Return the paths beside the matrix that an image takes files from."""
    packages = (s.package for s in locked.sources if not _is_outside(s.package.path or ""))
    paths = []
    if cell.project:
        paths.append(cell.project.path)
    for copy in content_of(cell).files:
        paths.append(copy.source)
    for package in packages:
        if package.path and path_in_project(package, cell) is None:
            paths.append(package.path)
    return paths


def path_in_project(package: SourcePackage, cell: Cell) -> str | None:
    """Return a package's path from the project's folder, if it is a part of the project."""
    if not (cell.project and package.path) or package in content_of(cell).sources:
        return None
    if _is_outside(package.path):
        return None
    path = PurePosixPath(package.path)
    if path.is_relative_to(cell.project.path):
        return str(path.relative_to(cell.project.path))
    return None


def write_file(path: Path, file: ContextFile | CopiedFile) -> None:
    """Write a file of a build context atomically. A user's file must still have its hash."""
    if isinstance(file, ContextFile):
        write_atomically(path, file.data, executable=file.executable)
    elif file.is_link:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(checked_link(file))
    else:
        with atomic_writer(path, mode=file.mode) as target:
            target.writelines(checked_chunks(file))


def _local_path(address: str) -> Path:
    return Path(url2pathname(urlsplit(address).path))


def _destination(folder: Path, copy: FileCopy) -> str:
    if copy.destination.endswith("/") and path_inside(folder, copy.source).is_file():
        return copy.destination + PurePosixPath(copy.source).name
    return copy.destination


def _is_outside(path: str) -> bool:
    """Return True for another part of a uv workspace. Nothing else in a current lock leads out."""
    return path.split("/")[0] == ".."


def _read_local(local: LocalFiles, source: str, context_path: str) -> dict[str, CopiedFile]:
    """Place a file or a folder beside the matrix at `context_path`. Links are followed."""
    if _is_outside(source):
        paths = LocalFiles(local.folder / source).followed(".")
    else:
        paths = local.followed(source)
    _check_size(source, sum(path.stat().st_size for path in paths.values()))
    return {f"{context_path}/{name}".rstrip("/"): copied(path) for name, path in paths.items()}


def _read_commit(address: str, commit: str, context_path: str) -> dict[str, ContextFile]:
    """Read a commit of a repository on this machine, which a build could not reach by itself."""
    repository = str(_local_path(address))
    done = subprocess.run(["git", "-C", repository, "archive", commit], capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise InputError(f"Cannot read {commit} in {repository}: {reason}", "Check the matrix.")
    _check_size(repository, len(done.stdout))
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        files = {}
        for member in archive:
            if member.isfile():
                stream = archive.extractfile(member)
                if stream:
                    files[f"{context_path}/{member.name}"] = ContextFile(
                        stream.read(), bool(member.mode & 0o100)
                    )
        return files


def _check_size(source: str, size: int) -> None:
    if size > _LARGEST:
        raise InputError(
            f"{source} holds {human_size(size)}, and the limit is {human_size(_LARGEST)}.",
            "Ignore large files in .dockerignore, download them in a step, or mount them.",
        )


def digest(*values: object) -> str:
    """Return the SHA-256 of the values as JSON.

    A dataclass counts as those of its fields that are compared, and are not empty.
    """
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=_as_json).encode()).hexdigest()


def part_hashes(
    cell: Cell,
    base: str,
    system: str,
    layers: Iterable[Layer],
    copies: ContextFiles,
    downloads: Sequence[LockedDownload],
) -> dict[str, str]:
    """Return a short hash of each part of a recipe, so that a rebuild can say what changed."""
    by_kind: dict[LayerKind, list[str]] = {
        LayerKind.NVIDIA: [],
        LayerKind.PYTHON: [],
        LayerKind.PACKAGES: [],
    }
    for layer in layers:
        by_kind[layer.kind] += [file.sha256 for file in layer.files]
    defined = [replace(each, content=_without_git(each.content)) for each in cell.defined_addons]
    parts = {
        "base": base,
        "system": system,
        **{kind.value: sorted(hashes) for kind, hashes in by_kind.items()},
        "content": [_without_git(cell.content), cell.addons, defined, copies],
        "runtime": cell.needs,
        "targets": cell.targets.gpus,
    }
    if downloads:
        parts["downloads"] = downloads
    if cell.service != Service():
        parts["service"] = cell.service
    return {name: digest(value)[:8] for name, value in parts.items()}


def shell_code(script: str) -> str:
    """Return one of our own shell scripts without its comments and blank lines."""
    lines = _SHELL_COMMENT.sub(r"\1", script).split("\n")
    return "\n".join(line.rstrip() for line in lines if line.strip())


def _without_git(content: Content) -> Content:
    """Drop what the pins cover, and repositories' addresses, which may depend on the host."""
    sources = tuple(replace(each, git=None) for each in content.sources)
    content = replace(content, dependencies=Dependencies(), stated_references=(), from_files=())
    return replace(content, sources=sources, notes=())


def _as_json(value: object) -> object:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, CopiedFile):  # as a ContextFile, where it has one of the usual modes
        contents = {"data": value.sha256} if value.sha256 != _as_json(b"") else {}
        mode = {0o644: {}, 0o755: {"executable": True}}.get(value.mode, {"mode": value.mode})
        return {**contents, **mode}
    if not is_dataclass(value):
        raise TypeError(f"{type(value).__name__} has no stable hash")
    document = {}
    for each in fields(value):
        if each.compare and getattr(value, each.name):
            document[each.name] = getattr(value, each.name)
    return document
