"""Made-up recipes, for code that only reads them."""

from hashlib import sha256

from imagebuild.model.cell import Cell
from imagebuild.model.claims import Claims
from imagebuild.model.locked import LockedFile, LockedImage
from imagebuild.model.recipe import Recipe
from imagebuild.model.sizes import GIB
from imagebuild.model.stack import GpuCode, Stack
from imagebuild.model.steps import Layer, LayerKind

STACK = Stack(
    framework="torch",
    version="2.8.0",
    variant="12.8",
    cuda="12.8.1",
    cudnn="9.10.2.21",
    nccl="2.27.3",
    python="3.12.15",
    gpu_code=GpuCode(sass=("70", "75", "80", "86", "90", "100", "120")),
    lowest_driver="525.60.13",
)


def wheel(name, size=GIB, version="1.0"):
    filename = f"{name}-{version}-py3-none-any.whl"
    return LockedFile(name, version, filename, sha256(name.encode()).hexdigest(), size)


def made_up_recipe(stack=STACK, **axes):
    """Its layers are a GiB for its CUDA and a GiB for itself."""
    cell = Cell(
        **{"framework": "torch", "version": "2.8.0", "cuda": "12.8", "python": "3.12"} | axes
    )
    cuda, own = wheel(f"cuda{cell.cuda}-{cell.platform.machine}"), wheel(cell.id)
    layers = (Layer("cuda", LayerKind.NVIDIA, (cuda,)), Layer("own", LayerKind.PACKAGES, (own,)))
    locked = LockedImage(cell.id, stack, None, python=(), wheels=(cuda, own), clients=())
    claims = Claims(cell.id, stack, recipe=own.sha256, inputs={"base": "1", "packages": "2"})
    return Recipe(cell, locked, cell.base, layers, claims, {}, cell.platform.machine)
