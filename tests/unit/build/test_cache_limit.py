import os
import time
from dataclasses import replace

import pytest

from imagebuild.build import cache_limit
from imagebuild.build.cache_limit import cache_size, trim_cache, using_limited_cache
from imagebuild.fetch.downloads import cached_path, fetch_file
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.sizes import GIB, KIB
from imagebuild.oci.store import offline_store, write_temporary
from imagebuild.site.settings import Site, load_site
from imagebuild.util.files import cache_folder
from imagebuild.util.locks import using_cache
from tests.support.layers import locked
from tests.support.stored import new_layer, unpack, unpacked

SIZE = 100 * KIB


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("IMAGEBUILD_SETTINGS", os.devnull)
    return offline_store()


def an_hour_passes():
    """Files keep their times, as a tree's stamp sums those up, and no limit reads them."""
    store, downloads = offline_store(), cache_folder("downloads")
    stamps = store.folder("trees").glob("*/stamp")
    for path in (*store.folder("names").iterdir(), *downloads.iterdir(), *stamps):
        os.utime(path, (0, path.stat().st_mtime - 3600))


def download(tmp_path):
    wheel = tmp_path / "a-1-py3-none-any.whl"
    wheel.write_bytes(os.urandom(SIZE))
    file = locked(wheel)
    return file, wheel.rename(cached_path(file.sha256, file.filename))


def trim(limit):
    said = []
    trim_cache(limit, time.time() - 60, said.append)
    return said


def test_each_kind_goes_in_the_order_of_its_last_use(store, tmp_path):
    tree = new_layer(size=SIZE)
    unpack(tree)
    an_hour_passes()
    _, wheel = download(tmp_path)
    an_hour_passes()
    store.put_record("record", os.urandom(SIZE))
    an_hour_passes()
    store.find_layer(tree.diff_id)  # the oldest layer, but the last used
    an_hour_passes()

    def present():
        record = (store.folder("names") / "record").exists()
        return [bool(unpacked()), wheel.exists(), record, store.has_layer(tree.diff_id)]

    for gone in range(1, 5):
        assert "over its limit" in trim(cache_size(store) - SIZE // 2)[0]
        assert present() == [False] * gone + [True] * (4 - gone)
    assert cache_size(store) == 0


def test_a_layer_keeps_its_wheels_and_its_own_file_in_use(store, tmp_path):
    file, wheel = download(tmp_path)
    store.save_layer(replace(new_layer(), wheels=(file,)), "spliced")
    an_hour_passes()
    other = new_layer(size=SIZE)
    an_hour_passes()
    store.find_layer("spliced")
    an_hour_passes()

    trim(SIZE * 3 // 2)

    assert wheel.exists()
    assert store.find_layer("spliced")
    assert not store.has_layer(other.diff_id)


def test_what_no_name_leads_to_goes_first(store):
    old = new_layer(size=SIZE)
    an_hour_passes()
    with store.scratch() as scratch:
        store.keep(orphan := write_temporary(scratch, [os.urandom(SIZE)]))
    store.put_record("damaged", b'{"diff_id": ')

    trim(SIZE * 3 // 2)

    assert not store.holds(orphan.digest)
    assert store.find_layer(old.diff_id)


def test_what_the_run_used_stays_even_over_the_limit_and_even_if_it_fails(store, tmp_path):
    used, unused = new_layer(), new_layer()
    unpack(used, unused)
    file, wheel = download(tmp_path)
    an_hour_passes()

    def run():
        with using_limited_cache(Site(cache_limit=0), print):
            unpack(used)
            store.find_layer(used.diff_id)
            fetch_file(file, Site())
            raise FailedError("A step failed.")

    with pytest.raises(FailedError):
        run()

    assert (unpacked(), wheel.exists()) == ({used.diff_id}, True)
    assert store.find_layer(used.diff_id)
    assert not store.has_layer(unused.diff_id)


def test_nothing_goes_while_another_run_uses_the_cache(store):
    layer = new_layer()
    an_hour_passes()
    with using_cache(print):
        assert trim(0) == []
    assert store.has_layer(layer.diff_id)
    trim(0)
    assert not store.has_layer(layer.diff_id)


def test_under_the_limit_no_record_is_read(store, monkeypatch):
    unpack(new_layer())
    an_hour_passes()
    monkeypatch.delattr(cache_limit, "list_names")
    assert trim(cache_size(store)) == []


def test_the_limit_is_a_site_setting(tmp_path, monkeypatch):
    assert load_site().cache_limit == 50 * GIB
    (tmp_path / "settings.yaml").write_text("cache_limit: 8 GB")
    monkeypatch.setenv("IMAGEBUILD_SETTINGS", str(tmp_path / "settings.yaml"))
    assert load_site().cache_limit == 8 * GIB
    monkeypatch.setenv("IMAGEBUILD_CACHE_LIMIT", "0")
    assert load_site().cache_limit == 0
    for text, said in (("50", "give it a unit"), ("plenty", "is not a size")):
        monkeypatch.setenv("IMAGEBUILD_CACHE_LIMIT", text)
        with pytest.raises(InputError, match=f"IMAGEBUILD_CACHE_LIMIT.*{said}"):
            load_site()
