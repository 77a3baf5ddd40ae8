"""One probe module for each framework. Each imports its framework only inside its functions."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any, Callable, cast

if TYPE_CHECKING:
    from typing import Protocol

    from ..facts import BuildInfo
    from ..libraries import LoadResult

    class FrameworkProbe(Protocol):
        """What each module of this package defines.

        `gpu` is a device's index, or None for the CPU. Computations return nested lists.
        """

        MODULE: str  # what to import; empty where there is no framework
        SYMBOLS: str  # a pattern for the names that extensions take from its libraries, if any
        # Globs, relative to site-packages. Of the kernel libraries, the first with GPU code counts.
        KERNEL_LIBRARIES: tuple[str, ...]
        NATIVE_FOLDERS: tuple[str, ...]
        OPTIONAL_LIBRARIES: tuple[str, ...]  # file names whose links are not checked
        EXTRA_STEPS: dict[str, Callable[[], str]]  # more static steps, by name

        def build_info(self) -> BuildInfo:
            """Return the framework's version, and the versions that it was compiled with."""

        def load_libraries(self) -> LoadResult:
            """Make the framework itself load its CUDA libraries, as it would on a GPU."""

        def round_trip(self, array: Any) -> Any:
            """Pass a NumPy array through the framework, and return it as a NumPy array."""

        def product(self, gpu: int | None) -> Any:
            """Return `workload.MATRIX` times itself."""

        def convolution(self, gpu: int | None) -> Any:
            """Return the convolution of `workload.MATRIX` with `workload.FILTER`."""

        def all_reduce(self, shares: list[list[float]]) -> Any:
            """Sum `shares`, one for each GPU, with NCCL, and return what each GPU then holds."""

        def check_gpu(self) -> str:
            """Run the framework's own test for a GPU, and say what passed. Raise if it fails."""


FRAMEWORK_NAMES = ("torch", "tensorflow", "paddle", "jax", "onnxruntime", "none")


def framework_probe(name: str) -> FrameworkProbe:
    """Return the probe module of a framework in FRAMEWORK_NAMES."""
    return cast("FrameworkProbe", import_module(f"{__name__}.{name}"))
