"""Reads Git repositories: the commit that a revision names, and a commit's files."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from imagebuild.model.errors import FailedError, InputError, NetworkError
from imagebuild.site.network import child_environment
from imagebuild.site.settings import Site
from imagebuild.util.files import cache_folder, scratch_folder
from imagebuild.util.intact import keep_intact
from imagebuild.util.programs import run_program

_GIVE_UP_WHEN_STALLED = ("-c", "http.lowSpeedLimit=1", "-c", "http.lowSpeedTime=60")
COMMIT = r"[0-9a-f]{40}"


def commit_archive(repository: str, commit: str, folder: Path, site: Site) -> Path:
    """Return a tar file of a commit, without submodules. A local path starts at `folder`."""
    if not re.fullmatch(COMMIT, commit):
        raise InputError(f"{commit[:80]!r} is not a commit.", "Give all 40 digits.")
    archive = cache_folder("git") / f"{commit}.tar"
    return keep_intact(archive, lambda: _write_archive(repository, commit, archive, folder, site))


def _write_archive(repository: str, commit: str, archive: Path, folder: Path, site: Site) -> None:
    with scratch_folder() as scratch:
        clone = _Clone(repository, scratch, folder, site)
        if clone.ask("fetch", "--depth=1", "--", repository, commit).returncode:
            clone.fetch_all()  # some servers hand out only what a branch or a tag names
        unfinished = archive.with_suffix(".partial")
        options = ("--format=tar", "--prefix=tree/", f"-o{unfinished}")
        if clone.git("archive", *options, commit).returncode:
            raise FailedError(f"{repository} has no commit {commit}.", "Check it in the matrix.")
        unfinished.replace(archive)


def check_out(repository: str, commit: str, destination: Path, site: Site) -> None:
    """Check out a commit of a remote repository in a new folder, with its submodules."""
    destination.mkdir()
    clone = _Clone(repository, destination / ".git", destination, site)
    for name, value in {"core.bare": "false", "core.autocrlf": "false"}.items():
        clone.git("config", name, value)
    clone.git("remote", "add", "--", "origin", repository)
    if clone.ask("fetch", "--depth=1", "origin", commit).returncode:
        done = clone.ask("fetch", "--tags", "origin")  # not every server hands out a single commit
        if done.returncode:
            raise _unreachable(repository, done.stderr)
    if clone.git("checkout", "--quiet", "--detach", commit).returncode:
        raise FailedError(f"{repository} has no commit {commit}.", "Check it in the matrix.")
    done = clone.ask("submodule", "update", "--quiet", "--init", "--recursive")
    if done.returncode:
        raise _unreachable(f"of a submodule of {repository}", done.stderr)


def find_commit(repository: str, revision: str, folder: Path, site: Site) -> str:
    """Return the commit that a tag, a branch or the start of a commit names, or else HEAD's."""
    if re.fullmatch(COMMIT, revision.lower()):
        return revision.lower()
    name = revision or "HEAD"
    with scratch_folder() as scratch:
        clone = _Clone(repository, scratch, folder, site)
        listed = clone.ask("ls-remote", "--", repository, name, f"{name}^{{}}")
        if listed.returncode:
            raise _unreachable(repository, listed.stderr)
        commits = {ref: commit for commit, ref in map(str.split, listed.stdout.splitlines())}
        for ref in (f"refs/tags/{name}^{{}}", f"refs/tags/{name}", f"refs/heads/{name}", name):
            if ref in commits:
                return commits[ref]
        if re.fullmatch(r"[0-9a-fA-F]{4,39}", name):
            clone.fetch_all()
            if found := clone.git("rev-parse", "--verify", "-q", f"{name}^{{commit}}").stdout:
                return found.strip()
    raise FailedError(f"{repository} has no branch, tag or commit {name}.", "Check its spelling.")


@dataclass(frozen=True)
class _Clone:
    """An empty, bare repository to fetch into."""

    repository: str
    path: Path
    folder: Path
    site: Site

    def __post_init__(self) -> None:
        if shutil.which("git") is None:
            message = f"Reading {self.repository} needs git, which is missing."
            raise FailedError(message, "Install git.")
        self.git("init", "--bare")

    def git(self, *arguments: str, login_for: str = "") -> subprocess.CompletedProcess[str]:
        command = ["git", *_GIVE_UP_WHEN_STALLED, f"--git-dir={self.path}", *arguments]
        environment = child_environment(self.site, git_repository=login_for)
        return run_program(command, environment, folder=self.folder)

    def ask(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Ask the server, first without its host's login, which may be a package index's token."""
        result = self.git(*arguments)
        with_login = child_environment(self.site, git_repository=self.repository)
        if result.returncode and with_login != child_environment(self.site):
            return self.git(*arguments, login_for=self.repository)
        return result

    def fetch_all(self) -> None:
        done = self.ask("fetch", "--tags", "--", self.repository, "+refs/heads/*:refs/heads/*")
        if done.returncode:
            raise _unreachable(self.repository, done.stderr)


def _unreachable(repository: str, stderr: str) -> Exception:
    reason = next((line for line in stderr.splitlines() if line.startswith("fatal: ")), stderr)
    message = f"The repository {repository} could not be read: {reason.removeprefix('fatal: ')}"
    if ":" not in repository or repository.startswith("file:"):
        return InputError(message, "Check its path in the matrix.")
    return NetworkError(message, "Check its address, or name a Git mirror in the site settings.")
