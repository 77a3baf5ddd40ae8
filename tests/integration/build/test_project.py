"""A project with every kind of source, built once as a service."""

import json
import os
import subprocess

import pytest

from imagebuild.build.buildkit import site_buildx
from imagebuild.site.settings import load_site
from tests.support.git import commit, pyproject, write_files
from tests.support.index import serve_index
from tests.support.wheels import make_sdist, make_wheel
from tests.support.workspace import TORCH_ID, Workspace

pytestmark = pytest.mark.extended

LIST = "cd /app && find . ! -type d | LC_ALL=C sort"
KEPT = [".gitignore", "app/__init__.py", "app/_fast.abi3.so", "fast.c", "link", "pyproject.toml"]
KEPT = [f"./{name}" for name in (*KEPT, "requirements.txt")]
EXTENSION = """
[tool.setuptools]
packages = ['app']
ext-modules = [{name = 'app._fast', sources = ['fast.c'], py-limited-api = true}]
"""
FAST = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_fast"};
PyMODINIT_FUNC PyInit__fast(void) { return PyModuleDef_Init(&module); }
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory, site_env, engine):
    folder, served, tool = (tmp_path_factory.mktemp(name) for name in ("app", "served", "tool"))
    commit(tool, {"sub/pyproject.toml": pyproject("tool"), "sub/tool.py": ""})
    for name in ("named", "linked"):
        make_wheel(served, name, "1.0")
    by_address = make_wheel(served, "attn", "1.0+cu12")
    archive = make_sdist(
        served, "packed", "1.0", {"pyproject.toml": pyproject("packed"), "packed.py": ""}
    )
    local = make_wheel(folder / "wheels", "mine", "1.0")
    with serve_index(served, pass_on=False) as index:
        lines = ["-e .", "named", "linked", f"wheels/{local.name}"]
        lines += [f"{index.root}/files/{each.name}" for each in (by_address, archive)]
        lines += [f"git+{tool.as_uri()}#subdirectory=sub"]
        files = {
            "pyproject.toml": pyproject("app", "six", more=EXTENSION),
            "fast.c": FAST,
            "requirements.txt": "\n".join(lines),
            "app/__init__.py": "import named, linked, mine, attn, packed, tool\nWORD='one'",
            ".gitignore": ".env\nwheels/\nmany/\n",
            "app/.env": "TOKEN=secret",
            **{f"many/{number}": str(number) for number in range(120)},
        }
        (write_files(folder, files) / "link").symlink_to("/etc/os-release")
        indexes = [
            {"url": index.url, "packages": ["named"]},
            {"url": f"{index.url}index.html", "packages": ["linked"]},
        ]
        mirror = site_env["IMAGEBUILD_PYTHON_INDEX"]
        workspace = Workspace(folder, site_env).write(
            project=".",
            packages={"requirements": "requirements.txt", "index": indexes, "conda": ["jq"]},
            files=[{"source": f"many/{n}", "destination": "/etc/many/"} for n in range(120)],
            steps=[f'test "${{#PIP_INDEX_URL}}" = {len(mirror.rstrip("/"))}'],
            tests=["jq --version", 'test "$(cat /etc/many/119)" = 119'],
            command=["python", "-c", "import app._fast, os; print(app.WORD, os.getcwd())"],
            user="web",
            ports=[8000],
            healthcheck={"test": "true", "interval": "5s", "retries": 2},
            labels={"team": 'say "$HOME"'},
        )
        workspace.said = workspace.run("build").stderr
        yield workspace
    workspace.remove_images(engine)


def output(image, *command):
    start = ["docker", "run", "--rm", "--network=none", image]
    return subprocess.run([*start, *command], capture_output=True, text=True, check=True).stdout


def test_the_image_has_the_code_without_what_is_ignored(project):
    assert output(f"{project.repository}:{TORCH_ID}", "sh", "-c", LIST).split() == KEPT
    assert "Left out, as Git ignores them: app/.env, many/, wheels/" in project.said
    assert not list((project / "dockerfiles").rglob("__init__.py"))


def test_it_starts_as_the_service_that_the_matrix_describes(project, engine):
    image = f"{project.repository}:{TORCH_ID}"
    settings = engine.api.inspect_image(image)["Config"]
    assert (settings["ExposedPorts"], settings["Labels"]["team"]) == (
        {"8000/tcp": {}},
        'say "$HOME"',
    )
    assert settings["Healthcheck"] == {"Test": ["CMD", "true"], "Interval": 5 * 10**9, "Retries": 2}
    assert output(image, "whoami") == "web\n"
    assert project.run("run", TORCH_ID).stdout == "one /app\n"


def test_no_mirror_is_in_its_history(project, engine, wheel_index):
    history = json.dumps(engine.api.history(f"{project.repository}:{TORCH_ID}"))
    assert "online.sh" in history
    assert wheel_index.root not in history


@pytest.mark.slow
def test_its_dockerfile_builds_by_the_command_in_its_header(project, engine, base_image, site_env):
    header = (project / f"dockerfiles/{TORCH_ID}/Dockerfile").read_text()
    (words,) = (
        line.split()[3:] for line in header.splitlines() if line.startswith("#   docker build")
    )
    site, tag = load_site(), f"{project.repository}:plain"
    options = [
        f"--build-arg=BASE={base_image}",
        "--network=host",
        f"--secret=id=ca,src={site.ca_bundle}",
    ]
    options += [f"--build-arg=PYTHON_INDEX={site_env['IMAGEBUILD_PYTHON_INDEX'].rstrip('/')}"]
    buildx = site_buildx(site, None, print)
    command = [*buildx.program, "build", "--load", f"--tag={tag}", *options, *words]
    subprocess.run(command, cwd=project, env={**os.environ, **buildx.environment}, check=True)
    assert output(tag, "sh", "-c", LIST).split() == KEPT
    assert output(tag) == "one /app\n"


@pytest.mark.slow
def test_an_edit_rebuilds_it_and_nothing_else_does(project):
    assert project.build()[TORCH_ID]["status"] == "unchanged"
    (project / "app/__init__.py").write_text("WORD = 'two'")
    project.run("render", "--check")
    assert "the project's code changed" in project.run("plan", "--changed").stdout
    project.build()
    assert project.run("run", TORCH_ID).stdout == "two /app\n"
