"""Every build that the data knows, and the choice among a release's builds."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from imagebuild.compat.facts import facts, within
from imagebuild.compat.reading import Reading, build_of, cuda_range, notes_on
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.build import Build, Need
from imagebuild.model.cell import Platform
from imagebuild.model.gpu_code import GpuCode
from imagebuild.model.locked import PYPI
from imagebuild.model.versions import minor_of, numbers


@cache
def releases(framework: str) -> dict[str, tuple[Build, ...]]:
    """Each release, oldest first, to its builds for all platforms."""
    readings = (Reading(**row) for row in facts(f"{framework}.json")["wheels"])
    builds = list(filter(None, map(build_of, readings)))
    siblings = {
        build.version: {"pythons": build.pythons, "glibc": build.glibc, "numpy": build.numpy}
        for build in builds
        if build.platform is Platform.AMD64
    }
    for row in facts("vendor_builds.toml")["only_here"].get(framework, ()):
        siblings |= {version: {"pythons": row["pythons"]} for version in row["versions"]}
    builds += _vendor_builds(framework, siblings)
    return {
        version: tuple(build for build in builds if build.version == version)
        for version in sorted(siblings, key=numbers)
    }


def accepts(build: Build, cuda: str) -> bool:
    """Any CUDA of its major from its lowest on. One above its declared range earns a warning."""
    lowest = numbers(build.cuda_range[0])
    return numbers(cuda)[0] == lowest[0] and numbers(cuda) >= lowest


def choose_build(builds: Sequence[Build], cuda: str) -> Build:
    """The exact build, else the nearest that accepts this CUDA, else the nearest of all."""
    wanted = cuda_position(cuda)

    def distance(build: Build) -> tuple[bool, int, bool]:
        gap = abs(cuda_position(build.cuda) - wanted)
        return not accepts(build, cuda), gap, build.source != PYPI

    return min(builds, key=distance)


def cuda_position(cuda: str) -> int:
    """On a line where all the minors of a major lie closer together than to any other."""
    major, minor = (*numbers(cuda), 0)[:2]
    return major * 100 + minor


def _vendor_builds(name: str, siblings: Mapping[str, Mapping[str, Any]]) -> Iterator[Build]:
    for row in facts("vendor_builds.toml").get(name, ()):
        for version, sibling in siblings.items():
            if within(version, *row["releases"]):
                yield _vendor_build(name, version, {**sibling, **row})


def _vendor_build(name: str, version: str, row: Mapping[str, Any]) -> Build:
    framework, cuda = FRAMEWORKS[name], row["cuda"]
    note = notes_on(name, version, cuda)
    linked_in = tuple(row.get("linked_in", ()))

    def need(library: str, lowest: str) -> Need:
        if library in linked_in:
            return Need(lowest, own=row[library])
        return Need(lowest, pinned=row.get(library))

    nccl = row.get("nccl") or note.get("nccl")
    sources = facts("vendor_builds.toml")["sources"]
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
