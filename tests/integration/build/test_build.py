import json
import secrets
import shutil
from dataclasses import replace

import pytest

from imagebuild.util.files import cache_folder
from tests.support.containers import docker, output_in
from tests.support.index import serve_index
from tests.support.wheels import make_wheel
from tests.support.workspace import TORCH, TORCH_ID, Workspace

SECOND_PYTHON = "torch2.8.0-cuda12.8-py3.11"
NEWER_LIBRARIES = "torch2.8.0-cuda12.8-cudnn9.12-nccl2.28-py3.12"
FAILING = f"{TORCH_ID}-failing"
AWKWARD = """a b "c" 'd' $HOME `id` \\ \\$ # 你好"""


@pytest.fixture(scope="module")
def several(tmp_path_factory, site_env, engine, built_image):
    """One run of three images, of which one fails. The first also has content of the user's."""
    workspace = Workspace(tmp_path_factory.mktemp("several"), site_env)
    (workspace / "my notes.txt").write_text("copied")
    workspace.write(
        {"python": "3.11"},
        include=[
            TORCH | {"cudnn": "9.12", "nccl": "2.28"},
            TORCH | {"name": "failing", "tests": ["echo sorry; false"]},
        ],
        overrides=[
            {
                "select": {"python": "3.11"},
                "packages": {"apt": ["tree"], "pip": ["six"]},
                "env": {"GREETING": AWKWARD},
                "files": [{"source": "my notes.txt", "destination": f"/opt/{AWKWARD}/"}],
                "steps": ['cat > /opt/step <<"END"\nFROM $GREETING\nEND'],
                "ports": [8888],
            }
        ],
    )
    results = workspace.build("--jobs", "2", status=1)
    yield workspace, results
    workspace.remove_images(engine)
    engine.remove_image(results[FAILING]["image"])


def test_a_built_image_is_verified_labelled_and_logged(built_workspace, built_image, engine):
    labels = engine.image(built_image).labels
    assert labels["imagebuild.id"] == TORCH_ID
    assert labels["imagebuild.cudnn"] == "9.10.2.21"
    assert labels["imagebuild.base.origin"] in ("bootstrapped", "pulled")
    assert "== verify" in (built_workspace / f".imagebuild/logs/{TORCH_ID}.log").read_text()


def test_building_again_changes_nothing(built_workspace, built_image, engine):
    lock = (built_workspace / "matrix.lock").read_bytes()
    result = built_workspace.build()[TORCH_ID]
    assert (result["status"], result["image"]) == ("unchanged", engine.image(built_image).id)
    assert (built_workspace / "matrix.lock").read_bytes() == lock
    built_workspace.run("render", "--check")


def test_a_tagged_image_that_fails_later_is_said_to_keep_its_tag(
    built_workspace, built_image, tmp_path
):
    copy = replace(built_workspace, folder=shutil.copytree(built_workspace, tmp_path / "copy"))
    own_reports = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    failed = copy.build("--require-gpu", env=own_reports, status=1)[TORCH_ID]
    assert f"It keeps the tag {built_image}" in failed["error"]["remedy"]


def test_a_cell_that_its_wheels_refuse_is_named_beside_a_good_one(built_workspace, tmp_path):
    copy = replace(built_workspace, folder=shutil.copytree(built_workspace, tmp_path / "copy"))
    copy.write({"framework": ["torch==2.8.0", "torch==2.99.0"]})
    (wheels := tmp_path / "wheels").mkdir()
    make_wheel(wheels, "torch", "2.99.0")  # for the CPU alone
    with serve_index(wheels, pass_on=False) as index:
        mirrors = {"vendors": {"pytorch-cu128": index.url}}
        (settings := tmp_path / "settings.yaml").write_text(json.dumps({"mirrors": mirrors}))
        env = {"IMAGEBUILD_PYTHON_INDEX": index.url, "IMAGEBUILD_SETTINGS": str(settings)}
        said = copy.run("build", env=env)
    assert "torch2.99.0-cuda12.8-py3.12 is dropped: no-source" in said.stderr
    assert "unchanged" in said.stdout


@pytest.mark.extended
def test_a_failed_image_has_no_tag_and_stops_no_other(several, engine):
    workspace, results = several
    assert {name: result["status"] for name, result in results.items()} == {
        SECOND_PYTHON: "built",
        NEWER_LIBRARIES: "built",
        FAILING: "failed",
    }
    assert "sorry" in results[FAILING]["findings"][0]["message"]
    assert engine.image(results[FAILING]["image"]).tags == ()
    assert engine.find_image(f"{workspace.repository}:{FAILING}") is None


@pytest.mark.slow
def test_the_next_images_wheels_arrive_while_one_is_verified(workspace, wheel_index):
    name = f"zz{secrets.token_hex(4)}"  # last in order, and in no cache
    wheel = make_wheel(wheel_index.folder, name, "1", {f"{name}.py": ""})
    second = TORCH | {"name": "second", "packages": {"pip": [name]}}
    results = workspace.write(include=[second]).build()

    assert [result["status"] for result in results.values()] == ["built", "built"]
    [cached] = cache_folder("downloads").glob(f"*/{wheel.name}")
    assert cached.stat().st_mtime < (workspace / results[TORCH_ID]["log"]).stat().st_mtime


@pytest.mark.extended
def test_a_second_python_shares_every_nvidia_layer(several, built_image, engine):
    history = engine.api.history(built_image)[::-1]
    with_files = [
        entry["CreatedBy"] for entry in history if entry["Size"] or "WORKDIR" in entry["CreatedBy"]
    ]
    up_to_nccl = with_files.index("imagebuild: nccl") + 1
    first = engine.image(built_image).diff_ids
    second = engine.image(several[1][SECOND_PYTHON]["image"]).diff_ids
    assert first[:up_to_nccl] == second[:up_to_nccl]
    assert first[up_to_nccl] != second[up_to_nccl]


@pytest.mark.extended
def test_explicit_libraries_replace_the_frameworks_pins(several):
    result = several[1][NEWER_LIBRARIES]
    script = "import torch; print(torch.backends.cudnn.version())"
    assert output_in(result["reference"], "python", "-c", script) == "91200"
    [nccl] = [check for check in result["checks"] if check["name"] == "nccl"]
    assert nccl["detail"].startswith("2.28.9")


@pytest.mark.extended
def test_the_users_content_arrives_as_written(several, engine):
    image = several[1][SECOND_PYTHON]["reference"]
    script = 'printenv GREETING; cat "/opt/$GREETING/my notes.txt" /opt/step; tree --version'
    lines = output_in(image, "sh", "-ec", f"python -c 'import six'; {script}").splitlines()
    assert lines[:2] == [AWKWARD, "copiedFROM $GREETING"]
    assert lines[2].startswith("tree v")
    assert "8888/tcp" in engine.api.inspect_image(image)["Config"]["ExposedPorts"]


def test_the_entry_point_names_the_missing_flags(built_image):
    bare = docker("run", "--rm", "--network=none", built_image, "echo", "ran")
    assert bare.stdout == "ran\n"
    assert "--shm-size=8g" in bare.stderr
    sized = docker("run", "--rm", "--network=none", "--shm-size=8g", built_image, "true")
    assert "--shm-size" not in sized.stderr
