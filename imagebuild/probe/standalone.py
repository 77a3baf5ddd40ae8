"""Runs imagebuild's tests in this Python environment, and prints the facts that they gather.

    python3 probe.py > facts.txt
    imagebuild verify --facts facts.txt

The first command needs only Python 3.7 or later. The second can run on another machine.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile

RUNS_JSON = "[]"  # imagebuild puts each tier's command, variables and time limit here
RUN_PREFIX = "imagebuild-run "


def main() -> None:
    """Run each tier, and print its output on one line."""
    for run in json.loads(RUNS_JSON):
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
            probe = subprocess.Popen(
                [sys.executable, *run["arguments"]],
                env={**os.environ, **run["variables"], "TMPDIR": scratch},
                cwd=scratch,
                stdin=subprocess.PIPE,  # the probe ends when this closes
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    probe.wait(run["seconds"])
                timed_out = probe.poll() is None
            finally:
                with contextlib.suppress(ProcessLookupError):  # a hung step outlives the probe
                    os.killpg(probe.pid, signal.SIGKILL)
            output.seek(0)
            printed = output.read().decode(errors="replace")
        answer = {"request": run["request"], "output": printed, "timed_out": timed_out}
        print(RUN_PREFIX + json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
