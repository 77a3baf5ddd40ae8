"""Podman's failures. A script repeats what Podman 5.8 says, since the tests run as root."""

import docker
import pytest

from imagebuild.engine.podman import Podman
from imagebuild.model.errors import EngineError

NO_UIDS = (
    "Error: unable to copy from source docker://registry.example.com/debian:12-slim: unpacking"
    " failed (error: exit status 1; output: potentially insufficient UIDs or GIDs available in"
    " user namespace (requested 0:42 for /etc/gshadow): lchown /etc/gshadow: invalid argument)"
)


def test_a_user_with_no_range_of_uids_is_told_the_setting():
    engine = Podman(docker.APIClient("unix:///absent.sock", version="1.41"))
    engine.program = ("sh", "-c", 'echo "$0" >&2; exit 125', NO_UIDS)
    with pytest.raises(EngineError, match="no range of uids") as caught:
        engine.pull("registry.example.com/debian:12-slim", "linux/amd64")
    assert "ignore_chown_errors" in caught.value.remedy
