"""`scripts/setup` on hosts that lack a suitable Python. Their programs are stand-ins."""

import shutil
import subprocess

import pytest

from tests.support.cli import ROOT
from tests.support.hosts import write_program

MAKES_VENV = "mkdir -p .venv/bin; for name in pip python; do cp /bin/true .venv/bin/$name; done"
OLD_PYTHON = '#!/bin/sh\n[ "$1" = --version ] && echo Python 3.10.12\n'
NEW_PYTHON = f'#!/bin/sh\n[ "$1" != -m ] || {{ {MAKES_VENV}; }}\n'
WITHOUT_VENV = "#!/bin/sh\ncase $2 in *ensurepip*) exit 1; esac\n"
APT = """#!/bin/sh
echo "$*" >> apt.log
case $* in *python3.11-venv) cp bin/new bin/python3.11; esac
"""


@pytest.fixture
def setup(tmp_path):
    def setup(uid, **programs):
        write_program(tmp_path / "scripts", "setup", (ROOT / "scripts/setup").read_text())
        (tmp_path / "pyproject.toml").touch()
        usual = {"id": f"#!/bin/sh\necho {uid}\n", "docker": "#!/bin/sh\n", "apt-get": APT}
        for name, text in (usual | {"new": NEW_PYTHON} | programs).items():
            write_program(tmp_path / "bin", name, text)
        for name in ("cat", "cksum", "cp", "dirname", "mkdir"):
            (tmp_path / "bin" / name).symlink_to(shutil.which(name))
        env = {"PATH": str(tmp_path / "bin")}
        return subprocess.run(tmp_path / "scripts/setup", env=env, capture_output=True, text=True)

    return setup


def test_a_user_with_an_old_python_is_told_its_version_and_what_helps(setup):
    done = setup(1000, python3=OLD_PYTHON)

    assert done.returncode == 3
    assert "has Python 3.10.12" in done.stderr
    assert "apt install python3.11-venv" in done.stderr


def test_uv_gives_that_user_a_python(setup, tmp_path):
    assert setup(1000, python3=OLD_PYTHON, uv=f"#!/bin/sh\n{MAKES_VENV}\n").returncode == 0
    assert (tmp_path / ".venv/installed").exists()


def test_root_gets_a_newer_python_from_apt(setup, tmp_path):
    assert setup(0, python3=OLD_PYTHON).returncode == 0
    assert (tmp_path / "apt.log").read_text().endswith(" python3.11-venv\n")


def test_a_python_that_only_lacks_its_venv_module_is_named(setup):
    done = setup(1000, python3=OLD_PYTHON, **{"python3.12": WITHOUT_VENV})

    assert (done.returncode, "lacks: python3.12-venv" in done.stderr) == (3, True)
