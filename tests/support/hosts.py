"""Stand-ins for GPU hosts, and the claims of images that tell them apart."""

import os
import sys

from imagebuild.model.claims import Claims
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.stack import GpuCode, Stack

# As `nvidia-smi --query-gpu=index,name,driver_version,compute_cap --format=csv,noheader` prints.
V100 = "0, Tesla V100-SXM2-32GB, 535.104.05, 7.0\n1, Tesla V100-SXM2-32GB, 535.104.05, 7.0\n"
H800 = "".join(f"{index}, NVIDIA H800, 535.104.05, 9.0\n" for index in range(8))
RTX_5090 = "0, NVIDIA GeForce RTX 5090, 580.65.06, 12.0\n"

# A user's text at its worst.
AWKWARD = [
    "two words",
    "it's",
    '"quoted"',
    "$HOME $(id) `id` $$",
    "a,b",
    "数据集",
    "",
    "*",
    ":",
    "a\nb\\",
]

# NVIDIA's hook puts the driver in the container. This one only notes which GPUs it was to give.
_HOOK = f"""#!{sys.executable} -IS
import json, os, sys
bundle = json.load(sys.stdin)["bundle"]
config = json.load(open(bundle + "/config.json"))
gpus = dict(pair.split("=", 1) for pair in config["process"]["env"])["NVIDIA_VISIBLE_DEVICES"]
with open(os.path.join(bundle, config["root"]["path"], "granted-gpus"), "w") as note:
    note.write(gpus)
"""


def torch_claims(version, cuda, cudnn, code, driver, needs=RuntimeNeeds()):
    stack = Stack(
        "torch", version, cuda, cuda, cudnn, "2.27.3", "3.12.7", (), GpuCode.parse(code), driver
    )
    return Claims(f"torch{version}-cuda{cuda}-py3.12", stack, needs)


OLD = torch_claims(
    "2.6.0", "12.4", "9.1.0", "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", "525.60.13"
)
MIDDLE = torch_claims("2.9.0", "12.8", "9.12.0", "sm_75 sm_80 sm_90 sm_100 sm_120", "525.60.13")
NEW = torch_claims("2.9.1", "13.0", "9.13.0", "sm_75 sm_80 sm_90 sm_100 sm_120", "580.65.06")


def write_program(folder, name, text):
    """Returns the variables that put it on PATH."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)
    (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def with_nvidia_smi(folder, listing, details=""):
    text = f"#!/bin/sh\n[ $1 = -q ] && exec echo '{details}'\nprintf %s '{listing}'\n"
    return write_program(folder, "nvidia-smi", text)


def with_gpu_hook(folder):
    """An engine looks for the hook once, when it starts."""
    return write_program(folder, "nvidia-container-runtime-hook", _HOOK)
