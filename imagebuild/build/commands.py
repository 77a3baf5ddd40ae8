"""Runs the commands of a build in a sandbox, and reads what each changed."""

import os
import shlex
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

from imagebuild.build.draft import Draft
from imagebuild.build.failures import CommandError, CommandOutput
from imagebuild.build.logs import BuildLog
from imagebuild.build.secrets import write_secret_files
from imagebuild.build.site_settings import proxy_variables, write_secrets
from imagebuild.engine.sandbox import Command, NotStartedError, Sandbox
from imagebuild.model.steps import SCRIPT_FOLDER, CompilePackage
from imagebuild.oci.changes import entries_in, entries_under
from imagebuild.oci.image import ImageInfo
from imagebuild.oci.store import Store, key_of
from imagebuild.oci.tars import MTIME, Entry
from imagebuild.render.context import our_script, script_code, write_file
from imagebuild.site.network import hide_mirror_paths
from imagebuild.site.settings import Site
from imagebuild.util.disks import is_full_disk

_SECRETS_FOLDER: Final = "/run/secrets"
# A sandbox puts these in place for each command. They are no part of an image.
_OF_THE_SANDBOX: Final = (
    *("dev", "proc", "sys", ".dockerenv", "run/.containerenv"),
    *("etc/hosts", "etc/hostname", "etc/resolv.conf", "etc/mtab"),
)
_FIXED_VARIABLES: Final = {
    "SOURCE_DATE_EPOCH": str(MTIME),  # as the files of its layer will be dated
    "NVIDIA_VISIBLE_DEVICES": "void",  # even where `nvidia` is the default runtime
}


@dataclass(frozen=True)
class Job:
    """A command of a build."""

    title: str  # what it does, for the log and for an error
    arguments: tuple[str, ...]
    scripts: tuple[str, ...] = ()
    network: bool = False
    secrets: bool = False  # whether it gets the site's CA, logins and mirrors
    folder: str = "/"  # what it changes elsewhere is dropped
    named_as: tuple[str, ...] = ()  # what the matrix may say that asks for it
    users_secrets: tuple[str, ...] = ()  # the caller's variables that it finds as files
    compiles: CompilePackage | None = None

    def key(self, draft: Draft) -> str:
        """Return a hash of all that its result in this image depends on."""
        scripts = {name: script_code(name) for name in self.scripts}
        return key_of("command", draft.identity(), self.arguments, scripts, self.folder)


class ShellEnded(BaseException):
    """The user has left the shell that stood in for a failed command."""

    def __init__(self, status: int) -> None:
        self.status = status


@dataclass(frozen=True)
class CommandRunner:
    """Runs one image's commands."""

    sandbox: Sandbox
    store: Store
    site: Site
    log: BuildLog
    # If set, a command that fails, or that failed the last time, gives way to this one.
    shell: tuple[str, ...] | None = None

    @contextmanager
    def changes(
        self, draft: Draft, job: Job, *, may_lack_packages: bool = False
    ) -> Iterator[list[Entry]]:
        """Run a command, and yield what it changed in its folder. Raises CommandError.

        If the image `may_lack_packages`, a failure that points to one is not the last word.
        """
        image = self.sandbox.load(draft.image(on_growth=self.sandbox.prepare))
        failure_mark = key_of("failed", job.key(draft))
        with self.store.scratch() as scratch:
            command = self._command(draft, job, scratch)
            if self.shell and self.store.find_file(failure_mark):
                self._open_shell(image, command, job)
            try:
                self._run(image, command, job, scratch / "changes.tar")
            except CommandError as error:
                if not (may_lack_packages and error.output.may_lack_package):
                    self.store.put_record(failure_mark, failure_mark.encode())
                    if self.shell:
                        self._open_shell(image, command, job)
                raise
            self.store.remove_file(failure_mark)
            with tarfile.open(scratch / "changes.tar") as archive:
                entries = entries_in(archive)
                if job.folder == "/":
                    yield _without(entries, (*_OF_THE_SANDBOX, *command.mounts))
                else:
                    yield entries_under(job.folder, entries)

    def _command(self, draft: Draft, job: Job, scratch: Path) -> Command:
        mounts = {}
        for name in job.scripts:
            mounts[SCRIPT_FOLDER] = scratch / "scripts"
            write_file(scratch / "scripts" / name, our_script(name))
        if job.secrets:
            mounts[_SECRETS_FOLDER] = scratch / "secrets"
            for path in write_secrets(self.site, scratch / "secrets").values():
                if draft.settings.get("User") not in (None, "", "root"):
                    path.chmod(0o444)
        if job.users_secrets:
            mounts[_SECRETS_FOLDER] = scratch / "secrets"
            write_secret_files(job.users_secrets, scratch / "secrets")
        for folder in mounts.values():
            folder.chmod(0o755)
        variables = {**_FIXED_VARIABLES, **draft.build_variables}
        if job.network:
            variables |= proxy_variables(self.site)
        for name in draft.variables.keys() - {"NVIDIA_VISIBLE_DEVICES"}:
            variables.pop(name, None)  # as in a Dockerfile, the image's own come first
        return Command(job.arguments, variables, network=job.network, mounts=mounts)

    def _run(self, image: ImageInfo, command: Command, job: Job, changes: Path) -> None:
        self.log.step(job.title)
        output = CommandOutput()

        def on_line(line: str) -> None:
            line = hide_mirror_paths(line, self.site)
            output.add(line)
            self.log.line(line)

        try:
            status = self.sandbox.run_keeping(image, command, job.folder, changes, on_line).status
        except NotStartedError as refusal:
            on_line(f"error: {refusal}")
            status = os.EX_OSERR
        if status and any(map(is_full_disk, output.tail)):
            raise self.sandbox.full_disk()
        if status:
            raise CommandError(job.title, job.named_as, output, status, job.compiles)

    def _open_shell(self, image: ImageInfo, command: Command, job: Job) -> None:
        assert self.shell
        self.log.message(f"The image is as it was before {job.title} failed. The command was:")
        self.log.message(f"  {shlex.join(job.arguments)[:2000]}")
        raise ShellEnded(
            self.sandbox.run_interactively(image, replace(command, arguments=self.shell))
        )


def _without(entries: list[Entry], paths: tuple[str, ...]) -> list[Entry]:
    """Return the entries that are not at or below any of the paths."""
    folders = tuple(f"{path.strip('/')}/" for path in paths)
    return [entry for entry in entries if not f"{entry.path}/".startswith(folders)]
