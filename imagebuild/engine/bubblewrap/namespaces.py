"""Makes this user root over folders of the host, with bubblewrap, and says why a host forbids it.

Root needs only a mount namespace. Anyone else gets a user namespace, in which they are uid 0.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from imagebuild.engine.bubblewrap import owners
from imagebuild.model.errors import EngineError

_CAP_SYS_ADMIN: Final = 21
_USUAL_IDS: Final = 65536
_OR_ENGINE: Final = "Or use a container engine."
SETTINGS: Path = Path("/proc/sys")
CONTAINER_MARKS: tuple[Path, ...] = (Path("/.dockerenv"), Path("/run/.containerenv"))


class SandboxError(EngineError):
    """The host does not let bubblewrap run a command over an image."""


def is_real_root() -> bool:
    """Return True if this process may mount, and give files to any user of an image."""
    if os.geteuid() != 0 or not int(_own_status("CapEff"), 16) >> _CAP_SYS_ADMIN & 1:
        return False
    sizes_of_ranges = Path("/proc/self/uid_map").read_text().split()[2::3]
    return sum(map(int, sizes_of_ranges)) >= _USUAL_IDS


def as_root(real_root: bool) -> list[str]:
    """Return bubblewrap's options for a program that sees the host's files, and may mount."""
    options = ["--die-with-parent", "--dev-bind", "/", "/", "--cap-add", "ALL"]
    if not real_root:
        options += ["--unshare-user", "--uid", "0", "--gid", "0"]
    return options


def host_python(script: str, *arguments: str) -> list[str]:
    """Return the command that runs one of our files, which needs only the standard library."""
    return [sys.executable, "-I", "-S", script, *arguments]


def recording_owners(link_owners: Path, command: Sequence[str]) -> list[str]:
    """Return a command that runs another, and records the owners that it gives to files."""
    return host_python(owners.__file__, str(link_owners), *command)


def refusal(said: str, program: Path, folder: Path) -> SandboxError:
    """Make the error for a trial that failed with this message, with the trees in `folder`."""
    said = said.partition(", likely because")[0].rstrip(".")  # bubblewrap's guess may mislead
    if "overlay" in said.lower():
        return SandboxError(
            f"bubblewrap cannot mount an overlay in {folder} ({said}).",
            "It needs Linux 5.11 or later, and a local file system such as ext4, XFS or Btrfs:"
            " not NFS, Lustre or a container's own root. Set XDG_CACHE_HOME to a folder on one."
            f" {_OR_ENGINE}",
        )
    cause, remedy = _cause(program)
    return SandboxError(f"{cause} ({said}).", f"{remedy} {_OR_ENGINE}")


def _cause(program: Path) -> tuple[str, str]:
    for name in ("user.max_user_namespaces", "kernel.unprivileged_userns_clone"):
        if _setting(name) == "0":
            return (
                f"This host allows no user namespaces, since {name} is 0",
                f"Ask the administrator to raise the sysctl {name}.",
            )
    in_container = any(mark.exists() for mark in CONTAINER_MARKS)
    if _own_status("Seccomp") == "2" or in_container:
        return (
            "This process may not make namespaces and mounts, as in a default Docker container",
            "Ask the administrator to start the container with `--security-opt seccomp=unconfined"
            " --security-opt apparmor=unconfined --security-opt systempaths=unconfined`, and with"
            " imagebuild's cache on a volume.",
        )
    if _setting("kernel.apparmor_restrict_unprivileged_userns") == "1":
        return (
            "AppArmor denies user namespaces to bubblewrap, as it does on Ubuntu since 24.04",
            f"Ask the administrator for an AppArmor profile of {program} that has"
            " `flags=(unconfined)` and the rule `userns,`.",
        )
    return (
        "bubblewrap cannot make a sandbox on this host",
        "Ask the administrator to allow this user to make user namespaces, and to mount in them.",
    )


def _setting(name: str) -> str:
    try:
        return SETTINGS.joinpath(*name.split(".")).read_text().strip()
    except OSError:
        return ""


def _own_status(name: str) -> str:
    for line in Path("/proc/self/status").read_text(errors="replace").splitlines():
        if line.startswith(f"{name}:"):
            return line.split()[1]
    return "0"
