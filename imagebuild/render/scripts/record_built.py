"""Runs a project's build, and has the image's Python remember which modules that made.

It runs in the image, on Python 3.7 and later. Its arguments are the build's command.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

FINDER = "_imagebuild_built"


def endings_of_paths(top: Path) -> set[tuple[str, ...]]:
    """Return every ending of each path under a folder, since a package may start at any depth."""
    endings: set[tuple[str, ...]] = set()
    for folder, _, names in os.walk(top):
        for name in ["", *names]:
            parts = Path(folder, name).parts
            endings.update(parts[start:] for start in range(len(parts)))
    return endings


def built_modules(site_packages: Path, sources: set[tuple[str, ...]]) -> list[str]:
    """Return the installed submodules and subpackages that were not among the sources."""
    modules = set()
    for file in site_packages.rglob("*"):
        parts = file.relative_to(site_packages).parts
        if file.suffix not in (".py", ".so"):
            continue
        for depth in range(2, len(parts) + 1):
            names = [part.partition(".")[0] for part in parts[:depth]]
            if parts[:depth] not in sources and all(map(str.isidentifier, names)):
                modules.add(".".join(names))
    return sorted({module.replace(".__init__", "") for module in modules})


def main() -> int:
    """Run the build, and record the modules that it made. Return its status."""
    sources = endings_of_paths(Path("/source"))
    status = subprocess.call(sys.argv[1:])
    if status:
        return status
    site_packages = Path("/layer" + sysconfig.get_path("platlib"))
    modules = built_modules(site_packages, sources)
    if modules:
        name = next(site_packages.glob("*.dist-info")).name.partition("-")[0]
        shutil.copyfile(Path(__file__).with_name("find_built.py"), site_packages / f"{FINDER}.py")
        line = f"import {FINDER}; {FINDER}.add({modules!a})\n"
        (site_packages / f"{FINDER}_{name}.pth").write_text(line)
    return 0


if __name__ == "__main__":
    sys.exit(main())
