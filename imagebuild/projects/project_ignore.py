"""Writes the `Dockerfile.dockerignore` that gives a plain `docker build` our choice of files.

Patterns do most of it, so that a new file seldom changes it. Git's have no exact translation, so
they are made stricter, and the paths on which the result differs are named.
"""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from imagebuild.model.recipe import RENDERED
from imagebuild.projects.credentials import FILE_PATTERNS
from imagebuild.projects.dockerignore import DockerIgnore, literal
from imagebuild.projects.git_view import GitFiles
from imagebuild.projects.gitignore import GitIgnore
from imagebuild.projects.selection import NEVER, Reason, Selection, files_under

_BY_NAME = "# Left out by name:"


def project_patterns(root: Path, found: Selection, git: GitFiles) -> list[str]:
    """Return the lines that are the same in every clone of a project."""
    lines = []
    if root != git.top:
        lines += ["*", f"!{literal(str(root.relative_to(git.top)))}"]
    for home, rules in found.docker_rules.items():
        start = "" if home == git.top else f"{literal(str(home.relative_to(git.top)))}/"
        for pattern in rules.patterns:
            mark = "!" if pattern.is_exception else ""
            lines.append(f"{mark}{start}{pattern.glob}")
    above = GitIgnore()
    for file in git.ignore_files_above(root):
        above = above.with_file(file)
    lines += above.docker_patterns(git.top)
    for file in found.gitignores:
        lines += GitIgnore().with_file(file).docker_patterns(git.top)
    lines = [*lines, *FILE_PATTERNS]
    stricter = DockerIgnore.of(lines)
    for path in found.files.values():
        name = str(path.relative_to(git.top))
        if stricter.ignores(name):
            lines.append(f"!{literal(name)}")
    return lines


def names_to_leave_out(patterns: Sequence[str], found: Selection, top: Path) -> set[str]:
    """Return lines for what the patterns miss, such as a file in `.git/info/exclude`."""
    kept = {f"!{literal(str(path.relative_to(top)))}" for path in found.files.values()}
    rules = DockerIgnore.of(line for line in patterns if line not in kept)
    lines = set()
    for path, reason in found.left_out.items():
        if reason is not Reason.OUTPUT and any(files_under(path, rules, top)):
            name = literal(str(path.relative_to(top)))
            lines.add(f"{name}/**" if path.is_dir() and not path.is_symlink() else name)
    return lines


def previously_ignored_names(earlier: str, found: Selection, top: Path) -> set[str]:
    """Return the names that another clone left out, unless they are of the project here.

    They stay, so that the file is current in every clone.
    """
    lines = set(earlier.partition(f"{_BY_NAME}\n")[2].partition("\n\n")[0].split("\n"))
    for path in found.files.values():
        name = PurePosixPath(path.relative_to(top))
        lines.discard(literal(str(name)))
        lines.difference_update(f"{literal(str(folder))}/**" for folder in name.parents)
    return lines - {""}


def ignore_file(patterns: Sequence[str], names: set[str], own: Sequence[str], home: str) -> str:
    """Return the whole file. `own` are the matrix and its lock, and `home` is its own folder."""
    lines = [*patterns]
    if names:
        lines += [_BY_NAME, *sorted(names), ""]
    for name in NEVER:
        lines += [f"**/{name}", f"**/{name}/**"]
    lines += [*map(literal, own), RENDERED, f"{RENDERED}/**", f"!{home}**"]
    return "".join(f"{line}\n" for line in lines)
