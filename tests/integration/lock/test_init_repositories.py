"""`init` reads a whole repository, and says what it did not read."""

import os
import subprocess

import pytest
import yaml

import imagebuild
from imagebuild.model.errors import InputError
from tests.support.git import pyproject, write_files


@pytest.fixture
def init(project):
    """Return a function that writes files, runs `init`, and returns the matrix as data."""
    for name in ("six", "click", "einops", "torchvision"):
        project.publish(name, "1.0")
    project.publish("torch", "2.7.1")
    project.publish("jax", "0.7.2")
    (project.workspace / "matrix.yaml").unlink()

    class Listener(imagebuild.Reporter):
        def message(self, text):
            project.said.append(text)

    def init(files, name="matrix.yaml", **options):
        for path, text in files.items():
            project.put(path, text)
        file = project.workspace / name
        imagebuild.Project.init(file, reporter=Listener(), **options)
        assert imagebuild.Project.load(file).plan().images
        matrix = yaml.load(file.read_text(), yaml.BaseLoader)
        return matrix | {axis: values[0] for axis, values in matrix["matrix"].items()}

    return init


def commit(folder, date="2026-01-01T00:00:00Z"):
    environment = {**os.environ, "GIT_COMMITTER_DATE": date}
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "First"]):
        subprocess.run(["git", *command], cwd=folder, env=environment, check=True)


def test_every_list_for_the_program_is_read_and_the_others_are_named(init, project):
    matrix = init(
        {
            "pyproject.toml": pyproject("app", "six"),
            "environment.yaml": "dependencies: [python=3.10]",
            "requirements_versions.txt": "torch==2.7.1\n-r requirements/shared.txt",
            "requirements/shared.txt": "click",
            "requirements.txt": "six>=99",
            "requirements-rocm.txt": "absent",
            "docs/requirements.txt": "absent",
        }
    )
    assert (matrix["framework"], matrix["python"]) == ("torch==2.7.1", "3.10")
    read = ["pyproject.toml", "requirements_versions.txt", "environment.yaml"]
    assert matrix["packages"]["requirements"] == read
    assert sorted(line for line in project.said if line.startswith("Not read")) == [
        "Not read (for development or documents): docs/requirements.txt",
        "Not read (for other hardware or systems): requirements-rocm.txt",
        "Not read (it cannot be resolved with the rest): requirements.txt",
    ]


@pytest.mark.parametrize(
    ("files", "framework"),
    [
        (
            {
                "pyproject.toml": pyproject(
                    "app", more="[tool.pixi.pypi-dependencies]\ntorch = '==2.7.1'"
                )
            },
            "torch==2.7.1",
        ),
        (
            {
                "pyproject.toml": pyproject(
                    "app", "six", more="optional-dependencies.train = ['jax']"
                )
            },
            "jax==0.7.2",
        ),
        ({"setup.py": "setup(name='a', extras_require={'fit': ['jax']})"}, "jax==0.7.2"),
        ({"requirements.txt": "six", "lib/net.py": "def f():\n    import paddle"}, "paddle==3."),
        ({"train.py": "import torch"}, "torch==2.8.0"),
        (
            {"requirements.txt": "six", "README.md": "```\npip install torch==2.7.1\n```"},
            "torch==2.7.1",
        ),
        ({"requirements.txt": "six", "tests/test_it.py": "import torch"}, "none"),
        ({"environment.yml": "dependencies: [openssl=1.1.1l, pytorch=2.7.1]"}, "torch==2.7.1"),
    ],
)
def test_the_framework_is_found_wherever_it_is_named(init, files, framework):
    matrix = init(files)
    assert matrix["framework"].startswith(framework)
    assert "pip" not in matrix.get("packages", ())


def test_a_git_requirement_brings_its_framework(init, tmp_path):
    write_files(tmp_path / "lib", {"pyproject.toml": pyproject("lib", "torch==2.7.1")})
    commit(tmp_path / "lib")
    assert (
        init({"requirements.txt": f"git+{(tmp_path / 'lib').as_uri()}"})["framework"]
        == "torch==2.7.1"
    )


@pytest.mark.parametrize(("readme", "warns"), [("It needs a GPU.", True), ("A parser.", False)])
def test_none_for_a_gpu_project_is_a_warning(init, project, readme, warns):
    assert init({"requirements.txt": "six", "README.md": readme})["framework"] == "none"
    assert project.has_said("warning: The framework is `none`") == warns


@pytest.mark.parametrize("name", ["load", "CUDAExtension"])
def test_code_that_compiles_as_it_runs_is_a_warning(init, project, name):
    code = f"from torch.utils.cpp_extension import {name}"
    init({"requirements.txt": "torch", "ops/fused.py": code, "ops/fused.cu": ""})
    assert project.has_said("warning: ops/fused.py compiles CUDA code") == (name == "load")


def test_the_extra_that_a_script_needs_is_taken(init, project):
    table = "scripts.demo = 'demo.cli:main'\n[project.optional-dependencies]\n"
    table += "all = ['click', 'einops']\ncli = ['click']\ndev = ['click']\n"
    code = {"demo/__init__.py": "", "demo/cli.py": "from . import ui", "demo/ui.py": "import click"}
    matrix = init({"pyproject.toml": pyproject("demo", "six", more=table), **code})
    assert matrix["packages"] == {"requirements": {"path": "pyproject.toml", "extras": ["cli"]}}
    assert project.has_said("Adding the extra cli: demo/ui.py imports click.")
    assert project.has_said("Extras not taken: all")


def test_the_readme_supplies_the_release_and_what_no_file_lists(init, project):
    project.publish("fancy-ops", "1.0")
    readme = """
## AMD
```
pip install torch==2.8.0 einops
```
## Install
```sh
$ git clone https://example.com/acme/thing.git && cd thing
$ conda create -n thing python=3.10
$ pip install torch==2.7.1 torchvision==0.22.1 --index-url https://download.pytorch.org/whl/cu118
$ pip install -r requirements.txt
```
You may want `pip install fancy_ops click`. Then:

    python tools/fit.py
"""
    code = "import os, torch, fancy_ops, a_stranger\ndef f():\n    import torchvision"
    matrix = init({"README.md": readme, "requirements.txt": "six", "tools/fit.py": code})
    assert (matrix["framework"], matrix["cuda"], matrix["python"]) == (
        "torch==2.7.1",
        "12.6",
        "3.10",
    )
    assert sorted(matrix["packages"]["pip"]) == ["fancy-ops", "torchvision"]


def test_a_dockerfile_gives_a_matrix_that_locks(init, project):
    project.publish("uvicorn", "1.0")
    dockerfile = """FROM nvidia/cuda:12.8.1-runtime-ubuntu22.04
RUN apt-get install -y python3.11 ffmpeg libjpeg-turbo8
WORKDIR /srv
COPY . .
RUN pip install -r requirements.txt uvicorn 'six>=99'
RUN ./fetch-models.sh
ENV GREETING="it's: #1"
EXPOSE 8000
CMD ["uvicorn", "api:app"]
"""
    matrix = init({"Dockerfile": dockerfile, "requirements.txt": "torch\nsix", "api.py": ""})
    assert (matrix["cuda"], matrix["python"]) == ("12.8", "3.11")
    assert (matrix["packages"]["pip"], matrix["packages"]["apt"]) == (["uvicorn"], ["ffmpeg"])
    assert (matrix["command"], matrix["ports"]) == ("uvicorn api:app", ["8000"])
    assert matrix["env"] == {"GREETING": "it's: #1"}
    for text in ("6: RUN ./fetch-models.sh", "rest): six>=99", "package): libjpeg-turbo8"):
        assert project.has_said(text)
    assert project.versions()["uvicorn"] == "1.0"


def test_a_dockerfiles_cuda_chooses_among_pypis_builds(init):
    assert (
        init(
            {
                "Dockerfile": "FROM nvidia/cuda:12.6.3-base\nRUN pip install torch",
                "a.py": "import torch",
            }
        )["framework"]
        == "torch==2.7.1"
    )


def test_old_pins_get_a_python_of_their_time(init, project):
    for name in ("imageio", "librosa", "tqdm"):
        project.index.dates[project.publish(name, "1.0", "numba").name] = "2021-04-01"
        project.index.dates[project.publish(name, "2.0").name] = "2025-04-01"
    old = project.publish("numba", "1.0", tag="cp39-cp39-manylinux_2_17_x86_64")
    project.index.dates |= {
        old.name: "2021-03-01",
        project.publish("numba", "2.0").name: "2025-01-01",
    }
    matrix = init({"requirements.txt": "imageio==1.0\nlibrosa==1.0\ntqdm==1.0"})
    assert (matrix["python"], matrix["packages"]["exclude_newer"]) == ("3.9", "2021-09-28")


def test_a_project_with_no_pins_is_dated_by_its_last_commit(init, project):
    project.index.dates[project.publish("torch", "2.0.1").name] = "2023-05-08"
    for version in ("2.7.1", "2.8.0"):
        project.index.dates[f"torch-{version}-py3-none-any.whl"] = "2025-08-06"
    commit(project.put("requirements.txt", "torch").workspace / ".", "2023-06-02T12:00:00Z")
    matrix = init({})
    assert (matrix["framework"], matrix["python"]) == ("torch==2.0.1", "3.10")
    assert matrix["packages"]["exclude_newer"] == "2023-06-16"


def test_a_project_that_setuptools_cannot_build_is_not_installed(init):
    code = {"models/a.py": "", "segment/b.py": ""}
    matrix = init({"pyproject.toml": pyproject("app", "six"), **code})
    assert matrix["project"] == {"path": ".", "install": "false"}


def test_a_workspace_gives_its_members_or_the_one_that_is_named(init, project):
    project.publish("common", "9.0")
    root = "[tool.uv]\nworkspace.members = ['libs/*']\nsources.common.workspace = true"
    project.put("pyproject.toml", root)
    project.put("libs/common/pyproject.toml", pyproject("common", "six"))
    project.put("libs/api/pyproject.toml", pyproject("api", "common", "torch==2.8.0"))
    project.put("libs/cli/pyproject.toml", pyproject("cli", "click"))
    project.uv("lock")
    project.publish("six", "2.0")
    assert init({})["framework"] == "torch==2.8.0"
    assert {each.package.name for each in project.image().sources} == {"api", "cli", "common"}

    (project.workspace / "matrix.yaml").unlink()
    matrix = init({}, packages=["api"])
    assert (matrix["repository"], matrix["project"]) == ("api", "libs/api")
    image = project.image()
    assert {each.package.name for each in image.sources} == {"api", "common"}
    assert project.versions(image)["six"] == "1.0"
    assert "click" not in project.versions(image)


def test_unrelated_projects_in_one_folder_are_a_question(init):
    with pytest.raises(InputError, match="several projects: serve, train"):
        init({"serve/requirements.txt": "six", "train/requirements.txt": "torch"})
    assert init({}, "train/matrix.yaml")["framework"] == "torch==2.8.0"


def test_a_second_matrix_gets_a_repository_of_its_own(init):
    first = init({"requirements.txt": "six"})
    assert init({}, "serve.yaml")["repository"] == f"{first['repository']}-serve"
