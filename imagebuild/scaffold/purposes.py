"""Tells from its name what a file, an extra or a part of a README is for."""

import re

_OTHER_HARDWARE = re.compile(
    r"cpu(only)?|rocm\d*|amd|hip|[xnth]pu|mlu|musa|dcu|ascend|intel|ipex|gaudi|openvino|directml|dml"
    r"|neuron|mps|metal|mlx|apple|mac|macos|osx|darwin|arm|arm64|aarch64|jetson|jetpack\d*|l4t|ppc64le"
)
_OTHER_SYSTEM = re.compile(r"win(dows|32|64)?|colab|kaggle")
_DEVELOPMENT = re.compile(
    r"dev|develop(ment|er|ers)?|devcontainer|test(s|ing)?|docs?|documentation|readthedocs|lint(ing)?"
    r"|style|quality|format|typing|types|mypy|ci|github|gitlab|circleci|build|release|nightly"
    r"|bench(marks?)?|contributing|coverage"
)
_ASIDE = re.compile(r"examples?|samples?|tutorials?|notebooks?|third|3rdparty|vendor|external")
_GPU = re.compile(r"gpu|nvidia|cuda\d*|cu1\d+")


def words_of(name: str) -> list[str]:
    """Return the words of a name or a path, in lower case."""
    return re.findall(r"[a-z0-9]+", name.lower())


def is_for_gpu(name: str) -> bool:
    """Return True for a name such as `gpu` or `requirements-cu126.txt`."""
    return any(map(_GPU.fullmatch, words_of(name)))


def is_for_other_hardware(name: str) -> bool:
    """Return True for a name such as `Dockerfile.rocm`, which names no GPU of NVIDIA's."""
    words = words_of(name)
    names_ours = any(word != "gpu" and _GPU.fullmatch(word) for word in words)
    return any(map(_OTHER_HARDWARE.fullmatch, words)) and not names_ours


def other_use(name: str) -> str:
    """Return what a file or an extra is for, or nothing if the program may need it."""
    words = words_of(name)
    if any(map(_OTHER_HARDWARE.fullmatch, words)) or any(map(_OTHER_SYSTEM.fullmatch, words)):
        return "for other hardware or systems"
    if any(map(_DEVELOPMENT.fullmatch, words)):
        return "for development or documents"
    if any(map(_ASIDE.fullmatch, words)):
        return "for examples or others' code"
    return ""
