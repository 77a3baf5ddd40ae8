"""Debian's own tools give the same files to root and to an ordinary user."""

import subprocess
import sys

import pytest

from imagebuild.engine.bubblewrap.namespaces import is_real_root
from imagebuild.util.files import file_digest
from tests.support.sandboxes import conda_bubblewrap, described
from tests.support.users import CHECKOUT, ordinary_user

BUILD = """
import os, sys
from pathlib import Path
from imagebuild.build.bootstrap import bootstrap_debian
from imagebuild.engine.bubblewrap.sandbox import Bubblewrap
from imagebuild.engine.sandbox import Command
from imagebuild.oci.store import Store
from imagebuild.site.settings import load_site
from tests.support.sandboxes import image_of

program, scripts, out = map(Path, sys.argv[1:])
bootstrap_debian("bookworm", out / "base.tar", load_site(), print, lambda: program)
script = "sh /scripts/install-apt.sh openssh-client dbus iputils-ping fontconfig; useradd -m app"
variables = {"SOURCE_DATE_EPOCH": "1700000000"}
command = Command(("sh", "-ec", script), variables, network=True, mounts={"/scripts": scripts})
store = Store(None)
with Bubblewrap(program, store) as sandbox:
    image = sandbox.load(image_of(store, (out / "base.tar").read_bytes()))
    sys.exit(sandbox.run_keeping(image, command, "/", out / "system.tar", print).status)
"""


@pytest.mark.slow
@pytest.mark.skipif(not is_real_root(), reason="needs root")
def test_a_base_and_its_packages_are_the_same_for_root_and_for_a_user(store, tmp_path):
    program = conda_bubblewrap()
    command = [sys.executable, "-c", BUILD, program, CHECKOUT / "imagebuild/render/scripts"]
    subprocess.run([*command, tmp_path], cwd=CHECKOUT, check=True)
    with ordinary_user() as user:
        done = user.run(*command, user.home, showing=[program.parents[1]], cwd=CHECKOUT)
        assert done.returncode == 0, done.stdout + done.stderr
        assert file_digest(user.home / "base.tar") == file_digest(tmp_path / "base.tar")
        system = described(user.home / "system.tar")
    assert system == described(tmp_path / "system.tar")
    assert system["home/app/.profile"][2:4] == (1000, 1000)
    assert system["etc/shadow"][2:4] == (0, 42)
    assert system["usr/bin/ssh-agent"][1] == 0o2755
    assert system["usr/bin/ssh-agent"][3] > 0
