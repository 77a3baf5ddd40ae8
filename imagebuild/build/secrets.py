"""Takes the secrets that a matrix names from the caller's variables, for the commands of builds."""

import os
from collections.abc import Iterable
from pathlib import Path

from imagebuild.addons import content_of
from imagebuild.model.cell import Cell
from imagebuild.model.errors import InputError


def require_secrets(cells: Iterable[Cell]) -> None:
    """Raise InputError if a secret of these images is not set, or is empty, as CI leaves it."""
    missing: set[str] = set()
    for cell in cells:
        missing.update(name for name in content_of(cell).secrets if not os.environ.get(name))
    if missing:
        raise InputError(
            f"The matrix names secrets that are not set here: {', '.join(sorted(missing))}.",
            f"Set each as a variable, as in `export {min(missing)}=...`, or remove it from"
            " `secrets`.",
        )


def write_secret_files(names: Iterable[str], folder: Path) -> dict[str, Path]:
    """Write each secret for any user of a command to read. A folder above must be private."""
    folder.mkdir(exist_ok=True)
    files = {name: folder / name for name in names}
    for name, path in files.items():
        path.write_bytes(os.environb[name.encode()])
        path.chmod(0o444)
    return files
