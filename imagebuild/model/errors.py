"""Every fatal error. The command line catches them once and exits with their status."""

from collections.abc import Iterable

from imagebuild.model.finding import Finding


class ImagebuildError(Exception):
    """An error that the user can act on: what happened, and what to do about it."""

    exit_status = 1

    def __init__(self, message: str, remedy: str = "", findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.remedy = remedy
        self.findings = tuple(findings)


class FailedError(ImagebuildError):
    """A combination was refused, or a build or a check failed."""


class InputError(ImagebuildError):
    """The command line or one of the user's files is wrong."""

    exit_status = 2


class OutsideError(ImagebuildError):
    """The fault is not the user's input: the same command may work later."""

    exit_status = 3


class EngineError(OutsideError):
    """The container engine is missing, or did not answer."""


class NetworkError(OutsideError):
    """A package source or a registry did not answer, or answered wrongly."""


class DiskError(OutsideError):
    """The disk is full, or cannot be written."""
