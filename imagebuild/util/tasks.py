"""Concurrency: groups of tasks that run in threads, and one way to cancel them.

Only the main thread hears Ctrl-C. Leaving a group's block cancels its tasks, and every group that
they opened. A task notices at its next `checkpoint`, which each long loop calls. The threads are
daemons, because an executor's would keep an interrupted process alive until a download had ended.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, wait
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Self, TypeVar

_LOWEST_PRIORITY = 19
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_group: ContextVar["TaskGroup | None"] = ContextVar("group", default=None)  # of this thread


class TaskGroup:
    """Runs at most `width` tasks at once, in the order in which they were started.

    On leaving the block, it waits up to `grace` seconds for cancelled tasks to clean up.
    """

    def __init__(self, width: int, *, grace: float = 0) -> None:
        self._free_threads = width
        self._grace = grace
        self._parent = _group.get()
        self._cancelled = False
        self._guard = threading.Lock()
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._futures: list[Future[Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel(self._grace)

    @property
    def is_cancelled(self) -> bool:
        """Whether this group, or one whose task opened it, has been cancelled."""
        return self._cancelled or (self._parent is not None and self._parent.is_cancelled)

    def cancel(self, grace: float | None = 0) -> None:
        """Cancel every task, and wait that many seconds for them to end. None sets no limit."""
        self._cancelled = True
        wait(self._futures, grace)

    def start(self, task: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        """Queue a task, and return the future of its result."""
        future: Future[_Result] = Future()
        with self._guard:
            self._futures.append(future)
            self._waiting.append((future, partial(task, *arguments)))
            if self._free_threads:
                self._free_threads -= 1
                threading.Thread(target=self._work, daemon=True).start()
        return future

    def _work(self) -> None:
        _group.set(self)
        while True:
            with self._guard:
                if not self._waiting:
                    self._free_threads += 1
                    return
                future, task = self._waiting.popleft()
            try:
                checkpoint()
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)


def checkpoint() -> None:
    """Raise CancelledError if the task that calls this has been cancelled."""
    group = _group.get()
    if group and group.is_cancelled:
        raise CancelledError


def give_way() -> None:
    """Let the calling task's thread have the processor only when nothing else wants it."""
    if sys.platform == "linux":  # elsewhere, all threads have one priority
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST_PRIORITY)


def run_all(
    task: Callable[[_Item], _Result], items: Iterable[_Item], width: int, *, grace: float = 0
) -> list[_Result]:
    """Run a task on each item and return the results in order. A failure cancels the rest."""
    with TaskGroup(width, grace=grace) as group:
        futures = [group.start(task, item) for item in items]
        done, _ = wait(futures, return_when=FIRST_EXCEPTION)
        return [future.result() for future in futures if future in done]


def finished(result: _Result) -> Future[_Result]:
    """Return a future that already holds its result."""
    future: Future[_Result] = Future()
    future.set_result(result)
    return future
