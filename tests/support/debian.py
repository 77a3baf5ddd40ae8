"""Debian's archive and its keys, on any host that has apt."""

import re
import subprocess
from functools import cache
from pathlib import Path

from tests.support.tools import debian_files

_KEYRING = "usr/share/keyrings/debian-archive-keyring.gpg"


@cache
def archive_address():
    """The one that this host's apt uses or, on Ubuntu, mmdebstrap's default. It ends in a slash."""
    command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    for address in subprocess.check_output(command, text=True).split():
        if re.fullmatch(r"https?://.*/debian/", address):
            return address
    program = (debian_files("mmdebstrap") / "usr/bin/mmdebstrap").read_text()
    return re.search(r"'(https?://[^/' ]+/debian)'", program)[1] + "/"


def keyring():
    own = Path("/", _KEYRING)
    return own if own.exists() else debian_files("debian-archive-keyring") / _KEYRING
