"""The script that installs system packages, with the real apt in the base image."""

import pytest

from imagebuild.model.layout import SCRIPTS
from tests.support.cli import ROOT
from tests.support.containers import docker
from tests.support.index import serve_index
from tests.support.tools import free_port

SCRIPT = ROOT / "imagebuild/render/scripts/install-apt.sh"
# Nothing answers under these names, as on a closed network.
SOURCES = """
echo 'deb {dead}/debian bookworm main' > /etc/apt/sources.list
rm -f /etc/apt/sources.list.d/*
echo 'deb {dead}/compute/cuda/repos/debian12/x86_64 /' > /etc/apt/sources.list.d/cuda.list
echo 'deb {dead}/ubuntu noble main' > /etc/apt/sources.list.d/ubuntu.list
echo 'deb {dead}/apart/ bookworm-updates main' > /etc/apt/sources.list.d/security.list
echo 'Acquire::Retries::Delay "false";' > /etc/apt/apt.conf.d/quick
"""


@pytest.mark.slow
def test_each_source_goes_to_its_own_mirror_and_one_with_none_is_passed_over(base_image, tmp_path):
    dead = f"http://127.0.0.1:{free_port()}"
    with serve_index(tmp_path) as mirror:
        (tmp_path / "mirrors").write_text(
            f"APT_MIRROR={mirror.apt_url}\nSYSTEM_MIRRORS={dead}/apart {mirror.apt_url}\n"
        )
        mounts = [f"-v{tmp_path}/mirrors:/run/secrets/mirrors", f"-v{SCRIPT}:{SCRIPTS}/install"]
        script = SOURCES.format(dead=dead) + "sh /usr/local/bin/install tree; tree --version"
        docker("run", "--rm", "--network=host", *mounts, base_image, "sh", "-ec", script)
    suites = {path.split("/")[3] for _, path, _ in mirror.requests if "/dists/" in path}
    assert suites == {"bookworm", "bookworm-updates"}
