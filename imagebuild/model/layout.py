"""Where things are inside an image."""

from typing import Final

from imagebuild.model.versions import minor_of

PYTHON_PREFIX: Final = "/opt/python"
PYTHON: Final = f"{PYTHON_PREFIX}/bin/python"
# No Python version is in this path, so every Python and framework on one CUDA shares its layers.
NVIDIA_TARGET: Final = "/opt/nvidia"
# A link to the folder of the framework's native libraries, for `java.library.path`.
NATIVE_LIBRARIES: Final = "/opt/native"
NVCC_PREFIX: Final = "/opt/nvcc"
# Not /usr/local/cuda/compat: NVIDIA's toolkit would turn that on for any older host, GeForce too.
FORWARD_PREFIX: Final = "/opt/forward-driver"
TOOLS_PREFIX: Final = "/opt/tools"  # only where a package is compiled
CUDA_HOME: Final = "/opt/cuda"
SCRIPTS: Final = "/usr/local/bin"  # where the add-ons' scripts go
ENTRYPOINT: Final = f"{SCRIPTS}/imagebuild-entrypoint"
# A launcher that has applied the image's runtime needs sets this, to quiet the entry point.
LAUNCHED_VARIABLE: Final = "IMAGEBUILD_LAUNCHED"
# A launcher that publishes ports lists them here, so that servers listen beyond the loopback.
PORTS_VARIABLE: Final = "IMAGEBUILD_PORTS"
USER_PACKAGES: Final = "/opt/user"  # where pip installs for a user who is not root
SHARED_CACHE: Final = "/var/cache/user"  # any user may write here, and so in a new volume on it
HUB_CACHE: Final = "/opt/huggingface"  # holds the models that are part of the image
# The caches that are not in ~/.cache by themselves, with the folder there that each is given.
CACHE_VARIABLES: Final = {
    "CUDA_CACHE_PATH": "cuda",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "torchinductor",
    "JAX_COMPILATION_CACHE_DIR": "jax",
    "CUPY_CACHE_DIR": "cupy",
    "KERAS_HOME": "keras",
    "PADDLE_PDX_CACHE_HOME": "paddlex",
}
CONSTRAINTS: Final = f"{PYTHON_PREFIX}/constraints.txt"  # keeps installers off the GPU stack


def site_packages(python: str, prefix: str = PYTHON_PREFIX) -> str:
    """Return the site-packages folder of an image with this version of Python."""
    return f"{prefix}/lib/python{minor_of(python)}/site-packages"
