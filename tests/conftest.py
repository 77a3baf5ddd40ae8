import os
import signal

import pytest
from hypothesis import settings

from imagebuild.engine.connecting import connect_engine
from tests.support.engines import running_engine
from tests.support.index import serve_index

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# A run in the background ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # under nohup. No child inherits a handler
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group the tests for the workers, each of which takes a whole group when it is free.

    A folder's modules that build images are one group, since they reuse each other's layers. Any
    other module is a group by itself.
    """
    building = {item.path for item in items if {"site_env", "base_image"} & set(item.fixturenames)}
    for item in items:
        group = item.path.parent if item.path in building else item.path
        item.add_marker(pytest.mark.xdist_group(str(group)))
    items.sort(key=lambda item: item.path not in building)  # the longest groups start first


@pytest.fixture(scope="session")
def no_registry(tmp_path_factory):
    """No test asks a public registry: its mirror is a server on loopback that has nothing."""
    with (
        serve_index(tmp_path_factory.mktemp("empty"), pass_on=False) as mirror,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("IMAGEBUILD_REGISTRY_MIRROR", mirror.root.removeprefix("http://"))
        patch.setenv("IMAGEBUILD_SETTINGS", os.devnull)
        yield


@pytest.fixture(scope="session")
def engine(no_registry):
    """The host's, unless its storage driver is one that compares whole trees to make a layer.

    Workers never share one, since some tests look at all of its containers or volumes.
    """
    hosts, is_alone = connect_engine(), "PYTEST_XDIST_WORKER" not in os.environ
    if is_alone and hosts.info["Driver"] not in ("fuse-overlayfs", "vfs"):
        yield hosts
        return
    with running_engine("20") as ours, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", ours.env["DOCKER_HOST"])
        yield connect_engine()
