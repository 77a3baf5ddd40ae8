"""What someone who is not root can do in a container, by `run` and by `run.sh` alike."""

import json
import os

import pytest

from tests.support.cli import COMMAND
from tests.support.containers import docker, output_in
from tests.support.index import serve_index
from tests.support.processes import output_of
from tests.support.wheels import make_wheel
from tests.support.workspace import Workspace

pytestmark = pytest.mark.extended

AS_ORDINARY_USER = ("unshare", "--map-user=12345", "--map-group=12345")
TEXT = "it's $HOME"


@pytest.fixture(scope="module")
def project(tmp_path_factory, site_env, engine):
    """Its cuDNN is not the one that torch asks for, which pip would like to undo."""
    workspace = Workspace(tmp_path_factory.mktemp("inside"), site_env)
    volume = f"{workspace.repository}-volume"
    run = {
        "volumes": [
            "./models:/tmp/.cache/huggingface/hub",
            "./models:/tmp/.config/a/b:ro",
            f"{volume}:/data",
        ],
        "environment": ["TOKEN", f"TEXT={TEXT}"],
        "ports": [8888],
    }
    (workspace / "models").mkdir()
    make_wheel(workspace / "wheels", "small", "1.0", entry_points={"small": "os:getcwd"})
    make_wheel(workspace / "wheels", "torch", "2.16.0")
    for version, needs in (("1.0", "torch==2.8.0"), ("2.0", "torch==2.16.0")):
        make_wheel(workspace / "wheels", "vision", version, requires=[needs])
    workspace.folder.chmod(0o755)
    workspace.write({"cudnn": "9.12"}, run=run, user="1000")
    [workspace.result] = workspace.build().values()
    yield workspace
    workspace.remove_images(engine)
    docker("volume", "rm", volume, check=False)


@pytest.fixture(params=["run", "run.sh"])
def inside(request, project, tmp_path):
    """Runs a shell script in the project's image, and returns all that was printed."""
    name = project.result["id"]
    start = [*COMMAND, "run", name, "--"]
    start = start if request.param == "run" else [project / "dockerfiles" / name / "run.sh"]

    def run(script, *, user=AS_ORDINARY_USER, status=0, **variables):
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "USER": "ada"} | variables
        return output_of(*user, *start, "sh", "-ec", script, env=env, cwd=project, status=status)

    return run


def test_an_ordinary_user_is_at_home(inside):
    first = """
        test "$(whoami)" = ada
        bash -lc 'command -v python'
        touch ~/.cache/model ~/.cache/huggingface/token ~/.config/new ~/.config/a/new /data/kept
        mkdir -p "$TRITON_CACHE_DIR" && touch "$TRITON_CACHE_DIR/kernel"
        pip install --quiet --no-index --find-links wheels small vision
        command -v small
        pip freeze
        ! pip install --no-index --find-links wheels vision==2.0
        echo "$TOKEN, $TEXT"
    """
    said = inside(first, TOKEN="mine")
    assert "/opt/python/bin/python\n/opt/user/bin/small\n" in said
    assert {"torch==2.8.0", "vision==1.0", "nvidia-cudnn-cu12==9.12.0.46"} < set(said.split())
    assert "(constraint) torch==2.8.0" in said
    assert f"mine, {TEXT}\n" in said
    assert "stale" not in said
    inside('ls ~/.cache/model "$TRITON_CACHE_DIR/kernel" /data/kept')
    inside("test ! -e ~/.cache/model", IMAGEBUILD_CACHE="no")


def test_root_keeps_the_images_user_and_gets_the_sites_ca(inside, tmp_path):
    with serve_index(tmp_path, pass_on=False, tls=True) as server:
        host, port = server.root.removeprefix("https://").split(":")
        ask = f"import http.client as h; h.HTTPSConnection('{host}', {port}).connect()"
        script = f'id -u; touch ~/.cache/model; python -c "{ask}"'
        assert inside(script, user=(), SSL_CERT_FILE=str(server.ca)).startswith("1000\n")
        assert "CERTIFICATE_VERIFY_FAILED" in inside(script, user=(), status=1)


def test_a_stale_image_is_named(inside, project):
    matrix = project / "matrix.yaml"
    before = matrix.read_text()
    try:
        matrix.write_text(before + "env: {NEW: one}\n")
        project.run("render")
        assert "is stale" in inside("true")
        [listed] = json.loads(project.run("list", "--json").stdout)["images"]
        assert (listed["local"]["tiers"], listed["published"]) == (["static"], None)
        assert "own packages, files" in listed["local"]["stale"][0]
    finally:
        matrix.write_text(before)
        project.run("render")


def test_root_in_a_derived_image_cannot_replace_the_stack_either(project):
    flags = ["--user=0", f"--volume={project / 'wheels'}:/wheels"]
    script = "pip install -qU --no-index --find-links /wheels vision torch && pip freeze"
    said = output_in(project.result["reference"], "sh", "-c", script, flags=flags)
    assert {"torch==2.8.0", "vision==1.0"} < set(said.split())


def test_jupyter_listens_on_the_published_port_and_prints_the_hosts(project):
    script = (
        "from types import SimpleNamespace as S; c = S(ServerApp=S());"
        "exec(open('/etc/jupyter/jupyter_server_config.py').read());"
        "print(*vars(c.ServerApp).values())"
    )
    image, published = project.result["reference"], "--env=IMAGEBUILD_PORTS=127.0.0.1:9000:8888"
    assert output_in(image, "python", "-c", script) == ""
    assert (
        output_in(image, "python", "-c", script, flags=[published])
        == "0.0.0.0 8888 http://127.0.0.1:9000"
    )


def test_run_needs_no_writable_home_and_says_when_there_is_none(built_image, tmp_path):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("HOME", "XDG_"))}
    start = [*COMMAND, "run", built_image, "--", "true"]
    script = 'mount -t tmpfs -o ro none "$HOME" && exec "$@"'
    output_of(
        "unshare", "--mount", "sh", "-c", script, "sh", *start, env=env | {"HOME": str(tmp_path)}
    )
    said = output_of(*AS_ORDINARY_USER, *start, env=env, cwd=tmp_path, status=2)
    assert "Set HOME or XDG_CACHE_HOME" in said
    assert list(tmp_path.iterdir()) == []
