"""Installing as a user does, outside the checkout. The made-up torch keeps it short."""

import json
import os
import subprocess
import sys

import pytest
from uv import find_uv_bin

from imagebuild.engine.ledger import recorded
from tests.support.cli import ROOT
from tests.support.fake_torch import write_stack
from tests.support.index import serve_index
from tests.support.tools import conda_program


def wheel(folder):
    subprocess.run([find_uv_bin(), "build", "-q", "--wheel", "--out-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize(
    ("python", "source"),
    [
        pytest.param(lambda: sys.executable, wheel, id="wheel"),
        pytest.param(
            lambda: conda_program("python") / "bin/python",
            lambda _: f"git+{ROOT.as_uri()}",
            id="git-on-the-newest-python",
        ),
    ],
)
def test_init_then_build_gives_a_verified_image(python, source, tmp_path, engine):
    environment, project, wheels = (tmp_path / name for name in ("venv", "project", "wheels"))
    subprocess.run([python(), "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin/pip", "install", "-q", source(tmp_path)], check=True)
    project.mkdir()
    wheels.mkdir()
    write_stack(wheels)

    def imagebuild(*arguments):
        variables = os.environ | {"IMAGEBUILD_PYTHON_INDEX": index.url}
        command = [environment / "bin/imagebuild", *arguments]
        return subprocess.check_output(command, cwd=project, env=variables, text=True)

    with serve_index(wheels) as index:
        imagebuild("init")
        with (project / "matrix.yaml").open("a") as matrix:  # leave the user's own images alone
            matrix.write("repository: imagebuild-test-installed\n")
        [result] = json.loads(imagebuild("build", "--json"))["images"]
        assert (result["status"], result["passed"]) == ("built", True)
        assert result["image"] in recorded()
        imagebuild("clean", "*")
    assert engine.find_image(result["reference"]) is None
