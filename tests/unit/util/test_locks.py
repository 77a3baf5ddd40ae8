from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from imagebuild.util.files import scratch_folder, sweep_scratch
from imagebuild.util.locks import image_lock, lease, leased


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def needed():
    with leased() as hashes:
        return hashes


def test_a_download_is_needed_while_any_run_lists_it():
    with lease(["a", "b"]) as renew:
        with lease(["b", "c"]):
            renew(["a"])
            assert needed() == {"a", "b", "c"}
        assert needed() == {"a"}
    assert needed() == set()


def test_only_a_run_that_must_wait_for_an_image_says_so():
    said = SimpleQueue()

    def work_on(reference):
        with image_lock(reference, said.put):
            said.put(f"has {reference}")

    with ThreadPoolExecutor() as others, image_lock("ml:1", said.put):
        others.submit(work_on, "ml:2")
        assert said.get(timeout=30) == "has ml:2"
        others.submit(work_on, "ml:1")
        assert said.get(timeout=30) == "Waiting for another run of imagebuild to finish with ml:1."
        assert said.empty()
    assert said.get_nowait() == "has ml:1"


def test_a_sweep_takes_only_what_no_run_holds(tmp_path):
    with scratch_folder(tmp_path) as live:
        (live / "work").touch()
        (left := live.with_name(f"{live.name}-killed")).mkdir()
        (left / "secret").touch()
        sweep_scratch.__wrapped__(tmp_path)
        assert ((live / "work").exists(), left.exists()) == (True, False)
