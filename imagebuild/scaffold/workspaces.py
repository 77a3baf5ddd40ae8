"""Finds the members of the uv workspace whose root is a folder."""

from contextlib import suppress
from pathlib import Path

from packaging.utils import canonicalize_name

from imagebuild.projects.packages.tables import well_formed
from imagebuild.projects.packages.uv_project import find_workspace
from imagebuild.scaffold.repository import Repository


def members_of(folder: Path) -> list[str]:
    """Return the paths of the members that lie below a workspace's root."""
    root = folder.resolve()
    with suppress(ValueError), well_formed("pyproject.toml"):  # the reader of packages reports it
        workspace = find_workspace(root)
        if workspace and workspace.root == root:
            below = [each for each in workspace.members if root in each.parents]
            return sorted(each.relative_to(root).as_posix() for each in below)
    return []


def member_named(name: str, folder: Path) -> str | None:
    """Return the path of the member that has this name."""
    for path in members_of(folder):
        if Repository(folder / path).package_name == canonicalize_name(name):
            return path
    return None
