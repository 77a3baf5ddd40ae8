"""Reads the files in which a project lists its packages, as their own tools read them.

Nothing here runs a project's code or uses the network. Each reader raises ValueError.
"""

import posixpath
from collections.abc import Sequence
from pathlib import Path

from imagebuild.model.dependencies import DirectReference, ReferenceKind
from imagebuild.projects.packages.conda import read_environment
from imagebuild.projects.packages.listing import Listing
from imagebuild.projects.packages.pixi import manifest_of, read_pixi
from imagebuild.projects.packages.pyproject import read_lock, read_pyproject
from imagebuild.projects.packages.requirements import read_requirements
from imagebuild.projects.values import parse_local_path


def read_project_file(
    text: str, folder: Path, extras: Sequence[str] = (), groups: Sequence[str] = ()
) -> Listing:
    """Return what a file asks for. Its name tells its kind, and its path starts at `folder`."""
    path = parse_local_path(text, folder, "file")
    name = posixpath.basename(path).lower()
    if manifest := manifest_of(path, folder):
        return read_pixi(path, manifest, folder, extras, groups)
    if name in ("uv.lock", "poetry.lock") or (name.startswith("pylock.") and name[-5:] == ".toml"):
        return read_lock(path, folder, extras, groups)
    if name.endswith(".toml"):
        return read_pyproject(path, folder, extras, groups)
    if name in ("setup.py", "setup.cfg") and not groups:
        home = posixpath.dirname(path) or "."
        return Listing.of(DirectReference(ReferenceKind.FOLDER, home, extras=tuple(extras)))
    if extras or groups:
        raise ValueError(f"{path} has no extras or groups; those are in a pyproject.toml")
    if name.endswith((".yml", ".yaml")):
        return read_environment(path, folder)
    return read_requirements(path, folder)
