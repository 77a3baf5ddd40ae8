"""The outcome of verifying an image."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Final

from imagebuild.model.finding import Cause, Finding, Severity

FORMAT: Final = 1
KEPT_FROM_ENDING: Final = "the host kept it from ending"  # in earlier reports, the only sign of it
_OPTIONAL: Final = ("carried_from", "unfinished", "import_faults")


class Status(StrEnum):
    """The outcome of one check."""

    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


class Tier(StrEnum):
    """A group of checks: those that need no GPU, or those that run on one."""

    STATIC = "static"
    GPU = "gpu"


@dataclass(frozen=True)
class ImportFault:
    """An import that failed, and the packages that had a part in it. Names are normalised."""

    package: str = ""  # whose import or console script was tried. Empty: the project's own code
    through: tuple[str, ...] = ()  # whose code the traceback ran, outermost first
    lacking: str = ""  # the installed package that lacks the name or submodule asked of it
    missing: str = ""  # the module that is not installed at all
    is_fatal: bool = True  # False if it only warns
    error: str = ""  # the exception's name and message
    file: str = ""  # the project's innermost file on the traceback, relative to the project


@dataclass(frozen=True)
class Check:
    """The result of one check of an image."""

    name: str
    status: Status
    detail: str
    tier: Tier = Tier.STATIC
    findings: tuple[Finding, ...] = ()
    carried_from: str = ""  # the id of the earlier image whose result this is, if it did not run
    unfinished: bool = False  # the host kept it from ending, on one GPU or on all
    import_faults: tuple[ImportFault, ...] = ()

    def as_json(self) -> dict[str, Any]:
        """Return it as a report holds it."""
        fields = {**vars(self), "findings": [finding.as_json() for finding in self.findings]}
        fields["import_faults"] = [
            {**asdict(fault), "through": list(fault.through)} for fault in self.import_faults
        ]
        return {key: value for key, value in fields.items() if value or key not in _OPTIONAL}


@dataclass(frozen=True)
class Report:
    """The results of all the checks of one image."""

    image: str  # the local id of the image that was tested
    checks: tuple[Check, ...]
    sandbox: str = ""  # in which it was tested: docker, podman, bubblewrap or apptainer

    @property
    def passed(self) -> bool:
        """Whether at least one check passed and none failed."""
        statuses = {check.status for check in self.checks}
        return Status.PASSED in statuses and Status.FAILED not in statuses

    @property
    def tiers_passed(self) -> tuple[Tier, ...]:
        """The tiers in which at least one check passed, and none failed or was left unfinished."""
        tiers = []
        for tier in Tier:
            checks = tuple(check for check in self.checks if check.tier is tier)
            if Report(self.image, checks).passed and not any(check.unfinished for check in checks):
                tiers.append(tier)
        return tuple(tiers)

    @property
    def failed_on_gpu(self) -> bool:
        """Whether a check of the GPU tier failed."""
        return any(c.tier is Tier.GPU and c.status is Status.FAILED for c in self.checks)

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The findings of all the checks, without repeats."""
        findings: list[Finding] = []
        for check in self.checks:
            findings += check.findings
        return tuple(dict.fromkeys(findings))

    @property
    def import_faults(self) -> tuple[ImportFault, ...]:
        """The failed imports of all the checks, without repeats."""
        faults: list[ImportFault] = []
        for check in self.checks:
            faults += check.import_faults
        return tuple(dict.fromkeys(faults))

    def as_json(self) -> dict[str, Any]:
        """Return the report as `verify --json` prints it."""
        return {
            "format": FORMAT,
            "image": self.image,
            "sandbox": self.sandbox or None,
            "passed": self.passed,
            "tiers": [tier.value for tier in self.tiers_passed],
            "checks": [check.as_json() for check in self.checks],
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Report":
        """Read what `as_json` returned. Raise ValueError for anything else."""
        try:
            checks = tuple(_check(check) for check in data["checks"])
            return cls(str(data["image"]), checks, str(data.get("sandbox") or ""))
        except (KeyError, TypeError) as error:
            raise ValueError(f"not a verification report: {error!r}") from error


def _check(data: Mapping[str, Any]) -> Check:
    findings = tuple(
        Finding(Cause(f["cause"]), Severity(f["severity"]), str(f["message"]), str(f["remedy"]))
        for f in data["findings"]
    )
    return Check(
        str(data["name"]),
        Status(data["status"]),
        str(data["detail"]),
        Tier(data["tier"]),
        findings,
        str(data.get("carried_from", "")),
        bool(data.get("unfinished", data["detail"] == KEPT_FROM_ENDING)),
        tuple(map(_import_fault, data.get("import_faults", ()))),
    )


def _import_fault(data: Mapping[str, Any]) -> ImportFault:
    return ImportFault(
        str(data["package"]),
        tuple(map(str, data["through"])),
        str(data["lacking"]),
        str(data["missing"]),
        bool(data["is_fatal"]),
        str(data["error"]),
        str(data["file"]),
    )
