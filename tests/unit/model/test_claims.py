from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagebuild.model.claims import Claims, from_labels, to_labels
from imagebuild.model.errors import InputError
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.stack import GpuCode, Stack

CLAIMS = Claims(
    id="torch2.8.0-cuda12.8-py3.12",
    stack=Stack(
        *("torch", "2.8.0", "12.8", "12.8.1", "9.10.2.21", "2.27.3", "3.12.15"),
        linked_in=("cudart",),
        gpu_code=GpuCode(("80", "90a"), ("90",)),
        lowest_driver="525.60.13",
    ),
    needs=RuntimeNeeds(shm_size=2**30, memlock=2**23, ipc="host", gpus="required"),
    recipe="abc",
    inputs={"base": "12"},
    libraries={"nvidia-nccl-cu12": "2.27.3"},
    overrides=("nvidia-nccl-cu12",),
    allowed=("driver-too-old",),
    target_gpus=("RTX 4090",),
    addons=("devel",),
    compiled={"apex": ["amp_C"]},
    tests=("echo '你好'\ntrue",),
)

# Images with these labels exist, so every later release must read them.
FORMAT_1 = {
    "imagebuild.format": "1",
    "imagebuild.id": "torch2.8.0-cuda12.8-py3.12",
    "imagebuild.framework": "torch",
    "imagebuild.framework.version": "2.8.0",
    "imagebuild.framework.cuda": "12.8",
    "imagebuild.cuda": "12.8.1",
    "imagebuild.cudnn": "9.10.2.21",
    "imagebuild.nccl": "2.27.3",
    "imagebuild.python": "3.12.15",
    "imagebuild.linked-in": "cudart",
    "imagebuild.gpu.architectures": "sm_80 sm_90a compute_90",
    "imagebuild.gpu.lowest-driver": "525.60.13",
    "imagebuild.gpu.targets": '["RTX 4090"]',
    "imagebuild.runtime.shm-size": "1g",
    "imagebuild.runtime.memlock": "8m",
    "imagebuild.runtime.stack": "64m",
    "imagebuild.runtime.ipc": "host",
    "imagebuild.runtime.gpus": "required",
    "imagebuild.runtime.infiniband": "auto",
    "imagebuild.libraries": "nvidia-nccl-cu12=2.27.3",
    "imagebuild.overrides": "nvidia-nccl-cu12",
    "imagebuild.allowed": "driver-too-old",
    "imagebuild.addons": "devel",
    "imagebuild.compiled": '{"apex": ["amp_C"]}',
    "imagebuild.tests": "[\"echo '你好'\\ntrue\"]",
    "imagebuild.recipe": "abc",
    "imagebuild.recipe.inputs": "base=12",
}


def test_what_is_known_of_the_program_survives_the_labels():
    claims = replace(
        CLAIMS,
        listed=("rich",),
        code_folder="/srv/my app",
        code_packages=("demo",),
        skipped_checks=("program:tools/*",),
    )
    assert from_labels(to_labels(claims)) == claims


def test_format_1_is_written_and_read():
    assert to_labels(CLAIMS) == FORMAT_1
    assert from_labels(FORMAT_1) == CLAIMS


def test_a_foreign_image_has_no_claims():
    assert from_labels({"maintainer": "NVIDIA"}) is None


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(InputError) as raised:
        from_labels(FORMAT_1 | {"imagebuild.format": "2"})
    assert "Upgrade" in raised.value.remedy


@pytest.mark.parametrize(
    ("label", "value"),
    [
        ("id", "a; rm -rf ~"),
        ("cuda", "12.8\nRUN true"),
        ("runtime.shm-size", "1g --privileged"),
        ("runtime.ipc", "container:other"),
        ("tests", '{"not": "a list"}'),
        ("compiled", "[" * 100_000),
    ],
)
def test_damaged_labels_are_refused(label, value):
    with pytest.raises(InputError, match="damaged"):
        from_labels(FORMAT_1 | {f"imagebuild.{label}": value})


@given(st.sampled_from(sorted(FORMAT_1)), st.text())
def test_whatever_is_accepted_can_be_written_and_read_again(label, value):
    claims = CLAIMS
    with suppress(InputError):
        claims = from_labels(FORMAT_1 | {label: value})
    assert from_labels(to_labels(claims)) == claims


def test_the_checks_of_user_defined_addons_travel_in_a_label():
    checks = {"mine": "echo '你好'\ntrue"}
    labels = FORMAT_1 | {"imagebuild.addons.checks": '{"mine": "echo \'你好\'\\ntrue"}'}
    assert from_labels(labels).addon_checks == checks
    assert to_labels(from_labels(labels)) == labels


@pytest.mark.parametrize("text", ['["a"]', '{"a": 1}', '{"a": ["b"]}', "{"])
def test_damaged_addon_checks_are_refused(text):
    with pytest.raises(InputError, match="damaged"):
        from_labels(FORMAT_1 | {"imagebuild.addons.checks": text})
