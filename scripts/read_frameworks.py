"""Refresh imagebuild/compat/data/FRAMEWORK.json from the wheels on the default index.

    python scripts/read_frameworks.py [FRAMEWORK ...] [--again]

Metadata and small files are read by range requests. The library with the GPU code is streamed
into a temporary file, but only for a build that the data lacks, or with `--again`. All that was
read is cached, so a stopped run goes on where it was.
"""

import argparse
import json
import shutil
import sys
import tempfile
import zipfile
from dataclasses import asdict, dataclass, replace
from fnmatch import filter as matching
from itertools import product
from typing import BinaryIO, cast
from zipfile import ZipFile

from isal import isal_zlib
from read_index import DefaultIndex, remembered

from imagebuild.compat.builds import WheelFacts, build_of
from imagebuild.compat.datafiles import DATA_FOLDER, FORMAT, load_data, within
from imagebuild.compat.wheels import read_metadata, read_stamps, wheels_for
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.stack import GpuCode, Platform
from imagebuild.probe.fatbin import read_gpu_code
from imagebuild.probe.frameworks import framework_probe
from imagebuild.probe.libraries import linked_in_nccl
from imagebuild.util.files import write_atomically
from imagebuild.util.tasks import run_all

INDEX = DefaultIndex()
zipfile.zlib, zipfile.crc32 = isal_zlib, isal_zlib.crc32  # three times as fast, over gigabytes


@dataclass(frozen=True)
class Found:
    """A build's facts, which still lack its GPU code, and the wheel that has that."""

    reading: WheelFacts
    project: str
    wheel: str


def read_kernels(framework: str, wheel: ZipFile) -> tuple[GpuCode, str]:
    """Return the wheel's GPU code, as verification reads it, and the version of its own NCCL."""
    for pattern in framework_probe(framework).KERNEL_LIBRARIES:
        for name in matching(wheel.namelist(), pattern):
            with wheel.open(name) as packed, tempfile.TemporaryFile() as library:
                shutil.copyfileobj(packed, library, 1 << 20)
                library.flush()
                sass, ptx = read_gpu_code(cast(BinaryIO, library))
                if sass or ptx:
                    return GpuCode(tuple(sass), tuple(ptx)), linked_in_nccl(library.fileno())
    return GpuCode(), ""


def find(name: str, version: str, platform: Platform) -> list[Found]:
    """Return the GPU builds of one release for one platform."""
    found = []
    for reading, packaging in read_metadata(name, version, platform, INDEX):
        project = packaging.kernels or packaging.project
        wheel = wheels_for(platform, INDEX.filenames(project, packaging.version))[0]
        reading = replace(reading, compiled=stamps(name, project, wheel))
        if build_of(reading):
            found.append(Found(reading, project, wheel))
    return found


def stamps(name: str, project: str, wheel: str) -> dict[str, str]:
    """Return the CUDA and the cuDNN that a wheel says it was compiled with."""

    def read() -> dict[str, str]:
        with INDEX.open(project, wheel) as archive:
            return read_stamps(name, archive)

    return remembered(f"{wheel}.stamps", read) if FRAMEWORKS[name].stamps else {}


def kernels(found: Found) -> dict[str, str]:
    """Return a build's GPU code and the version of its own NCCL."""

    def read() -> dict[str, str]:
        print(f"reading {found.wheel}", file=sys.stderr)
        with INDEX.open(found.project, found.wheel) as archive:
            code, nccl = read_kernels(found.reading.framework, archive)
        return {"gpu_code": str(code), "own_nccl": nccl}

    return remembered(f"{found.wheel}.kernels", read)


def read_framework(name: str, again: bool) -> list[WheelFacts]:
    """Return the facts about every build. GPU code that the data has is kept, unless `again`."""
    framework = FRAMEWORKS[name]
    versions = [
        version
        for version in INDEX.versions(framework.project)
        if within(version, framework.oldest, "") and "post" not in version
    ]
    lists = run_all(lambda each: find(name, *each), product(versions, Platform), 4)
    known = {
        (row["project"], row["version"], row["platform"]): row
        for row in ([] if again else load_data(f"{name}.json")["wheels"])
        if row["gpu_code"]
    }

    def complete(found: Found) -> WheelFacts:
        reading = found.reading
        row = known.get((reading.project, reading.version, reading.platform)) or kernels(found)
        return replace(reading, gpu_code=row["gpu_code"], own_nccl=row["own_nccl"])

    return [complete(found) for each in lists for found in each]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "frameworks",
        nargs="*",
        default=[name for name in FRAMEWORKS if FRAMEWORKS[name].project],
        metavar="FRAMEWORK",
    )
    parser.add_argument("--again", action="store_true", help="read the GPU code of every build")
    arguments = parser.parse_args()
    for name in arguments.frameworks:
        rows = ",\n".join(json.dumps(asdict(r)) for r in read_framework(name, arguments.again))
        source = "the wheels on PyPI, read by scripts/read_frameworks.py"
        text = f'{{"format": {FORMAT}, "source": "{source}", "wheels": [\n{rows}\n]}}\n'
        write_atomically(DATA_FOLDER / f"{name}.json", text)


if __name__ == "__main__":
    main()
