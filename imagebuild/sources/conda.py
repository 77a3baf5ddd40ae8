"""Packages from conda-forge: Python, nvcc, and the tools that a host may lack."""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from imagebuild.model.cell import Platform
from imagebuild.model.errors import FailedError, NetworkError
from imagebuild.model.locked import CONDA_FORGE, LockedFile
from imagebuild.site.files import cache_folder
from imagebuild.site.network import child_environment
from imagebuild.site.programs import run_program
from imagebuild.site.settings import Site
from imagebuild.site.tasks import run_all
from imagebuild.sources.downloads import fetch_file
from imagebuild.sources.names import served_file

INSTALL_SCRIPT = Path(__file__).with_name("conda_install.py")
_SOLVE_SCRIPT = Path(__file__).with_name("conda_solve.py")
_PYTHON = (sys.executable, "-P")  # -P: the scripts' neighbours must not shadow other modules


def solve(
    specs: Sequence[str], platform: Platform, glibc: str, site: Site
) -> tuple[LockedFile, ...]:
    """Return the newest packages that satisfy `specs` on that system, sorted by name."""
    return _solve(specs, platform.conda_subdir, glibc, site)


def package_list(files: Sequence[LockedFile]) -> str:
    """Return the text of the LIST that `conda_install.py` reads."""
    return "".join(f"{file.sha256}  {file.filename}\n" for file in files)


def install(files: Sequence[LockedFile], destination: Path, prefix: str, site: Site) -> None:
    """Unpack the packages in `destination`, as they must be to work from `prefix`."""
    archives = run_all(lambda file: fetch_file(file, site), files, 4)
    with tempfile.TemporaryDirectory() as channel:
        for file, archive in zip(files, archives, strict=True):
            link = Path(channel, file.filename)
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(archive)
        listing = Path(channel, "list")
        listing.write_text(package_list(files))
        result = run_program(
            [*_PYTHON, INSTALL_SCRIPT, listing, destination, prefix],
            {**child_environment(site), "CONDA_CHANNEL": channel},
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
    with FileLock(f"{prefix}.lock"):
        if not prefix.exists():
            notify(f"Fetching {package} from conda-forge into {prefix}")
            unfinished = prefix.with_suffix(".partial")
            shutil.rmtree(unfinished, ignore_errors=True)
            install(_solve([package], None, None, site), unfinished, str(prefix), site)
            unfinished.rename(prefix)
    return prefix


def _solve(
    specs: Sequence[str], subdir: str | None, glibc: str | None, site: Site
) -> tuple[LockedFile, ...]:
    request = {
        "specs": list(specs),
        "subdir": subdir,
        "glibc": glibc,
        "channel": site.conda_channel,
        "cache": str(cache_folder("repodata")),
    }
    result = run_program(
        [*_PYTHON, _SOLVE_SCRIPT], child_environment(site), stdin=json.dumps(request)
    )
    if result.returncode:
        reason = result.stderr.replace("\nCaused by", "")
        raise NetworkError(
            f"The list of conda-forge's packages could not be read: {reason}",
            "Check the network, and the mirror, proxy and CA in the site settings.",
        )
    answer = json.loads(result.stdout)
    if "unsolvable" in answer:
        system = f"{subdir} with glibc {glibc}" if subdir else "this host"
        raise FailedError(
            f"conda-forge has no {' and '.join(specs)} for {system}:\n{answer['unsolvable']}",
            "Choose another version, or a newer base.",
        )
    files = (served_file(**package, source=CONDA_FORGE) for package in answer["packages"])
    return tuple(sorted(files, key=lambda file: file.name))
