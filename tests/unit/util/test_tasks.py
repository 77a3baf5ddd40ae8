import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError

import pytest

from imagebuild.util.programs import run_program
from imagebuild.util.tasks import TaskGroup, checkpoint, run_all


def until_cancelled(started):
    started.set()
    while True:
        checkpoint()
        time.sleep(0.01)


def test_leaving_cancels_what_has_not_started():
    started, release = threading.Event(), threading.Event()
    with TaskGroup(1) as group:
        running = group.start(lambda: (started.set(), release.wait())[1])
        waiting = group.start(lambda: "ran")
        started.wait()
    release.set()
    assert running.result() is True
    with pytest.raises(CancelledError):
        waiting.result()


def test_cancelling_reaches_a_group_that_a_task_opened():
    started = threading.Event()
    with TaskGroup(1) as group:
        outer = group.start(run_all, until_cancelled, [started], 1)
        started.wait()
    assert isinstance(outer.exception(60), CancelledError)


def test_cancelling_ends_a_program(tmp_path):
    mark = tmp_path / "started"
    with TaskGroup(1) as group:
        running = group.start(run_program, ["/bin/sh", "-c", f": > {mark}; exec sleep 999"], {})
        while not mark.exists():
            time.sleep(0.01)
    assert isinstance(running.exception(60), CancelledError)


def test_a_failure_is_raised_without_waiting_for_earlier_tasks():
    def task(item):
        return until_cancelled(threading.Event()) if item else 1 / item

    with pytest.raises(ZeroDivisionError):
        run_all(task, [1, 0], 2)


def test_results_keep_their_order_and_no_thread_is_left():
    threads = set()

    def task(number):
        threads.add(threading.current_thread())
        time.sleep(0.01 * (5 - number))
        return number

    assert run_all(task, range(5), 3) == list(range(5))
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()


def test_unfinished_work_does_not_keep_the_process_alive():
    program = (
        "import threading; from imagebuild.util.tasks import TaskGroup;"
        "TaskGroup(1).start(threading.Event().wait)"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0
