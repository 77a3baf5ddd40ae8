"""Uploads an image's large layers while it is still being made and verified."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Final, Self

from imagebuild.oci.image import StoredLayer
from imagebuild.util.tasks import TaskGroup, checkpoint, give_way

_STREAMS: Final = 2
_VERIFICATION_SECONDS: Final = 10
_POLL_SECONDS: Final = 0.1


class EarlyUploads:
    """Uploads layers as they are made. Leaving its block cancels what is left.

    Making layers keeps every core busy, and verification only one. So as much as the line can
    send during verification waits for `release`.
    """

    def __init__(self, upload: Callable[[StoredLayer], int]) -> None:
        self._upload = upload
        self._tasks = TaskGroup(_STREAMS)
        self._started: list[Future[None]] = []
        self._released = threading.Event()
        self._sent = 0  # bytes
        self._seconds = 0.0  # that the streams took for those

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._tasks.cancel()

    def start(self, layers: Sequence[tuple[Future[StoredLayer], int]]) -> None:
        """Queue layers that are being made, each with about its size."""
        remaining = sum(size for _, size in layers)
        for layer, size in layers:
            self._started.append(self._tasks.start(self._send, layer, remaining))
            remaining -= size

    def release(self) -> None:
        """Let the last uploads go."""
        self._released.set()

    def finish(self) -> None:
        """Wait for all the uploads, and raise the first one's error."""
        self.release()
        for each in self._started:
            each.result()

    def _send(self, coming: Future[StoredLayer], remaining: int) -> None:
        give_way()
        layer = coming.result()
        if remaining * self._seconds < self._sent * _STREAMS * _VERIFICATION_SECONDS:
            while not self._released.wait(_POLL_SECONDS):
                checkpoint()
        began = time.monotonic()
        if sent := self._upload(layer):
            self._seconds += time.monotonic() - began
            self._sent += sent
