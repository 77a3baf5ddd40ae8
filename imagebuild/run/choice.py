"""Chooses the best image for a host."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from imagebuild.model.cell import Platform
from imagebuild.model.claims import Claims
from imagebuild.model.errors import FailedError
from imagebuild.model.finding import Cause, Finding, Severity, errors_among
from imagebuild.model.versions import numbers
from imagebuild.run.diagnosis import describe_gpus
from imagebuild.run.host import Host
from imagebuild.run.search import FoundImage, findings_on

_MOST_EXPLAINED = 5


@dataclass(frozen=True)
class ImageChoice:
    """The chosen image, and an explanation for the user."""

    image: FoundImage
    reason: str


@dataclass(frozen=True)
class _Judged:
    image: FoundImage
    claims: Claims
    findings: tuple[Finding, ...]

    @property
    def release(self) -> tuple[tuple[int, ...], ...]:
        return numbers(self.claims.stack.version), numbers(self.claims.stack.cuda)

    @property
    def rank(self) -> tuple[object, ...]:
        """A sort key. Machine code for the card beats a newer release, as PTX is slow to start."""
        warnings = [f.cause for f in self.findings if f.severity is Severity.WARNING]
        version, cuda = self.release
        return (
            not errors_among(self.findings),
            Cause.GPU_ARCH_UNSUPPORTED not in warnings,
            version,
            -len(warnings),
            self.image.is_local,
            cuda,
            -self.claims.id.count("-"),  # the plainest
            numbers(self.claims.stack.python),
        )


def choose_image(
    what: str, images: Iterable[FoundImage], host: Host, *, force: bool = False
) -> ImageChoice:
    """Choose the newest verified image that suits the host. Raises FailedError if none does.

    `what` names the search in messages. `force` accepts an image that the host cannot run.
    """
    judged = [
        _Judged(image, claims, findings_on(host, claims.stack))
        for image in images
        if (claims := image.claims) and _platform(claims) is host.platform
    ]
    if not judged:
        raise FailedError(
            f"There is no image of {what}, here or in the configured repository.",
            "Set IMAGEBUILD_REPOSITORY, or build one: imagebuild init && imagebuild build",
        )
    verified = [each for each in judged if each.image.is_verified]
    if not verified:
        example = judged[0].image.reference
        raise FailedError(
            f"No image of {what} has passed verification.",
            f"Run `imagebuild verify {example}`, or name an image outright.",
        )
    verified.sort(key=lambda each: each.rank, reverse=True)
    best = verified[0]
    if errors_among(best.findings) and not force:
        raise FailedError(
            f"No verified image of {what} can run on {_hardware(host)}.",
            "Add --gpus none to run on the CPU, or --force to try anyway.",
            [
                replace(finding, message=f"{each.claims.id}: {finding.message}")
                for each in verified[:_MOST_EXPLAINED]
                for finding in errors_among(each.findings)
            ],
        )
    return ImageChoice(best.image, _reason(what, best, verified, host))


def _reason(what: str, best: _Judged, verified: list[_Judged], host: Host) -> str:
    fit = "despite" if errors_among(best.findings) else "that suits"
    place = "is here already" if best.image.is_local else "is in the registry"
    lines = [
        f"Chose {best.image.reference}: the newest verified image of {what} {fit} "
        f"{_hardware(host)}. It {place}."
    ]
    newer = {e.claims.id: e.findings for e in verified if e.release > best.release and e.findings}
    for name, findings in list(newer.items())[:_MOST_EXPLAINED]:
        worst = (errors_among(findings) or findings)[0]
        lines.append(f"  Not {name}: {worst.cause.value}: {worst.message}")
    return "\n".join(lines)


def _hardware(host: Host) -> str:
    if not host.gpus:
        return "the CPU"
    return f"{describe_gpus(host)} with driver {host.driver or 'unknown'}"


def _platform(claims: Claims) -> Platform:
    return Platform.ARM64 if Platform.ARM64.architecture in claims.id.split("-") else Platform.AMD64
