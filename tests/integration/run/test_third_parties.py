"""A token that one run saves is for the user's own images alone."""

import os
import secrets

import pytest

import imagebuild
from tests.support.cli import COMMAND
from tests.support.containers import docker
from tests.support.processes import output_of
from tests.support.workspace import Workspace

SAVE, READ = "echo {} > /tmp/.cache/token", "cat /tmp/.cache/token || echo nothing"


@pytest.fixture
def names(image):
    """One image with imagebuild's labels, under the name of each of three repositories."""
    owner = f"registry.test:5000/{secrets.token_hex(4)}"
    names = [f"{owner}/{name}:1" for name in ("matrix", "site", "matrix-not")]
    for name in names:
        docker("tag", image, name)
    yield names
    docker("rmi", *names)


def test_a_third_partys_image_has_a_cache_of_its_own(names, tmp_path, monkeypatch):
    of_matrix, of_site, foreign = names
    monkeypatch.chdir(Workspace(tmp_path, repository=of_matrix[:-2]).write())
    monkeypatch.setenv("IMAGEBUILD_REPOSITORY", of_site[:-2])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(image, script):
        return output_of(*COMMAND, "run", image, "--", "sh", "-c", script).split()

    def by_script(image, script, **variables):
        text = imagebuild.launcher(image, "docker")["run.sh"].data.decode()
        env = os.environ | variables
        return output_of("sh", "-c", text, "run.sh", "sh", "-c", script, env=env).split()

    run(of_matrix, SAVE.format("mine"))
    assert "mine" in run(of_site, READ)
    assert "nothing" in run(foreign, f"{READ}; {SAVE.format('theirs')}")
    assert "mine" in by_script(of_matrix, READ)
    assert "theirs" in by_script(foreign, READ)
    assert "theirs" in by_script(of_matrix, READ, IMAGEBUILD_IMAGE=foreign)
    for runtime, name in (("compose", "compose.yaml"), ("devcontainer", "devcontainer.json")):
        assert b"imagebuild-cache-$" in imagebuild.launcher(of_matrix, runtime)[name].data
        assert b"imagebuild-cache-$" not in imagebuild.launcher(foreign, runtime)[name].data
