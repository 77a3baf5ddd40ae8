"""Apptainer's program, which makes, reads and runs SIF files. It has no image store."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from imagebuild.engine.interface import is_full_disk
from imagebuild.model.errors import DiskError, EngineError, FailedError
from imagebuild.oci.archive import write_layout
from imagebuild.oci.image import Image
from imagebuild.oci.store import Store
from imagebuild.site.files import scratch_folder
from imagebuild.site.programs import capture, fetched_program, run_program


def find_apptainer() -> Path | None:
    """Return this host's Apptainer or Singularity, or else the one that has been fetched."""
    program = shutil.which("apptainer") or shutil.which("singularity")
    return Path(program) if program else fetched_program("apptainer", "apptainer")


def sif_labels(path: str, program: Path | None = None) -> dict[str, str]:
    """Return the labels of an image file, or none if they cannot be read here."""
    if Path(path).exists() and (program := program or find_apptainer()):
        printed = capture(
            [program, "inspect", "--json", "--labels", path], env=_path(program)
        ).stdout
        with suppress(ValueError, KeyError):
            return json.loads(printed)["data"]["attributes"]["labels"] or {}
    return {}


def exec_in_sif(
    program: Path,
    sif: Path,
    command: Sequence[str],
    stdin: str,
    home: Path,
    driver: Path | None,
    variables: Mapping[str, str],
) -> str:
    """Run a command in a SIF, apart from the caller's home and variables, and return its output.

    It gets the host's GPUs, unless `driver` is a folder in `home` with libraries to lend it.
    """
    kept = {name: os.environ[name] for name in ["CUDA_VISIBLE_DEVICES"] if name in os.environ}
    kept |= {"LD_LIBRARY_PATH": str(driver)} if driver else {}
    passed = {f"APPTAINERENV_{name}": value for name, value in {**kept, **variables}.items()}
    flags = ["--no-eval", "--cleanenv", f"--home={home}", f"--pwd={home}", "--no-mount=cwd"]
    flags += [] if driver else ["--nv"]
    done = run_program(
        [program, "exec", *flags, sif, *command], _path(program) | passed, stdin=stdin
    )
    if done.returncode:
        raise EngineError(f"Apptainer could not run {sif}: {done.stderr[-500:]}")
    return done.stdout


def _path(program: Path) -> dict[str, str]:
    """Return this environment, with the programs that come with Apptainer on its path."""
    search_path = f"{program.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    return {**os.environ, "PATH": search_path}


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
            [program, "build", "--disable-cache", unfinished, f"oci:{layout.name}"],
            cwd=layout.parent,  # Apptainer reads a colon in the layout's path as the start of a tag
            # The whole image is unpacked there, and /tmp is often small.
            env={"APPTAINER_TMPDIR": str(layout.parent), **_path(program)},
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
