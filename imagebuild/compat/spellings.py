"""Versions as people write them. Each function gives the one spelling that a cell holds.

All raise ValueError, saying what to write instead.
"""

import re
from difflib import get_close_matches

from imagebuild.compat.builds import releases
from imagebuild.frameworks import FRAMEWORKS, find_framework
from imagebuild.model.cell import AUTO
from imagebuild.model.stack import Platform
from imagebuild.model.versions import numbers, starts_with

_DOTTED = r"\d{1,4}(?:\.\d{1,4}){0,3}"
_ANY = r"(?:\.[x*])*"
_FRAMEWORK = re.compile(r"([a-z][a-z _-]*?)(?:\[[\w,-]*\])?[ =:@_-]*(?:v?(\d.*))?", re.ASCII)
_VARIANT = re.compile(r"(?:\+cu(?:da)?|\.post(?=\d{3}))(\d\d\.?\d|1\d)(?:\.cudnn\d+)?$", re.ASCII)
_PLATFORMS = {"amd64": Platform.AMD64, "x86_64": Platform.AMD64, "x86-64": Platform.AMD64}
_PLATFORMS |= {"arm64": Platform.ARM64, "aarch64": Platform.ARM64, "arm64/v8": Platform.ARM64}


def parse_framework(text: str) -> tuple[str, str | None]:
    """Read `PyTorch 2.8` as (torch, 2.8.0), `tf` as (tensorflow, None), `none` as (none, "")."""
    plain, variant = split_variant(text)
    if variant:
        raise ValueError(
            f"{_shown(text)} names a build, but `cuda` chooses that;"
            f" write {plain[:60]} with cuda {variant}"
        )
    match = _FRAMEWORK.fullmatch(plain[:200].lower())
    if match is None:
        raise ValueError(f"{_shown(text)} is not one release; write one such as torch==2.8.0")
    framework = find_framework(match[1])
    if framework is None:
        close = get_close_matches(match[1], FRAMEWORKS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"write one of {', '.join(FRAMEWORKS)}"
        raise ValueError(f"{_shown(match[1])} is not a framework; {hint}")
    if not framework.project:
        if match[2]:
            raise ValueError(f"{_shown(text)} has a version; write only {framework.name}")
        return framework.name, ""
    return framework.name, parse_release(framework.name, match[2]) if match[2] else None


def split_variant(text: str) -> tuple[str, str | None]:
    """Split off the CUDA that a suffix such as `+cu126`, `.post120` or `+cuda12.cudnn89` names."""
    text = text.strip()
    match = _VARIANT.search(text.lower())
    if match:
        return (text[: -len(match[0])], parse_cuda_or_major(match[1]))
    return (text, None)


def parse_release(framework: str, text: str) -> str:
    """Read a release. A bare minor is its first one: 2.8.0, or 2.16.1 for TensorFlow's `2.16`."""
    version = _match(r"v?(\d{1,4}(?:\.\d{1,4}){1,3})(?:\.post\d)?", text, "a release", "2.8.0")
    if len(numbers(version)) > 2:
        return version
    known = (release for release in releases(framework) if starts_with(release, version))
    return next(known, f"{version}.0")


def parse_cuda(text: str) -> str:
    """Read `cu128`, `CUDA 12.8` or nvcc's `V12.8.93` as 12.8. A patch release is kept: 12.8.1."""
    pattern = rf"\+?(?:cuda|cu)?[ =_-]*v?(\d{{1,2}}(?:\.\d{{1,3}}){{1,2}}|1\d\d){_ANY}"
    version = _match(pattern, text, "a CUDA release", "12.8")
    parts = numbers(version) if "." in version else divmod(int(version), 10)
    is_build_number = len(parts) == 3 and parts[2] > 9
    return _dotted(parts[:2] if is_build_number else parts)


def parse_cuda_or_major(text: str) -> str:
    """Read a CUDA as `parse_cuda` does, but `12`, `cu12` and `12.x` as 12."""
    match = re.fullmatch(rf"(?:cuda|cu)? ?(1\d){_ANY}", text.strip().lower(), re.ASCII)
    if match:
        return match[1]
    return parse_cuda(text)


def parse_python(text: str) -> str:
    """Read `py312`, `cp312` or `Python 3.12` as 3.12. A patch release is kept: 3.12.7."""
    pattern = r"(?:c?python|py|cp)?[ =_-]*([23](?:\.\d{1,2}){1,2}|[23]\d{1,2})"
    pattern += rf"{_ANY}(?:-cp\d+m?(?:-[\w.]*linux[\w.]*_x86_64)?)?"  # the rest of a wheel's tag
    version = _match(pattern, text, "a Python release", "3.12")
    if "." in version:
        return version
    return f"{version[0]}.{int(version[1:])}"


def parse_cudnn(text: str) -> str:
    """Read `v8.9.7`, `8.9.7.29-1+cuda12.2`, `9.x`, or what `cudnnGetVersion` returns: 8907."""
    return _library(text, "cudnn", "a cuDNN release", "9.12")


def parse_nccl(text: str) -> str:
    """Read `2.18.3-1+cuda12.1`, torch's `(2, 18, 3)`, or what `ncclGetVersion` returns: 21803."""
    return _library(text, "nccl", "an NCCL release", "2.28")


def parse_driver(text: str) -> str:
    """Read `535.104.05` as it is, and `R535`, `535.xx` or `nvidia-driver-535` as the branch 535."""
    pattern = (
        r"(?:nvidia)?[ -]?(?:driver(?: version)?)?[ :-]*[rv]?"
        r"(\d{3,4}(?:\.\d{1,3}){0,2})(?:\.x+|\.\*)*(?:-server|-open)*"
    )
    match = re.fullmatch(pattern, text.strip().lower(), re.ASCII)
    if match is None:
        raise ValueError(f"{_shown(text)} is not a driver version; write one such as 535.104.05")
    return match[1]


def parse_platform(text: str) -> Platform:
    """Read `linux/amd64`, `x86_64`, `arm64` and the like."""
    platform = _PLATFORMS.get(text.strip().lower().removeprefix("linux/"))
    if platform is None:
        raise ValueError(f"{_shown(text)} is not a platform; write {' or '.join(Platform)}")
    return platform


def _library(text: str, name: str, what: str, example: str) -> str:
    if text.strip().lower() == AUTO:
        return AUTO
    plain = re.sub(r", ?", ".", text.strip().strip("()"))
    pattern = rf"(?:(?:lib)?{name})?[ =_-]*v?(\d{{5}}|{_DOTTED}){_ANY}(?:-\d)?(?:\+cuda.*)?"
    version = _match(pattern, plain, what, f"{example}, or {AUTO}")
    if "." in version or len(version) < 4:
        return version
    major, rest = divmod(int(version), 10 ** (len(version) - 1))
    return _dotted((major, *divmod(rest, 100)))


def _match(pattern: str, text: str, what: str, example: str) -> str:
    match = re.fullmatch(pattern, text.strip().lower(), re.ASCII)
    if match is None:
        raise ValueError(f"{_shown(text)} is not {what}; write one such as {example}")
    return _dotted(numbers(match[1]))


def _dotted(parts: tuple[int, ...]) -> str:
    return ".".join(map(str, parts))


def _shown(text: str) -> str:
    return repr(text[:60])
