"""Only what a line can send during verification waits for it."""

import threading
from types import SimpleNamespace

import pytest

from imagebuild.build import uploads
from imagebuild.util.tasks import finished

SIZE = 100


@pytest.mark.parametrize(("seconds_each", "early"), [(1000, 6), (9, 4)])
def test_a_slow_line_is_never_kept_waiting(monkeypatch, seconds_each, early):
    clock, sent, arrived = SimpleNamespace(now=0), [], threading.Semaphore(0)
    monkeypatch.setattr(uploads, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(uploads, "_STREAMS", 1)
    monkeypatch.setattr(uploads, "_VERIFICATION_SECONDS", 20)

    def upload(layer):
        clock.now += seconds_each
        sent.append(layer)
        arrived.release()
        return SIZE

    with uploads.EarlyUploads(upload) as line:
        line.start([(finished(number), SIZE) for number in range(6)])
        assert all(arrived.acquire(timeout=30) for _ in range(early))
        assert not arrived.acquire(timeout=0.2)
        line.finish()
    assert sent == list(range(6))
