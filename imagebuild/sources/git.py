"""One commit of a Git repository, as an archive in the cache."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from imagebuild.model.errors import FailedError, InputError, NetworkError
from imagebuild.site.files import cache_folder
from imagebuild.site.network import child_environment
from imagebuild.site.programs import run_program
from imagebuild.site.settings import Site

_GIVE_UP_WHEN_STALLED = ("-c", "http.lowSpeedLimit=1", "-c", "http.lowSpeedTime=60")


def commit_archive(repository: str, commit: str, folder: Path, site: Site) -> Path:
    """Return a tar file of a commit, without submodules. A local path starts at `folder`."""
    if not re.fullmatch(r"[0-9a-f]{40}", commit):
        raise InputError(f"{commit[:80]!r} is not a commit.", "Give all 40 digits.")
    if shutil.which("git") is None:
        raise FailedError(f"Reading {repository} needs git, which is missing.", "Install git.")
    archive = cache_folder("git") / f"{commit}.tar"
    with FileLock(archive.with_suffix(".lock")), tempfile.TemporaryDirectory() as clone:
        if archive.exists():
            return archive

        usual = child_environment(site)
        with_login = child_environment(site, git_repository=repository)

        def git(*arguments: str, env: dict[str, str] = usual) -> subprocess.CompletedProcess[str]:
            command = ["git", *_GIVE_UP_WHEN_STALLED, f"--git-dir={clone}", *arguments]
            return run_program(command, env, folder=folder)

        def fetch(*arguments: str) -> subprocess.CompletedProcess[str]:
            """Try without the host's login first, which may be a token for its package index."""
            result = git("fetch", *arguments)
            if result.returncode and with_login != usual:
                return git("fetch", *arguments, env=with_login)
            return result

        git("init", "--bare")
        if fetch("--depth=1", "--", repository, commit).returncode:
            # Some servers hand out only what a branch or a tag names.
            whole = fetch("--tags", "--", repository, "+refs/heads/*:refs/heads/*")
            if whole.returncode:
                raise _unreachable(repository, whole.stderr)
        unfinished = archive.with_suffix(".partial")
        if git("archive", "--format=tar", "--prefix=tree/", f"-o{unfinished}", commit).returncode:
            raise FailedError(f"{repository} has no commit {commit}.", "Check it in the matrix.")
        return unfinished.replace(archive)


def _unreachable(repository: str, stderr: str) -> Exception:
    reason = next((line for line in stderr.splitlines() if line.startswith("fatal: ")), stderr)
    message = f"The repository {repository} could not be read: {reason.removeprefix('fatal: ')}"
    if ":" not in repository or repository.startswith("file:"):
        return InputError(message, "Check its path in the matrix.")
    return NetworkError(message, "Check its address, or name a Git mirror in the site settings.")
