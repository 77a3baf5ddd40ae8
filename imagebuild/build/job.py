"""One image, from its recipe to its tags."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from imagebuild.build.candidate import candidate
from imagebuild.build.destination import Receipt
from imagebuild.build.freshness import is_up_to_date
from imagebuild.build.progress import Log, Watcher, log_path, open_log
from imagebuild.build.provenance import provenance_labels
from imagebuild.build.results import BuildResult, Outcome
from imagebuild.build.system import Systems
from imagebuild.build.workshop import Workshop
from imagebuild.engine.client import Image
from imagebuild.explain.reader import explain_file
from imagebuild.matrix.plan import Plan
from imagebuild.model.claims import BASE_ORIGIN_LABEL
from imagebuild.model.errors import FailedError, ImagebuildError
from imagebuild.model.recipe import Recipe
from imagebuild.model.report import Report, Status, Tier
from imagebuild.records import find_report
from imagebuild.verify.verification import verify_image


class VerificationError(FailedError):
    def __init__(self, report: Report) -> None:
        failed = [check for check in report.checks if check.status is Status.FAILED]
        short_id = report.image.removeprefix("sha256:")[:12]
        super().__init__(
            f"Verification failed: {', '.join(check.name for check in failed)}.",
            f"The image has no tag. To look inside: imagebuild run {short_id}",
            (finding for check in failed for finding in check.findings),
        )
        self.report = report


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    plan: Plan
    shop: Workshop
    systems: Systems
    when_built: Callable[[], object] = lambda: None  # what is left keeps only one core busy

    @property
    def reference(self) -> str:
        return f"{self.plan.repository}:{self.recipe.id}"

    def local_image(self) -> Image | None:
        """The engine's image of this very recipe, unless it is to be built again."""
        image = None if self._is_forced else self.shop.engine.find_image(self.reference)
        is_current = image and is_up_to_date(image.labels, self.recipe, self.shop.site)
        return image if is_current else None

    def is_published(self) -> bool:
        destination = self.shop.destination
        if destination is None or self._is_forced:
            return False
        return destination.is_published(self.recipe, passed_on_gpu=self.shop.options.require_gpu)

    def run(self, watcher: Watcher) -> BuildResult:
        """A failure is a result too, so that it does not stop the other images."""
        try:
            return self._skip() or self._work(watcher)
        except ImagebuildError as error:
            return BuildResult(self.recipe.id, Outcome.FAILED, self.reference, error=error)
        finally:
            watcher.done(self.recipe.id)

    @property
    def _is_forced(self) -> bool:
        return self.shop.options.force or self.shop.options.refresh

    def _skip(self) -> BuildResult | None:
        """The result, where there is nothing to do. The last build's log then stays."""
        result = BuildResult(self.recipe.id, Outcome.UNCHANGED, self.reference)
        if destination := self.shop.destination:
            is_there = self.is_published()
            return _pushed(result, destination.add_missing_tags(self.recipe)) if is_there else None
        image = self.local_image()
        report = image and self._earlier_report(image)
        return _verified(result, image, report) if image and report else None

    def _work(self, watcher: Watcher) -> BuildResult:
        path = log_path(self.plan.folder, self.recipe.id)
        result = BuildResult(self.recipe.id, Outcome.UNCHANGED, self.reference, log=path)
        with open_log(self.plan.folder, self.recipe.id, watcher) as log:
            try:
                if image := self.local_image():
                    report = self._earlier_report(image) or self._verify(image, log)
                else:
                    image, report = self._build(log)
                    result = replace(result, outcome=Outcome.BUILT)
                result = _verified(result, image, report)
                result = self._publish(result, image, report, log)
            except VerificationError as error:
                result = replace(result, image=error.report.image, report=error.report)
                result = replace(result, outcome=Outcome.FAILED, error=error)
            except ImagebuildError as error:
                if isinstance(error, FailedError) and not error.findings:
                    error.findings = explain_file(path)
                log.line(error.message)
                result = replace(result, outcome=Outcome.FAILED, error=error)
            log.line(f"== {result.outcome} ({log.seconds:.1f} s)")
            return replace(result, seconds=log.seconds)

    def _build(self, log: Log) -> tuple[Image, Report]:
        log.step("starting")
        labels = provenance_labels(self.plan.folder)
        with candidate(self.recipe, labels, self.shop, self.systems, log) as image:
            self.when_built()
            report = self._verify(image, log)
        self.shop.engine.tag(image.id, self.reference)
        return image, report

    def _earlier_report(self, image: Image) -> Report | None:
        report = find_report(image.id)
        if report is None or not report.passed:
            return None
        lacks_tier = self.shop.options.require_gpu and Tier.GPU not in report.tiers_passed
        return None if lacks_tier else report

    def _verify(self, image: Image, log: Log) -> Report:
        log.step("verify")
        report = verify_image(
            self.shop.engine,
            image.id,
            require_gpu=self.shop.options.require_gpu,
            notify=log.line,
            site=self.shop.site,
        )
        for check in report.checks:
            log.line(f"{check.status:8}{check.name}: {check.detail}")
        if not report.passed:
            raise VerificationError(report)
        return report

    def _publish(self, result: BuildResult, image: Image, report: Report, log: Log) -> BuildResult:
        if self.shop.destination is None:
            return result
        log.step("push")
        receipt = self.shop.destination.publish(self.recipe, image.id, report)
        self.systems.publish(self.recipe)
        return _pushed(result, receipt)


def _verified(result: BuildResult, image: Image, report: Report) -> BuildResult:
    origin = image.labels.get(BASE_ORIGIN_LABEL)
    return replace(result, image=image.id, size=image.size, base_origin=origin, report=report)


def _pushed(result: BuildResult, receipt: Receipt) -> BuildResult:
    tags = tuple(receipt.tags)
    return replace(result, digest=receipt.digest, pushed_tags=tags, uploaded=receipt.uploaded)
