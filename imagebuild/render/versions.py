"""Decides which packages take their version from Git, and which tags their builds get.

A build gets no history, only a stand-in repository with these tags. So it gives the version of the
last tag, and a commit that changes none of its files does not compile it again.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final

from imagebuild.model.locked import LockedSource
from imagebuild.projects import git

_BUILD_FILES: Final = ("pyproject.toml", "setup.py", "setup.cfg")
# How the names of such tools go, and a call of Git itself. A false match only costs installing it.
_ASKS_GIT: Final = re.compile(
    r"""[-_"']scm\b|[-_]vcs\b|versioneer|versioning|dunamai|\bpbr\b|["']git["' ]""", re.IGNORECASE
)
_MOST_TAGS: Final = 20


def git_tags_for(source: LockedSource, folder: Path) -> tuple[str, ...] | None:
    """Return the tags for a package's build, the oldest first, or None if it does not ask Git."""
    package = source.package
    if source.archive:  # it states its version
        return None
    tools = [wheel.name for wheel in source.build_wheels] + list(source.sees or ())
    if not package.path:
        if not _ASKS_GIT.search(" ".join(tools)):
            return None
        is_tag = re.fullmatch(r"[\w/-]*\d+(\.\w+)+", package.revision, re.ASCII)
        return (package.revision,) if is_tag else ()
    home = (folder / package.path / package.subdirectory).resolve()
    if not any(_asks_git(home / name) for name in _BUILD_FILES):
        return None
    return newest_of_each_series(git.reachable_tags(home))


def newest_of_each_series(tags: Iterable[str]) -> tuple[str, ...]:
    """Return the last of the tags that differ only in numbers, such as v1.2.0 and v1.10.3."""
    newest: dict[str, str] = {}
    for tag in tags:
        series = re.sub(r"\d+", "0", tag)
        newest.pop(series, None)
        newest[series] = tag
    return tuple(newest.values())[-_MOST_TAGS:]


def _asks_git(file: Path) -> bool:
    with suppress(OSError):
        return bool(_ASKS_GIT.search(file.read_text("utf-8", errors="replace")))
    return False
