"""Finds the default base's names for the system packages that a project installs on another."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

# The image has its own Python, CUDA and compiler, and the host has the driver and the engine.
_SUPPLIED = re.compile(
    r"(lib)?python.*|pip|pipx|cuda.*|libcu(dnn|blas|fft|rand|solver|sparse|pti).*|libnccl.*|libnv.*"
    r"|nvidia.*|tensorrt.*|linux-(headers|image).*|(gcc|g\+\+)(-\d+|-c\+\+)?|ca-certificates|sudo"
    r"|software-properties-common|apt-.*|dnf-.*|epel-release|docker.*|containerd.*"
)

# Common packages that Fedora and its relatives know by another name.
_FROM_RPM = {
    "glib2": ["libglib2.0-0"],
    "libatomic": ["libatomic1"],
    "libglvnd-glx": ["libgl1"],
    "libsndfile": ["libsndfile1"],
    "mesa-libGL": ["libgl1"],
    "tesseract": ["tesseract-ocr"],
}


def debian_packages(names: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the packages to install, and those that Debian does not have."""
    taken = []
    lacking = []
    for text in names:
        name = re.split(r"[=:]", text)[0]
        if is_supplied(name):
            continue
        library = name.removeprefix("lib").removesuffix("-devel")
        spellings = [name, name.removesuffix("t64")]  # as later releases call a library
        if name.endswith("-devel"):
            spellings += [f"lib{library}-dev", f"{library}-dev"]
        spellings += _FROM_RPM.get(name, ())
        known = [each for each in spellings if each in _known_names()]
        if known:
            taken.append(known[0])
        else:
            lacking.append(name)
    return sorted(set(taken)), sorted(set(lacking))


def listed_names(text: str) -> list[str]:
    """Return the names in a file that has one on each line."""
    return re.findall(r"(?m)^[ \t]*(\w[\w.+:=~-]*)[ \t]*(?:#.*)?$", text)


def is_supplied(name: str) -> bool:
    """Return True for a package whose place the image or the host takes."""
    return bool(_SUPPLIED.fullmatch(name))


@cache
def _known_names() -> frozenset[str]:
    text = (files("imagebuild.scaffold") / "debian_names.txt").read_text()
    return frozenset(text.partition("\n")[2].split())
