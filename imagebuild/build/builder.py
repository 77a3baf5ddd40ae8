"""Builds, verifies, tags and publishes images, in an order that lets them share layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import pairwise
from pathlib import Path

from imagebuild.build.cleaning import free_image
from imagebuild.build.disk import copied_bytes, disk_needed, free_disk, storage_of
from imagebuild.build.logs import BuildLog, open_log
from imagebuild.build.secrets import require_secrets
from imagebuild.build.session import SECONDS_TO_UNWIND, BuildSession
from imagebuild.diagnosis.reader import explain_file
from imagebuild.engine.ledger import find_report, record
from imagebuild.model.claims import BASE_ORIGIN_LABEL, readable_claims
from imagebuild.model.errors import FailedError, ImagebuildError
from imagebuild.model.progress import Reporter
from imagebuild.model.recipe import Recipe, wheel_hashes
from imagebuild.model.report import Report, Status, Tier
from imagebuild.model.sizes import GIB, human_size
from imagebuild.oci.image import ImageInfo
from imagebuild.publish.publisher import Published
from imagebuild.util.locks import image_lock, lease
from imagebuild.util.tasks import TaskGroup, run_all
from imagebuild.verification.container import driver_folder
from imagebuild.verification.demands import Demands
from imagebuild.verification.verifier import Verifier

_LARGE_PARTS = ("system", "nvidia", "python")


class BuildStatus(StrEnum):
    """What `build` did with an image."""

    BUILT = "built"
    UNCHANGED = "unchanged"
    FAILED = "failed"


@dataclass(frozen=True)
class BuildResult:
    """The result of building one image. It has an `error` if it failed."""

    id: str
    outcome: BuildStatus
    reference: str
    image: str | None = None  # its local id; a failed image is kept, with no tag
    size: int | None = None
    base_origin: str | None = None
    report: Report | None = None
    digest: str | None = None  # in the registry
    pushed_tags: tuple[str, ...] = ()
    uploaded: int = 0
    error: ImagebuildError | None = None
    log: Path | None = None
    seconds: float = 0

    def as_json(self) -> dict[str, object]:
        """Return it as `build --json` prints it."""
        error = self.error
        return {
            "id": self.id,
            "status": self.outcome.value,
            "passed": self.outcome is not BuildStatus.FAILED,
            "reference": self.reference,
            "image": self.image,
            "size": self.size,
            "base": self.base_origin,
            "checks": self.report.as_json()["checks"] if self.report else [],
            "digest": self.digest,
            "tags": list(self.pushed_tags),
            "uploaded": self.uploaded,
            "error": error and {"message": error.message, "remedy": error.remedy},
            "findings": [finding.as_json() for finding in error.findings] if error else [],
            "log": self.log and str(self.log),
            "seconds": round(self.seconds, 1),
        }


class VerificationError(FailedError):
    """An image was built, and failed its checks."""

    def __init__(self, report: Report, tag: str | None, how_to_look: str) -> None:
        failed = [check for check in report.checks if check.status is Status.FAILED]
        state = f"It keeps the tag {tag} from an earlier build" if tag else "The image has no tag"
        super().__init__(
            f"Verification failed: {', '.join(check.name for check in failed)}.",
            f"{state}. To look inside: {how_to_look}",
            (finding for check in failed for finding in check.findings),
        )
        self.report = report


@dataclass(frozen=True)
class ImageBuilder:
    """Takes one recipe to a tagged image, doing only what has not been done."""

    recipe: Recipe
    session: BuildSession
    following: Recipe | None = None  # its layers are made while this image is verified

    @property
    def reference(self) -> str:
        """The image's local name."""
        return f"{self.session.plan.repository}:{self.recipe.id}"

    def local_image(self) -> ImageInfo | None:
        """Return the local image of this recipe, unless it must be built again."""
        image = self._earlier_image()
        if image and self.session.freshness.is_up_to_date(image.labels, self.recipe):
            return image
        return None

    def has_large_layers(self) -> bool:
        """Return True if the image's last build had the same base, NVIDIA libraries and Python."""
        earlier = self._earlier_image()
        claims = earlier and readable_claims(earlier.labels)
        if not claims:
            return False
        return all(claims.inputs.get(k) == self.recipe.claims.inputs[k] for k in _LARGE_PARTS)

    def is_published(self) -> bool:
        """Return True if this run publishes, and the registry has this recipe's image."""
        publisher = self.session.publisher
        if publisher is None or self._is_forced:
            return False
        return publisher.is_published(self.recipe, passed_on_gpu=self.session.options.require_gpu)

    def run(self, reporter: Reporter) -> BuildResult:
        """Build, verify and publish. A failure is returned, so that other images go on."""
        try:
            return self._result_if_done() or self._build_and_publish(reporter)
        except ImagebuildError as error:
            return BuildResult(self.recipe.id, BuildStatus.FAILED, self.reference, error=error)
        finally:
            reporter.done(self.recipe.id)

    @property
    def _is_forced(self) -> bool:
        return self.session.options.force or self.session.options.refresh

    def _earlier_image(self) -> ImageInfo | None:
        return None if self._is_forced else self.session.backend.images.find(self.reference)

    def _result_if_done(self) -> BuildResult | None:
        """Return a result if there is nothing to build or verify. The last log then stays."""
        result = BuildResult(self.recipe.id, BuildStatus.UNCHANGED, self.reference)
        if publisher := self.session.publisher:
            if self.is_published():
                return _pushed(result, publisher.add_missing_tags(self.recipe))
            return None
        image = self.local_image()
        report = image and self._earlier_report(image)
        return _verified(result, image, report) if image and report else None

    def _build_and_publish(self, reporter: Reporter) -> BuildResult:
        with open_log(self.session.plan.folder, self.recipe.id, reporter) as log:
            result = BuildResult(
                self.recipe.id, BuildStatus.UNCHANGED, self.reference, log=log.path
            )
            try:
                if image := self.local_image():
                    report = self._earlier_report(image) or self._verify(image, log)
                else:
                    image, report = self._build(log)
                    result = replace(result, outcome=BuildStatus.BUILT)
                result = _verified(result, image, report)
                result = self._publish(result, image, report, log)
            except VerificationError as error:
                result = replace(result, image=error.report.image, report=error.report)
                result = replace(result, outcome=BuildStatus.FAILED, error=error)
            except ImagebuildError as error:
                if isinstance(error, FailedError) and not error.findings:
                    error.findings = explain_file(log.path)
                log.line(error.message)
                result = replace(result, outcome=BuildStatus.FAILED, error=error)
                self.session.maker.forget_finished()
            log.line(f"== {result.outcome} ({log.seconds:.1f} s)")
            return replace(result, seconds=log.seconds)

    def _build(self, log: BuildLog) -> tuple[ImageInfo, Report]:
        log.step("getting the base image")
        session, images = self.session, self.session.backend.images
        if holder := images.find(self.reference):
            session.provenance.require_own(self.reference, holder.labels, [holder.id])
        with (
            session.uploading_ahead(self.recipe, log) as release_uploads,
            TaskGroup(1) as background,
        ):
            background.start(driver_folder, self.recipe.cell.platform.architecture, session.site)
            image = session.make_image(self.recipe, log)
            record(image.id, session.plan.file)
            release_uploads()
            if self.following:  # what is left keeps only one core busy
                session.start_layers(self.following)
            report = self._verify(image, log, edit_of=None if self._is_forced else holder)
            images.tag(image.id, self.reference)
        if session.backend.engine:  # so that no later command takes an older image of the store
            session.backends.without_engine.images.remove(self.reference)
        return image, report

    def _earlier_report(self, image: ImageInfo) -> Report | None:
        report = find_report(image.id)
        if report is None or not report.passed:
            return None
        lacks_tier = self.session.options.require_gpu and Tier.GPU not in report.tiers_passed
        return None if lacks_tier else report

    def _verify(self, image: ImageInfo, log: BuildLog, edit_of: ImageInfo | None = None) -> Report:
        log.step("verify")
        session, options = self.session, self.session.options
        verifier = Verifier(
            session.backend, session.site, log.line, options.timeout, options.gpu_ids
        )
        report = verifier.verify(image, Demands(None, require_gpu=options.require_gpu), edit_of)
        for check in report.checks:
            note = " (carried over)" if check.carried_from else ""
            log.line(f"{check.status:8}{check.name}{note}: {check.detail}")
        if report.passed:
            return report
        how_to_look = f"imagebuild run {image.id.removeprefix('sha256:')[:12]}"
        if session.backend.engine is None:
            how_to_look = f"imagebuild shell {self.recipe.id}"
        tag = self.reference if self.reference in image.tags else None
        raise VerificationError(report, tag, how_to_look)

    def _publish(
        self, result: BuildResult, image: ImageInfo, report: Report, log: BuildLog
    ) -> BuildResult:
        publisher = self.session.publisher
        if publisher is None:
            return result
        log.step("push")
        return _pushed(result, publisher.publish(self.recipe, self.session.backend, image, report))


def _verified(result: BuildResult, image: ImageInfo, report: Report) -> BuildResult:
    origin = image.labels.get(BASE_ORIGIN_LABEL)
    return replace(result, image=image.id, size=image.size, base_origin=origin, report=report)


def _pushed(result: BuildResult, published: Published) -> BuildResult:
    tags = tuple(published.tags)
    return replace(result, digest=published.digest, pushed_tags=tags, uploaded=published.uploaded)


def build_images(
    recipes: Sequence[Recipe], session: BuildSession, reporter: Reporter, jobs: int = 1
) -> list[BuildResult]:
    """Build, verify and perhaps publish each recipe, `jobs` at a time. Return results by id."""
    # Images with the same lower layers follow each other, so `--free` can drop downloads early.
    ordered = sorted(recipes, key=lambda r: [f.filename for layer in r.layers for f in layer.files])
    queue = [ImageBuilder(recipe, session) for recipe in ordered]
    unfinished = {recipe.id: recipe for recipe in recipes}

    def run(builder: ImageBuilder) -> BuildResult:
        with image_lock(builder.reference, reporter.message):
            result = builder.run(reporter)
            del unfinished[builder.recipe.id]
            renew_lease(wheel_hashes(list(unfinished.values())))
            if session.options.free and result.image and not result.error:
                try:
                    others = list(unfinished.values())
                    free_image(session.backend, result.reference, builder.recipe, others)
                except (ImagebuildError, OSError) as error:
                    reporter.warning(f"{result.id} could not be removed: {error}")
                session.maker.forget_finished()
        return result

    with lease(wheel_hashes(recipes)) as renew_lease:
        present, pending = [], []
        for builder in queue:
            if builder.local_image():
                present.append(builder.recipe)
            elif not builder.is_published():
                pending.append(builder)
        require_secrets(builder.recipe.cell for builder in pending)
        _estimate_disk(pending, present, session, reporter)
        if jobs > 1:
            results = run_all(run, queue, jobs, grace=SECONDS_TO_UNWIND)
        else:  # in this thread, where Ctrl-C unwinds it
            following = {}
            if not session.options.free:
                following = {one.recipe.id: after.recipe for one, after in pairwise(pending)}
            results = [run(replace(b, following=following.get(b.recipe.id))) for b in queue]
    return sorted(results, key=lambda result: result.id)


def _estimate_disk(
    builders: Sequence[ImageBuilder],
    present: Sequence[Recipe],
    session: BuildSession,
    reporter: Reporter,
) -> None:
    """Say how much disk the builds take. A small edit of an image that is here needs no word."""
    pending = []
    for builder in builders:
        if copied_bytes(builder.recipe) > GIB or not builder.has_large_layers():
            pending.append(builder.recipe)
    if not pending:
        return
    groups = [[recipe] for recipe in pending] if session.options.free else [pending]
    engine = session.backend.engine
    needed = max(disk_needed(group, present, storage_of(engine)) for group in groups)
    free = free_disk(engine)
    count = f"{len(pending)} images need" if len(pending) > 1 else "1 image needs"
    reporter.message(f"{count} up to {human_size(needed)} of disk, and {human_size(free)} is free.")
    if needed > free:  # not a refusal: other images may hold the same layers already
        reporter.warning(
            "the disk may run out. Build fewer images, run `imagebuild clean`, or add --free."
        )
