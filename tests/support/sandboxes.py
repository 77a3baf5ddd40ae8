"""Small images for a sandbox, made of BusyBox and of entries that a test lists."""

import hashlib
import io
import json
import os
import tarfile
from functools import cache
from pathlib import Path
from subprocess import check_output

from imagebuild.model.stack import Platform
from imagebuild.oci.image import Image
from tests.support.tools import conda_program, debian_files

ARCHITECTURE = {each.machine: each.architecture for each in Platform}[os.uname().machine]
PASSWD = "root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n"
GROUP = "root:x:0:\napp:x:1001:\nvideo:x:44:other,app\n"


def busybox():
    """An ordinary user cannot reach root's cache of tools, and is told where it is."""
    if told := os.environ.get("TEST_BUSYBOX"):
        return Path(told)
    return next(debian_files("busybox-static").glob("**/bin/busybox"))


def conda_bubblewrap():
    return Path(os.environ.get("TEST_BWRAP") or conda_program("bubblewrap") / "bin/bwrap")


def entry(name, content="", *, kind=tarfile.REGTYPE, mode=0o644, owner=(0, 0), link="", pax=()):
    member = tarfile.TarInfo(name)
    data = content.encode() if isinstance(content, str) else content
    member.type, member.mode, member.size, member.linkname = kind, mode, len(data), link
    member.uid, member.gid = owner
    member.mtime, member.pax_headers = 1_000_000_000, dict(pax)
    return member, data


def folder(name, mode=0o755, **more):
    return entry(name, kind=tarfile.DIRTYPE, mode=mode, **more)


def symlink(name, target, **more):
    return entry(name, kind=tarfile.SYMTYPE, link=str(target), **more)


def hard_link(name, target):
    return entry(name, kind=tarfile.LNKTYPE, link=str(target))


def tar_of(*entries, form=tarfile.PAX_FORMAT):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=form) as archive:
        for member, data in entries:
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


@cache
def busybox_tar():
    names = set(check_output([busybox(), "--list"], text=True).split()) - {"busybox"}
    return tar_of(
        entry("bin/busybox", busybox().read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in sorted(names)),
        entry("etc/passwd", PASSWD),
        entry("etc/group", GROUP),
        folder("tmp", 0o1777),
    )


def image_of(store, *tars, architecture=ARCHITECTURE, **settings):
    """An image of these layers. `settings` are such as Env and User."""
    layers = tuple(store.keep_tar([tar]) for tar in tars)
    return Image(json.dumps({"architecture": architecture, "config": settings}).encode(), layers)


def described(path):
    """Each entry of a tar, but for its time."""
    with tarfile.open(path) as archive:
        return {
            member.name: (
                *(member.type, member.mode, member.uid, member.gid, member.linkname),
                {key: value for key, value in member.pax_headers.items() if "xattr" in key},
                member.isreg() and hashlib.sha256(archive.extractfile(member).read()).hexdigest(),
            )
            for member in archive
        }
