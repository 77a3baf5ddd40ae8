"""JAX. `jax` and `jaxlib` are for the CPU; a plugin for each CUDA major holds the GPU code."""

from imagebuild.frameworks.framework import Build, Framework, Packaging
from imagebuild.model.versions import numbers

# These releases changed only the Python package, and kept the plugin of the release before.
_PLUGIN_VERSIONS = {"0.4.37": "0.4.36", "0.5.2": "0.5.1"}


class Jax(Framework):
    """JAX, with its CUDA plugin."""

    name = "jax"
    title = "JAX"
    aliases = ("jaxlib", "jaxcuda", "jaxcuda12", "jaxcuda13")
    project = "jax"
    oldest = "0.4.25"
    native_folder = "jaxlib"
    components = ("cuda-nvrtc",)  # cuDNN compiles kernels with it; older releases leave it out
    declares_cuda_minor = False

    def distributions(self, build: Build) -> tuple[str, ...]:
        plugin = f"jax-cuda{numbers(build.cuda)[0]}"
        return ("jax", "jaxlib", f"{plugin}-plugin", f"{plugin}-pjrt")

    def own_requirements(self, build: Build) -> tuple[str, ...]:
        """Name each wheel, since the extras of old releases name wheels that PyPI lacks."""
        version = _PLUGIN_VERSIONS.get(build.version, build.version)
        _, *native = self.distributions(build)
        return (f"jax=={build.version}", *(f"{name}=={version}" for name in native))

    def packagings(self, version: str) -> tuple[Packaging, ...]:
        return tuple(
            Packaging(
                f"jax-cuda{major}-plugin",
                _PLUGIN_VERSIONS.get(version, version),
                extras=("with-cuda", "cuda11-pip" if major == 11 else f"cuda{major}"),
                kernels=f"jax-cuda{major}-pjrt",
            )
            for major in (11, 12, 13)
        )
