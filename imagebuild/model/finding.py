"""Findings: the problems that `check`, `plan`, `verify`, `doctor` and `explain` report."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum


class Cause(StrEnum):
    """The kind of problem. Its value appears in JSON, and under `allow` in a matrix."""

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
    UNKNOWN_USER = "unknown-user"
    SETUPTOOLS_MISSING = "setuptools-missing"
    NETWORK_INTERFACE = "network-interface"
    SLOW_UNPACKING = "slow-unpacking"
    PROGRAM_MISSING = "program-missing"
    HEADER_MISSING = "header-missing"
    MODULE_MISSING = "module-missing"
    API_CHANGED = "api-changed"
    NOFILE_TOO_LOW = "nofile-too-low"
    COMPILE_FAILED = "compile-failed"


class Severity(StrEnum):
    """How serious a finding is. Only an error refuses a cell or fails a check."""

    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


@dataclass(frozen=True)
class Finding:
    """One problem, with its cause and what to do about it."""

    cause: Cause
    severity: Severity
    message: str
    remedy: str

    @property
    def is_error(self) -> bool:
        """Whether it refuses a cell or fails a check."""
        return self.severity is Severity.ERROR

    def as_warning(self, why: str = "") -> "Finding":
        """Return an error as a warning, with `why` after its message. Others stay as they are."""
        if not self.is_error:
            return self
        return replace(self, severity=Severity.WARNING, message=f"{self.message} {why}".strip())

    def as_text(self, indent: str = "") -> str:
        """Return the cause and the message on one line, and the remedy on the next."""
        head = f"{indent}{self.cause.value}: {self.message}"
        if self.remedy:
            return f"{head}\n{indent}  {self.remedy}"
        return head

    def as_json(self) -> dict[str, str]:
        """Return the finding as `--json` prints it."""
        return {key: str(getattr(self, key)) for key in ("cause", "severity", "message", "remedy")}


def error(cause: Cause, message: str, remedy: str) -> Finding:
    """Return a finding whose severity is error."""
    return Finding(cause, Severity.ERROR, message, remedy)


def warning(cause: Cause, message: str, remedy: str) -> Finding:
    """Return a finding whose severity is warning."""
    return Finding(cause, Severity.WARNING, message, remedy)


def errors_among(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Return the findings whose severity is error."""
    return tuple(finding for finding in findings if finding.is_error)
