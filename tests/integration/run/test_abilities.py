import docker
import pytest

from imagebuild.engine.abilities import gpu_route, has_bridge, memlock_ceiling
from imagebuild.engine.client import Engine
from imagebuild.engine.interface import GpuRoute
from imagebuild.model.needs import UNLIMITED


@pytest.fixture(autouse=True)
def _nothing_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_the_memlock_ceiling_is_found_and_remembered(engine, image, memlock_kib):
    expected = UNLIMITED if memlock_kib == "unlimited" else int(memlock_kib) * 1024

    assert memlock_ceiling(engine, image) == expected
    assert memlock_ceiling(engine, "no-trial-could-use-this") == expected


def test_engines_are_told_apart(engine, image, gpu_engine, gpu_image):
    ours = Engine(docker.APIClient(gpu_engine["DOCKER_HOST"]))

    assert gpu_route(ours, gpu_image) is GpuRoute.HOOK
    assert gpu_route(engine, image) is None
    assert not has_bridge(ours, gpu_image)
    assert ours.api.containers(all=True) == []
