"""The real pip under `online.sh`, as a build runs it."""

import os
import subprocess
import sys

import pytest

from tests.support.cli import ROOT
from tests.support.index import serve_index
from tests.support.wheels import make_wheel

ONLINE = ["sh", ROOT / "imagebuild/render/scripts/online.sh"]


def test_pip_takes_a_mirror_on_plain_http(tmp_path):
    wheel = make_wheel(tmp_path, "tool", "1.0")
    pip = [sys.executable, "-m", "pip", "download", "--no-cache-dir", "--dest=got", "tool"]
    with serve_index(tmp_path, pass_on=False) as index:
        # This is loopback too, under a name that pip does not know for that.
        mirror = index.url.replace("127.0.0.1", "127.1")
        env = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull, "PYTHON_INDEX": mirror}
        env["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"
        done = subprocess.run(
            [*ONLINE, *pip], env=env, cwd=tmp_path, capture_output=True, text=True
        )

    assert done.returncode == 0, done.stderr
    assert (tmp_path / "got" / wheel.name).exists()


@pytest.mark.parametrize(
    ("variables", "trusted"),
    [
        ({"PYTHON_INDEX": "https://mirror.example/simple"}, ""),
        ({"FIND_LINKS": "http://a.example:81/x", "PIP_TRUSTED_HOST": "own"}, "own a.example:81"),
    ],
)
def test_no_certificate_goes_unchecked_for_that(variables, trusted):
    command = [*ONLINE, "sh", "-c", 'printf %s "${PIP_TRUSTED_HOST:-}"']
    env = {"PATH": os.environ["PATH"]} | variables
    assert subprocess.check_output(command, env=env, text=True) == trusted
