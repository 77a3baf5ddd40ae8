"""Writes an image as an OCI archive, an OCI layout or a SIF."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from imagebuild.engine.client import is_full_disk
from imagebuild.layers import store, tars
from imagebuild.layers.streams import coalesced, hex_of
from imagebuild.model.errors import DiskError, FailedError
from imagebuild.model.oci import Blob, OciImage
from imagebuild.registry.manifests import Manifest, blob_of, config_blob, make_index, make_manifest
from imagebuild.registry.reference import Reference
from imagebuild.site.settings import Site
from imagebuild.sources.conda import conda_tool


def manifest_blob(image: OciImage) -> Blob:
    manifest = _manifest(image)
    return blob_of(manifest.data, manifest.media_type)


def archive_chunks(
    image: OciImage, name: str | None, without: Collection[str] = ()
) -> Iterator[bytes]:
    """One tar. `name` is the tag that loading gives; `without`, digests of layers to leave out."""

    def entries() -> Iterator[bytes]:
        yield tars.folder_header("blobs") + tars.folder_header("blobs/sha256")
        for path, blob in _files(image, name).items():
            if blob.digest not in without:
                yield from tars.file_entry(path, blob.size, blob.read())
        yield tars.END

    return coalesced(entries())


def write_layout(image: OciImage, folder: Path) -> None:
    (folder / "blobs/sha256").mkdir(parents=True)
    for path, blob in _files(image, None).items():
        with (folder / path).open("wb") as stream:
            stream.writelines(blob.read())


def _files(image: OciImage, name: str | None) -> dict[str, Blob]:
    config, descriptor = config_blob(image), _manifest(image).descriptor
    if name:  # containerd finds an image only by its name in full
        keys = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
        descriptor["annotations"] = dict.fromkeys(keys, str(Reference.parse(name)))
    for_docker = {
        "Config": _path(config),
        "RepoTags": [name] if name else [],
        "Layers": [_path(layer) for layer in image.layers],
    }
    listings = {
        "oci-layout": json.dumps({"imageLayoutVersion": "1.0.0"}).encode(),
        "index.json": make_index([descriptor]).data,
        "manifest.json": json.dumps([for_docker]).encode(),
    }
    return {
        **{path: blob_of(data, "application/json") for path, data in listings.items()},
        **{_path(blob): blob for blob in (manifest_blob(image), config, *image.layers)},
    }


def _manifest(image: OciImage) -> Manifest:
    return make_manifest(config_blob(image), image.layers)


def _path(blob: Blob) -> str:
    return f"blobs/sha256/{hex_of(blob.digest)}"


def write_sif(image: OciImage, path: Path, site: Site, notify: Callable[[str], None]) -> None:
    program, search_path = _find_apptainer(site, notify)
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        store.scratch_folder() as room,
        tempfile.TemporaryDirectory(dir=path.parent, prefix=".imagebuild-") as beside,
    ):
        write_layout(image, room / "layout")
        unfinished = Path(beside, "image.sif").absolute()
        done = subprocess.run(
            [program, "build", "--disable-cache", unfinished, "oci:layout"],
            cwd=room,  # Apptainer reads a colon in the layout's path as the start of a tag
            # The whole image is unpacked there, and /tmp is often small.
            env={"APPTAINER_TMPDIR": str(room), **os.environ, "PATH": search_path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode and is_full_disk(done.stdout):
            raise DiskError(
                "The disk is full: Apptainer needs room for the unpacked image.",
                "Free some space, or set APPTAINER_TMPDIR to a folder on a larger disk.",
            )
        if done.returncode:
            said = "".join(f"\n  {line}" for line in done.stdout.splitlines()[-5:])
            raise FailedError(
                f"Apptainer could not make the SIF:{said}",
                "Export an OCI archive, and run `apptainer build` on it where Apptainer works.",
            )
        unfinished.replace(path)


def _find_apptainer(site: Site, notify: Callable[[str], None]) -> tuple[str, str]:
    """The program, and the PATH on which it finds `mksquashfs`."""
    search_path = os.environ.get("PATH", os.defpath)
    if program := shutil.which("apptainer") or shutil.which("singularity"):
        return program, search_path
    folder = conda_tool("apptainer", site, notify) / "bin"
    return str(folder / "apptainer"), f"{folder}{os.pathsep}{search_path}"
