"""Recognizes the files that imagebuild itself wrote, which are never a project's code.

Most say so in their first bytes. What a command prints need not, so its file is remembered.
"""

import hashlib
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from imagebuild.model.errors import InputError
from imagebuild.util.files import cache_folder, write_atomically

_SIGNED = re.compile(
    rb"((#.*)?\n)*(#|--) [^{\n]*Written by imagebuild\."  # launchers
    rb'|\{\n  "version": \d+,\n  "images": \{\n    "[\w.-]*cuda\d'  # another matrix's lock
    rb'|(?s:\{.*"imagebuild": \{\s*"note": "Written by imagebuild)'  # devcontainer.json
    rb'|(?s:<!doctype html>.{0,200}<meta name="generator" content="imagebuild">)'
    rb'|\{"format": \d+, "generator": "imagebuild"'
    rb"|\"\"\"Runs imagebuild's tests in this Python environment"
)
# These reach later CI jobs as artifacts. Another tool might write the same, so Git has a say.
_LIKELY = re.compile(
    rb'\{\s*"(images|include)": \[\s*\{[^{}]*cuda\d[\w.-]*-py3\.\d'  # `--json`, and GitHub's jobs
    rb'|(?s:\{.*"extends": "\.(build-a[mr][dm]64|nothing)")'  # GitLab's jobs
    rb'|(?s:<\?xml.{0,600}<testcase classname="[^"]*\.static")'
    rb"|(?s:blobs/\0.{505}blobs/sha256/\0)"
    rb"|(?s:.{32}SIF_MAGIC)"
)
_REMEMBERED_BYTES = 4096


@dataclass(frozen=True)
class Outputs:
    """The files that this process prints to, and those that earlier commands wrote."""

    streams: frozenset[Path]
    remembered: frozenset[str]  # the keys of their paths

    @classmethod
    def of_this_process(cls) -> Self:
        """Look at the standard streams, and at the user's cache."""
        remembered = []
        with suppress(OSError, InputError):  # a read-only home, or none
            remembered = [each.name for each in cache_folder("outputs").iterdir()]
        return cls(frozenset(stream_files()), frozenset(remembered))

    def includes(self, path: Path, head: bytes, *, is_tracked: bool) -> bool:
        """Return True if imagebuild wrote a file, given its real path and its first bytes."""
        if _SIGNED.match(head):
            return True
        if is_tracked:
            return False
        if path in self.streams or _LIKELY.match(head):
            return True
        return _key(path) in self.remembered and _is_remembered(path)


@contextmanager
def remembering_streams() -> Iterator[None]:
    """Remember the files that the block prints to, unless they begin with another's text."""
    ours = []
    for path in stream_files():
        with suppress(OSError):
            if not path.stat().st_size:
                ours.append(path)
    try:
        yield
    finally:
        if ours:
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            remember(ours)


def remember(paths: Iterable[Path]) -> None:
    """Count some files as outputs, for as long as they start as they do now."""
    for path in paths:
        with suppress(OSError, InputError):
            if start := _start(path, _REMEMBERED_BYTES):
                entry = cache_folder("outputs") / _key(path.resolve())
                write_atomically(entry, f"{len(start)} {hashlib.sha256(start).hexdigest()}")


def stream_files() -> set[Path]:
    """Return the files that standard output and error go to, also through `tee` or a filter."""
    files: set[Path] = set()
    pipes: set[Path] = set()
    pending = [Path("/proc/self/fd/1"), Path("/proc/self/fd/2")]
    while pending:
        descriptor = pending.pop()
        with suppress(OSError):  # it may have been closed since
            kind = descriptor.stat().st_mode
            target = descriptor.readlink()
            if stat.S_ISREG(kind):
                files.add(target)
            elif stat.S_ISFIFO(kind) and target not in pipes:
                pipes.add(target)
                pending += _written_by_readers(target)
    return files


def _written_by_readers(pipe: Path) -> list[Path]:
    """Return what the next command of this pipeline has open only for writing."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_in_job = os.getpgid(int(process.name)) == os.getpgrp()
            if is_in_job and (process / "fd/0").readlink() == pipe:
                for descriptor in (process / "fd").iterdir():
                    if not descriptor.lstat().st_mode & stat.S_IRUSR:
                        found.append(descriptor)
    return found


def _is_remembered(path: Path) -> bool:
    with suppress(OSError, ValueError):
        size, digest = (cache_folder("outputs") / _key(path)).read_text().split()
        return hashlib.sha256(_start(path, int(size))).hexdigest() == digest
    return False


def _start(path: Path, size: int) -> bytes:
    with path.open("rb") as stream:
        return stream.read(size)


def _key(path: Path) -> str:
    return hashlib.sha256(bytes(path)).hexdigest()
