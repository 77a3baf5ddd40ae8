"""Finds images in the engine and in registries, and chooses one for a host. No layer is fetched."""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from imagebuild.engine.apptainer import sif_labels
from imagebuild.engine.interface import ContainerEngine
from imagebuild.engine.ledger import find_report
from imagebuild.launchers.launch import is_image_file
from imagebuild.model.claims import FORMAT_LABEL, Claims, from_labels
from imagebuild.model.errors import FailedError, InputError, NetworkError
from imagebuild.model.finding import Cause, Finding, Severity, errors_among
from imagebuild.model.report import Report
from imagebuild.model.stack import Platform, Stack
from imagebuild.model.versions import numbers
from imagebuild.oci.image import ImageInfo
from imagebuild.oci.reference import Reference
from imagebuild.run.host import Host, describe_gpus

if TYPE_CHECKING:
    from imagebuild.compat.gpus import Gpu
    from imagebuild.oci.registry import Registry

Notify = Callable[[str], None]
IMAGE_ID = re.compile(
    r"((?P<framework>[a-z]+)(?P<version>[0-9][\w.]*)-|(?=.*-py3))cuda[0-9][\w.-]*", re.ASCII
)
_RELEASE_SUFFIX = re.compile(r"-(?=[0-9]+(\.[0-9]+)?$|[0-9]+\.[0-9]+\.[0-9]+($|[-_]))")
_FULL_TAG = re.compile(r"cuda\d+\.\d+\.\d.*-py\d+\.\d+\.\d")
_PARALLEL_READS = 8
_MOST_EXPLAINED = 5


@dataclass(frozen=True)
class FoundImage:
    """An image that could be started, with what is known about it."""

    reference: str
    claims: Claims | None = None  # None: imagebuild did not make it, or its labels were not read
    is_local: bool = False
    ids: tuple[str, ...] = ()  # engines know an image by its config's digest or by its manifest's
    report: Report | None = None
    needs_zstd: bool = False  # to be pulled
    architecture: str = ""
    local: ImageInfo | None = None
    is_stored: bool = False  # it was built here with no engine, and the engine lacks it
    sif: Path | None = None  # the file that Apptainer starts in its place

    @property
    def is_here(self) -> bool:
        """Whether it can start with no download."""
        return self.is_local or self.is_stored

    @property
    def is_verified(self) -> bool:
        """Whether it has a report that passed."""
        return self.report is not None and self.report.passed


def findings_on(host: Host, stack: Stack) -> tuple[Finding, ...]:
    """Return what speaks against a stack on this host. With no GPU, nothing does."""
    if not host.gpus:
        return ()
    from imagebuild.compat.rules import host_findings

    return host_findings(stack, gpus_of(host), host.driver)


def gpus_of(host: Host) -> list["Gpu"]:
    """List one of each kind of the host's GPUs, leaving out any that cannot be identified."""
    from imagebuild.compat.gpus import Gpu, find_gpu

    gpus = []
    for name, capability in dict.fromkeys((gpu.name, gpu.capability) for gpu in host.gpus):
        if capability:
            major, minor = numbers(capability)
            gpus.append(Gpu(name, (major, minor)))
        else:
            with suppress(InputError):
                gpus.append(find_gpu(name))
    return gpus


def look_up(
    reference: str, engine: ContainerEngine | None, platform: Platform, notify: Notify
) -> FoundImage:
    """Find one named image in the engine or, failing that, in its registry."""
    if is_image_file(reference):
        return FoundImage(reference, from_labels(sif_labels(reference)), is_local=True)
    if engine:
        image = engine.find_image(reference)
        if image:
            return from_local_image(reference, image)
    parsed = Reference.parse(reference)
    try:
        registry = _registry(parsed)
        found = _remote_image(registry, reference, parsed.version, platform)
    except NetworkError as error:
        # The engine may have a mirror, a proxy or a login that we lack.
        notify(f"The labels of {reference} could not be read. {error.message}")
        return FoundImage(reference)
    if found is None:
        raise InputError(
            f"There is no image {reference} for {platform}, here or in its registry.",
            "Check the name, or build and push it.",
        )
    return found


def from_local_image(reference: str, image: ImageInfo) -> FoundImage:
    """Describe an image of the engine, with its latest report."""
    return FoundImage(
        reference,
        from_labels(image.labels),
        True,
        (image.id,),
        find_report(image.id),
        architecture=image.architecture,
        local=image,
    )


def local_images(engine: ContainerEngine) -> list[FoundImage]:
    """List the engine's images that are tagged with their own id.

    An image built FROM one of ours inherits its labels, but not such a tag.
    """
    found = []
    for image in engine.images_labelled(FORMAT_LABEL):
        with suppress(InputError):  # one image's damaged labels must not hide the others
            if claims := from_labels(image.labels):
                tags = [tag for tag in image.tags if tag.endswith(f":{claims.id}")]
                found += [from_local_image(tag, image) for tag in tags]
    return found


def remote_images(
    repository: str, wanted: Callable[[str], object] | Collection[str], host: Host
) -> list[FoundImage]:
    """List the repository's current images of the `wanted` ids, as far as any could be chosen.

    Releases are read from the newest down, until one has an image that suits the host.
    """
    from imagebuild.util.tasks import run_all

    registry = _registry(Reference.parse(repository))
    ids = filter(wanted, ids_among(registry.tags())) if callable(wanted) else wanted

    def read(tag: str) -> FoundImage | None:
        with suppress(InputError):
            found = _remote_image(registry, f"{repository}:{tag}", tag, host.platform)
            if found and found.claims and found.claims.id == tag:
                return found
        return None

    images: list[FoundImage] = []
    for _, tags in groupby(sorted(ids, key=_release_of, reverse=True), key=_release_of):
        images += filter(None, run_all(read, sorted(tags), _PARALLEL_READS))
        if any(each.image.is_verified and each.suits for each in _judged(images, host)):
            break
    return images


def ids_among(tags: Collection[str]) -> list[str]:
    """Return the tags that are ids, by their names alone: no release, and no full tag."""
    known = set(tags)
    plain = []
    for tag in tags:
        if not any(tag[: each.start()] in known for each in _RELEASE_SUFFIX.finditer(tag)):
            plain.append(tag)
    short = {_without_patches(tag) for tag in plain if not _FULL_TAG.search(tag)}
    return [t for t in plain if not (_FULL_TAG.search(t) and _without_patches(t) in short)]


def _without_patches(tag: str) -> str:
    return re.sub(r"(?<=cuda)(\d+\.\d+)\S*?(-py\d+\.\d+)(\.\d\w*)?", r"\1\2", tag, count=1)


def _release_of(image_id: str) -> tuple[int, ...]:
    match = IMAGE_ID.fullmatch(image_id)
    if match:
        return numbers(match["version"] or "")
    return ()


def _registry(reference: Reference) -> "Registry":
    from imagebuild.oci.registry import Registry
    from imagebuild.site.settings import load_site

    site = load_site()
    return Registry(reference.through(site.registry_mirror), site)


def _remote_image(
    registry: "Registry", reference: str, version: str, platform: Platform
) -> FoundImage | None:
    from imagebuild.oci.evidence import read_report

    image = registry.read_image(version, platform)
    if image is None:
        return None
    claims = from_labels(image.labels)
    report = read_report(registry, image.digest) if claims else None
    return FoundImage(
        reference,
        claims,
        False,
        (image.config_digest, image.digest, image.index_digest or image.digest),
        report,
        image.has_zstd,
        image.architecture,
    )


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
    is_aided: bool  # by its forward-compatibility driver

    @property
    def release(self) -> tuple[tuple[int, ...], ...]:
        return numbers(self.claims.stack.version), numbers(self.claims.stack.cuda)

    @property
    def suits(self) -> bool:
        """Whether nothing ranks it below an older release."""
        return all(self.rank[:2])

    @property
    def rank(self) -> tuple[object, ...]:
        """A sort key. Machine code for the card beats a newer release, as PTX is slow to start."""
        warnings = [f.cause for f in self.findings if f.severity is Severity.WARNING]
        version, cuda = self.release
        return (
            not errors_among(self.findings),
            Cause.GPU_ARCH_UNSUPPORTED not in warnings and not self.is_aided,
            version,
            -len(warnings),
            self.image.is_here,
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
    judged = _judged(images, host)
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
        findings = []
        for candidate in verified[:_MOST_EXPLAINED]:
            for error in errors_among(candidate.findings):
                findings.append(replace(error, message=f"{candidate.claims.id}: {error.message}"))
        raise FailedError(
            f"No verified image of {what} can run on {_hardware(host)}.",
            "Add --gpus none to run on the CPU, or --force to try anyway.",
            findings,
        )
    return ImageChoice(best.image, _reason(what, best, verified, host))


def _judged(images: Iterable[FoundImage], host: Host) -> list[_Judged]:
    judged = []
    for image in images:
        claims = image.claims
        if claims and image.architecture in ("", host.platform.architecture):
            forward = claims.stack.forward_driver
            is_aided = bool(host.gpus and forward and forward.stands_in_for(host.driver))
            judged.append(_Judged(image, claims, findings_on(host, claims.stack), is_aided))
    return judged


def _reason(what: str, best: _Judged, verified: list[_Judged], host: Host) -> str:
    fit = "despite" if errors_among(best.findings) else "that suits"
    place = "is here already" if best.image.is_here else "is in the registry"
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
