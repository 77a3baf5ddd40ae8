"""One module for each framework. Each imports its framework only when it is asked something."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any, Callable, cast

if TYPE_CHECKING:
    from typing import Protocol

    from ..facts import BuildInfo
    from ..libraries import Loaded

    class Framework(Protocol):
        """`gpu` is a device's index, or None for the CPU. Results are nested lists."""

        # Globs, relative to site-packages. Of the kernel libraries, the first with GPU code counts.
        KERNEL_LIBRARIES: tuple[str, ...]
        NATIVE_FOLDERS: tuple[str, ...]
        OPTIONAL_LIBRARIES: tuple[str, ...]  # file names whose needs may go unmet
        EXTRA_STEPS: dict[str, Callable[[], str]]

        def build(self) -> BuildInfo: ...

        def load_libraries(self) -> Loaded:
            """Make the framework itself find its CUDA libraries, as it would on a GPU."""

        def round_trip(self, array: Any) -> Any: ...

        def product(self, gpu: int | None) -> Any: ...

        def convolution(self, gpu: int | None) -> Any: ...

        def all_reduce(self, shares: list[list[float]]) -> Any: ...

        def own_check(self) -> str: ...


NAMES = ("torch", "tensorflow", "paddle", "jax", "onnxruntime")  # each is also its import name


def framework_probe(name: str) -> Framework:
    return cast("Framework", import_module(f"{__name__}.{name}"))
