"""Asks uv which workspace a project is in, and what its lock installs.

uv works offline, on copies in a scratch folder. So it writes nothing in the project, sees none of
the host's settings, and gets UTF-8 however the files were saved.
"""

import glob
import os
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imagebuild.projects.packages.listing import text_in
from imagebuild.projects.packages.tables import Table, read_toml, table_at
from imagebuild.util.files import scratch_folder
from imagebuild.util.programs import run_program

# Some indexes state no hashes. uv would download their files to export them, unless given one.
NO_HASH = "0" * 64
_PROJECT_FILE = "pyproject.toml"


@dataclass(frozen=True)
class Workspace:
    """The absolute folders of a uv workspace."""

    root: Path
    members: tuple[Path, ...]


def find_workspace(home: Path) -> Workspace | None:
    """Return the workspace of the project in a folder, or None. Raises ValueError."""
    home = home.resolve()
    files = set(_workspace_files(home))
    if not files:
        return None
    files.update(each / _PROJECT_FILE for each in (home, *home.parents))
    with scratch_folder() as scratch:
        scratch = scratch.resolve()
        for file in files:
            with suppress(ValueError):
                text = text_in(file.parent, file.name)
                _copy_of(file.parent, scratch).mkdir(parents=True, exist_ok=True)
                _copy_of(file, scratch).write_text(text, encoding="utf-8")
        root = _ask(["workspace", "dir"], home, scratch)
        members = _ask(["workspace", "list", "--paths"], home, scratch)
    return Workspace(_as_path(root), tuple(map(_as_path, members.splitlines())))


def export_lock(
    lock: dict[str, Any], root: Path, name: str, extras: Sequence[str], groups: Sequence[str]
) -> Table:
    """Return what a `uv.lock` in `root` installs for one project, as a `pylock.toml`."""
    import tomli_w

    for package in lock.get("package", ()):
        for file in (*package.get("wheels", ()), package.get("sdist", {})):
            if not file.get("hash", "").startswith("sha256:"):
                file["hash"] = f"sha256:{NO_HASH}"
    project: dict[str, Any] = {"tool": {"uv": {"workspace": {}}}}
    if name:
        project["project"] = {"name": name, "version": "0"}
    else:
        project["dependency-groups"] = {group: [] for group in groups}
    arguments = ["export", "--frozen", "--format=pylock.toml", "--no-emit-project"]
    arguments += ["--no-default-groups", *(f"--group={group}" for group in groups)]
    arguments += [f"--extra={extra}" for extra in extras]
    with scratch_folder() as scratch:
        scratch = scratch.resolve()
        copy = _copy_of(root, scratch)
        copy.mkdir(parents=True, exist_ok=True)
        (copy / "uv.lock").write_text(tomli_w.dumps(lock), encoding="utf-8")
        (copy / _PROJECT_FILE).write_text(tomli_w.dumps(project), encoding="utf-8")
        return tomllib.loads(_ask(arguments, root, scratch))


def _workspace_files(home: Path) -> Iterator[Path]:
    """Yield the files of each workspace that is declared in a folder or above it."""
    for root in (home, *home.parents):
        try:
            if "workspace" not in text_in(root, _PROJECT_FILE):
                continue
        except ValueError:  # most folders have no such file
            continue
        path = os.path.relpath(root / _PROJECT_FILE, home)
        settings = table_at(read_toml(path, home), "tool.uv")
        if "workspace" in settings:
            yield root / _PROJECT_FILE
            for pattern in settings["workspace"].get("members", ()):
                pattern = f"{pattern}/{_PROJECT_FILE}"
                for name in glob.glob(pattern, root_dir=root, recursive=True):  # noqa: PTH207
                    yield _as_path(root / name)


def _ask(arguments: Sequence[str], folder: Path, scratch: Path) -> str:
    """Run uv in the copy of a folder, and return what it prints, with the real paths."""
    from uv import find_uv_bin

    options = ["--offline", "--no-config", "--no-python-downloads", "--color=never"]
    options.append(f"--cache-dir={scratch / '.uv'}")
    command = [find_uv_bin(), *arguments, *options]
    result = run_program(command, {"UV_NO_WRAP": "1"}, folder=_copy_of(folder, scratch))
    if result.returncode:
        said = result.stderr.replace(str(scratch), "").rpartition("error: ")[2]
        raise ValueError(f"uv says: {' '.join(said.split())}")
    return result.stdout.replace(scratch.as_uri(), "file://").replace(str(scratch), "").strip()


def _copy_of(path: Path, scratch: Path) -> Path:
    return scratch / path.relative_to(path.anchor)


def _as_path(text: str | Path) -> Path:
    return Path(os.path.normpath(text or "/"))
