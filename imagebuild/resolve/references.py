"""Pins the packages that are named by their place: a repository, a folder, or a file's address."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from imagebuild.fetch.downloads import cached_path, fetch_file, fetch_unpinned
from imagebuild.fetch.git import commit_archive, find_commit
from imagebuild.fetch.names import served_file
from imagebuild.model.cell import SourcePackage
from imagebuild.model.dependencies import Dependencies, DirectReference, PackageIndex, ReferenceKind
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.locked import LockedFile, LockedImage
from imagebuild.model.origins import DIRECT
from imagebuild.projects.packages.listing import index_name, parse_package
from imagebuild.projects.packages.pyproject import read_sources
from imagebuild.resolve.request import TargetSystem, UnsolvableError, name_of
from imagebuild.resolve.resolver import Resolver
from imagebuild.resolve.source_metadata import (
    SourceMetadata,
    archive_files,
    folder_files,
    read_source_metadata,
)

_ENDING = re.compile(r"\.(zip|tgz|tar(\.\w+)?)$")


@dataclass(frozen=True)
class Tree:
    """A package to compile that no index serves."""

    package: SourcePackage
    metadata: SourceMetadata
    archive: LockedFile | None = None


@dataclass
class PinnedPlaces:
    """What a cell's references came to."""

    trees: dict[str, Tree] = field(default_factory=dict)
    wheels: dict[str, LockedFile] = field(default_factory=dict)
    requirements: list[str] = field(default_factory=list)  # of the trees, and the wheels' extras
    indexes: list[PackageIndex] = field(default_factory=list)  # that the folders' projects name


class ReferenceReader:
    """Reads references. A branch keeps its commit, and an address its hash, until an upgrade."""

    def __init__(self, folder: Path, resolver: Resolver, previous: Iterable[LockedImage]) -> None:
        self._folder = folder
        self._resolver = resolver
        self._commits: dict[tuple[str, str], str] = {}
        self._files: dict[str, tuple[str, int]] = {}
        for image in previous:
            for source in image.sources:
                package = source.package
                if package.git and package.commit:
                    self._commits[package.git, package.revision] = package.commit
            for file in (*image.wheels, *(source.archive for source in image.sources)):
                if file and file.source == DIRECT and not file.address.startswith("file:"):
                    self._files[file.address] = file.sha256, file.size

    def read(
        self,
        declared: Iterable[SourcePackage],
        references: Iterable[DirectReference],
        system: TargetSystem,
        lines: Sequence[str] = (),
    ) -> PinnedPlaces:
        """Read the matrix's source packages, the references that apply, and their own.

        `lines` are the requirements by name, which may ask for extras of these.
        """
        found = PinnedPlaces()
        waiting = [r for r in references if system.holds(r.marker)]
        read: set[tuple[str, str]] = set()  # each tree's name, with an extra that is dealt with

        def add(tree: Tree, extras: Collection[str] = ()) -> None:
            name = tree.package.name
            tree = found.trees.setdefault(name, tree)
            read.update((name, extra) for extra in extras)
            self._report_extras(tree, extras)
            own = self._own_sources(tree.package, extras)
            found.indexes += own.indexes
            found.requirements += _requirements(tree, tuple(extras), system)
            known = {*found.trees, *found.wheels, *(each.name for each in waiting)}
            placed = [each for each in own.references if system.holds(each.marker)]
            waiting.extend(each for each in placed if each.name not in known)
            known.update(each.name for each in placed)
            for needed in system.needed(tree.metadata.references, extras):
                if name_of(needed.name) not in known:
                    needed.marker = None
                    waiting.append(self._nested(str(needed), tree.package))

        for package in (each for each in declared if each.git or each.path):
            add(self._tree(package))
        done = 0
        while True:
            if done < len(waiting):
                wanted = waiting[done]
                done = done + 1
                if wanted.kind is ReferenceKind.WHEEL:
                    found.wheels.setdefault(wanted.name, self._wheel(wanted, system))
                    found.requirements.append(f"{wanted.name}[{','.join(wanted.extras)}]")
                else:
                    add(self._tree_at(wanted), wanted.extras)
            elif unread := _extras_asked(found, lines) - read:
                name, extra = min(unread)
                add(found.trees[name], [extra])
            else:
                break
        for tree in (each for each in found.trees.values() if each.metadata.requires is None):
            self._resolver.notify(
                f"warning: {tree.package.name} computes its requirements while it is built, and"
                " `lock` runs none of its code. List them under `packages.pip`."
            )
        return found

    def _report_extras(self, tree: Tree, extras: Iterable[str]) -> None:
        for extra in extras:
            if not tree.metadata.may_have(canonicalize_name(extra)):
                self._resolver.notify(f"warning: {tree.package.name} has no extra named {extra}.")

    def _own_sources(self, package: SourcePackage, extras: Collection[str]) -> Dependencies:
        """Return where a folder's project takes its packages from, which its metadata omits."""
        if not package.path:
            return Dependencies()
        home = posixpath.join(package.path, package.subdirectory)
        try:
            return read_sources(home, self._folder, extras).dependencies
        except ValueError as error:
            raise InputError(
                f"The source package {package.name} cannot be used: {error}.", "Correct that file."
            ) from error

    def _nested(self, line: str, parent: SourcePackage) -> DirectReference:
        try:
            wanted = parse_package(line, self._folder, parent.path or "")
            assert isinstance(wanted, DirectReference)
            if not parent.path and (wanted.is_local or wanted.location.startswith("file:")):
                raise ValueError("it is a path on this machine")
        except ValueError as error:
            raise UnsolvableError(
                f"{parent.name} needs {name_of(line)} from a place that cannot be used: {error}."
            ) from error
        return wanted

    def _wheel(self, wanted: DirectReference, system: TargetSystem) -> LockedFile:
        filename = _filename(wanted)
        if not system.best_wheel([filename]):
            raise UnsolvableError(
                f"{filename} is not for Python {system.python} on {system.uv_platform}."
                " Name a wheel for each Python, with a marker such as `; python_version == '3.12'`."
            )
        return self._file(wanted, wanted.name, str(parse_wheel_filename(filename)[1]), filename)

    def _tree_at(self, wanted: DirectReference) -> Tree:
        package = SourcePackage(wanted.name, cuda=False, subdirectory=wanted.subdirectory)
        if wanted.kind is ReferenceKind.FOLDER:
            return self._tree(replace(package, path=wanted.location), detect_cuda=True)
        if wanted.kind is ReferenceKind.GIT:
            key = wanted.location, wanted.revision
            if key not in self._commits:
                self._commits[key] = find_commit(*key, self._folder, self._resolver.site)
            package = replace(package, git=key[0], revision=key[1], commit=self._commits[key])
            return self._tree(package, detect_cuda=True)
        match = _ENDING.search(_filename(wanted))
        ending = match[0] if match else ".tar.gz"
        archive = self._file(wanted, "archive", "0", f"archive{ending}")
        tree = self._tree(package, archive, detect_cuda=True)
        name = tree.package.name
        version = tree.metadata.version
        # Many are called main.zip, and a lock knows a file by its name.
        named = replace(archive, name=name, version=version, filename=f"{name}-{version}{ending}")
        path = cached_path(named.sha256, named.filename)
        if not path.exists():
            cached_path(archive.sha256, archive.filename).replace(path)
        return replace(tree, archive=named)

    def _tree(
        self, package: SourcePackage, archive: LockedFile | None = None, detect_cuda: bool = False
    ) -> Tree:
        site = self._resolver.site
        inside = package.subdirectory
        place = archive.address if archive else package.git or package.path or ""
        try:
            if archive:
                files = archive_files(fetch_file(archive, site), inside)
            elif package.git:
                tar = commit_archive(package.git, package.commit or "", self._folder, site)
                files = archive_files(tar, inside)
            else:
                files = folder_files(self._folder / place / inside)
            metadata = read_source_metadata(files)
        except ValueError as fault:
            title = " ".join(filter(None, ["The source package", package.name, "at", place]))
            raise InputError(
                f"{title} cannot be used: {fault}.",
                "Name the folder, or a repository, that has the package at its top.",
            ) from fault
        guess = index_name(posixpath.basename(place).removesuffix(".git").strip(".") or "project")
        cuda = metadata.has_cuda_code if detect_cuda else package.cuda
        return Tree(
            replace(package, name=package.name or metadata.name or guess, cuda=cuda), metadata
        )

    def _file(self, wanted: DirectReference, name: str, version: str, filename: str) -> LockedFile:
        address = wanted.location
        if wanted.is_local:
            address = Path(os.path.normpath(self._folder / address)).as_uri()
        if address not in self._files:
            self._resolver.notify(f"Reading {_filename(wanted)}")
            self._files[address] = fetch_unpinned(address, filename, self._resolver.site)
        sha256, size = self._files[address]
        if wanted.hashes and sha256 not in wanted.hashes:
            raise FailedError(
                f"{_filename(wanted)} has the hash {sha256}, and its requirement names another.",
                "Find out why it changed, and then correct the hash.",
            )
        return served_file(
            name=name,
            version=version,
            filename=filename,
            sha256=sha256,
            size=size,
            source=DIRECT,
            address=address,
        )


def _extras_asked(found: PinnedPlaces, lines: Iterable[str]) -> set[tuple[str, str]]:
    """Return each tree's name with each extra that some requirement asks of it."""
    asked = set()
    for line in (*lines, *found.requirements):
        if name_of(line) in found.trees:
            asked |= {(name_of(line), extra) for extra in Requirement(line).extras}
    return asked


def _filename(wanted: DirectReference) -> str:
    path = wanted.location if wanted.is_local else unquote(urlsplit(wanted.location).path)
    return posixpath.basename(path)


def _requirements(tree: Tree, extras: tuple[str, ...], system: TargetSystem) -> list[str]:
    """Return what a tree needs on this system, with these extras and those that they name."""
    needed = [r for r in map(Requirement, tree.metadata.requires or ()) if system.needs(r, extras)]
    own = [each for each in needed if name_of(each.name) == tree.package.name]
    asked: set[str] = set()
    for requirement in own:
        asked.update(requirement.extras)
    if more := asked - set(extras):
        return _requirements(tree, (*extras, *more), system)
    for each in needed:
        each.marker = None
    return [str(each) for each in needed if each not in own]
