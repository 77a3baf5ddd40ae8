"""Building with no engine, and using the result elsewhere. The made-up torch keeps it short."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.engines import running_engine
from tests.support.fake_torch import write_stack
from tests.support.git import pyproject, write_files
from tests.support.index import serve_index
from tests.support.podman import podman_in
from tests.support.registry import running_registry
from tests.support.tools import CACHE, conda_program
from tests.support.users import ordinary_user
from tests.support.workspace import TORCH_ID, Workspace

NO_ENGINE = {"DOCKER_HOST": "unix:///absent.sock"}
PROJECT = {
    "pyproject.toml": pyproject("demo"),
    "setup.py": "from setuptools import *\n"
    "setup(packages=['demo'], ext_modules=[Extension('demo._C', ['demo/c.c'])])",
    "demo/__init__.py": "",
    "demo/c.c": "#include <Python.h>\n"
    'static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", "compiled", -1, NULL};\n'
    "PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&module); }\n",
}


@pytest.fixture(scope="module")
def site_env(tmp_path_factory, engine):
    write_stack(folder := tmp_path_factory.mktemp("wheels"))
    with serve_index(folder) as index:
        yield {"IMAGEBUILD_PYTHON_INDEX": index.url}


def test_a_user_with_no_engine_and_no_root_gets_a_sif_that_runs(site_env):
    apptainer = conda_program("apptainer") / "bin"
    with ordinary_user() as user:
        workspace = Workspace(write_files(user.home / "demo", PROJECT))
        workspace.write(
            project=".", packages={"apt": ["openssh-client"]}, steps=["chown 7:8 /srv"], user="app"
        )
        env = site_env | NO_ENGINE | {"PATH": f"{os.environ['PATH']}:{apptainer}"}

        def run(*arguments):
            done = user.imagebuild(*arguments, cwd=workspace, env=env, showing=[CACHE])
            assert done.returncode == 0, done.stderr
            return done.stdout

        user.give(workspace.folder)
        [built] = json.loads(run("build", "--json"))["images"]
        [any_user] = [check for check in built["checks"] if check["name"] == "any-user"]
        assert (any_user["status"], "root" in any_user["detail"]) == ("skipped", True)

        run("export", TORCH_ID, "--format=sif")
        report = json.loads(run("verify", f"{TORCH_ID}.sif", "--json"))
        assert (report["passed"], report["sandbox"]) == (True, "apptainer")
        program = "import os, torch; os.chdir('/'); from demo import _C; print(_C.__doc__)"
        assert run("run", TORCH_ID, "--", "python", "-c", program) == "compiled\n"


def test_every_engine_pulls_and_passes_an_image_that_none_built(site_env, tmp_path):
    with running_registry() as server, tempfile.TemporaryDirectory(prefix="podman-") as home:
        env = site_env | {"XDG_CACHE_HOME": str(CACHE / "integration")}
        workspace = Workspace(write_files(tmp_path, PROJECT), env, f"{server.host}/ml")
        built = workspace.write(project=".").build("--push", "--free")[TORCH_ID]
        assert "static tier in bubblewrap" in (workspace / built["log"]).read_text()

        def verified_in(name, env):
            printed = workspace.run("verify", built["reference"], "--json", env=env).stdout
            report = json.loads(printed)
            return report["passed"] and report["sandbox"] == name

        for release in ("20", "28"):
            with running_engine(release) as daemon:
                assert verified_in("docker", daemon.env), release
        try:
            podman = podman_in(Path(home), "overlay") | {"IMAGEBUILD_ENGINE": "podman"}
            assert verified_in("podman", podman | NO_ENGINE)
        finally:
            subprocess.run(["umount", "--quiet", f"{home}/store/overlay"])
