"""The names that apply where the user gives none."""

from pathlib import Path
from typing import Final, Literal

DEFAULT_BASE: Final = "debian:12-slim"
DEFAULT_MATRIX: Final = Path("matrix.yaml")
DEFAULT_REPOSITORY: Final = "imagebuild"

Compression = Literal["gzip", "zstd"]  # of published layers
