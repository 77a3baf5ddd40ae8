"""Writes an image as a SIF file, with Apptainer."""

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from imagebuild.engine.apptainer import apptainer_environment
from imagebuild.model.errors import DiskError, FailedError
from imagebuild.oci.archive import write_layout
from imagebuild.oci.image import Image
from imagebuild.oci.store import Store
from imagebuild.util.disks import is_full_disk
from imagebuild.util.files import scratch_folder
from imagebuild.util.programs import capture


@dataclass(frozen=True)
class SifFile:
    """A destination: a SIF, which Apptainer runs as it is."""

    path: Path
    program: Path
    store: Store

    def write(self, image: Image, tags: Sequence[str] = ()) -> None:
        """Write the file. It has no place for a tag."""
        with self.store.scratch() as scratch:
            write_layout(self.store.in_gzip(image), scratch / "layout")
            _build_sif(self.program, scratch / "layout", self.path)


def _build_sif(program: Path, layout: Path, path: Path) -> None:
    """Convert an OCI layout to a SIF file, using the folder around the layout as scratch space."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(path.parent) as beside:
        unfinished = Path(beside, "image.sif").absolute()
        done = capture(
            [program, "--nocolor", "build", "--disable-cache", unfinished, f"oci:{layout.name}"],
            cwd=layout.parent,  # Apptainer reads a colon in the layout's path as the start of a tag
            # The whole image is unpacked there, and /tmp is often small.
            env={"APPTAINER_TMPDIR": str(layout.parent), **apptainer_environment(program)},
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
