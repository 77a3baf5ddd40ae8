"""The one currency of `check`, `plan`, `verify`, `doctor` and `explain`."""

from dataclasses import dataclass
from enum import StrEnum


class Cause(StrEnum):
    SHM_TOO_SMALL = "shm-too-small"
    MEMLOCK_TOO_LOW = "memlock-too-low"
    GPU_ARCH_UNSUPPORTED = "gpu-arch-unsupported"
    DRIVER_TOO_OLD = "driver-too-old"
    NO_GPU_ACCESS = "no-gpu-access"
    CUDA_LIBRARY_MISSING = "cuda-library-missing"
    CUDA_MISMATCH = "cuda-mismatch"
    CUDNN_MISMATCH = "cudnn-mismatch"
    NCCL_MISMATCH = "nccl-mismatch"
    GLIBC_TOO_OLD = "glibc-too-old"
    GLIBC_TOO_NEW = "glibc-too-new"
    COMPILER_UNSUPPORTED = "compiler-unsupported"
    NUMPY_ABI = "numpy-abi"
    NATIVE_LIBRARY_PATH = "native-library-path"
    PYTHON_UNSUPPORTED = "python-unsupported"
    FABRIC_MANAGER = "fabric-manager"
    NO_SOURCE = "no-source"
    NO_DATA = "no-data"
    CPU_BUILD = "cpu-build"
    PACKAGE_CONFLICT = "package-conflict"
    LABEL_MISMATCH = "label-mismatch"
    CHECK_FAILED = "check-failed"
    NO_ENGINE = "no-engine"
    DISK_FULL = "disk-full"


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


@dataclass(frozen=True)
class Finding:
    cause: Cause
    severity: Severity
    message: str
    remedy: str

    def as_text(self, indent: str = "") -> str:
        """Return the cause and the message on one line, and the remedy on the next."""
        head = f"{indent}{self.cause.value}: {self.message}"
        return f"{head}\n{indent}  {self.remedy}" if self.remedy else head

    def as_json(self) -> dict[str, str]:
        return {
            "cause": self.cause.value,
            "severity": self.severity.value,
            "message": self.message,
            "remedy": self.remedy,
        }


def error(cause: Cause, message: str, remedy: str) -> Finding:
    return Finding(cause, Severity.ERROR, message, remedy)


def warning(cause: Cause, message: str, remedy: str) -> Finding:
    return Finding(cause, Severity.WARNING, message, remedy)


def errors_among(findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    return tuple(finding for finding in findings if finding.severity is Severity.ERROR)
