"""A 1 MB image with imagebuild's labels, whose `report` program says what a container was given."""

import gzip
import io
import json
import subprocess
import tarfile
from functools import cache
from pathlib import Path

from imagebuild.model.claims import to_labels
from imagebuild.oci.manifests import LAYER_TYPE, ZSTD_TYPE, OciImage, blob_of, digest_of
from imagebuild.oci.streams import inflated, zstd_compressed
from tests.support.tools import debian_files

_REPORT = r"""#!/bin/sh
show() { printf 'report %s %s\n' "$1" "$(printf %s "$2" | od -An -v -tx1 | tr -d ' \n')"; }
show shm_kib "$(df -Pk /dev/shm | awk 'NR == 2 { print $2 }')"
show memlock_kib "$(ulimit -l)"
show stack_kib "$(ulimit -s)"
show uid "$(id -u)"
show first_process "$(cat /proc/1/comm)"
show home "$(test -w "$HOME" && echo writable)"
show ipc "$(readlink /proc/self/ns/ipc)"
show network "$(readlink /proc/self/ns/net)"
show terminal "$(test -t 0 && echo yes)"
show files "$(ls)"
show data "$(ls /data* 2>/dev/null)"
show gpus "$(cat /granted-gpus 2>/dev/null; ls /dev | sed -n 's/^nvidia//p')"
show image "$(cat /image)"
for name in TEXT IMAGEBUILD_LAUNCHED CUDA_VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES PYTHONPATH; do
    eval "show $name \"\$$name\""
done
for argument; do show argument "$argument"; done
"""


def read_report(output):
    """What `report` printed, with its arguments as a list."""
    report = {"arguments": []}
    for line in output.splitlines():
        if "report " in line:
            key, _, value = line.rpartition("report ")[2].partition(" ")
            text = bytes.fromhex(value).decode()
            if key == "argument":
                report["arguments"].append(text)
            else:
                report[key] = text
    assert "shm_kib" in report, output
    return report


def own_namespace(kind):
    """As `report` would show it, were it shared."""
    return str(Path("/proc/self/ns", kind).readlink())


def small_image(claims=None):
    """With no claims, a foreign image. `python` and `torchrun` are other names for `report`."""
    layers = [_programs(), _archive({"image": (claims.id if claims else "foreign").encode()})]
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {
            "Env": ["PATH=/bin", "NVIDIA_VISIBLE_DEVICES=all"],
            "Cmd": ["report"],
            "Labels": to_labels(claims) if claims else {},
        },
        "rootfs": {"type": "layers", "diff_ids": [digest_of(layer) for layer in layers]},
    }
    blobs = (blob_of(gzip.compress(layer, 1, mtime=0), LAYER_TYPE) for layer in layers)
    return OciImage(json.dumps(config).encode(), tuple(blobs))


def docker_archive(image, reference):
    """What `docker load` reads, and Podman and Apptainer too."""
    layers = {f"{n}.tar": gzip.decompress(b"".join(b.read())) for n, b in enumerate(image.layers)}
    manifest = [{"Config": "config.json", "RepoTags": [reference], "Layers": list(layers)}]
    index = {"manifest.json": json.dumps(manifest).encode(), "config.json": image.config}
    return _archive(index | layers)


def load(image, reference, *, engine="docker", env=None):
    data = docker_archive(image, reference)
    result = subprocess.run([engine, "load"], input=data, env=env, capture_output=True)
    assert result.returncode == 0, result.stderr
    return reference


@cache
def _programs():
    busybox = debian_files("busybox-static") / "bin/busybox"
    names = subprocess.check_output([busybox, "--list"], text=True).split()
    links = {f"bin/{name}": "busybox" for name in names if name != "busybox"}
    links |= {"bin/python": "report", "bin/torchrun": "report"}
    files = {"bin/busybox": busybox.read_bytes(), "bin/report": _REPORT.encode()}
    return _archive({"bin": None, "etc": None, "tmp": None} | files | links)


def _archive(members):
    """Bytes make a file, a text makes a link, and None makes a folder."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.mode = 0o1777 if name == "tmp" else 0o755
            if isinstance(content, bytes):
                member.size = len(content)
            elif content:
                member.type, member.linkname = tarfile.SYMTYPE, content
            else:
                member.type = tarfile.DIRTYPE
            archive.addfile(member, io.BytesIO(content) if member.size else None)
    return buffer.getvalue()


def in_zstd(image):
    """The same image, with its layers compressed as `compression: zstd` does."""
    tars = (inflated(layer.read()) for layer in image.layers)
    layers = (blob_of(b"".join(zstd_compressed(tar)), ZSTD_TYPE) for tar in tars)
    return OciImage(image.config, tuple(layers))
