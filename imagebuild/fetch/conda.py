"""Packages from conda-forge: Python, nvcc, and the tools that a host may lack."""

import json
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from imagebuild.fetch.downloads import fetch_file
from imagebuild.fetch.names import served_file
from imagebuild.model.errors import FailedError, NetworkError
from imagebuild.model.locked import LockedFile
from imagebuild.model.origins import CONDA_FORGE
from imagebuild.model.stack import Platform
from imagebuild.site.network import child_environment, hide_mirror_paths
from imagebuild.site.settings import Site
from imagebuild.util.files import cache_folder, scratch_folder
from imagebuild.util.intact import keep_intact
from imagebuild.util.programs import run_program
from imagebuild.util.tasks import run_all

INSTALL_SCRIPT = Path(__file__).with_name("conda_install.py")
_SOLVE_SCRIPT = Path(__file__).with_name("conda_solve.py")
_PYTHON = (sys.executable, "-P")  # -P: the scripts' neighbours must not shadow other modules


def solve(
    specs: Sequence[str],
    platform: Platform,
    glibc: str,
    site: Site,
    constraints: Sequence[str] = (),
) -> tuple[LockedFile, ...]:
    """Return the newest packages that satisfy `specs` on that system, sorted by name."""
    return _solve(specs, platform.conda_subdir, glibc, site, constraints)


def needs_python(names: Sequence[str], platform: Platform, site: Site) -> dict[str, bool]:
    """Return whether each package is one for Python. Those that conda-forge lacks are left out."""
    return _ask({"names": list(names), "subdir": platform.conda_subdir}, site)


def package_list(files: Sequence[LockedFile]) -> str:
    """Return the text of the LIST that `conda_install.py` reads."""
    return "".join(f"{file.sha256}  {file.filename}\n" for file in files)


def install(
    files: Sequence[LockedFile],
    destination: Path,
    prefix: str,
    site: Site,
    *,
    with_licenses: bool = False,
) -> None:
    """Unpack the packages in `destination`, as they must be to work from `prefix`."""
    archives = run_all(lambda file: fetch_file(file, site), files, 4)
    with scratch_folder() as channel:
        for file, archive in zip(files, archives, strict=True):
            link = Path(channel, file.filename)
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(archive)
        listing = Path(channel, "list")
        listing.write_text(package_list(files))
        settings = {"CONDA_CHANNEL": str(channel), "KEEP_LICENSES": "1" if with_licenses else ""}
        result = run_program(
            [*_PYTHON, INSTALL_SCRIPT, listing, destination, prefix],
            child_environment(site) | settings,
        )
    if result.returncode:
        raise FailedError(
            f"Conda packages could not be installed in {destination}: {result.stderr}",
            "Check that the folder can be written, and run the command again.",
        )


def conda_tool(package: str, site: Site, notify: Callable[[str], None]) -> Path:
    """Return a prefix in the cache that holds `package` for this host, fetching it only once."""
    tools = cache_folder("tools")
    prefix = tools / re.sub(r"[^\w-]", "_", package)

    def fetch() -> None:
        notify(f"Fetching {package} from conda-forge into {prefix}")
        unfinished = prefix.with_suffix(".partial")
        shutil.rmtree(unfinished, ignore_errors=True)
        install(_solve([package], None, None, site), unfinished, str(prefix), site)
        unfinished.rename(prefix)

    return keep_intact(prefix, fetch)


def _solve(
    specs: Sequence[str],
    subdir: str | None,
    glibc: str | None,
    site: Site,
    constraints: Sequence[str] = (),
) -> tuple[LockedFile, ...]:
    answer = _ask(
        {"specs": specs, "constraints": constraints, "subdir": subdir, "glibc": glibc}, site
    )
    if "unsolvable" in answer:
        system = f"{subdir} with glibc {glibc}" if subdir else "this host"
        raise FailedError(
            f"conda-forge has no {' and '.join(specs)} for {system}:\n{answer['unsolvable']}",
            "Choose another version, or a newer base.",
        )
    files = (served_file(**package, source=CONDA_FORGE) for package in answer["packages"])
    return tuple(sorted(files, key=lambda file: file.name))


def _ask(question: dict[str, Any], site: Site) -> dict[str, Any]:
    request = question | {"channel": site.conda_channel, "cache": str(cache_folder("repodata"))}
    result = run_program(
        [*_PYTHON, _SOLVE_SCRIPT], child_environment(site), stdin=json.dumps(request)
    )
    if result.returncode:
        reason = hide_mirror_paths(result.stderr.replace("\nCaused by", ""), site)
        raise NetworkError(
            f"The list of conda-forge's packages could not be read: {reason}",
            "Check the network, and the mirror, proxy and CA in the site settings.",
        )
    return dict(json.loads(result.stdout))
