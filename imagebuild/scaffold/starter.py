"""Writes a first matrix, and the account of how it was chosen."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import Self

from imagebuild.model.progress import Reporter
from imagebuild.model.stack import NO_FRAMEWORK
from imagebuild.projects.packages.listing import without_login
from imagebuild.scaffold.axes import Axes
from imagebuild.scaffold.package_files import Chosen, PackageFile
from imagebuild.scaffold.service import Service

_MOST_NAMED = 12
_LONGEST_LINE = 110
_Value = str | bool | Sequence[str] | Mapping[str, "_Value"]


@dataclass(frozen=True)
class ProjectEntry:
    """The `project` key."""

    path: str = "."
    install: bool | None = None
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Draft:
    """A first matrix, and what of the project is not in it."""

    axes: Axes
    packages: Chosen
    project: ProjectEntry | None = None
    apt: tuple[str, ...] = ()
    service: Service = field(default_factory=Service)
    dockerfile: str = ""
    added: Mapping[str, str] = field(default_factory=dict)  # why, for each of these
    left_out: Mapping[str, str] = field(default_factory=dict)
    unread: Mapping[str, str] = field(default_factory=dict)
    other_extras: tuple[str, ...] = ()

    def seen_from_above(self, home: str) -> Self:
        """Return the draft of a folder's project, for a matrix that is `home` away from it."""
        entries = [replace(f, path=posixpath.join(home, f.path)) for f in self.packages.files]
        pip = [re.sub(r"^\./", f"./{home}/", line) for line in self.packages.pip]
        project = replace(self.project or ProjectEntry(), path=home)
        return replace(self, packages=Chosen(tuple(entries), tuple(pip)), project=project)


def starter_text() -> str:
    """Return the matrix for an empty folder."""
    return (files("imagebuild.scaffold") / "starter.yaml").read_text()


def matrix_text(draft: Draft, repository: str) -> str:
    """Return a matrix of one cell, with the reason for each axis in a comment."""
    cell = draft.axes.cell
    release = cell.framework
    if cell.framework != NO_FRAMEWORK:
        release += f"=={cell.version}"
    lines = [
        "# Each combination of the values under `matrix` is one image.",
        "# `imagebuild plan` shows which can work, and `imagebuild build` builds them.",
        "version: 1",
        f"repository: {repository}  # where images are tagged and pushed, such as ghcr.io/acme/ml",
        "",
        "matrix:",
    ]
    for axis, value in {"framework": release, "cuda": cell.cuda, "python": cell.python}.items():
        lines += [f"  # {_plain(draft.axes.reasons[axis])}", f"  {axis}: [{value}]"]
    if targets := {key: value for key, value in vars(cell.targets).items() if value}:
        lines += ["", "targets:", *(f"  {key}: {_flow(value)}" for key, value in targets.items())]
    if packages := list(_package_lines(draft)):
        lines += ["", "packages:", *packages]
    if draft.project:
        lines += ["", "# The code goes in /app, without what .dockerignore or .gitignore lists."]
        given = {k: v for k, v in vars(draft.project).items() if v not in (None, {})}
        lines += [f"project: {_flow(given if len(given) > 1 else draft.project.path)}"]
    if service := list(_service_lines(draft.service)):
        lines += ["", f"# From {_plain(draft.dockerfile)}.", *service]
    return "".join(f"{line}\n" for line in lines)


def report(draft: Draft, reporter: Reporter) -> None:
    """Say what was read, why each axis has its value, and what was not read."""
    axes = draft.axes
    cell = axes.cell
    for name in filter(None, (*draft.packages.files, draft.dockerfile)):
        reporter.message(f"Reading {name}")
    for reason, titles in _by_reason(draft.added).items():
        reporter.message(f"Adding {titles}: {reason}.")
    release = f"{cell.framework} {cell.version}".strip()
    reporter.message(f"Framework: {release}. {axes.reasons['framework']}")
    reporter.message(f"CUDA: {cell.cuda}. {axes.reasons['cuda']}")
    reporter.message(f"Python: {cell.python}. {axes.reasons['python']}")
    if axes.cutoff:
        reporter.message(f"Packages as of {axes.cutoff.date}. {axes.cutoff.reason}")
    for reason, titles in _by_reason(draft.left_out).items():
        reporter.message(f"Left out ({reason}): {titles}")
    if draft.other_extras:
        reporter.message(f"Extras not taken: {', '.join(draft.other_extras)}")
    for reason, titles in _by_reason(draft.unread).items():
        reporter.message(f"Not read ({reason}): {titles}")
    if draft.service.unread:
        lines = [f"These lines of {draft.dockerfile} are not carried over, or only in part:"]
        for number, text in sorted(draft.service.unread.items()):
            shown = _plain(" ".join(map(without_login, text.split())))
            if len(shown) > _LONGEST_LINE:
                shown = f"{shown[:_LONGEST_LINE]}..."
            lines.append(f"  {number}: {shown}")
        lines.append(
            "If the program needs one, add it to the matrix under `steps`, `files` or `env`."
        )
        reporter.warning("\n".join(lines))


def _package_lines(draft: Draft) -> Iterator[str]:
    entries = list(map(_entry, draft.packages.files))
    if len(entries) == 1:
        yield f"  requirements: {entries[0]}"
    elif entries:
        yield "  requirements:"
        yield from (f"    - {entry}" for entry in entries)
    if draft.packages.pip:
        yield f"  pip: {_flow(draft.packages.pip)}"
    if draft.apt:
        yield f"  apt: {_flow(draft.apt)}"
    if cutoff := draft.axes.cutoff:
        yield f"  # {cutoff.reason}"
        yield f"  exclude_newer: {cutoff.date}"


def _entry(file: PackageFile) -> str:
    if file.extras or file.groups:
        return _flow({key: value for key, value in vars(file).items() if value})
    return _flow(file.path)


def _service_lines(service: Service) -> Iterator[str]:
    if service.env:
        yield "env:"
        yield from (f"  {name}: {_flow(value)}" for name, value in service.env.items())
    for key in ("working_dir", "command", "ports", "healthcheck"):
        if value := getattr(service, key):
            yield f"{key}: {_flow(value)}"


def _by_reason(reasons: Mapping[str, str]) -> dict[str, str]:
    """Return the names that have each reason, as one text."""
    names: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names.setdefault(reason, []).append(name)
    texts = {}
    for reason, own in names.items():
        texts[reason] = ", ".join(own[:_MOST_NAMED])
        if len(own) > _MOST_NAMED:
            texts[reason] += f" and {len(own) - _MOST_NAMED} more"
    return texts


def _plain(text: str) -> str:
    """Return a project's text as one line that is safe in a comment and on a terminal."""
    return "".join(each if each.isprintable() else " " for each in text)


def _flow(value: _Value) -> str:
    """Return a value as one line of YAML, in quotes only where they are needed."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_flow(each)}" for key, each in value.items()) + "}"
    if not isinstance(value, str):
        return f"[{', '.join(map(_flow, value))}]"
    if re.fullmatch(r"[\w./][\w./=-]*", value) and value.lower() != "null":
        return value
    return json.dumps(value, ensure_ascii=not value.isprintable())
