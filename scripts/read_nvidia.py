"""Refresh imagebuild/compat/data/nvidia.json: NVIDIA's wheels, and what conda-forge has.

python scripts/read_nvidia.py
"""

import asyncio
import json
from collections.abc import Iterable

from rattler import Channel, Gateway
from read_index import DefaultIndex

from imagebuild.compat.builds import TOOLKIT, lower_bound
from imagebuild.compat.datafiles import DATA_FOLDER, FORMAT
from imagebuild.compat.wheels import applicable, glibc_of, wheels_for
from imagebuild.frameworks.framework import library_name
from imagebuild.model.stack import Platform
from imagebuild.model.versions import minor_of, numbers
from imagebuild.probe.nvidia import library_of
from imagebuild.util.files import write_atomically

INDEX = DefaultIndex()
MAJORS = ("11", "12", "13")


def floors(project: str, version: str) -> dict[str, str]:
    """Map each platform that has this wheel to the lowest glibc that it needs."""
    filenames = INDEX.filenames(project, version)
    return {
        platform.architecture: min(map(glibc_of, wheels), key=numbers)
        for platform in Platform
        if (wheels := wheels_for(platform, filenames))
    }


def releases(project: str) -> dict[str, dict[str, str]]:
    """Map each release of a project to its `floors`."""
    versions = [v for v in INDEX.versions(project) if "post" not in v]
    return {version: found for version in versions if (found := floors(project, version))}


def toolkit(version: str) -> dict[str, object]:
    """Return a release's wheels as `cuda-toolkit` lists them, each at its lowest version."""
    lines = INDEX.requirements(TOOLKIT, INDEX.filenames(TOOLKIT, version)[0])
    listed = applicable(lines, Platform.AMD64, "3.12", ["all"])
    wheels = {name: lower_bound(text) for name, text in listed.items() if library_of(name)}
    needed = [floors(n, wheels[n]) for n in wheels if library_of(n) in ("cublas", "cuda-runtime")]
    glibc = {
        platform: max((found[platform] for found in needed), key=numbers)
        for platform in needed[0]
        if all(platform in found for found in needed)
    }
    return {"glibc": glibc, "wheels": wheels}


async def conda_minors(package: str) -> dict[str, list[str]]:
    """Map each platform to the minor releases that conda-forge has of a package."""
    gateway = Gateway()
    found = {}
    for platform in Platform:
        subdirs = [platform.conda_subdir]
        lists = await gateway.query([Channel("conda-forge")], subdirs, [package], recursive=False)
        versions = (str(record.version) for records in lists for record in records)
        found[platform.architecture] = _minors(v for v in versions if v.replace(".", "").isdigit())
    return found


def _minors(versions: Iterable[str]) -> list[str]:
    return sorted(set(map(minor_of, versions)), key=numbers)


def main() -> None:
    libraries = [library_name(library, major) for library in ("cudnn", "nccl") for major in MAJORS]
    sections = {
        "toolkits": {".".join(v.split(".")[:3]): toolkit(v) for v in INDEX.versions(TOOLKIT)},
        "libraries": {name: releases(name) for name in libraries},
        "conda": {name: asyncio.run(conda_minors(name)) for name in ("python", "cuda-nvcc-impl")},
    }
    source = "PyPI and conda-forge, read by scripts/read_nvidia.py"
    parts = [f'"format": {FORMAT}, "source": "{source}"']
    for title, rows in sections.items():
        body = ",\n".join(f"{json.dumps(key)}: {json.dumps(row)}" for key, row in rows.items())
        parts.append(f'"{title}": {{\n{body}\n}}')
    write_atomically(DATA_FOLDER / "nvidia.json", "{" + ",\n".join(parts) + "}\n")


if __name__ == "__main__":
    main()
