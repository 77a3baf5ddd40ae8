"""Reads conda environment files, and conda's way of writing a package and its versions."""

import re
from dataclasses import dataclass
from pathlib import Path

from imagebuild.projects import values
from imagebuild.projects.packages.listing import Listing, check_encoding, joined, text_in
from imagebuild.projects.packages.requirements import logical_lines, read_lines
from imagebuild.util.yaml_tree import YamlList, YamlMapping, YamlSyntaxError, parse_yaml

_TERM = re.compile(r"([<>=!~]*)([\w.*+!]+)")
_OTHER_SYSTEM = re.compile(r"#\s*\[\s*(osx|win\w*|not (linux\w*|unix))\s*\]")
# Packages that name a release of CUDA.
_CUDA = re.compile(
    r"pytorch-cuda|cudatoolkit(-dev)?|cuda(-toolkit|-version|-runtime|-nvcc|-cudart)?"
)
_FOR_THE_AXES = re.compile(
    r"cuda-(?!python|bindings).*|cudnn|nccl|libcu(blas|fft|file|rand|solver|sparse|dnn).*|libnpp.*"
    r"|libnv.*|nsight.*|cpuonly|pytorch-mutex|pip|conda|mamba|python_abi|_.*"
)
# Python packages that conda knows by another name than PyPI does.
PYPI_NAMES = {
    "pytorch": "torch",
    "pytorch-gpu": "torch",
    "pytorch-cpu": "torch",
    "torchtriton": "triton",
    "tensorflow-gpu": "tensorflow",
    "tensorflow-base": "tensorflow",
    "matplotlib-base": "matplotlib",
    "seaborn-base": "seaborn",
    "numpy-base": "numpy",
    "opencv": "opencv-python",
    "py-opencv": "opencv-python",
    "pytables": "tables",
    "pyg": "torch-geometric",
    "pytorch-scatter": "torch-scatter",
    "msgpack-python": "msgpack",
    "brotli-python": "brotli",
    "python-graphviz": "graphviz",
}


@dataclass(frozen=True)
class CondaSpec:
    """A conda package, with its versions as a specifier that both conda and pip read."""

    name: str
    specifier: str = ""
    channel: str = ""

    def __str__(self) -> str:
        specifier = re.sub(r"==([^,]*\*)", r"\1", self.specifier)
        spec = f"{self.name} {specifier}".strip()
        if self.channel:
            return f"{self.channel}::{spec}"
        return spec

    @property
    def requirement(self) -> str:
        """The spec as a requirement for PyPI, less any version that only conda can spell."""
        name = PYPI_NAMES.get(self.name, self.name).strip("._-")
        try:
            return values.normalize_requirement(name + self.specifier)
        except ValueError:  # such as openssl's 1.1.1l
            return values.normalize_requirement(name)


def parse_spec(text: str) -> CondaSpec:
    """Parse a spec such as `ffmpeg=6`. A build is left out, since it belongs to one channel."""
    channel, _, rest = text.strip().rpartition("::")
    match = re.fullmatch(r"(\w[\w.-]*)\s*([\w\s<>=!~,|.*+]*)", rest, re.ASCII)
    if not match or not re.fullmatch(r"[\w./-]*", channel, re.ASCII):
        raise ValueError(f"{text[:80]!r} is not a conda package; write one such as ffmpeg=6")
    packed = re.sub(r"(?<=[<>=!~,|])\s+|\s+(?=[,|])", "", match[2].strip())
    versions = re.split(r"(?<=[\w*])=|\s", packed)[0]
    terms = []
    for operator, version in _TERM.findall(versions if "|" not in versions else ""):
        bare = version.rstrip(".*")
        is_series = operator == "=" or (bare != version and operator in ("", "==", "!="))
        if bare:
            if operator in ("", "="):
                operator = "=="
            suffix = ".*" if is_series else ""
            terms.append(operator + bare + suffix)
    return CondaSpec(match[1].lower(), ",".join(terms), channel.partition("/")[0])


def is_for_the_axes(name: str) -> bool:
    """Return True for a conda package whose place the image's own CUDA or tools take."""
    return bool(_CUDA.fullmatch(name) or _FOR_THE_AXES.fullmatch(name))


def read_environment(path: str, folder: Path) -> Listing:
    """Return what an environment file asks for. `lock` decides what of it comes from PyPI."""
    text = text_in(folder, path)
    try:
        root = parse_yaml(text).root
    except YamlSyntaxError as error:
        raise ValueError(f"{path}:{error.problem.line}: {error}") from None
    entries = root.get("dependencies") if isinstance(root, YamlMapping) else None
    if not isinstance(entries, YamlList):
        raise ValueError(f"{path} has no list of `dependencies`, as a conda environment has")
    found = []
    rows = text.split("\n")
    for number, entry in zip(entries.lines, entries, strict=True):
        pip = entry.get("pip") if isinstance(entry, YamlMapping) else None
        if isinstance(pip, YamlList):
            lines = []
            for at, item in zip(pip.lines, pip, strict=True):
                for _, line in logical_lines(str(item or "")):
                    lines.append((at, line))
            found.append(read_lines(path, lines, folder))
        elif isinstance(entry, str) and not _OTHER_SYSTEM.search(rows[number - 1]):
            try:
                check_encoding(entry)
                found.append(listing_of(parse_spec(entry)))
            except ValueError as error:
                raise ValueError(f"{path}:{number}: {error}") from None
    return joined(found)


def listing_of(spec: CondaSpec) -> Listing:
    """Return what one conda package asks for."""
    if spec.name == "python":
        return Listing(python=(spec.specifier,))
    if _CUDA.fullmatch(spec.name):
        return Listing(cuda=tuple(re.findall(r"^==(\d+\.\d+)", spec.specifier)))
    if is_for_the_axes(spec.name):
        return Listing()
    if spec.name in PYPI_NAMES:
        return Listing.of(spec.requirement)
    return Listing.steering(environment=[str(spec)])
