"""What a matrix asks of the vulnerability scan that comes before its tags move."""

from dataclasses import dataclass
from typing import Literal

Scanner = Literal["grype", "trivy"]
Rating = Literal["negligible", "low", "medium", "high", "critical"]  # the least severe first


@dataclass(frozen=True)
class ScanPolicy:
    """Which scanner to ask, and which of its findings hold an image's tags back."""

    scanner: Scanner = "grype"
    fail_on: Rating = "critical"
    only_fixed: bool = False  # pass over what no update would mend
    exceptions: str | None = None  # a file, relative to the matrix
