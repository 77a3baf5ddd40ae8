"""What was read from one wheel, and the build that this makes once the notes fill the gaps."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from imagebuild.compat.facts import facts, within
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.build import Build, Need
from imagebuild.frameworks.nvidia import library_name, library_of
from imagebuild.model.cell import Platform
from imagebuild.model.gpu_code import GpuCode
from imagebuild.model.versions import minor_of, numbers

TOOLKIT = "cuda-toolkit"


@dataclass(frozen=True)
class Reading:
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
    match = re.search(r"(?:==|>=|~=)\s*(\d+(?:\.\d+)*)", specifier)
    return match[1] if match else None


def pin(specifier: str) -> str | None:
    match = re.fullmatch(r"==(\d+(?:\.\d+)*(?:\.post\d+)?)(?:\.\*)?", specifier)
    return match[1] if match else None


def build_of(reading: Reading) -> Build | None:
    """None for a wheel that shows no sign of CUDA, as those for the CPU do."""
    declared = {library_of(name) or name: text for name, text in reading.declared.items()}
    runtime = declared.get(TOOLKIT) or declared.get("cuda-runtime", "")
    sign = reading.compiled.get("cuda") or lower_bound(runtime)
    note = notes_on(reading.framework, reading.version, sign)
    cuda = minor_of(reading.compiled.get("cuda") or note.get("cuda") or sign or "")
    cudnn = _need(declared.get("cudnn", ""), reading.compiled.get("cudnn") or note.get("cudnn"))
    if not cuda or not cudnn:
        return None
    own_nccl = reading.own_nccl or note.get("own_nccl")
    nccl = _need(declared.get("nccl", ""), own_nccl or note.get("nccl"), own_nccl)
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
        linked_in=(*note.get("linked_in", ()), *(["nccl"] if own_nccl else [])),
        gpu_code=GpuCode.parse(reading.gpu_code),
        numpy=",".join(filter(None, [reading.numpy, note.get("numpy")])),
        undeclared=tuple(note.get("requires", ())),
        # Some releases give CUDA 13's wheels the `-cu13` suffix, which only placeholders have.
        declared={
            library_name(library, cuda) if (library := library_of(name)) else name: specifier
            for name, specifier in reading.declared.items()
        },
        unconfirmed=frozenset(note.get("unconfirmed", ())),
    )


def notes_on(framework: str, version: str, cuda: str | None) -> dict[str, Any]:
    """All the notes that apply, merged. One that names a CUDA is about that major alone."""
    merged: dict[str, Any] = {}
    for note in facts("notes.toml").get(framework, ()):
        other_major = cuda and "cuda" in note and numbers(note["cuda"])[0] != numbers(cuda)[0]
        if within(version, *note["releases"]) and not other_major:
            merged |= note | {"requires": [*merged.get("requires", ()), *note.get("requires", ())]}
    return merged


def cuda_range(cuda: str, runtime: str, note: Mapping[str, Any]) -> tuple[str, str]:
    major = str(numbers(cuda)[0])
    lowest = lower_bound(runtime)
    if lowest and not pin(runtime):
        return minor_of(f"{lowest}.0"), major
    return (f"{major}.0", major) if note.get("any_minor") else (cuda, cuda)


def _need(specifier: str, compiled: str | None, own: str | None = None) -> Need | None:
    lowest = compiled or lower_bound(specifier)
    return Need(lowest, pin(specifier), own) if lowest else None
