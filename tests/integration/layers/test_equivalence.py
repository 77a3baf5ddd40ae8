"""Splicing installs what the Dockerfile's uv installs."""

import json
import re
import subprocess
import sys
import zipfile

import pytest
from uv import find_uv_bin

from imagebuild.build.buildkit import site_buildx
from imagebuild.build.splicer import InstallScheme, splice
from imagebuild.oci.store import read_pieces
from imagebuild.oci.tars import tree_tar
from imagebuild.site.settings import load_site
from tests.support.containers import output_in
from tests.support.layers import tar_files
from tests.support.wheels import make_wheel
from tests.support.workspace import TORCH_ID

# The whole list of differences, as docs/layers.md states it. Names and modes are equal throughout.
OTHER_CONTENT = re.compile(
    r".*\.dist-info/(INSTALLER|RECORD)"  # they name the installer, and hash its launchers
    r"|.*\.pyc"  # each holds its source's modification time
    r"|/var/cache/ldconfig/aux-cache"  # inode numbers
)

# Each installer has its own wording for an entry point's launcher, so only its first line counts.
LIST_FILES = """
import hashlib, json, os, stat
found = {}
for top in ("/etc", "/opt", "/root", "/tmp", "/usr/local", "/var/cache", "/workspace"):
    for folder, folders, files in os.walk(top):
        for path in [os.path.join(folder, name) for name in [".", *folders, *files]]:
            status, content = os.lstat(path), None
            if stat.S_ISLNK(status.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(status.st_mode) and not os.path.ismount(path):
                with open(path, "rb") as stream:
                    data = stream.read()
                is_launcher = path.startswith("/opt/python/bin/") and b"sys.exit(" in data[-80:]
                content = hashlib.sha256(data.split()[0] if is_launcher else data).hexdigest()
            found[path] = [oct(status.st_mode), status.st_uid, status.st_gid, content]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def plain_image(built_workspace, base_image, wheel_index):
    """From the rendered folder, with no imagebuild."""
    site = load_site()
    buildx, tag = site_buildx(site, None, print), f"{built_workspace.repository}:plain"
    subprocess.run(
        [
            *(*buildx.program, "build", "--quiet", "--network=host", f"--tag={tag}"),
            *(f"--build-arg=BASE={base_image}", f"--build-arg=PYTHON_INDEX={wheel_index.url}"),
            *([f"--secret=id=ca,src={site.ca_bundle}"] if site.ca_bundle else []),
            built_workspace / "dockerfiles" / TORCH_ID,
        ],
        env=buildx.environment,
        check=True,
    )
    return tag


@pytest.mark.extended
def test_a_plain_docker_build_passes_verification(built_workspace, plain_image):
    assert json.loads(built_workspace.run("verify", plain_image, "--json").stdout)["passed"]


@pytest.mark.extended
def test_the_spliced_and_the_plain_image_hold_the_same_files(built_image, plain_image, engine):
    images = [engine.image(name) for name in (built_image, plain_image)]
    spliced, plain = (
        {
            path: facts[:3] if OTHER_CONTENT.fullmatch(path) else facts
            for path, facts in json.loads(output_in(image.id, "python", "-Bc", LIST_FILES)).items()
        }
        for image in images
    )

    assert set(images[1].diff_ids[:3]) < set(images[0].diff_ids)  # the system's files need no look
    assert images[0].diff_ids != images[1].diff_ids
    assert "/opt/python/lib/python3.12/site-packages/torch/lib/libtorch_cuda.so" in spliced
    assert {
        p: (spliced.get(p), plain.get(p)) for p in spliced | plain if spliced.get(p) != plain.get(p)
    } == {}


@pytest.mark.parametrize("option", ["--prefix", "--target"])
def test_a_wheel_with_every_kind_of_member_is_placed_as_uv_places_it(tmp_path, option):
    members = {
        "odd/__init__.py": "",
        "odd/lib.so": "library",
        "odd/__pycache__/shipped.pyc": "bytecode",
        "odd_one-1.data/scripts/script": "#!python -u\nprint(1)\n",
        "odd_one-1.data/scripts/shell": "#!/bin/sh\n",
        "odd_one-1.data/scripts/command": "loses to the entry point",
        "odd_one-1.data/headers/odd.h": "header",
        "odd_one-1.data/data/share/odd.txt": "data",
        "odd_one-1.data/purelib/pure.py": "pure",
    }
    wheel = make_wheel(
        tmp_path / "wheels", "Odd.One", "1", members, entry_points={"command": "odd:main"}
    )
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.mkdir("odd/empty")
    python = "{}.{}".format(*sys.version_info)
    destination = (
        InstallScheme.for_python(python) if option == "--prefix" else InstallScheme.for_nvidia()
    )
    install = ["pip", "install", "--no-config", "--no-cache", "--no-index", "--offline", "odd-one"]
    places = ["--find-links", wheel.parent, option, tmp_path / "root" / destination.data]
    subprocess.run([find_uv_bin(), *install, "--python", sys.executable, *places], check=True)
    with (tmp_path / "own").open("wb") as own:
        pieces = splice({wheel.name: wheel}, destination, own).pieces

    def comparable(tar, interpreter):
        shebang = f"#!{interpreter}\n".encode()
        return {
            path: mode
            if OTHER_CONTENT.fullmatch(path) or path.endswith("/command")
            else (mode, data and data.removeprefix(shebang))
            for path, (mode, data) in tar_files(b"".join(tar)).items()
            # The Dockerfile removes the first two, and only a wheel from a folder gets the last.
            if not re.search(r"/\.lock$|^opt/nvidia/bin|/uv_cache.json$", path)
        }

    assert comparable(
        read_pieces(pieces, [tmp_path / "own", wheel]), "/opt/python/bin/python"
    ) == comparable(tree_tar(tmp_path / "root"), sys.executable)
