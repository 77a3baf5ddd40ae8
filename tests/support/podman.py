"""A real Podman with folders of its own."""

import os
import shutil

from tests.support.tools import conda_program


def podman_in(home, driver="vfs"):
    """Write Podman's settings in a folder, whose path must be short, and return the variables."""
    prefix = conda_program("podman")
    shutil.copytree(prefix / "etc/containers", home / ".config/containers")
    (home / "storage.conf").write_text(
        f'[storage]\ndriver = "{driver}"\ngraphroot = "{home}/store"\nrunroot = "{home}/run"\n'
    )
    (home / "containers.conf").write_text(
        f'[containers]\nnetns = "none"\n[network]\nnetwork_config_dir = "{home}/networks"\n'
        f'[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nlock_type = "file"\n'
        f'events_logger = "none"\ntmp_dir = "{home}/tmp"\ncdi_spec_dirs = ["{home}/cdi"]\n'
    )
    return {
        "PATH": f"{os.environ['PATH']}:{prefix / 'bin'}",
        "HOME": str(home),
        "CONTAINERS_CONF": f"{home}/containers.conf",
        "CONTAINERS_STORAGE_CONF": f"{home}/storage.conf",
        "PODMAN_IGNORE_CGROUPSV1_WARNING": "1",
    }
