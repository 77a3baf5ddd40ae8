"""Our choice of files, against that of a real `docker build`."""

import os
import shutil
import subprocess

import pytest

from imagebuild.build.buildkit import site_buildx
from imagebuild.projects.local_files import LocalFiles
from imagebuild.site.settings import load_site
from tests.support import trees
from tests.support.git import git, write_files

HOME = "dockerfiles/id/"
DOCKERFILE = "FROM scratch\nCOPY . /\n"
ODD = {0: "*\n!src/*/**", 1: "*\n!src/*/**\n!*.py", 2: "**/data\n!**/*.py\nsrc\nsrc/data"}


@pytest.fixture
def docker_takes(engine, tmp_path):
    buildx = site_buildx(load_site(), None, print)

    def build(folder, dockerfile):
        output = tmp_path / "output"
        command = [*buildx.program, "build", f"--output={output}", f"--file={dockerfile}", folder]
        env = {**os.environ, **buildx.environment}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        found = {str(path.relative_to(output)) for path in output.rglob("*") if path.is_file()}
        shutil.rmtree(output, ignore_errors=True)
        return found

    return build


def test_generated_trees_lose_what_docker_ignores(docker_takes, tmp_path):
    write_files(tmp_path, {"Dockerfile": DOCKERFILE})
    left_out = 0
    for number, rng in enumerate(trees.seeds(10)):
        patterns = trees.random_patterns(rng, [*trees.PARTS, "b**"])
        files = trees.random_tree(rng) | {".dockerignore": ODD.get(number, patterns)}
        folder = write_files(tmp_path / str(number), files)
        expected = docker_takes(folder, tmp_path / "Dockerfile")
        assert trees.chosen(folder) == expected, (number, files[".dockerignore"])
        left_out += len(files) - len(expected)
    assert left_out > 20


def test_a_plain_build_gets_the_files_that_we_chose(docker_takes, tmp_path):
    compared = 0
    for number, rng in enumerate(trees.seeds(6)):
        files = trees.random_tree(rng) | {"src/.env": "", "src/.venv/a.py": ""}
        folder = write_files(tmp_path / str(number), files)
        git(folder, "init", "--quiet")
        git(folder, "add", "--force", f":(literal){rng.choice(list(files))}")
        names = [".dockerignore", ".gitignore", "src/.gitignore", ".git/info/exclude"]
        patterns = {name: trees.random_patterns(rng) for name in rng.sample(names, 3)}
        write_files(folder, patterns)
        source = rng.choice([".", ".", "src"])
        if not trees.chosen(folder, source):
            continue
        local = LocalFiles(folder)
        ours = {
            "Dockerfile": DOCKERFILE,
            "Dockerfile.dockerignore": local.dockerignore(source, HOME),
        }
        taken = docker_takes(folder, write_files(folder / HOME, ours) / "Dockerfile")
        wanted = {*local.project(source), *(HOME + name for name in ours)}
        prefix = source.removeprefix(".")
        assert {n for n in taken if n.startswith((prefix, HOME))} == wanted, (number, patterns)
        compared += 1
    assert compared > 3
