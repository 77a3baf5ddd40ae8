"""What the command line shows on a terminal, and what it tells a shell."""

import io
import os
import pty
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from rich.console import Console
from rich.progress import Progress

from imagebuild.build.builder import BuildResult, BuildStatus
from imagebuild.cli import progress
from imagebuild.cli.build import _show_warnings
from imagebuild.cli.output import TerminalReporter
from imagebuild.model.finding import Cause, warning
from imagebuild.model.progress import Transfer
from imagebuild.model.report import Check, Report, Status
from imagebuild.model.sizes import MIB
from tests.support.cli import COMMAND, ROOT, imagebuild

GREEN = b"\x1b[32m"
PROGRESS = """
from imagebuild.cli.output import TerminalReporter
from imagebuild.cli.progress import build_progress

with build_progress(verbose=False) as reporter:
    reporter.step("torch", "stack")
    reporter.detail("torch", "[red]3 of 15 layers\\x1b]0;title\\x07")
    reporter.message("Fetching")
"""


def on_terminal(command, **variables):
    inherited = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    ours, theirs = pty.openpty()
    env = inherited | {"TERM": "xterm", "COLUMNS": "120", "LANG": "C.UTF-8"} | variables
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how a terminal's end is told
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0, shown
    return shown


def test_colour_is_for_terminals_whose_user_wants_it():
    assert GREEN in on_terminal([*COMMAND, "plan"])
    assert b"\x1b[3" not in on_terminal([*COMMAND, "plan"], NO_COLOR="1")
    assert "\x1b" not in imagebuild("plan", cwd=ROOT).stdout


def test_live_progress_shows_a_logs_line_as_text():
    shown = on_terminal([sys.executable, "-c", PROGRESS])
    assert b"[red]3 of 15 layers" in shown
    assert b"\x1b]0;" not in shown


def test_progress_is_plain_in_ci():
    shown = on_terminal([sys.executable, "-c", PROGRESS], CI="true")
    assert shown.splitlines() == [b"torch: stack", b"Fetching"]


def test_the_version():
    assert imagebuild("--version").stdout == f"imagebuild {version('imagebuild')}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ve", ["verify"]),
        ("build --ref", ["--refresh"]),
        ("launcher x --for s", ["slurm", "spark"]),
    ],
)
def test_a_shell_completes(typed, offered):
    env = {
        "_IMAGEBUILD_COMPLETE": "complete_bash",
        "COMP_WORDS": f"imagebuild {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert imagebuild(env=env).stdout.split() == offered


def test_a_transfer_that_stands_still_shows_no_estimate(monkeypatch):
    now = [0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    lines = Progress(progress._StepColumn(), console=Console(file=io.StringIO()), disable=True)

    def shown():
        return str(lines.columns[0].render(lines.tasks[0]))

    progress._LiveReporter(lines).transfer(Transfer("uploading", MIB, 4 * MIB, 30))
    assert shown() == "1 MiB of 4 MiB, 0:00:30 left"
    now[0] = 10
    assert shown() == "1 MiB of 4 MiB, waiting"


def test_a_warning_that_images_share_is_shown_once(capsys):
    busy = warning(Cause.NO_GPU_ACCESS, "GPU 3 is busy.", "")
    report = Report("sha256:1", (Check("gpu", Status.PASSED, "", findings=(busy,)),))

    _show_warnings([BuildResult(id_, BuildStatus.BUILT, id_, report=report) for id_ in "ab"])

    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("warning: a, b: ")


def test_plain_lines_name_a_step_once_in_each_build(capsys):
    reporter = TerminalReporter()
    for name in ("linking", "compiling a", "linking"):
        reporter.step("one", name)
    reporter.done("one")
    reporter.step("one", "linking")
    said = capsys.readouterr().err.splitlines()
    assert said == ["one: linking", "one: compiling a", "one: linking"]
