"""The names by which a lock and the settings say where a file comes from."""

from typing import Final

PYPI: Final = "pypi"
CONDA_FORGE: Final = "conda-forge"
DIRECT: Final = "direct"  # a file that is named by its address, or by a path beside the matrix
VENDORS: Final = ("pytorch", "paddle", "onnxruntime")  # those with an index for each CUDA
