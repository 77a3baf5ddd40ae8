"""GPUs by the names that people use, and which compiled code runs on them."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from enum import StrEnum
from functools import cache, lru_cache
from typing import Any

from imagebuild.compat.cuda import architectures
from imagebuild.compat.datafiles import load_data
from imagebuild.model.errors import InputError
from imagebuild.model.gpu_code import GpuCode
from imagebuild.model.versions import numbers

_CAPABILITY = re.compile(
    r"(?:sm|cc|compute(?:[ _-]?capability)?)?[ _-]?(\d{1,2})(\.?)(\d)[af]?(?:\+ptx)?", re.ASCII
)
# Words that say nothing about the model: a brand, a count of cards, a series before its number.
_NOISE = re.compile(
    r"NVIDIA|GEFORCE|TESLA|JETSON|QUADRO(?![ _-]?RTX)|^\d+\s?[X*]|(?:RTX|GTX|GT)[ _-]?(?=PRO|A?\d)"
)
Capability = tuple[int, int]
_ORIN = (8, 7)
_ORIN_RUNS_SERVER_CODE = (13, 2)  # from this CUDA on


@dataclass(frozen=True)
class Gpu:
    """A GPU model, or only its compute capability."""

    name: str  # as the data has it, however it was asked for: H800, or sm_90
    capability: tuple[int, int]
    market: str = ""  # data-centre, geforce or other; empty when only the capability is known
    confirmed: bool = True  # whether a source gives this product's capability

    @property
    def target(self) -> str:
        """The capability as nvcc spells it, less the prefix: `90`."""
        return f"{self.capability[0]}{self.capability[1]}"

    @property
    def dotted(self) -> str:
        """The capability as nvidia-smi spells it: `9.0`."""
        return f"{self.capability[0]}.{self.capability[1]}"

    def __str__(self) -> str:
        return self.name if self.name.startswith("sm_") else f"{self.name} (sm_{self.target})"


class Coverage(StrEnum):
    """The best kind of code that a library has for a GPU."""

    SASS = "sass"  # machine code
    PTX = "ptx"  # code that the driver must compile first
    NONE = "none"


@lru_cache(maxsize=256)
def find_gpu(name: str) -> Gpu:
    """Return the GPU named as `H800`, `NVIDIA GeForce RTX 4090 D`, `sm_90` or `8.6`."""
    text = " ".join(name.split())
    if match := _CAPABILITY.fullmatch(text.lower()):
        capability = int(match[1]), int(match[3])
        # Bare digits may be a product, as 750 is; a capability newer than the data needs its mark.
        marked = not text.isdecimal() and capability > max(architectures())
        if capability in architectures() or marked:
            return Gpu(f"sm_{capability[0]}{capability[1]}", capability)
    words = _words(text)
    matches = [(len(key), gpu) for key, gpu in _products() if key <= words]
    best = [gpu for size, gpu in matches if size == max(size for size, _ in matches)]
    if len({gpu.capability for gpu in best}) == 1:
        return best[0]
    raise InputError(f"Cannot tell which GPU {name[:80]!r} is.", _remedy(text, best))


def known_gpus() -> tuple[Gpu, ...]:
    """Return every named product, oldest architecture first."""
    return tuple(gpu for _, gpu in _products())


@lru_cache(maxsize=1024)
def coverage(code: GpuCode, gpu: Gpu, cuda: str = "") -> Coverage:
    """Return how the code serves a GPU. `cuda` compiled it, which matters only to a Jetson Orin."""
    if any(_sass_runs(target, gpu.capability, cuda) for target in code.sass):
        return Coverage.SASS
    if any(_ptx_runs(target, gpu.capability) for target in code.ptx):
        return Coverage.PTX
    return Coverage.NONE


def _words(name: str) -> frozenset[str]:
    """Split a name into words. Only whole words are compared, since an A10 is no A100."""
    plain = _NOISE.sub(" ", name.upper())
    plain = plain.replace("BLACKWELL", "PRO")  # people leave the PRO out of RTX PRO 6000 Blackwell
    return frozenset(re.findall(r"(?:PRO|TITAN|QUADRO)|[A-Z]{0,2}\d+|[A-Z]+", plain, re.ASCII))


@cache
def _products() -> list[tuple[frozenset[str], Gpu]]:
    return [
        (_words(name), Gpu(name, (major, minor), _market(name, row), "unconfirmed" not in row))
        for row in load_data("gpus.toml")["gpus"]
        for major, minor in [numbers(row["capability"])]
        for name in row["names"]
    ]


def _market(name: str, row: dict[str, Any]) -> str:
    if row.get("data_centre"):
        return "data-centre"
    return "geforce" if re.match(r"GT|TITAN|MX|RTX \d0[5-9]0$", name) else "other"


def _remedy(text: str, rivals: list[Gpu]) -> str:
    names = {gpu.name.upper(): gpu.name for _, gpu in _products()}
    digits = re.findall(r"\d{4}", text)[:1]
    close = [names[name] for name in get_close_matches(text[:80].upper(), names, cutoff=0.75)]
    same_number = [name for name in names.values() if digits and name.count(digits[0])]
    similar = [gpu.name for gpu in rivals] or list(dict.fromkeys(same_number + close))
    question = f"Did you mean {' or '.join(similar)}? " if similar else ""
    return (
        f"{question}A compute capability such as 8.6 or sm_90 serves too:"
        " `nvidia-smi --query-gpu=compute_cap --format=csv` prints it."
    )


def _sass_runs(target: str, gpu: Capability, cuda: str) -> bool:
    built, _ = _parse_target(target)
    shares = gpu == _ORIN and numbers(cuda) >= _ORIN_RUNS_SERVER_CODE
    if _is_jetson(built) or (_is_jetson(gpu) and not shares):
        return built == gpu
    return built[0] == gpu[0] and _ptx_runs(target, gpu)


def _ptx_runs(target: str, gpu: Capability) -> bool:
    built, suffix = _parse_target(target)
    if suffix == "a":
        return built == gpu
    if suffix == "f":
        return built[0] == gpu[0] and built <= gpu
    return built <= gpu


def _parse_target(target: str) -> tuple[Capability, str]:
    """Return a target's capability and suffix. Other text, as in a bad label, runs on no GPU."""
    match = re.fullmatch(r"(\d{1,2})(\d)([af]?)", target, re.ASCII)
    return ((int(match[1]), int(match[2])), match[3]) if match else ((0, 0), "a")


def _is_jetson(capability: Capability) -> bool:
    return capability in architectures() and architectures()[capability].jetson
