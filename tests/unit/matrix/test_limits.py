"""Each refusal comes in a process whose memory and processor time are capped."""

import resource
import subprocess
import sys

import pytest

from imagebuild.model.sizes import MIB

LOAD_EACH = """
import pathlib, sys
from imagebuild.matrix.expand import load_matrix
from imagebuild.model.errors import InputError
for name in sys.argv[1:]:
    try:
        load_matrix(pathlib.Path(name))
    except InputError as error:
        print(error.message)
"""
AXES = "framework: torch==2.8.0, cuda: 12.8, python: 3.12"
MINORS = ", ".join(f"9.{minor}" for minor in range(1000))
BOMB = "a0: &a0 {}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
PAST_A_LIMIT = {
    "limit of 4 MiB": "#" * (4 * MIB + 1),
    "500,000 values": BOMB.format("x"),
    "32,000,000 characters": BOMB.format("x" * MIB),
    "limit of 32": "matrix: " + "[" * MIB,
    "1,000,000 cells are more than the limit of 200,000": (
        f"matrix: {{{AXES}, cudnn: &m [{MINORS}], nccl: *m}}"
    ),
    "limit of 1,000": f"matrix: {{{AXES}}}\nexclude: [{'a, ' * 1001}]",
}


def _cap():
    resource.setrlimit(resource.RLIMIT_AS, (400 * MIB, 400 * MIB))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    files = [tmp_path_factory.mktemp("limit") / "matrix.yaml" for _ in PAST_A_LIMIT]
    for file, text in zip(files, PAST_A_LIMIT.values(), strict=True):
        file.write_text(text)
    command = [sys.executable, "-c", LOAD_EACH, *files]
    printed = subprocess.run(command, preexec_fn=_cap, capture_output=True, text=True, check=True)
    return dict(zip(PAST_A_LIMIT, printed.stdout.splitlines(), strict=True))


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused(refusals, limit):
    assert limit in refusals[limit]


def test_a_flood_of_faults_is_cut_short(refusal):
    message = refusal("".join(f"key{number}: x\n" for number in range(200)))
    assert message.endswith("and 150 more")
