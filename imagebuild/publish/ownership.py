"""Tells whose image holds a tag: this matrix's, a neighbour's in its Git repository, or others'."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Final

from imagebuild.engine.ledger import matrix_of, recorded
from imagebuild.matrix.plan import Plan
from imagebuild.model.claims import PROJECT_LABEL
from imagebuild.model.errors import FailedError
from imagebuild.util.programs import capture

# The marks of a project, and what it means when one differs. Any may be unknown: a shallow clone
# has no first commit, and a plain folder has only a name.
_MARKS: Final = {
    "origin": "it came from a Git repository with another `origin`",
    "root": "it came from a Git repository with another first commit",
    "folder": "it came from another folder of its Git repository",
    "name": "its matrix has another `repository`",
}
_REMOTE: Final = re.compile(
    r"(?!file:)(?:(?P<scheme>[\w+]+)://(?P<authority>[^/]+)/|(?P<ssh_host>[^/:]+):)"
    r"(?P<path>.+?)(?:\.git)?/*"
)


@dataclass(frozen=True)
class Ownership:
    """Marks a matrix's images as its own, and recognizes those of others."""

    plan: Plan

    @cached_property
    def marks(self) -> dict[str, str]:
        """The matrix's identity, which is the same in every checkout."""
        marks = git_marks(self.plan.folder)
        if "/" not in self.plan.repository:  # a full name only says where the images go
            marks["name"] = _short_hash(self.plan.repository)
        marks["file"] = _short_hash(self.plan.file.name)
        return marks

    @property
    def label(self) -> str:
        """The value of the label that holds the marks."""
        return " ".join(f"{name}={mark}" for name, mark in self.marks.items())

    def require_own(self, tag: str, labels: Mapping[str, str], image_ids: Iterable[str]) -> None:
        """Raise FailedError if the image that holds a tag is another's.

        `image_ids` are the ids by which this machine's ledger may know the image.
        """
        reason = self._why_foreign(labels, _built_for(image_ids))
        if reason is None:
            return
        remedy = (
            f"Give this project a `repository` of its own in {self.plan.file.name}, such as"
            " ghcr.io/acme/NAME or a local NAME."
        )
        if self.neighbour_of(labels):
            remedy += " To share one, give it a `name`, which ends each of its ids."
        else:
            remedy += " If it is the same project, moved or renamed, add --take-over once."
        raise FailedError(f"{tag} is another project's image: {reason}.", remedy)

    def is_foreign(self, labels: Mapping[str, str]) -> bool:
        """Return True if these labels show an image to be another matrix's."""
        return self._why_foreign(labels, None) is not None

    def neighbour_of(self, labels: Mapping[str, str]) -> Path | None:
        """Return the other matrix of this Git repository whose image has these labels, if any.

        A matrix that has been moved or renamed is not one, since its old file is gone.
        """
        theirs = marks_in(labels)
        differing = differing_marks(self.marks, theirs)
        if {"origin", "root"} & differing or not {"folder", "file"} & differing:
            return None
        top = self.plan.folder
        candidates = [path.name for path in top.iterdir()]
        if "folder" in differing:
            top = Path(ask_git(top, "rev-parse", "--show-toplevel"))
            listed = ask_git(top, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
            candidates = []
            for name in listed.split("\0"):
                folder, slash, _ = name.rpartition("/")
                if _short_hash(folder + slash) == theirs["folder"]:
                    candidates.append(name)
        for name in candidates:
            if _short_hash(Path(name).name) == theirs.get("file") and (top / name).is_file():
                return Path(name)
        return None

    def _why_foreign(self, labels: Mapping[str, str], matrix: Path | None) -> str | None:
        """Say what shows an image to be another project's. `matrix` built it on this machine."""
        theirs = marks_in(labels)
        if matrix == self.plan.file.resolve():
            # Its history or name may change. But a runner puts many projects at one path.
            theirs = {name: mark for name, mark in theirs.items() if name == "origin"}
        elif neighbour := self.neighbour_of(labels):
            return f"it was built for {neighbour}"
        elif matrix:
            theirs = git_marks(matrix.parent) | theirs
        differing = differing_marks(self.marks, theirs)
        for name, reason in _MARKS.items():
            if name in differing:
                return reason
        both_in_git = "folder" in theirs and "folder" in self.marks
        if matrix and not both_in_git and matrix.parent != self.plan.file.resolve().parent:
            return f"it was built for {matrix}"
        return None


def marks_in(labels: Mapping[str, str]) -> dict[str, str]:
    """Return the marks that an image's labels hold."""
    return dict(re.findall(r"(\w+)=(\w+)", labels.get(PROJECT_LABEL, "")))


def differing_marks(one: Mapping[str, str], other: Mapping[str, str]) -> set[str]:
    """Return the names of the marks that both sides have, with different values."""
    return {name for name in one.keys() & other.keys() if one[name] != other[name]}


def git_marks(folder: Path) -> dict[str, str]:
    """Return what Git knows of the project in a folder, hashed to keep the label short."""
    roots = ask_git(folder, "rev-list", "--first-parent", "--max-parents=0", "HEAD", "--")
    if not roots:
        return {}
    marks = {"folder": ask_git(folder, "rev-parse", "--show-prefix")}
    if ask_git(folder, "rev-parse", "--is-shallow-repository") == "false":
        marks["root"] = roots
    if remote := _origin(folder):
        # The end of the address is what SSH and HTTPS share. Azure adds `_git` over HTTPS alone.
        parts = remote["path"].lower().replace("/_git/", "/").split("/")
        marks["origin"] = "/".join(parts[-2:])
    return {name: _short_hash(value) for name, value in marks.items()}


def source_address(folder: Path) -> str:
    """Return the web address of Git's `origin`, with no login. Empty if it has none."""
    remote = _origin(folder)
    if remote is None or "@" in remote["path"]:  # a password with a slash, or a remote helper
        return ""
    scheme = remote["scheme"]
    host = (remote["authority"] or remote["ssh_host"]).rpartition("@")[2]
    if scheme not in ("http", "https"):
        scheme = "https"
        host = host.partition(":")[0]  # the port is that of SSH
        if "." not in host:  # an alias in the user's SSH settings
            return ""
    path = re.split("[?#]", remote["path"])[0].strip("/").removesuffix(".git")
    return f"{scheme}://{host}/{path}"


def ask_git(folder: Path, *arguments: str) -> str:
    """Return what Git prints, or nothing if it fails or is not installed."""
    if not shutil.which("git") or not folder.is_dir():
        return ""
    done = capture(("git", "--no-optional-locks", *arguments), cwd=folder)
    return "" if done.returncode else done.stdout.removesuffix("\n")


def _origin(folder: Path) -> re.Match[str] | None:
    """Return the parts of the address of Git's `origin`. A local path has none."""
    return _REMOTE.fullmatch(ask_git(folder, "config", "remote.origin.url"))


def _built_for(image_ids: Iterable[str]) -> Path | None:
    for image_id in recorded().intersection(image_ids):
        return matrix_of(image_id)
    return None


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]
