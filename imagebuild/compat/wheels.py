"""Reads a framework's builds from its wheels: their names, metadata and contents."""

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import filter as matching
from typing import Protocol
from zipfile import ZipFile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from imagebuild.compat.builds import TOOLKIT, WheelFacts, build_of
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import Build, Packaging
from imagebuild.model.stack import Platform
from imagebuild.model.versions import numbers
from imagebuild.probe.nvidia import library_of

_OLD_TAGS = {"manylinux1": "2.5", "manylinux2010": "2.12", "manylinux2014": "2.17", "linux": "2.5"}


class WheelIndex(Protocol):
    """A package index, as far as reading builds needs one."""

    def filenames(self, project: str, version: str) -> Sequence[str]:
        """Return a release's file names, and none if the index lacks the project or release."""

    def requirements(self, project: str, filename: str) -> Sequence[str]:
        """Return the wheel's Requires-Dist lines."""


def read_builds(
    framework: str, version: str, platform: Platform, index: WheelIndex
) -> tuple[Build, ...]:
    """Return a release's builds from metadata alone, which does not give their GPU code.

    Raises ValueError for a file name or a requirement that cannot be read.
    """
    readings = (reading for reading, _ in read_metadata(framework, version, platform, index))
    return tuple(filter(None, map(build_of, readings)))


def read_metadata(
    name: str, version: str, platform: Platform, index: WheelIndex
) -> Iterator[tuple[WheelFacts, Packaging]]:
    """Yield the facts about each build of a release, with where its wheels are."""
    framework = FRAMEWORKS[name]
    if platform not in framework.platforms:
        return
    for packaging in framework.packagings(version):
        wheels = wheels_for(platform, index.filenames(packaging.project, packaging.version))
        supported: set[str] = set()
        for wheel in wheels:
            supported.update(_pythons_of(wheel))
        pythons = sorted(supported, key=numbers)
        if not pythons:
            continue
        lines = list(index.requirements(packaging.project, wheels[0]))
        if packaging.project != framework.project:
            for wheel in wheels_for(platform, index.filenames(framework.project, version))[:1]:
                lines += index.requirements(framework.project, wheel)
        needs = applicable(lines, platform, pythons[0], packaging.extras)
        declared = {
            wheel: text for wheel, text in needs.items() if library_of(wheel) or wheel == TOOLKIT
        }
        glibc = max(map(glibc_of, wheels), key=numbers)
        numpy = needs.get("numpy", "")
        yield (
            WheelFacts(name, version, platform, packaging.project, pythons, glibc, numpy, declared),
            packaging,
        )


def wheels_for(platform: Platform, filenames: Iterable[str]) -> list[str]:
    """Return the wheels that can be installed on the platform, sorted."""
    pattern = re.compile(rf"(-|many)linux\w*_{platform.machine}\.whl$|-none-any\.whl$")
    return sorted(filter(pattern.search, filenames))


def glibc_of(wheel: str) -> str:
    """Return the lowest glibc that a wheel's tags allow."""

    def floor(tag: str) -> str:
        match = re.match(r"manylinux_(\d+)_(\d+)", tag)
        if match:
            return f"{match[1]}.{match[2]}"
        return _OLD_TAGS.get(tag.partition("_")[0], "2.5")

    return min((floor(tag.platform) for tag in parse_wheel_filename(wheel)[3]), key=numbers)


def applicable(
    lines: Iterable[str], platform: Platform, python: str, extras: Sequence[str]
) -> dict[str, str]:
    """Map the name of each requirement that holds in an image to its specifier."""
    environment = platform.markers(f"{python}.0")
    found: dict[str, set[str]] = {}
    for requirement in map(Requirement, lines):
        marker = requirement.marker
        if not marker or any(marker.evaluate({**environment, "extra": e}) for e in ("", *extras)):
            clauses = found.setdefault(canonicalize_name(requirement.name), set())
            clauses.update(map(str, requirement.specifier))
    return {name: ",".join(sorted(found[name], reverse=True)) for name in sorted(found)}


def read_stamps(framework: str, wheel: ZipFile) -> dict[str, str]:
    """Return the CUDA and cuDNN that the wheel says it was compiled with, from small files only."""
    versions = {}
    for stamp in FRAMEWORKS[framework].stamps:
        for name in matching(wheel.namelist(), stamp.file):
            if match := re.search(stamp.pattern, wheel.read(name).decode(errors="replace")):
                versions[stamp.library] = ".".join(match.groups())
    return versions


def _pythons_of(wheel: str) -> set[str]:
    """Return the Python minors that a wheel is for. Images have no free-threaded interpreter."""
    matches = (re.fullmatch(r"cp3(\d+)m?", tag.abi) for tag in parse_wheel_filename(wheel)[3])
    return {f"3.{match[1]}" for match in matches if match}
