"""Gives an image what its packages and its project need without declaring it."""

import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from imagebuild.addons import content_of
from imagebuild.compat import undeclared
from imagebuild.fetch.downloads import fetch_file
from imagebuild.fetch.git import commit_archive
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.cell import Cell, Content
from imagebuild.model.errors import FailedError
from imagebuild.model.locked import PROJECT, LockedFile, LockedImage, NeedKind, UndeclaredNeed
from imagebuild.model.sizes import MIB
from imagebuild.probe.nvidia import library_of
from imagebuild.projects.code_needs import (
    is_program_code,
    programs_for_folder,
    setuptools_for,
    setuptools_for_folder,
)
from imagebuild.resolve.resolver import Resolver
from imagebuild.util.files import cache_folder, write_atomically
from imagebuild.util.tasks import checkpoint, run_all

_AT_ONCE = 8
_LARGEST_READ = 64 * MIB  # a larger wheel is mostly binaries, and is not worth the download
_LARGEST_MODULE = 4 * MIB
_FORMAT = 1  # raise it when code is read in another way
_NOT_READ = ("pip", "setuptools")


@dataclass(frozen=True)
class NeedSupplier:
    """Adds the undeclared needs to one cell's image."""

    cell: Cell
    folder: Path
    resolver: Resolver
    # Locks the cell with more content, keeping the versions of an earlier image wherever they fit.
    lock_again: Callable[[Cell, LockedImage], LockedImage]

    def supply(self, image: LockedImage, previous: LockedImage | None) -> LockedImage:
        """Return the image with what it needs. A need that cannot be met only warns.

        What the `previous` image did without, and was no fault in it, stays out until an upgrade.
        """
        spared: set[UndeclaredNeed] = set()
        if previous:
            faults = undeclared.known_needs(self.cell, previous, only_faults=True)
            spared = {*undeclared.known_needs(self.cell, previous)} - {*faults, *previous.needs}
        found = [*undeclared.known_needs(self.cell, image), *self._needs_in_code(image)]
        of_python = [need for need in found if need.kind is NeedKind.PYTHON and need not in spared]
        declared = image
        image = self._with_python_packages(declared, of_python)
        needs = set(undeclared.wanted_needs(image.needs, self.cell, image))
        for need in of_python:
            needs.add(need if undeclared.is_met(need, image) else replace(need, package=""))
        for need in undeclared.known_needs(self.cell, image):
            if need.kind is not NeedKind.PYTHON:
                needs.add(need)
        needs.update(undeclared.build_needs(self.cell, image))
        needs.update(self._programs_of_project(image))
        image = replace(image, needs=tuple(sorted(needs)))
        self._report(declared, image)
        return image

    def _with_python_packages(
        self, image: LockedImage, needs: Sequence[UndeclaredNeed]
    ) -> LockedImage:
        """Add the requirements together, or else each one that fits."""
        # The project's own lock holds what it has in the image.
        held = {pin.name for pin in content_of(self.cell).dependencies.kept}
        held &= undeclared.installed_versions(image).keys()
        unmet = [n for n in needs if n.package not in held and not undeclared.is_met(n, image)]
        if not unmet:
            return image
        if whole := self._adding(image, unmet):
            return whole
        added: list[UndeclaredNeed] = []
        if len({need.name for need in unmet}) > 1:
            for need in unmet:
                if better := self._adding(image, [*added, need]):
                    image = better
                    added.append(need)
        return image

    def _adding(self, image: LockedImage, needs: Sequence[UndeclaredNeed]) -> LockedImage | None:
        """Return the image with these packages, or None if that fails or moves another one."""
        more = Content(pip=tuple(need.name for need in needs))
        try:
            after = self.lock_again(replace(self.cell, content=self.cell.content + more), image)
        except FailedError:
            return None
        free = {need.package for need in needs}
        versions = undeclared.installed_versions(after)
        for name, version in undeclared.installed_versions(image).items():
            if name not in free and versions.get(name) != version:
                return None
        return after

    def _needs_in_code(self, image: LockedImage) -> list[UndeclaredNeed]:
        """Return the needs that the code itself shows, by importing pkg_resources."""
        skipped = (*_NOT_READ, FRAMEWORKS[self.cell.framework].project)
        files = [source.archive for source in image.sources if source.archive]
        for wheel in image.wheels:
            if wheel.size < _LARGEST_READ and wheel.name not in skipped:
                files.append(wheel)
        files = [file for file in files if not library_of(file.name)]
        found = run_all(self._setuptools_for_file, files, _AT_ONCE)
        lines = {file.name: line for file, line in zip(files, found, strict=True)}
        project = self.cell.project
        for package in (source.package for source in image.sources):
            if package.git and package.commit:
                tar = commit_archive(package.git, package.commit, self.folder, self.resolver.site)
                lines[package.name] = setuptools_for(_modules_in(tar))
            elif package.path and not (project and package.path == project.path):
                lines[package.name] = setuptools_for_folder(self.folder / package.path, self.folder)
        if project:
            lines[PROJECT] = setuptools_for_folder(self.folder / project.path, self.folder)
        needs = [undeclared.python_need(name, line) for name, line in lines.items() if line]
        return undeclared.wanted_needs(needs, self.cell, image)

    def _programs_of_project(self, image: LockedImage) -> list[UndeclaredNeed]:
        cell = self.cell
        if cell.project is None:
            return []
        programs = programs_for_folder(self.folder / cell.project.path, self.folder)
        needs = [
            undeclared.program_need(PROJECT, program, cell.system_base) for program in programs
        ]
        return undeclared.wanted_needs(needs, cell, image)

    def _setuptools_for_file(self, file: LockedFile) -> str:
        """Return the requirement of a wheel's or an archive's code, which is kept by its hash."""
        kept = cache_folder("wheels") / f"{file.sha256}.setuptools.{_FORMAT}.txt"
        with suppress(OSError, ValueError):
            line, ending = kept.read_text().split("\n")
            if not ending:
                return line
        path = fetch_file(file, self.resolver.site, url=self.resolver.url_of(file))
        line = setuptools_for(_modules_in(path))
        write_atomically(kept, f"{line}\n")
        return line

    def _report(self, declared: LockedImage, image: LockedImage) -> None:
        """Say what the image has beyond the `declared` one, and what it still lacks."""
        cell = self.cell
        notify = self.resolver.notify
        versions = undeclared.installed_versions(image)
        for need in image.needs:
            is_python = need.kind is NeedKind.PYTHON
            if is_python and not need.package:
                outcome = "No such release fits the other packages, so it may fail when it runs."
                notify(f"warning: {cell.id}: {need.sentence} {outcome}")
            elif not need.package:
                remedy = f"Name the package of {cell.base} that has it under `packages.apt`."
                notify(f"warning: {cell.id}: {need.sentence} {remedy}")
            elif is_python and not undeclared.is_met(need, declared):
                notify(f"{cell.id}: {need.sentence} {versions[need.package]} is used.")
        users: dict[str, list[str]] = {}
        for need in image.system_needs:
            users.setdefault(need.package, []).append(need.needed_by or "the project")
        for package in sorted(users.keys() - undeclared.system_packages_named(cell)):
            notify(
                f"{cell.id}: {package} is installed for {', '.join(dict.fromkeys(users[package]))}."
                " To leave it out, name it under `packages.exclude_dependencies`."
            )


def _modules_in(archive: Path) -> Iterator[bytes]:
    """Yield the program code in a zip or tar archive. Installing a damaged one reports that."""
    with suppress(zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError):
        if zipfile.is_zipfile(archive):
            yield from _modules_in_zip(archive)
        else:
            yield from _modules_in_tar(archive)


def _modules_in_zip(archive: Path) -> Iterator[bytes]:
    with zipfile.ZipFile(archive) as members:
        for member in members.infolist():
            if is_program_code(member.filename) and member.file_size <= _LARGEST_MODULE:
                checkpoint()
                yield members.read(member)


def _modules_in_tar(archive: Path) -> Iterator[bytes]:
    with tarfile.open(archive, "r|*") as members:
        for member in members:
            checkpoint()
            if member.isfile() and is_program_code(member.name) and member.size <= _LARGEST_MODULE:
                stream = members.extractfile(member)
                if stream:
                    yield stream.read()
