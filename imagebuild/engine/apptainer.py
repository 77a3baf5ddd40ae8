"""Apptainer's program, which makes, reads and runs SIF files. It has no image store."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from imagebuild.model.errors import EngineError
from imagebuild.util.programs import capture, fetched_program, run_program


def find_apptainer() -> Path | None:
    """Return this host's Apptainer or Singularity, or else the one that has been fetched."""
    program = shutil.which("apptainer") or shutil.which("singularity")
    return Path(program) if program else fetched_program("apptainer", "apptainer")


def sif_labels(path: str, program: Path | None = None) -> dict[str, str]:
    """Return the labels of an image file, or none if they cannot be read here."""
    if Path(path).exists() and (program := program or find_apptainer()):
        printed = capture(
            [program, "inspect", "--json", "--labels", path], env=apptainer_environment(program)
        ).stdout
        with suppress(ValueError, KeyError):
            return json.loads(printed)["data"]["attributes"]["labels"] or {}
    return {}


def must_unpack(program: Path | None) -> bool:
    """Return True if Apptainer can run a SIF only by unpacking it: with no root, setuid or FUSE."""
    if program is None or os.geteuid() == 0 or os.access("/dev/fuse", os.R_OK | os.W_OK):
        return False
    settings = capture([program, "buildcfg"], env=apptainer_environment(program)).stdout
    return "APPTAINER_SUID_INSTALL=0" in settings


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
    if not driver:
        flags.append("--nv")
    if must_unpack(program):
        flags.append("--unsquash")
    done = run_program(
        [program, "exec", *flags, sif, *command],
        apptainer_environment(program) | passed,
        stdin=stdin,
    )
    if done.returncode:
        raise EngineError(f"Apptainer could not run {sif}: {done.stderr[-500:]}")
    return done.stdout


def apptainer_environment(program: Path) -> dict[str, str]:
    """Return this environment, with the programs that come with Apptainer on its path."""
    search_path = f"{program.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    return {**os.environ, "PATH": search_path}
