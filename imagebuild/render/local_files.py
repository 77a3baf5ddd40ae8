"""Finds the user's files for a build context, without those that an ignore file lists."""

import hashlib
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Self

from pathspec import PathSpec

from imagebuild.model.errors import InputError
from imagebuild.model.recipe import RENDERED, CopiedFile
from imagebuild.site.files import file_digest, read_text

_NEVER = (".git", ".imagebuild", ".venv", "__pycache__")
_MOST_SHOWN = 8
_ANY_FILE = "\N{REPLACEMENT CHARACTER}"  # a name that only a wildcard matches


@dataclass(frozen=True)
class IgnoreFile:
    """The patterns of a `.gitignore` or a `.dockerignore`, in Git's syntax."""

    path: Path
    patterns: tuple[str, ...]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read either kind. Docker's patterns all start at the file's folder."""
        lines = [line for line in read_text(path).split("\n") if line.strip() and line[0] != "#"]
        return cls(path, tuple(map(_anchored, lines) if path.name == ".dockerignore" else lines))

    def verdict(self, path: Path, is_folder: bool) -> bool | None:
        """Return whether a path is ignored, or None if no pattern matches it."""
        relative = path.relative_to(self.path.parent).as_posix() + "/" * is_folder
        for pattern in reversed(self.patterns):
            if _matcher(pattern, self.is_for_git)(relative):
                return not pattern.startswith("!")
        return None

    def sparing(self, folder: Path) -> Self:
        """Return the file without the patterns that would keep this whole folder out."""
        if self.path.parent.is_relative_to(folder):
            return self
        relative = f"{folder.relative_to(self.path.parent).as_posix()}/{_ANY_FILE}"
        kept = (p for p in self.patterns if p[0] == "!" or not _matcher(p, False)(relative))
        return type(self)(self.path, tuple(kept))

    @property
    def is_for_git(self) -> bool:
        """Whether an ignored folder is final. Docker lets a later `!` reach into it."""
        return self.path.name == ".gitignore"

    def for_docker(self, context: Path) -> Iterator[str]:
        """Yield the nearest patterns that Docker has, for a build context at this folder."""
        is_inside = self.path.is_relative_to(context)
        home = self.path.parent.relative_to(context).as_posix() if is_inside else "."
        for pattern in self.patterns:
            body = pattern.removeprefix("!").strip().rstrip("/")
            if is_inside or "/" not in body:
                place = posixpath.join(home, body.lstrip("/") if "/" in body else f"**/{body}")
                yield "!" * pattern.startswith("!") + place.removeprefix("./").replace("[!", "[^")


@dataclass(frozen=True)
class Selection:
    """The files under one of the matrix's paths."""

    files: dict[str, Path]  # by their path from there; a lone file has the empty one
    ignored: tuple[Path, ...] = ()
    rules: tuple[IgnoreFile, ...] = ()


@dataclass(frozen=True)
class LocalFiles:
    """The files beside a matrix. Each folder is read once, however many cells name it."""

    folder: Path
    own: Sequence[str] = ()  # the matrix and its lock, which are no part of a project
    _selections: dict[str, Selection] = field(default_factory=dict)

    def select(self, source: str) -> Selection:
        """Return what a path stands for. It is never ignored itself, since the matrix names it."""
        if source not in self._selections:
            root = path_inside(self.folder, source)
            found = self._in_folder(root) if root.is_dir() else Selection({"": root})
            if not found.files:
                raise InputError(f"The folder {source} is empty.", "Remove it from the matrix.")
            self._selections[source] = found
        return self._selections[source]

    def note_on(self, source: str) -> str:
        """Say what was left out of a folder, or nothing."""
        found = self.select(source)
        names = [f"{p.relative_to(self._top)}{'/' * p.is_dir()}" for p in found.ignored]
        more = f" and {len(names) - _MOST_SHOWN} more" * (len(names) > _MOST_SHOWN)
        listed = ", ".join(names[:_MOST_SHOWN]) + more
        return f"Left out, as {found.rules[0].path.name} says: {listed}" if names else ""

    def project(self, source: str) -> dict[str, CopiedFile]:
        """Return a project's files by their path from the matrix's folder. Links stay links."""
        named = {
            posixpath.normpath(f"{source}/{n}"): p for n, p in self.select(source).files.items()
        }
        return {name: copied(path) for name, path in named.items() if name not in self.own}

    def dockerignore(self, source: str, rendered: str) -> str:
        """Return an ignore file that leaves a plain build just the project and `rendered`."""
        found = self.select(source)
        lines = [] if source == "." else ["*", f"!{_literal(source)}"]
        lines += (line for rules in found.rules for line in rules.for_docker(self._top))
        # Git's rules have no exact translation, so the files on which they differ are named.
        as_docker = IgnoreFile(self._top / ".dockerignore", tuple(map(_anchored, lines)))
        reaches_in = any(line.startswith("!") for line in lines)
        for path in (*found.ignored, *found.files.values()):
            is_ignored, verdict = path in found.ignored, as_docker.verdict(path, False)
            is_open = is_ignored and reaches_in and found.rules[0].is_for_git and verdict is False
            if is_open or bool(verdict) != is_ignored:
                lines.append(
                    "!" * (not is_ignored) + _literal(path.relative_to(self._top).as_posix())
                )
        lines += [*(f"**/{name}" for name in _NEVER), *map(_literal, self.own)]
        return "".join(f"{line}\n" for line in (*lines, RENDERED, f"!{rendered.rstrip('/')}"))

    @property
    def _top(self) -> Path:
        return self.folder.resolve()

    def _in_folder(self, root: Path) -> Selection:
        rules = self._rules_above(root)
        above = [each for each in (root, *root.parents) if each.is_relative_to(self._top)][:-1]
        if _is_ignored(root / _ANY_FILE, False, rules) or any(
            _is_ignored(each, True, rules) for each in above
        ):
            rules = [each.sparing(root) for each in rules]
        found = self._walk(root, rules)
        return found if found.files or root == self._top else self._walk(root, None)

    def _rules_above(self, root: Path) -> list[IgnoreFile]:
        """Return the nearest `.dockerignore`, or else each `.gitignore` of the folders above."""
        for home in (root, self._top):
            if (home / ".dockerignore").is_file():
                return [IgnoreFile.read(home / ".dockerignore")]
        is_repository = (
            each for each in (self._top, *self._top.parents) if (each / ".git").exists()
        )
        top = next(is_repository, self._top)
        files = (each / ".gitignore" for each in reversed(root.parents) if each.is_relative_to(top))
        return [IgnoreFile.read(file) for file in files if file.is_file()]

    def _walk(self, root: Path, above: Sequence[IgnoreFile] | None) -> Selection:
        """Select a folder's files. With None for the rules above it, nothing is ignored."""
        is_for_git = above is not None and all(each.is_for_git for each in above)
        rules = list(above or ())
        files: dict[str, Path] = {}
        ignored: list[Path] = []
        reaches_in = not is_for_git and any(p[0] == "!" for each in rules for p in each.patterns)

        def visit(folder: Path) -> None:
            if is_for_git and (folder / ".gitignore").is_file():
                rules.append(IgnoreFile.read(folder / ".gitignore"))
            for path in sorted(folder.iterdir()):
                is_folder, before = (
                    path.is_dir() and not path.is_symlink(),
                    (len(files), len(ignored)),
                )
                if path.name in _NEVER or path == self._top / RENDERED:
                    continue
                is_ignored = _is_ignored(path, is_folder, rules)
                if is_folder and (reaches_in or not is_ignored):
                    visit(path)
                elif not is_ignored and (path.is_file() or path.is_symlink()):
                    files[path.relative_to(root).as_posix()] = path
                if is_ignored and len(files) == before[0]:
                    ignored[before[1] :] = [path]

        try:
            visit(root)
        except OSError as error:
            message = f"Cannot read {error.filename}: {error.strerror}."
            raise InputError(message, "List it in .dockerignore, or make it readable.") from error
        return Selection(dict(sorted(files.items())), tuple(ignored), tuple(rules))


def copied(path: Path) -> CopiedFile:
    """Describe a file or a link, without holding its contents."""
    if path.is_symlink():
        return CopiedFile(path, 0o777, hashlib.sha256(bytes(path.readlink())).hexdigest(), True)
    return CopiedFile(path, path.stat().st_mode & 0o755, file_digest(path))


def path_inside(folder: Path, source: str | Path) -> Path:
    """Return the real path, or raise InputError if it is missing or leads out of `folder`.

    A link must not carry one of the host's files into an image.
    """
    path = (folder / source).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise InputError(
            f"{source} leads out of the matrix's folder.", "Copy it into that folder instead."
        )
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{source} is not a file or a folder.", "Check its path in the matrix.")
    return path


def _is_ignored(path: Path, is_folder: bool, rules: Sequence[IgnoreFile]) -> bool:
    """Return what the nearest ignore file with a matching pattern says."""
    above = (each for each in reversed(rules) if each.path.parent in path.parents)
    return next((v for each in above if (v := each.verdict(path, is_folder)) is not None), False)


def _anchored(line: str) -> str:
    """Return a line of a `.dockerignore` in Git's syntax."""
    body = posixpath.normpath(line.strip().removeprefix("!").strip()).lstrip("/")
    body = re.sub(r"\*\*(?=[^/])", "**/*", body)  # Docker also reads `**.log`
    return f"{'!' * line.strip().startswith('!')}/{body}"


@cache
def _matcher(pattern: str, own_name_only: bool) -> Callable[[str], bool]:
    """Return a test of paths, in which a folder ends in a slash.

    Unless `own_name_only`, a folder's match counts for all that is in it.
    """
    body = pattern.removeprefix("!").rstrip()
    is_for_folders = own_name_only and body.endswith("/")
    try:
        spec = PathSpec.from_lines("gitignore", [body.rstrip("/") if is_for_folders else body])
    except ValueError:  # Git passes over a malformed pattern too
        return lambda _: False

    def matches_itself(path: str) -> bool:
        found = next(filter(None, (p.match_file(path.rstrip("/")) for p in spec.patterns)), None)
        is_of_parent = found and found.match[0].endswith("/") and not body.endswith("**")
        return bool(found) and not is_of_parent and (path.endswith("/") or not is_for_folders)

    return matches_itself if own_name_only else spec.match_file


def _literal(path: str) -> str:
    return re.sub(r"[*?\[\]\\]|^[!#]", r"\\\g<0>", path).replace("\n", "?")
