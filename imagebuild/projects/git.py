"""Asks Git about the files of a work tree."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from imagebuild.model.errors import InputError

# A hook sets these for its own repository, and a submodule is another one.
_OF_ONE_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def work_tree(folder: Path) -> Path | None:
    """Return the top of the work tree that holds a folder, or None outside a repository."""
    if not any(os.path.lexists(each / ".git") for each in (folder, *folder.parents)):
        return None
    done = _run(folder, "rev-parse", "--show-toplevel")
    if b"not a git repository (or any" in done.stderr:
        return None
    return Path(_output(folder, done).removesuffix("\n"))


def tracked_files(folder: Path) -> frozenset[str]:
    """Return the tracked paths under a folder. A submodule is one, and so is a deleted file."""
    return _list_files(folder, "--cached")


def untracked_files(folder: Path) -> frozenset[str]:
    """Return the other paths that `git add` would take. A nested repository is one."""
    return _list_files(folder, "--others", "--exclude-standard")


def exclude_files(top: Path) -> list[Path]:
    """Return the ignore files that are no part of a work tree, the weakest first."""
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    default = f"--default={settings}/git/ignore"
    of_user = _run(top, "config", "--type=path", default, "--get", "core.excludesFile")
    of_clone = _output(top, _run(top, "rev-parse", "--git-path", "info/exclude"))
    names = (os.fsdecode(of_user.stdout), of_clone)  # the first fails for a user with no home
    return [top / name.removesuffix("\n") for name in names]


def ignored_folders(folder: Path, names: Sequence[str]) -> frozenset[str]:
    """Return those of some folders under a folder that Git's patterns ignore."""
    if not names or work_tree(folder) is None:
        return frozenset()
    asked = os.fsencode("".join(f"./{name}\0" for name in names))
    done = _run(folder, "check-ignore", "--no-index", "-z", "--stdin", given=asked)
    return frozenset(name.removeprefix("./") for name in os.fsdecode(done.stdout).split("\0"))


def reachable_tags(folder: Path) -> list[str]:
    """Return the tags in the history of a folder's checkout, those of the oldest commits first."""
    if work_tree(folder) is None:
        return []
    # Only one of the first two is there, as the tag is a plain or an annotated one.
    fields = "%(committerdate:unix)%(*committerdate:unix) %(refname:strip=2)"
    order = ("--sort=version:refname", "--sort=creatordate")
    done = _run(folder, "for-each-ref", "--merged=HEAD", *order, f"--format={fields}", "refs/tags")
    dates = {}
    for line in done.stdout.decode(errors="replace").splitlines():  # none before a first commit
        seconds, _, tag = line.partition(" ")
        dates[tag] = int(seconds or 0)
    return sorted(dates, key=dates.__getitem__)


def _list_files(folder: Path, *options: str) -> frozenset[str]:
    listed = _output(folder, _run(folder, "ls-files", "-z", *options))
    return frozenset(path.removesuffix("/") for path in listed.split("\0") if path)


def _run(folder: Path, *arguments: str, given: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    environment = {**os.environ, "LC_ALL": "C"}
    for name in _OF_ONE_REPOSITORY:
        environment.pop(name, None)
    command = ["git", "-C", str(folder), "-c", "core.fsmonitor=", *arguments]
    try:
        return subprocess.run(command, input=given, capture_output=True, env=environment)
    except FileNotFoundError:
        raise InputError(
            f"{folder} is in a Git repository, and only Git can say which of its files to publish.",
            "Install git, or build from a copy that has no .git.",
        ) from None


def _output(folder: Path, done: subprocess.CompletedProcess[bytes]) -> str:
    if done.returncode == 0:
        return os.fsdecode(done.stdout)
    lines = done.stderr.decode(errors="replace").strip().split("\n")
    remedy = "Mend the repository until `git status` works there."
    if "safe.directory" in lines[-1]:
        remedy = f"If you trust its owner, run: {lines[-1].strip()}"
    reason = lines[0].removeprefix("fatal: ")
    raise InputError(f"Git cannot say which files of {folder} to publish: {reason}", remedy)
