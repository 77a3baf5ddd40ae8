"""Apptainer's program, which makes SIF files and reads their labels. It has no image store."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from imagebuild.engine.interface import is_full_disk
from imagebuild.model.errors import DiskError, FailedError
from imagebuild.site.programs import capture


def find_apptainer() -> Path | None:
    """Return this host's Apptainer or Singularity, if it has one."""
    program = shutil.which("apptainer") or shutil.which("singularity")
    return Path(program) if program else None


def sif_labels(path: str) -> dict[str, str]:
    """Return the labels of an image file, or none if they cannot be read here."""
    if Path(path).exists() and shutil.which("apptainer"):
        command = ["apptainer", "inspect", "--json", "--labels", path]
        printed = capture(command).stdout
        with suppress(ValueError, KeyError):
            return json.loads(printed)["data"]["attributes"]["labels"] or {}
    return {}


def build_sif(program: Path, layout: Path, path: Path) -> None:
    """Convert an OCI layout to a SIF file, using the folder around the layout as scratch space."""
    path.parent.mkdir(parents=True, exist_ok=True)
    search_path = f"{program.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"  # mksquashfs
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".imagebuild-") as beside:
        unfinished = Path(beside, "image.sif").absolute()
        done = capture(
            [program, "build", "--disable-cache", unfinished, f"oci:{layout.name}"],
            cwd=layout.parent,  # Apptainer reads a colon in the layout's path as the start of a tag
            # The whole image is unpacked there, and /tmp is often small.
            env={"APPTAINER_TMPDIR": str(layout.parent), **os.environ, "PATH": search_path},
            stderr=subprocess.STDOUT,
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
