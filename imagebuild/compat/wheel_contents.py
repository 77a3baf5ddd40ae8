"""Reads what only the files inside a framework's wheel say."""

import re
import shutil
import tempfile
from fnmatch import filter as matching
from typing import BinaryIO, cast
from zipfile import ZipFile

from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.gpu_code import GpuCode
from imagebuild.probe.fatbin import read_gpu_code
from imagebuild.probe.frameworks import framework_named
from imagebuild.probe.libraries import linked_in_nccl


def read_stamps(framework: str, wheel: ZipFile) -> dict[str, str]:
    """The CUDA and the cuDNN that the wheel says it was compiled with. Reads small files only."""
    return {
        library: ".".join(match.groups())
        for library, stamp in FRAMEWORKS[framework].stamps.items()
        for name in matching(wheel.namelist(), stamp.file)
        if (match := re.search(stamp.pattern, wheel.read(name).decode(errors="replace")))
    }


def read_kernels(framework: str, wheel: ZipFile) -> tuple[GpuCode, str]:
    """The GPU code, exactly as verification reads it, and the version of a NCCL linked in."""
    for pattern in framework_named(framework).KERNEL_LIBRARIES:
        for name in matching(wheel.namelist(), pattern):
            with wheel.open(name) as packed, tempfile.TemporaryFile() as library:
                shutil.copyfileobj(packed, library, 1 << 20)
                library.flush()
                sass, ptx = read_gpu_code(cast(BinaryIO, library))
                if sass or ptx:
                    return GpuCode(tuple(sass), tuple(ptx)), linked_in_nccl(library.fileno())
    return GpuCode(), ""
