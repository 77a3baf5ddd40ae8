"""Finds the file in which a project lists its packages, and writes a first matrix for it."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from imagebuild.frameworks import find_framework
from imagebuild.model.cell import Cell
from imagebuild.model.defaults import DEFAULT_REPOSITORY
from imagebuild.model.stack import NO_FRAMEWORK
from imagebuild.projects.packages import read_project_file
from imagebuild.projects.packages.listing import Listing, index_name
from imagebuild.projects.packages.pyproject import extras_of
from imagebuild.util.files import read_text

# The most exact come first.
_USUAL_FILES = (
    *("uv.lock", "poetry.lock", "pylock.toml", "pyproject.toml", "requirements.txt"),
    *("environment.y*ml", "requirements/requirements.txt", "requirements*.txt", "requirements.in"),
    *("requirements/*.txt", "env*.y*ml", "conda*.y*ml", "pylock.*.toml", "setup.py", "setup.cfg"),
)
_FOR_OTHER_USES = re.compile(r"[-_/.](dev|tests?|docs?|lint|cpu|mac\w*|win\w*|rocm|amd|[xnt]pu)\b")
WHY_DATED = "The pins are old, and later releases of the other packages may not work with them."
_GPU_EXTRA = re.compile(r"gpu|nvidia|cuda|cu(da)?-?1\d+")


@dataclass(frozen=True)
class Wanted:
    """What a first matrix is for: a project's file with its extras, or packages by name."""

    listing: Listing
    file: str = ""
    extras: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    is_project: bool = False  # its code goes in the image too


def find_project(folder: Path, warn: Callable[[str], None]) -> Wanted | None:
    """Return what the project in a folder asks for, or None if no file there lists packages."""
    for path in _candidates(folder):
        try:
            wanted = read_wanted(path, folder, is_project=True)
        except ValueError as error:
            if "no [project] table" not in str(error):
                warn(f"{path} is passed over: {error}.")
            continue
        steering = wanted.listing.dependencies
        if wanted.listing.requirements or steering.references or steering.environment:
            return wanted
    return None


def read_wanted(path: str, folder: Path, *, is_project: bool = False) -> Wanted:
    """Read a project's file, with the extra that is meant for a GPU. Raises ValueError."""
    listing = read_project_file(path, folder)
    extras = list[str]()
    pyproject = Path(path).with_name("pyproject.toml")
    if Path(path).name in ("pyproject.toml", "uv.lock", "poetry.lock"):
        names = extras_of(pyproject.as_posix(), folder)
        # CUDA 12 serves more drivers and more packages than any other.
        for_gpu = sorted(filter(_GPU_EXTRA.fullmatch, names), key=lambda n: ("12" in n, n))
        if extras := for_gpu[-1:] or [name for name in names if find_framework(name)][:1]:
            listing = read_project_file(path, folder, extras)
    if is_project and (folder / ".python-version").is_file():
        found = re.findall(r"(?m)^[^#\d]*(3\.\d+)", read_text(folder / ".python-version"))
        listing += Listing(python=tuple(f"=={python}.*" for python in found[:1]))
    return Wanted(listing, path, tuple(extras), is_project=is_project)


def starter_text() -> str:
    """Return the matrix for an empty folder."""
    return (files("imagebuild.scaffold") / "starter.yaml").read_text()


def matrix_text(
    wanted: Wanted, cell: Cell, reasons: Mapping[str, str], date: str, folder: Path
) -> str:
    """Return a matrix of one cell, with the reason for each axis in a comment."""
    release = cell.framework
    if cell.framework != NO_FRAMEWORK:
        release += f"=={cell.version}"
    axes = {"framework": release, "cuda": cell.cuda, "python": cell.python}
    name = index_name(folder.name)[:60].strip("-") if wanted.is_project else DEFAULT_REPOSITORY
    lines = [
        "# Each combination of the values under `matrix` is one image.",
        "# `imagebuild plan` shows which can work, and `imagebuild build` builds them.",
        "version: 1",
        f"repository: {name}  # where images are tagged and pushed, such as ghcr.io/acme/ml",
        "",
        "matrix:",
        *(f"  # {reasons[axis]}\n  {axis}: [{value}]" for axis, value in axes.items()),
    ]
    if targets := {key: value for key, value in vars(cell.targets).items() if value}:
        lines += ["", "targets:", *(f"  {key}: {_flow(value)}" for key, value in targets.items())]
    if wanted.file or wanted.packages:
        lines += ["", "packages:"]
    if wanted.extras:
        lines += [f"  requirements: {{path: {_flow(wanted.file)}, extras: {_flow(wanted.extras)}}}"]
    elif wanted.file:
        lines += [f"  requirements: {_flow(wanted.file)}"]
    if wanted.packages:
        lines += [f"  pip: {_flow(wanted.packages)}"]
    if date:
        lines += [f"  # {WHY_DATED}", f"  exclude_newer: {date}"]
    if wanted.is_project:
        lines += ["", "# The code goes in /app, without what .dockerignore or .gitignore lists."]
        lines += ["project: ."]
    return "".join(f"{line}\n" for line in lines)


def _candidates(folder: Path) -> Iterator[str]:
    found = []
    for pattern in _USUAL_FILES:
        found += sorted(folder.glob(pattern))
    names = dict.fromkeys(path.relative_to(folder).as_posix() for path in found if path.is_file())
    return (name for name in names if not _FOR_OTHER_USES.search(name))


def _flow(value: str | tuple[str, ...]) -> str:
    """Return a text or a list as YAML, in quotes only where they are needed."""
    if not isinstance(value, str):
        return f"[{', '.join(map(_flow, value))}]"
    if re.fullmatch(r"\w[\w./=-]*", value):
        return value
    return json.dumps(value, ensure_ascii=False)
