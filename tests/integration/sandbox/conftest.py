"""Each test has a cache of its own, and one that needs an engine starts it."""

import pytest

from imagebuild.oci.store import Store
from imagebuild.util.files import remove_folder


@pytest.fixture(scope="session", autouse=True)
def _own_cache():
    """Replaces the suite's, which starts an engine."""


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield Store(fetch_wheel=None)
    remove_folder(tmp_path / "cache")
