"""Refuses a slim image, which has no compiler, where something in it compiles at run time."""

from typing import Final

from imagebuild.addons import addons_of
from imagebuild.model.cell import Cell
from imagebuild.model.errors import InputError
from imagebuild.model.locked import LockedImage

SKIPPED_CHECKS: Final = ("torch.compile",)  # on the CPU, that calls the C++ compiler
# What each package builds with the system's compiler, the first time that it is used.
_COMPILES: Final = {
    "triton": "the launcher of each kernel",
    "pytorch-triton": "the launcher of each kernel",
    "deepspeed": "its ops",
    "flashinfer-python": "its kernels",
    "tilelang": "its kernels",
    "pycuda": "its kernels",
    "pykeops": "its formulas",
    "pytensor": "its graphs",
}


def refuse_run_time_compilers(cell: Cell, locked: LockedImage) -> None:
    """Raise InputError if the cell is slim, and one of its packages or add-ons needs a compiler."""
    if not cell.slim:
        return
    start = f"{cell.id} cannot be slim, which leaves out the compiler:"
    for addon in addons_of(cell):
        if addon.keeps_nvcc:
            raise InputError(
                f"{start} the add-on {addon.name} is there to compile.",
                "Remove `slim`, or that add-on.",
            )
    installed = {wheel.name for wheel in locked.wheels}
    installed.update(source.package.name for source in locked.sources)
    if names := sorted(installed & _COMPILES.keys()):
        reasons = ", and ".join(f"{name} compiles {_COMPILES[name]}" for name in names)
        raise InputError(
            f"{start} {reasons} at run time.",
            "Remove `slim`. Or if your program never uses that, leave it out with"
            f" `packages.exclude_dependencies: [{', '.join(names)}]`.",
        )
