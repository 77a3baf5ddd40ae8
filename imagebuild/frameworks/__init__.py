"""The registry of frameworks. Other code asks one for a capability, and never tests its name."""

from collections.abc import Mapping
from typing import Final

from imagebuild.frameworks.builtin import Jax, NoFramework, OnnxRuntime, Paddle, TensorFlow, Torch
from imagebuild.frameworks.framework import Framework

FRAMEWORKS: Final[Mapping[str, Framework]] = {
    framework.name: framework
    for framework in (Torch(), TensorFlow(), Jax(), Paddle(), OnnxRuntime(), NoFramework())
}


def find_framework(name: str) -> Framework | None:
    """Return the framework that a name such as `PyTorch`, `paddlepaddle-gpu` or `tf` means."""
    wanted = "".join(filter(str.isalnum, name.lower())).removesuffix("gpu")
    return next((f for f in FRAMEWORKS.values() if wanted in (f.name, *f.aliases)), None)


def commands_for(name: str) -> tuple[str, ...]:
    """Return the commands of the framework whose name starts `name`, such as an image's id."""
    return next((f.commands for f in FRAMEWORKS.values() if name.startswith(f.name)), ())


def index_address(source: str) -> str:
    """Return the address of a vendor's index, such as `pytorch-cu126`, or raise KeyError."""
    vendor, _, variant = source.rpartition("-cu")
    for framework in FRAMEWORKS.values():
        if framework.vendor and vendor == framework.vendor and variant.isdecimal():
            return framework.vendor_index.format(variant)
    raise KeyError(source)
