"""Where an image comes from: its project and its commit. A project's tags are its own."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Final

from imagebuild.engine.ledger import matrix_of, recorded
from imagebuild.matrix.plan import Plan
from imagebuild.model.claims import PROJECT_LABEL
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.recipe import CopiedFile, Recipe
from imagebuild.oci.tars import MTIME
from imagebuild.render.recipes import OCI
from imagebuild.util.programs import capture

# The marks of a project, and what it means when one differs. Any may be unknown: a shallow clone
# has no first commit, and a plain folder has only a name.
_MARKS: Final = {
    "origin": "it came from a Git repository with another `origin`",
    "root": "it came from a Git repository with another first commit",
    "folder": "it came from another folder of its Git repository",
    "name": "its matrix has another `repository`",
}
_REMOTE: Final = re.compile(r"(?!file:)(?:[\w+]+://[^/]+/|[^/:]+:)(?P<path>.+?)(?:\.git)?/*")


@dataclass(frozen=True)
class Provenance:
    """Labels a matrix's images with their origin, and tells them from other projects' images."""

    plan: Plan
    take_over: bool = False  # other projects' tags may be replaced

    @cached_property
    def marks(self) -> dict[str, str]:
        """The project's identity, which is the same in every checkout."""
        marks = git_marks(self.plan.folder)
        if "/" not in self.plan.repository:  # a full name only says where the images go
            marks["name"] = _short_hash(self.plan.repository)
        return marks

    @cached_property
    def created(self) -> str:
        """The images' time: SOURCE_DATE_EPOCH, the commit's, or else that of their files."""
        given = os.environ.get("SOURCE_DATE_EPOCH", "").strip()
        committed = ("log", "-1", "--no-show-signature", "--format=%ct", "HEAD", "--")
        seconds = given or _git(self.plan.folder, *committed) or MTIME
        try:
            return datetime.fromtimestamp(int(seconds), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        except (ValueError, OverflowError, OSError) as error:
            raise InputError(
                f"SOURCE_DATE_EPOCH holds {given[:40]!r}, which is not a time.",
                "Give the seconds since 1970, as `date +%s` prints them.",
            ) from error

    def labels(self, recipe: Recipe) -> dict[str, str]:
        """Return the labels that depend on the run, which no Dockerfile can hold."""
        standard = {
            "created": self.created,
            "revision": self._revision(recipe),
            "source": _ci_project_address(),
        }
        labels = {OCI + name: value for name, value in standard.items() if value}
        # Set even if empty, so that a base's label is not inherited.
        labels[PROJECT_LABEL] = " ".join(f"{name}={mark}" for name, mark in self.marks.items())
        return labels

    def require_own(self, tag: str, labels: Mapping[str, str], image_ids: Iterable[str]) -> None:
        """Raise FailedError if the image that holds a tag is another project's.

        `image_ids` are the ids by which this machine's ledger may know the image.
        """
        if self.take_over:
            return
        if reason := self._why_foreign(labels, _built_for(image_ids)):
            raise FailedError(
                f"{tag} is another project's image: {reason}.",
                f"Give this project a `repository` of its own in {self.plan.file.name}, such as"
                " ghcr.io/acme/NAME or a local NAME. If it is the same project, moved or renamed,"
                " add --take-over once.",
            )

    def _why_foreign(self, labels: Mapping[str, str], matrix: Path | None) -> str | None:
        """Say what shows an image to be another project's. `matrix` built it on this machine."""
        theirs = dict(re.findall(r"(\w+)=(\w+)", labels.get(PROJECT_LABEL, "")))
        if matrix == self.plan.file.resolve():
            # Its history or name may change. But a runner puts many projects at one path.
            theirs = {name: mark for name, mark in theirs.items() if name == "origin"}
        elif matrix:
            theirs = git_marks(matrix.parent) | theirs
        for name, reason in _MARKS.items():
            if name in theirs and name in self.marks and theirs[name] != self.marks[name]:
                return reason
        both_in_git = "folder" in theirs and "folder" in self.marks
        if matrix and not both_in_git and matrix.parent != self.plan.file.resolve().parent:
            return f"it was built for {matrix}"
        return None

    def _revision(self, recipe: Recipe) -> str:
        """Return the commit, with `-dirty` if the image may hold something that it does not."""
        folder = self.plan.folder
        commit = _git(folder, "rev-parse", "--verify", "--quiet", "HEAD")
        if not commit:
            return ""
        if _git(folder, "status", "--porcelain", "--untracked-files=no"):
            return f"{commit}-dirty"
        # An untracked file counts only if it is used, since a job's own outputs are untracked too.
        used = {self.plan.file.absolute()}
        for file in (*recipe.context.values(), *recipe.project.values()):
            if isinstance(file, CopiedFile):
                used.update((file.path.absolute(), *file.path.absolute().parents))
        untracked = _git(folder, "ls-files", "-z", "--others", "--exclude-standard").split("\0")
        if any(folder / name in used for name in untracked if name):
            return f"{commit}-dirty"
        return commit


def git_marks(folder: Path) -> dict[str, str]:
    """Return what Git knows of the project in a folder, hashed so that it tells no names."""
    roots = _git(folder, "rev-list", "--first-parent", "--max-parents=0", "HEAD", "--")
    if not roots:
        return {}
    marks = {"folder": _git(folder, "rev-parse", "--show-prefix")}
    if _git(folder, "rev-parse", "--is-shallow-repository") == "false":
        marks["root"] = roots
    if origin := _owner_and_name(_git(folder, "config", "remote.origin.url")):
        marks["origin"] = origin
    return {name: _short_hash(value) for name, value in marks.items()}


def _owner_and_name(address: str) -> str | None:
    """Return the end of a remote's address, which SSH and HTTPS share. A local path has none."""
    match = _REMOTE.fullmatch(address)
    if match is None:
        return None
    parts = match["path"].lower().replace("/_git/", "/").split("/")  # Azure's, over HTTPS alone
    return "/".join(parts[-2:])


def _built_for(image_ids: Iterable[str]) -> Path | None:
    for image_id in recorded().intersection(image_ids):
        return matrix_of(image_id)
    return None


def _ci_project_address() -> str:
    """Return the project's address as a CI service gives it. A remote's may hold a login."""
    server, repository = os.environ.get("GITHUB_SERVER_URL"), os.environ.get("GITHUB_REPOSITORY")
    if server and repository:
        return f"{server}/{repository}"
    return os.environ.get("CI_PROJECT_URL", "")


def _git(folder: Path, *arguments: str) -> str:
    """Return what Git prints, or nothing if it fails or is not installed."""
    if not shutil.which("git"):
        return ""
    done = capture(("git", "--no-optional-locks", *arguments), cwd=folder)
    return "" if done.returncode else done.stdout.removesuffix("\n")


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
