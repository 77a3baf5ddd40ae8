"""NVIDIA's user-mode driver, which the static tier lends to its container.

Some frameworks cannot be imported without `libcuda.so.1`, and some crash. With no GPU behind it,
the real library reports that there is no device, as it does on a host whose GPUs are hidden.
"""

import tarfile
import tempfile
from pathlib import Path
from typing import Final

from filelock import FileLock

from imagebuild.model.errors import OutsideError
from imagebuild.model.locked import CONDA_FORGE, LockedFile
from imagebuild.probe.facts import DRIVER_LIBRARY
from imagebuild.site.files import atomic_writer, cache_folder
from imagebuild.site.settings import Site
from imagebuild.sources import conda

# In the container. It is a volume, so nothing of it reaches the image.
DRIVER_FOLDER: Final = "/opt/imagebuild-driver"
# By the image's architecture.
DRIVER_PACKAGES: Final = {
    "amd64": LockedFile(
        name="cuda-compat-impl",
        version="595.45.04",
        filename="linux-64/cuda-compat-impl-595.45.04-h676940d_0.conda",
        sha256="501d1ba0dff19f595f5f5de5d7683b0741aa2e33097310bb53043d7ba0f0b549",
        size=41281310,
        source=CONDA_FORGE,
    ),
}


def driver_archive(architecture: str, site: Site) -> Path:
    """Return a tar file of the driver library and its links. Only the first call downloads.

    Raise ImagebuildError if the package is unknown or cannot be fetched.
    """
    if architecture not in DRIVER_PACKAGES:
        raise OutsideError(f"imagebuild knows no package of it for {architecture}.")
    package = DRIVER_PACKAGES[architecture]
    archive = cache_folder("tools") / f"driver-{package.sha256[:16]}.tar"
    with FileLock(archive.with_suffix(".lock")):
        if not archive.exists():
            _pack(package, archive, site)
    return archive


def _pack(package: LockedFile, archive: Path, site: Site) -> None:
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        prefix = Path(scratch, "prefix")
        conda.install([package], prefix, DRIVER_FOLDER, site)
        folder = next(prefix.rglob(DRIVER_LIBRARY)).parent
        with atomic_writer(archive) as stream, tarfile.open(fileobj=stream, mode="w") as members:
            for path in sorted(folder.glob("libcuda.so*")):
                members.add(path, path.name, filter=_owned_by_root)


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Make root the member's owner, since a rootless engine cannot give a file to another user."""
    member.uid, member.gid, member.uname, member.gname, member.mode = 0, 0, "", "", 0o755
    return member
