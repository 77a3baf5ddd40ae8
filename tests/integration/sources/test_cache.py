import hashlib
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

from imagebuild.fetch.downloads import fetch_file, fetch_unpinned
from imagebuild.model.errors import NetworkError
from imagebuild.model.locked import LockedFile
from imagebuild.site.network import session
from imagebuild.site.settings import Site
from tests.support.index import serve_index

DATA = random.Random(0).randbytes(5_000_000)
FILE = LockedFile("big", "1", "big-1-py3-none-any.whl", hashlib.sha256(DATA).hexdigest(), len(DATA))


@pytest.fixture
def index(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / FILE.filename).write_bytes(DATA)
    with serve_index(tmp_path / "files", pass_on=False) as served:
        yield served


@pytest.fixture
def site(index):
    return Site(python_index=index.url)


def test_a_file_is_downloaded_once_and_keeps_its_name(index, site):
    pieces = []
    path = fetch_file(FILE, site, pieces.append)
    assert (path.name, path.read_bytes(), sum(pieces)) == (FILE.filename, DATA, len(DATA))
    asked = len(index.requests)
    assert fetch_file(FILE, site) == path
    assert len(index.requests) == asked


@pytest.mark.parametrize("damaged", [DATA[:1000], bytes(len(DATA)), b""], ids=len)
def test_a_damaged_entry_is_fetched_again(site, damaged):
    fetch_file(FILE, site).write_bytes(damaged)
    assert fetch_file(FILE, site).read_bytes() == DATA


@pytest.mark.parametrize("fault", ["drop", "stall"])
def test_a_broken_download_carries_on_where_it_stopped(index, site, fault, monkeypatch):
    monkeypatch.setattr("imagebuild.fetch.index.session", partial(session, timeout=(10, 1)))
    index.faults[FILE.filename] = [fault]
    pieces = []
    assert fetch_file(FILE, site, pieces.append).read_bytes() == DATA
    assert index.downloads(FILE.filename)[-1].startswith("bytes=2")
    assert sum(pieces) == len(DATA)


def test_a_server_without_ranges_is_read_from_the_start(index, site):
    index.ranges = False
    index.faults[FILE.filename] = ["drop"]
    assert fetch_file(FILE, site).read_bytes() == DATA


def test_a_download_that_never_ends_is_given_up_and_the_next_run_resumes(index, site):
    index.ranges = False
    index.faults[FILE.filename] = ["drop"] * 50
    with pytest.raises(NetworkError, match=FILE.filename):
        fetch_file(FILE, site)
    index.ranges, index.faults = True, {}
    assert fetch_file(FILE, site).read_bytes() == DATA
    assert index.downloads(FILE.filename)[-1].startswith("bytes=2")


@pytest.mark.parametrize("leftover", [bytes(1000), bytes(len(DATA) + 1)], ids=len)
def test_wrong_bytes_left_by_an_earlier_run_do_no_harm(site, leftover):
    path = fetch_file(FILE, site)
    path.unlink()
    path.with_name(".partial").write_bytes(leftover)
    assert fetch_file(FILE, site).read_bytes() == DATA


def test_a_wrong_hash_is_refused_and_not_kept(index, site, tmp_path):
    index.faults[FILE.filename] = ["corrupt"]
    with pytest.raises(NetworkError, match=f"not the locked {FILE.sha256}"):
        fetch_file(FILE, site)
    assert not [p for p in (tmp_path / "cache").rglob("*") if p.is_file() and p.stat().st_size]
    assert fetch_file(FILE, site).read_bytes() == DATA


def test_a_file_that_the_index_lacks_is_named(site):
    with pytest.raises(NetworkError, match="does not offer big-2"):
        fetch_file(replace(FILE, filename="big-2-py3-none-any.whl"), site)


def test_threads_and_processes_share_one_download(index, site):
    script = (
        "from imagebuild.model.locked import LockedFile; from imagebuild.site.settings import Site;"
        f" from imagebuild.fetch.downloads import fetch_file; fetch_file({FILE!r}, {site!r})"
    )
    children = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda _: fetch_file(FILE, site), range(4)))
    assert [child.wait() for child in children] == [0, 0]
    assert path.read_bytes() == DATA
    assert len(index.downloads(FILE.filename)) == 1


def test_a_file_with_no_stated_hash_is_measured_and_kept(index, site):
    url = f"{index.root}/files/{FILE.filename}"
    assert fetch_unpinned(url, FILE.filename, site) == (FILE.sha256, FILE.size)
    assert fetch_file(FILE, site).read_bytes() == DATA
    assert len(index.downloads(FILE.filename)) == 1
