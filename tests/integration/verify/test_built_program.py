"""What `build` makes of a project whose program cannot start, and of one that can."""

import pytest

from tests.support.fake_torch import write_stack
from tests.support.git import pyproject, write_files
from tests.support.index import serve_index
from tests.support.wheels import make_wheel
from tests.support.workspace import TORCH_ID

pytestmark = pytest.mark.extended

SCRIPT = """
[project.optional-dependencies]
cli = ['click']
[project.scripts]
demo = 'demo:main'
[tool.setuptools]
py-modules = ['demo']
"""


def build(workspace, status):
    return {check["name"]: check for check in workspace.build(status=status)[TORCH_ID]["checks"]}


def test_the_remedy_for_a_missing_extra_works_and_an_unused_package_only_warns(workspace, tmp_path):
    write_stack(tmp_path / "wheels")
    make_wheel(tmp_path / "wheels", "streamer", "1.0", {"streamer.py": "from torch import Gone"})
    files = {
        "pyproject.toml": pyproject("demo", "streamer", more=SCRIPT),
        "demo.py": "import click\ndef main(): pass",
    }
    write_files(workspace.folder, files)
    with serve_index(tmp_path / "wheels") as index:
        workspace.env = {"IMAGEBUILD_PYTHON_INDEX": index.url}
        workspace.write(project=".", packages={"requirements": "pyproject.toml"})
        (finding,) = build(workspace, 1)["script:demo"]["findings"]
        assert "{path: pyproject.toml, extras: [cli]}" in finding["remedy"]

        with_extra = [{"path": "pyproject.toml", "extras": ["cli"]}]
        workspace.write(project=".", packages={"requirements": with_extra})
        checks = build(workspace, 0)
        assert checks["script:demo"]["status"] == "passed"
        assert "never imports it" in checks["import:streamer"]["findings"][0]["message"]

        # The import's result is carried over, and is judged against the new code.
        write_files(workspace.folder, {"later.py": "def show():\n    import streamer"})
        assert build(workspace, 1)["import:streamer"]["status"] == "failed"


def test_a_command_with_no_program_fails_unless_its_check_is_turned_off(workspace):
    service = {"command": "uvicorn app:api", "ports": [8000]}
    workspace.write(**service)
    assert "uvicorn is not on the PATH" in build(workspace, 1)["command"]["detail"]
    workspace.write(**service, verify={"skip": ["command"]})
    checks = build(workspace, 0)
    assert (checks["command"]["status"], checks["service"]["status"]) == ("skipped", "skipped")
