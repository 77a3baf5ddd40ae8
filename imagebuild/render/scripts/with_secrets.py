"""Runs a command with secrets as variables, hides them in its output, and fails if it saved one.

It runs in the image, on Python 3.7 and later: with_secrets.py FOLDER NAME,NAME COMMAND...
FOLDER is the one whose changes become a layer.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SHORTEST = 6  # a shorter value is in many files and lines by chance
CHUNK = 1 << 20
NOT_KEPT = ("/dev", "/proc", "/sys", "/run/secrets", "/imagebuild")


def run_hiding(command: list[str], secrets: dict[str, bytes]) -> int:
    """Run the command, and print its output with stars for each line of a secret."""
    hidden: set[bytes] = set()
    for value in secrets.values():
        hidden.update(line.strip() for line in value.splitlines())
    texts = sorted((text for text in hidden if len(text) >= SHORTEST), key=len, reverse=True)
    environment = {**os.environb, **{name.encode(): value for name, value in secrets.items()}}
    # Not the command's own pipe, which a server that it leaves running would hold open.
    script = '"$@" 2>&1; status=$?; printf "\\n%s %s\\n" "$0" $status'
    last_word = f"ended-{os.urandom(8).hex()}"
    process = subprocess.Popen(
        ["/bin/sh", "-c", script, last_word, *command], env=environment, stdout=subprocess.PIPE
    )
    for line in process.stdout or ():
        if line.startswith(last_word.encode()):
            return int(line.split()[1])
        for text in texts:
            line = line.replace(text, b"***")
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
    return process.wait() or 1


def changed_since(start: int, top: str) -> Iterator[os.DirEntry[str]]:
    """Yield what has changed under a folder. No command can set a file's change time back."""
    with suppress(OSError), os.scandir(top) as entries:
        for entry in entries:
            if entry.path in NOT_KEPT:
                continue
            with suppress(OSError):
                if entry.stat(follow_symlinks=False).st_ctime_ns >= start:
                    yield entry
            if entry.is_dir(follow_symlinks=False):
                yield from changed_since(start, entry.path)


def holds(entry: os.DirEntry[str], value: bytes) -> bool:
    """Return True if a value is in a file's name or contents, or in a link's target."""
    if value in os.fsencode(entry.name):
        return True
    if entry.is_symlink():
        return value in os.readlink(os.fsencode(entry.path))  # noqa: PTH115 (not in 3.7)
    if entry.is_file():
        with suppress(OSError), Path(entry.path).open("rb") as file:
            window = b""
            for chunk in iter(lambda: file.read(CHUNK), b""):
                window = window[-len(value) :] + chunk
                if value in window:
                    return True
    return False


def main() -> int:
    """Run the command, and return its status, or 1 if it left a secret in a file."""
    folder, names, *command = sys.argv[1:]
    secrets = {name: Path("/run/secrets", name).read_bytes() for name in names.split(",")}
    start = time.time_ns() - 10**9  # some file systems keep whole seconds
    status = run_hiding(command, secrets)
    if status:
        return status
    for entry in changed_since(start, folder):
        for name, value in secrets.items():
            value = value.strip()
            if len(value) >= SHORTEST and holds(entry, value):
                path = os.fsencode(entry.path).replace(value, b"***").decode(errors="replace")
                print(f"error: the secret {name} was written to {path}")
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
