"""A full disk is named, though the write that failed names no file. The small disks are real."""

import os
import subprocess
import sys

import pytest

# The command line's own ending, around a copy of a user's file that does not fit.
PROGRAM = """
import shutil, sys
from pathlib import Path
from imagebuild.cli import app
from imagebuild.util.files import *
from imagebuild.util.programs import run_program

def copy(destination):
    with open_input(Path("/dev/zero")) as source:
        shutil.copyfileobj(source, destination)

def in_scratch(parent):
    with scratch_folder(parent) as folder, (folder / "copy").open("wb") as stream:
        copy(stream)

def atomically(path):
    with atomic_writer(path) as stream:
        copy(stream)

def by_a_program(folder):
    run_program(["cp", "/dev/zero", folder / "copy"], {"PATH": "/usr/bin:/bin"})

action = sys.argv.pop()
app.create_app = lambda _: lambda **_: eval(action)
app.main()
"""


@pytest.mark.parametrize(
    ("small", "action", "words"),
    [
        ("cache", "in_scratch(cache_folder('layers'))", ["cache, {}/cache/", "XDG_CACHE_HOME"]),
        ("cache", "by_a_program(cache_folder('uv'))", ["cache, {}/cache/", "imagebuild clean"]),
        ("tmp", "in_scratch(None)", ["temporary files in {}/tmp.", "TMPDIR"]),
        ("work", "atomically(Path('work/image.tar'))", ["no room in {}/work."]),
    ],
)
def test_the_full_disk_is_named_and_the_input_is_not_blamed(tmp_path, small, action, words):
    for name in ("cache", "tmp", "work"):
        (tmp_path / name).mkdir()
    script = f'mount -t tmpfs -o size=1m none {small} && exec "$@"'
    namespace = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh"]
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "TMPDIR": str(tmp_path / "tmp")}

    done = subprocess.run(
        [*namespace, sys.executable, "-c", PROGRAM, action],
        cwd=tmp_path,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 3, done.stderr
    assert done.stderr.startswith("error: The disk is full: ")
    assert all(each.format(tmp_path) in done.stderr for each in words), done.stderr


ENDING = """
import atexit, sys, threading
from imagebuild.cli import app

class Buffer:
    def __del__(self):
        print("freed under the task")

def fail():
    atexit.register(print, "cleaned up")
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    sys.exit(3)

sys.buffer = Buffer()
app._run_command = fail
app.main()
"""


def test_a_failed_command_frees_nothing_under_a_task_that_still_runs():
    """A compressor whose buffers are freed would end the process with a segmentation fault."""
    done = subprocess.run([sys.executable, "-c", ENDING], capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (3, "cleaned up\n")
