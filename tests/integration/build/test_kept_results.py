"""A command runs again only if one of its inputs has changed, on this machine or on any other."""

import json
import re
import shutil
from dataclasses import replace

import pytest

from imagebuild.model.errors import NetworkError
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.oci.store import Store
from imagebuild.site.settings import Site
from imagebuild.util.files import cache_folder
from tests.support.gateway import gateway
from tests.support.git import commit, pyproject, write_files
from tests.support.registry import running_registry
from tests.support.wheels import make_wheel
from tests.support.workspace import TORCH_ID, Workspace

pytestmark = pytest.mark.extended

# No two compiles give the same bytes, and neither do two runs of the step.
SETUP = """
import uuid, setuptools
token = [("TOKEN", f'"{uuid.uuid4()}"')]
setuptools.setup(ext_modules=[setuptools.Extension("native", ["native.c"], define_macros=token)])
"""
NATIVE = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", TOKEN, -1, NULL};
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
"""
FILES = {
    "native/pyproject.toml": pyproject("native", "needed"),
    "native/setup.py": SETUP,
    "native/native.c": NATIVE,
    "notes.txt": "one",
    "app/train.py": "",
    ".gitignore": "dockerfiles/\nmatrix.lock\n",
}
SOURCE = {"name": "native", "path": "native", "cuda": False}
STEP = "cat /proc/sys/kernel/random/uuid > /stamp"
SETTINGS = {
    "packages": {"source": [SOURCE], "pip": ["needed==1"]},
    "files": [{"source": "notes.txt", "destination": "/srv/"}],
    "steps": [STEP],
}
COMPILE, RUN = "compiling native", f"the step `{STEP}`"


def commands_in(log):
    """What ran, apart from our own commands, which take seconds and always give the same."""
    steps = re.findall(r"^== (.+) \([\d.]+ s\)$", log.read_text(), re.MULTILINE)
    return {step for step in steps if step.startswith(("compiling native", "the step", "install"))}


@pytest.fixture(scope="module")
def server(engine):
    with running_registry() as running:
        yield running


@pytest.fixture(scope="module")
def first(tmp_path_factory, site_env, wheel_index, server):
    """A project that has been built with no engine, and published."""
    for name, version in [("needed", "1"), ("needed", "2"), ("unrelated", "1")]:
        make_wheel(wheel_index.folder, name, version, {f"{name}.py": f"V = {version}"})
    env = site_env | {"IMAGEBUILD_REPOSITORY": f"{server.host}/kept", "IMAGEBUILD_ENGINE": "none"}
    workspace = Workspace(tmp_path_factory.mktemp("kept"), env)
    # The cache outlasts this run, and must not hold the package yet.
    files = FILES | {"native/run.txt": workspace.repository}
    commit(write_files(workspace.write(**SETTINGS).folder, files), {})
    workspace.result = workspace.build("--push")[TORCH_ID]
    assert commands_in(workspace / workspace.result["log"]) >= {COMPILE, RUN}
    return workspace


@pytest.fixture
def copy(first, tmp_path, engine):
    workspace = replace(first, folder=shutil.copytree(first, tmp_path / "copy"))
    yield workspace
    workspace.remove_images(engine)


@pytest.fixture
def runner(copy, tmp_path):
    """The same project on a machine with no results. It is spared the downloads."""
    cache = tmp_path / "cache/imagebuild"
    cache.mkdir(parents=True)
    for name in ("downloads", "tools"):
        (cache / name).symlink_to(cache_folder(name))
    return replace(copy, env=copy.env | {"XDG_CACHE_HOME": str(cache.parent)})


def commands_of(workspace, **env):
    """Assemble the image, and return the commands that this took."""
    workspace.run("shell", TORCH_ID, "--", "true", env=env)
    return commands_in(workspace / f".imagebuild/logs/{TORCH_ID}.shell.log")


def with_packages(**packages):
    return {"packages": SETTINGS["packages"] | packages}


@pytest.mark.parametrize(
    ("files", "settings", "commands"),
    [
        ({}, {"project": "app", "command": "python"}, {RUN}),
        ({}, {"ports": [80], "labels": {"a": "b"}}, set()),
        ({"notes.txt": "two"}, {}, {RUN}),
        ({}, {"env": {"A": "b"}}, {RUN}),
        ({"native/native.c": NATIVE + "\n"}, {}, {COMPILE, RUN}),
        ({}, with_packages(source=[SOURCE | {"env": {"CFLAGS": "-O0"}}]), {COMPILE, RUN}),
        ({}, with_packages(pip=["needed==2"]), {COMPILE, RUN}),
    ],
)
def test_only_what_an_input_reaches_runs_again(copy, files, settings, commands):
    write_files(copy.write(**SETTINGS | settings).folder, files)
    assert commands_of(copy) == commands


def test_a_second_runner_compiles_nothing_after_an_unrelated_change(runner, first):
    runner.write(**SETTINGS | with_packages(pip=["needed==1", "unrelated"]))
    tags = registry_of(first).tags()
    result = runner.build()[TORCH_ID]  # as for a pull request

    assert commands_in(runner / result["log"]) == {RUN}
    assert registry_of(first).tags() == tags
    assert registry_of(first).digest(TORCH_ID) == first.result["digest"]


def test_another_machine_and_sandbox_give_the_same_digest(runner, first):
    result = runner.build("--push", "--force", "--engine=docker")[TORCH_ID]

    assert commands_in(runner / result["log"]) == set()
    assert (result["status"], result["digest"]) == ("built", first.result["digest"])
    assert "static tier in docker" in (runner / result["log"]).read_text()


def test_a_damaged_result_is_fetched_again_or_else_made_again(copy, first, server):
    def damage():
        config = json.loads(registry_of(first).small_blob(image_of(first).config_digest))
        [key] = [
            e["comment"] for e in config["history"] if e.get("created_by", "")[-7:] == " native"
        ]
        layer = Store(None).find_layer(key)
        Store(None).path_of(layer.own_file).write_bytes(b"damaged")
        return layer.digest

    damage()
    assert commands_of(copy) == set()

    digest = damage()
    with gateway(server) as front:
        front.intercept = lambda method, path: digest in path and (200, {}, b"damaged")
        assert commands_of(copy, IMAGEBUILD_REPOSITORY=f"{front.host}/kept") == {COMPILE, RUN}


def test_an_image_that_fails_publishes_no_result(copy, first):
    step = "cat /proc/sys/kernel/random/uuid > /secret"
    result = copy.write(**SETTINGS | {"steps": [step], "tests": ["false"]}).build(
        "--push", status=1
    )
    image = Store(None).find_image("image-" + result[TORCH_ID]["image"].removeprefix("sha256:"))

    assert registry_of(first).digest(TORCH_ID) == first.result["digest"]
    new = [layer for layer in image.layers if layer.diff_id not in image_of(first).diff_ids]
    assert new
    for layer in new:
        with pytest.raises(NetworkError):
            registry_of(first).small_blob(layer.digest)


@pytest.mark.slow
def test_refresh_runs_every_command_again_and_the_old_results_stay_away(runner, first):
    def stamp():
        return runner.run("shell", TORCH_ID, "--", "cat", "/stamp").stdout

    before = stamp()
    result = runner.build("--refresh")[TORCH_ID]
    assert commands_in(runner / result["log"]) == {"installing system packages", COMPILE, RUN}

    refreshed = stamp()
    runner.build("--push", "--hold", "--force")
    assert stamp() == refreshed != before


@pytest.mark.slow
def test_two_builds_with_separate_empty_caches_give_one_digest(workspace, server, tmp_path):
    workspace.write(packages={"apt": ["tree"], "pip": ["six"]}, user="app", project="app")
    write_files(workspace.folder, {"app/train.py": ""})
    digests = set()
    for engine in ("none", "docker"):
        env = {"XDG_CACHE_HOME": str(tmp_path / engine)}
        env["IMAGEBUILD_REPOSITORY"] = f"{server.host}/alone-{engine}"
        digests.add(workspace.build("--push", f"--engine={engine}", env=env)[TORCH_ID]["digest"])
    assert len(digests) == 1


def registry_of(workspace):
    return Registry(Reference.parse(workspace.env["IMAGEBUILD_REPOSITORY"]), Site())


def image_of(workspace):
    return registry_of(workspace).read_image(TORCH_ID)
