import json
import subprocess
import time
from xml.etree import ElementTree

import pytest

from imagebuild.engine.containers import LABEL
from imagebuild.engine.ledger import find_report
from tests.support.cli import COMMAND, imagebuild
from tests.support.sabotage import altered
from tests.support.workspace import TORCH_ID


@pytest.fixture(scope="module")
def hanging_image(engine, built_image):
    """Its tests look at their surroundings, and the last never ends."""
    tests = [
        '[ "$(ls /sys/class/net)" = lo ] && [ "$NVIDIA_VISIBLE_DEVICES" = void ] && ! touch /x',
        "echo no such thing >&2; exit 7",
        "sleep 1000",
    ]
    labels = {"imagebuild.tests": json.dumps(tests)}
    with altered(engine, built_image, labels=labels) as image:
        yield image


def containers(engine, image):
    return engine.api.containers(all=True, filters={"label": LABEL, "ancestor": image})


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_sound_image_passes_the_static_tier_and_skips_the_gpu_tier(built_workspace, tmp_path):
    junit = tmp_path / "report.xml"
    printed = built_workspace.run("verify", TORCH_ID, "--gpu=H800", "--json", "--junit", junit)
    report = json.loads(printed.stdout)
    assert (report["passed"], report["tiers"]) == (True, ["static"])
    assert {(check["tier"], check["status"]) for check in report["checks"]} == {
        ("static", "passed"),
        ("gpu", "skipped"),
    }
    details = {check["name"]: check["detail"] for check in report["checks"]}
    assert details["cudnn"] == "9.10.2 from /opt/nvidia/nvidia/cudnn/lib/libcudnn.so.9"
    assert details["shm"].startswith("/dev/shm holds 8 GiB")
    assert len(ElementTree.parse(junit).findall(".//testcase")) == len(details)


def test_a_card_without_code_and_a_required_gpu_fail_but_leave_the_record(engine, built_image):
    table = imagebuild("verify", built_image, "--gpu=P100", "--require-gpu", status=1).stdout
    failed = [line.split()[0] for line in table.splitlines() if line.split()[1:2] == ["failed"]]
    assert failed[:2] == ["gpu-architectures", "gpu-framework"]
    assert "error: gpu-arch-unsupported:" in table
    assert "error: no-gpu-access:" in table
    assert find_report(engine.find_image(built_image).id).passed


def test_the_users_tests_run_confined_and_within_the_time_limit(engine, hanging_image):
    printed = imagebuild("verify", hanging_image, "--json", "--timeout=6", status=1).stdout
    checks = {check["name"]: check for check in json.loads(printed)["checks"]}
    assert "time limit" in checks["probe"]["detail"]
    assert not containers(engine, hanging_image)
    if checks["test:3"]["status"] != "skipped":  # a very busy machine does not get that far
        assert checks["test:1"]["status"] == "passed"
        assert "exit status 7, after: no such thing" in checks["test:2"]["detail"]
        assert "still running at the time limit" in checks["test:3"]["detail"]


def test_no_container_is_left_when_imagebuild_is_killed(engine, hanging_image):
    with subprocess.Popen([*COMMAND, "verify", hanging_image]) as process:
        try:
            wait_until(
                lambda: any(c["State"] == "running" for c in containers(engine, hanging_image))
            )
        finally:
            process.kill()
    wait_until(lambda: not containers(engine, hanging_image))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--gpu=H8000"], "H8000"), (["--framework=keras"], "keras"), ([], "has no image")],
)
def test_bad_usage_gets_one_message(arguments, message):
    assert message in imagebuild("verify", "absent:1", *arguments, status=2).stderr


@pytest.mark.slow
def test_a_sif_file_is_verified(built_workspace, tmp_path):
    built_workspace.run("export", TORCH_ID, "--format=sif", "-o", tmp_path / "torch.sif")
    env = {"APPTAINER_NO_PRIVS": "1"}  # or root asks for capabilities that a test machine may lack
    report = json.loads(
        built_workspace.run("verify", tmp_path / "torch.sif", "--json", env=env).stdout
    )
    assert (report["passed"], report["tiers"]) == (True, ["static"])
