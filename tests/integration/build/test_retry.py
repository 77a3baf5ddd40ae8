"""When an import fails, `build` tries earlier releases, and locks them only if they pass."""

import pytest

from tests.support.fake_torch import write_stack
from tests.support.git import commit
from tests.support.index import serve_index
from tests.support.wheels import make_wheel
from tests.support.workspace import TORCH_ID

pytestmark = pytest.mark.extended
RELEASES = [
    ("2022-01-01", "hub", "1.0", "Folder = 1", []),
    ("2024-01-01", "hub", "2.0", "", []),
    ("2022-01-01", "models", "1.0", "Gone = 1", []),
    ("2023-01-01", "models", "2.0", "Gone = 1", []),
    ("2024-01-01", "models", "3.0", "", []),
    ("2022-06-01", "demo", "1.0", "from hub import Folder", ["hub"]),
    ("2022-06-01", "broken", "1.0", "from hub import Never", ["hub"]),
]


@pytest.fixture(scope="module")
def site_env(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dated")
    write_stack(folder)
    with serve_index(folder) as index:
        for day, name, version, code, requires in RELEASES:
            wheel = make_wheel(folder, name, version, {f"{name}/__init__.py": code}, requires)
            index.dates[wheel.name] = day
        yield {"IMAGEBUILD_PYTHON_INDEX": index.url, "CI": ""}


def test_an_old_package_and_the_projects_own_import_are_both_mended(workspace):
    workspace.write(packages={"pip": ["demo==1.0", "models"]}, project=".")
    commit(workspace.folder, {"main.py": "import demo\nfrom models import Gone\n"})
    workspace.run("lock")
    first = (workspace / "matrix.lock").read_text()

    said = workspace.run("build", env={"CI": "true"}, status=1).stderr
    assert "hub 2.0 -> 1.0" in said
    assert (workspace / "matrix.lock").read_text() == first

    assert workspace.build()[TORCH_ID]["status"] == "built"
    lock = (workspace / "matrix.lock").read_text()
    assert "hub-1.0-" in lock
    assert "models-2.0-" in lock
    workspace.run("render", "--check")
    assert workspace.build(env={"CI": "true"})[TORCH_ID]["status"] == "unchanged"


def test_a_retry_that_fails_leaves_the_first_lock_and_the_first_failure(workspace, engine):
    workspace.write(packages={"pip": ["broken"]}).run("render")
    first = (workspace / "matrix.lock").read_text()
    result = workspace.build(status=1)[TORCH_ID]
    assert "Never" in result["findings"][0]["message"]
    assert (workspace / "matrix.lock").read_text() == first
    assert (workspace / f".imagebuild/logs/{TORCH_ID}.retry.log").exists()
    workspace.run("render", "--check")
    show = "import importlib.metadata as m; print(m.version('hub'))"
    kept = result["image"].removeprefix("sha256:")[:12]
    assert workspace.run("run", kept, "--", "python", "-c", show).stdout.strip() == "2.0"
    engine.remove_image(result["image"])
