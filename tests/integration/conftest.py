"""A real engine, and a small made-up torch stack served from an index on loopback."""

import pytest

from tests.support.backends import base_in
from tests.support.fake_torch import write_stack
from tests.support.index import serve_index
from tests.support.tools import CACHE
from tests.support.workspace import TORCH_ID, Workspace


@pytest.fixture(scope="session", autouse=True)
def _own_cache(engine):
    """Made-up wheels stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(CACHE / "integration"))
        yield


@pytest.fixture(scope="session")
def base_image(engine):
    return base_in(engine)


@pytest.fixture(scope="session")
def wheel_index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    write_stack(folder)
    with serve_index(folder) as index:
        yield index


@pytest.fixture(scope="session")
def site_env(wheel_index):
    return {"IMAGEBUILD_PYTHON_INDEX": wheel_index.url}


@pytest.fixture
def workspace(tmp_path, site_env, engine):
    folder = tmp_path / "project"
    folder.mkdir()
    workspace = Workspace(folder, site_env).write()
    yield workspace
    workspace.remove_images(engine)


@pytest.fixture(scope="session")
def built_workspace(tmp_path_factory, site_env, engine):
    """Shared by all tests: read it, and do not change it."""
    workspace = Workspace(tmp_path_factory.mktemp("built"), site_env).write()
    workspace.build()
    yield workspace
    workspace.remove_images(engine)


@pytest.fixture(scope="session")
def built_image(built_workspace):
    return f"{built_workspace.repository}:{TORCH_ID}"
