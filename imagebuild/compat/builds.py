"""Every build of a framework that the data knows, and which of them the sweep has proved."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache, lru_cache
from typing import Any, Final

from imagebuild.compat.datafiles import load_data, within
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import Build, LibraryNeed, library_name
from imagebuild.model.finding import Cause, Finding, warning
from imagebuild.model.origins import PYPI
from imagebuild.model.stack import GpuCode, Platform
from imagebuild.model.versions import minor_of, numbers
from imagebuild.probe.nvidia import library_of

TOOLKIT = "cuda-toolkit"
SWEEP_FILE: Final = "sweep.json"


@dataclass(frozen=True)
class WheelFacts:
    """What was read from the wheels of one build: a row of FRAMEWORK.json."""

    framework: str
    version: str
    platform: str
    project: str
    pythons: list[str]
    glibc: str
    numpy: str
    declared: Mapping[str, str]  # NVIDIA's wheels and `cuda-toolkit`, to specifiers
    compiled: Mapping[str, str] = field(default_factory=dict)  # cuda and cudnn, to versions
    own_nccl: str = ""
    gpu_code: str = ""


def lower_bound(specifier: str) -> str | None:
    """Return the version after a specifier's first `==`, `>=` or `~=`, if it has one."""
    match = re.search(r"(?:==|>=|~=)\s*(\d+(?:\.\d+)*)", specifier)
    if not match:
        return None
    return match[1]


def exact_pin(specifier: str) -> str | None:
    """Return the version of a specifier that is a single `==`, and None for any other."""
    match = re.fullmatch(r"==(\d+(?:\.\d+)*(?:\.post\d+)?)(?:\.\*)?", specifier)
    if not match:
        return None
    return match[1]


def build_of(reading: WheelFacts) -> Build | None:
    """Return the build that the facts describe, or None if they show no sign of CUDA."""
    declared = {library_of(name) or name: text for name, text in reading.declared.items()}
    runtime = declared.get(TOOLKIT) or declared.get("cuda-runtime", "")
    sign = reading.compiled.get("cuda") or lower_bound(runtime)
    note = notes_on(reading.framework, reading.version, sign)
    cuda = minor_of(reading.compiled.get("cuda") or note.get("cuda") or sign or "")
    cudnn = _library_need(
        declared.get("cudnn", ""), reading.compiled.get("cudnn") or note.get("cudnn")
    )
    if not cuda or not cudnn:
        return None
    own_nccl = reading.own_nccl or note.get("own_nccl")
    nccl = _library_need(declared.get("nccl", ""), own_nccl or note.get("nccl"), own_nccl)
    linked_in = list(note.get("linked_in", ()))
    if own_nccl:
        linked_in.append("nccl")
    # Some releases give CUDA 13's wheels the `-cu13` suffix, which only placeholders have.
    corrected = {}
    for name, specifier in reading.declared.items():
        if library := library_of(name):
            name = library_name(library, cuda)
        corrected[name] = specifier
    return Build(
        framework=reading.framework,
        version=reading.version,
        cuda=cuda,
        cuda_range=cuda_range(cuda, runtime, note),
        wheel_version=reading.version,
        pythons=tuple(reading.pythons),
        glibc=reading.glibc,
        cudnn=cudnn,
        nccl=nccl if FRAMEWORKS[reading.framework].uses_nccl else None,
        platform=Platform(reading.platform),
        linked_in=tuple(linked_in),
        gpu_code=GpuCode.parse(reading.gpu_code),
        numpy=",".join(filter(None, [reading.numpy, note.get("numpy")])),
        undeclared=tuple(note.get("requires", ())),
        declared=corrected,
        unconfirmed=frozenset(note.get("unconfirmed", ())),
    )


def notes_on(framework: str, version: str, cuda: str | None) -> dict[str, Any]:
    """Merge the notes on a release. One that names a CUDA applies to that major alone."""
    merged: dict[str, Any] = {}
    for note in load_data("notes.toml").get(framework, ()):
        other_major = cuda and "cuda" in note and numbers(note["cuda"])[0] != numbers(cuda)[0]
        if within(version, *note["releases"]) and not other_major:
            merged |= note | {"requires": [*merged.get("requires", ()), *note.get("requires", ())]}
    return merged


def cuda_range(cuda: str, runtime: str, note: Mapping[str, Any]) -> tuple[str, str]:
    """Return the lowest and highest CUDA that a build declares. A bare major is any minor of it."""
    major = str(numbers(cuda)[0])
    lowest = lower_bound(runtime)
    if lowest and not exact_pin(runtime):
        return minor_of(f"{lowest}.0"), major
    if note.get("any_minor"):
        return (f"{major}.0", major)
    return (cuda, cuda)


@cache
def releases(framework: str) -> dict[str, tuple[Build, ...]]:
    """Map each release of a framework, oldest first, to its builds for all platforms."""
    if not FRAMEWORKS[framework].project:
        return {"": tuple(_builds_without_framework(framework))}
    readings = (WheelFacts(**row) for row in load_data(f"{framework}.json")["wheels"])
    builds = list(filter(None, map(build_of, readings)))
    siblings = {}
    for build in builds:
        if build.platform is Platform.AMD64:
            siblings[build.version] = {
                "pythons": build.pythons,
                "glibc": build.glibc,
                "numpy": build.numpy,
            }
    for row in load_data("vendor_builds.toml")["only_here"].get(framework, ()):
        siblings |= {version: {"pythons": row["pythons"]} for version in row["versions"]}
    builds += _vendor_builds(framework, siblings)
    by_version = {}
    for version in sorted(siblings, key=numbers):
        by_version[version] = tuple(build for build in builds if build.version == version)
    return by_version


def accepts(build: Build, cuda: str) -> bool:
    """Return True if the CUDA has the build's major, and is no older than its lowest minor."""
    lowest = numbers(build.cuda_range[0])
    return numbers(cuda)[0] == lowest[0] and numbers(cuda) >= lowest


def choose_build(builds: Sequence[Build], cuda: str) -> Build:
    """Return the exact build, else the nearest that accepts this CUDA, else the nearest of all."""
    wanted = cuda_position(cuda)

    def distance(build: Build) -> tuple[bool, int, bool]:
        gap = abs(cuda_position(build.cuda) - wanted)
        return not accepts(build, cuda), gap, build.source != PYPI

    return min(builds, key=distance)


def cuda_position(cuda: str) -> int:
    """Return a number for a CUDA, by which minors of one major are nearer than other majors."""
    major, minor = (*numbers(cuda), 0)[:2]
    return major * 100 + minor


def _library_need(
    specifier: str, compiled: str | None, own: str | None = None
) -> LibraryNeed | None:
    lowest = compiled or lower_bound(specifier)
    if not lowest:
        return None
    return LibraryNeed(lowest, exact_pin(specifier), own)


def bare_build(framework: str, cuda: str, platform: Platform) -> Build:
    """Return the build of `none` for a CUDA minor, which takes any Python, cuDNN and NCCL."""
    pythons = load_data("nvidia.json")["conda"]["python"]["amd64"]
    return Build(
        framework=framework,
        version="",
        cuda=cuda,
        cuda_range=(cuda, cuda),
        wheel_version="",
        pythons=tuple(pythons),
        glibc="2.17",
        cudnn=LibraryNeed(""),
        nccl=LibraryNeed(""),
        platform=platform,
        evidence="it has no code of its own",
    )


def _builds_without_framework(framework: str) -> Iterator[Build]:
    rows = load_data("nvidia.json")["toolkits"] | load_data("cuda.toml")["toolkits"]
    for platform in Platform:
        minors = {minor_of(name) for name in rows if platform.architecture in rows[name]["glibc"]}
        yield from (bare_build(framework, cuda, platform) for cuda in sorted(minors, key=numbers))


def _vendor_builds(name: str, siblings: Mapping[str, Mapping[str, Any]]) -> Iterator[Build]:
    for row in load_data("vendor_builds.toml").get(name, ()):
        for version, sibling in siblings.items():
            if within(version, *row["releases"]):
                yield _vendor_build(name, version, {**sibling, **row})


def _vendor_build(name: str, version: str, row: Mapping[str, Any]) -> Build:
    framework = FRAMEWORKS[name]
    cuda = row["cuda"]
    note = notes_on(name, version, cuda)
    linked_in = tuple(row.get("linked_in", ()))

    def need(library: str, lowest: str) -> LibraryNeed:
        if library in linked_in:
            return LibraryNeed(lowest, own=row[library])
        return LibraryNeed(lowest, pinned=row.get(library))

    nccl = row.get("nccl") or note.get("nccl")
    sources = load_data("vendor_builds.toml")["sources"]
    return Build(
        framework=name,
        version=version,
        cuda=cuda,
        cuda_range=cuda_range(cuda, "", note),
        wheel_version=framework.vendor_version(version, cuda),
        pythons=tuple(row["pythons"]),
        glibc=row["glibc"],
        cudnn=need("cudnn", row.get("cudnn_lowest") or minor_of(row["cudnn"])),
        nccl=need("nccl", nccl) if nccl else None,
        platform=Platform(row.get("platform", Platform.AMD64)),
        source=framework.vendor_source(cuda),
        linked_in=linked_in,
        gpu_code=GpuCode.parse(row.get("gpu_code", "")),
        likely_code=GpuCode.parse(row.get("likely_code", "")),
        numpy=row.get("numpy", ""),
        undeclared=tuple(note.get("requires", ())),
        unconfirmed=frozenset([*row.get("unconfirmed", ()), *note.get("unconfirmed", ())]),
        evidence="; ".join(sources[key] for key in row.get("source", "").split()) or "no source",
    )


class SweepStatus(StrEnum):
    """How the image of a release line fared in the sweep."""

    PASSED = "passed"
    FAILED = "failed"
    REFUSED = "refused"  # by `plan`, so it was not built
    UNTESTED = "untested"


@dataclass(frozen=True)
class SweepResult:
    """What happened to the one cell that stands for a release line."""

    line: str
    id: str
    status: str  # a SweepStatus
    date: str
    detail: str = ""  # why it failed or was refused, or which checks of a pass were skipped


def release_line(build: Build) -> str | None:
    """Return a build's minor release and CUDA major, as in `torch 2.8, CUDA 12`.

    Returns None for a build that the sweep does not cover: a vendor's, or one for Arm.
    """
    if build.source != PYPI or build.platform is not Platform.AMD64:
        return None
    release = f"{build.framework} {minor_of(build.version)}".strip()
    return f"{release}, CUDA {numbers(build.cuda)[0]}"


@cache
def sweep_results() -> dict[str, SweepResult]:
    """Return the recorded results by release line."""
    return {row["line"]: SweepResult(**row) for row in load_data(SWEEP_FILE)["results"]}


@lru_cache(maxsize=1024)
def sweep_result(build: Build | None) -> SweepResult | None:
    """Return the result of the build's release line, or None if that has not been swept."""
    if not build:
        return None
    return sweep_results().get(release_line(build) or "")


def sweep_findings(build: Build | None) -> tuple[Finding, ...]:
    """Warn of a release line whose image failed. A cause that is understood refuses instead."""
    result = sweep_result(build)
    if result is None or result.status != SweepStatus.FAILED:
        return ()
    message = f"An image of this release line, {result.id}, failed: {result.detail}"
    return (warning(Cause.CHECK_FAILED, message, "Use a release line that has passed."),)
