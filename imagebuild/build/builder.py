"""Builds, verifies, tags and publishes images, in an order that lets them share layers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from itertools import pairwise
from pathlib import Path

from imagebuild.build.bases import SystemImages
from imagebuild.build.cleaning import free_image
from imagebuild.build.disk import disk_needed, free_disk
from imagebuild.build.order import stack_order
from imagebuild.build.session import BuildLog, BuildSession, open_log
from imagebuild.engine.ledger import find_report, record
from imagebuild.explain.reader import explain_file
from imagebuild.layers.edits import with_new_project
from imagebuild.layers.pipeline import Foundation, making_layers, spliced_stack
from imagebuild.layers.transfer import CannotSpliceError, exported_image, temporarily_tagged
from imagebuild.matrix.plan import Plan
from imagebuild.model.claims import (
    BASE_ORIGIN_LABEL,
    BELOW_PROJECT_LABEL,
    RECIPE_LABEL,
    readable_claims,
    to_labels,
)
from imagebuild.model.errors import FailedError, ImagebuildError
from imagebuild.model.progress import Reporter
from imagebuild.model.recipe import Recipe, wheel_hashes
from imagebuild.model.report import Report, Status, Tier
from imagebuild.model.sizes import human_size
from imagebuild.oci.archive import manifest_blob, write_layout
from imagebuild.oci.image import ImageInfo
from imagebuild.publish.publisher import Published
from imagebuild.site.files import scratch_folder
from imagebuild.site.locks import image_lock, lease
from imagebuild.site.tasks import TaskGroup, run_all
from imagebuild.verify.verification import verify_image

_SECONDS_TO_UNWIND = 5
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
    image: str | None = None  # the engine's id; a failed image is kept, with no tag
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

    def __init__(self, report: Report, tags: Sequence[str]) -> None:
        failed = [check for check in report.checks if check.status is Status.FAILED]
        short_id = report.image.removeprefix("sha256:")[:12]
        state = (
            f"It keeps the tag {tags[0]} from an earlier build" if tags else "The image has no tag"
        )
        super().__init__(
            f"Verification failed: {', '.join(check.name for check in failed)}.",
            f"{state}. To look inside: imagebuild run {short_id}",
            (finding for check in failed for finding in check.findings),
        )
        self.report = report


@dataclass(frozen=True)
class ImageBuilder:
    """Takes one recipe to a tagged image, doing only what has not been done."""

    recipe: Recipe
    plan: Plan
    session: BuildSession
    systems: SystemImages
    when_built: Callable[[], object] = lambda: None  # what is left keeps only one core busy

    @property
    def reference(self) -> str:
        """The image's name in the engine."""
        return f"{self.plan.repository}:{self.recipe.id}"

    def local_image(self) -> ImageInfo | None:
        """Return the engine's image of this recipe, unless it must be built again."""
        image = None if self._is_forced else self.session.engine.find_image(self.reference)
        is_current = image and self.session.freshness.is_up_to_date(image.labels, self.recipe)
        return image if is_current else None

    def has_large_layers(self) -> bool:
        """Return True if the image's last build had the same base, NVIDIA libraries and Python."""
        earlier = None if self._is_forced else self.session.engine.find_image(self.reference)
        claims, inputs = earlier and readable_claims(earlier.labels), self.recipe.claims.inputs
        return bool(claims and all(claims.inputs.get(k) == inputs[k] for k in _LARGE_PARTS))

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

    def _result_if_done(self) -> BuildResult | None:
        """Return a result if there is nothing to build or verify. The last log then stays."""
        result = BuildResult(self.recipe.id, BuildStatus.UNCHANGED, self.reference)
        if publisher := self.session.publisher:
            is_there = self.is_published()
            return _pushed(result, publisher.add_missing_tags(self.recipe)) if is_there else None
        image = self.local_image()
        report = image and self._earlier_report(image)
        return _verified(result, image, report) if image and report else None

    def _build_and_publish(self, reporter: Reporter) -> BuildResult:
        with open_log(self.plan.folder, self.recipe.id, reporter) as log:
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
            log.line(f"== {result.outcome} ({log.seconds:.1f} s)")
            return replace(result, seconds=log.seconds)

    def _build(self, log: BuildLog) -> tuple[ImageInfo, Report]:
        log.step("starting")
        engine = self.session.engine
        if holder := engine.find_image(self.reference):
            self.session.provenance.require_own(self.reference, holder.labels, [holder.id])
        earlier = None if self._is_forced else holder
        with ExitStack() as scope:  # the uploads of spliced layers go on during verification
            if self.session.options.builder:
                image = self._build_on_builder(log)
            else:
                image = self._replace_project(earlier, log) or self._build_here(log, scope)
            record(image.id, self.plan.file)
            self.when_built()
            if earlier:
                scope.enter_context(temporarily_tagged(engine, image, earlier))
            report = self._verify(image, log, earlier)
            engine.tag(image.id, self.reference)
        return image, report

    def _replace_project(self, earlier: ImageInfo | None, log: BuildLog) -> ImageInfo | None:
        """Make the image out of the earlier one, if only the project's files have changed."""
        recipe, session = self.recipe, self.session
        below = earlier.labels.get(BELOW_PROJECT_LABEL) if earlier else None
        if not (earlier and below == recipe.hash_below_project and session.options.splice):
            return None
        if not session.freshness.has_right_base(earlier.labels, recipe):
            return None
        log.step("project")
        with suppress(CannotSpliceError):
            return with_new_project(earlier, recipe, self._labels(), session.engine, session.site)
        return None

    def _build_here(self, log: BuildLog, scope: ExitStack) -> ImageInfo:
        """Build the image on spliced layers or, failing that, from the Dockerfile alone."""
        recipe, labels = self.recipe, self._labels()
        stack = self._splice(log, scope) if self.session.options.splice else None
        system = self.systems.reference(recipe, log)
        log.step("final" if stack else "stack and final")
        # An unused BASE is still looked up by older builders, so it too names a local image.
        arguments = {"BASE": system, "SYSTEM": system, **({"STACK": stack} if stack else {})}
        return self.session.build_stage(
            recipe, "final", log, start=system, arguments=arguments, labels=labels
        )

    def _labels(self) -> dict[str, str]:
        """Return the labels that no Dockerfile holds: the run's, and the hashes of a project."""
        own = dict(self.recipe.cell.service.labels)
        provenance = self.session.provenance.labels(self.recipe)
        labels = {k: v for k, v in provenance.items() if k not in own}
        if self.recipe.hash_below_project:
            labels[BELOW_PROJECT_LABEL] = self.recipe.hash_below_project
        claimed = to_labels(self.recipe.claims) if self.recipe.project else {}
        return labels | {k: v for k, v in claimed.items() if k.startswith(RECIPE_LABEL)}

    def _splice(self, log: BuildLog, scope: ExitStack) -> str | None:
        session, background = (
            self.session,
            scope.enter_context(TaskGroup(1, grace=_SECONDS_TO_UNWIND)),
        )

        def foundation() -> Foundation:
            found = self.systems.foundation(self.recipe, log, background)
            log.step("stack")
            return found

        upload = session.publisher.upload_early if session.publisher else None
        stack = spliced_stack(
            self.recipe,
            foundation,
            session.engine,
            session.site,
            notify=log.line,
            on_layer=upload,
            meter=session.downloads,
        )
        try:
            return scope.enter_context(stack)
        except CannotSpliceError as reason:
            log.message(f"{self.recipe.id}: building from the Dockerfile alone. {reason}")
            return None

    def _build_on_builder(self, log: BuildLog) -> ImageInfo:
        session, base = self.session, self.systems.base(self.recipe, log)
        log.step(f"on {session.options.builder}")
        # The builder may not reach the base's registry, and a bootstrapped base has none.
        exported = exported_image(session.engine, base.id, session.site)
        with scratch_folder() as folder:
            write_layout(exported, Path(folder))
            return session.build_stage(
                self.recipe,
                "final",
                log,
                start=base.id,
                arguments={"BASE": "base"},
                labels={**self._labels(), BASE_ORIGIN_LABEL: base.origin},
                named_contexts={"base": f"oci-layout://{folder}@{manifest_blob(exported).digest}"},
                no_cache=session.options.refresh,
            )

    def _earlier_report(self, image: ImageInfo) -> Report | None:
        report = find_report(image.id)
        if report is None or not report.passed:
            return None
        lacks_tier = self.session.options.require_gpu and Tier.GPU not in report.tiers_passed
        return None if lacks_tier else report

    def _verify(self, image: ImageInfo, log: BuildLog, edit_of: ImageInfo | None = None) -> Report:
        log.step("verify")
        report = verify_image(
            self.session.engine,
            image.id,
            require_gpu=self.session.options.require_gpu,
            timeout=self.session.options.timeout,
            notify=log.line,
            site=self.session.site,
            gpu_ids=self.session.options.gpu_ids,
            edit_of=edit_of,
        )
        for check in report.checks:
            note = " (carried over)" * bool(check.carried_from)
            log.line(f"{check.status:8}{check.name}{note}: {check.detail}")
        if not report.passed:
            raise VerificationError(report, [tag for tag in image.tags if tag == self.reference])
        return report

    def _publish(
        self, result: BuildResult, image: ImageInfo, report: Report, log: BuildLog
    ) -> BuildResult:
        if self.session.publisher is None:
            return result
        log.step("push")
        published = self.session.publisher.publish(self.recipe, image.id, report)
        self.systems.publish(self.recipe)
        return _pushed(result, published)


def _verified(result: BuildResult, image: ImageInfo, report: Report) -> BuildResult:
    origin = image.labels.get(BASE_ORIGIN_LABEL)
    return replace(result, image=image.id, size=image.size, base_origin=origin, report=report)


def _pushed(result: BuildResult, published: Published) -> BuildResult:
    tags = tuple(published.tags)
    return replace(result, digest=published.digest, pushed_tags=tags, uploaded=published.uploaded)


def build_images(
    recipes: Sequence[Recipe], plan: Plan, session: BuildSession, reporter: Reporter, jobs: int = 1
) -> list[BuildResult]:
    """Build, verify and perhaps publish each recipe, `jobs` at a time. Return results by id."""
    systems = SystemImages(session)
    # Images with the same lower layers follow each other, so `--free` can drop downloads early.
    ordered = sorted(recipes, key=lambda r: [f.filename for layer in r.layers for f in layer.files])
    queue = [ImageBuilder(recipe, plan, session, systems) for recipe in ordered]
    unfinished = {recipe.id: recipe for recipe in recipes}

    def run(builder: ImageBuilder) -> BuildResult:
        with image_lock(builder.reference, reporter.message):
            result = builder.run(reporter)
            del unfinished[builder.recipe.id]
            renew_lease(wheel_hashes(list(unfinished.values())))
            if session.options.free and result.image and not result.error:
                try:
                    free_image(session.engine, result.reference, builder.recipe)
                except (ImagebuildError, OSError) as error:
                    reporter.warning(f"{result.id} could not be removed: {error}")
        return result

    with lease(wheel_hashes(recipes)) as renew_lease, ExitStack() as background:
        present = [builder.recipe for builder in queue if builder.local_image()]
        pending = [b.recipe for b in queue if b.recipe not in present and not b.is_published()]
        large = [b.recipe for b in queue if b.recipe in pending and not b.has_large_layers()]
        _estimate_disk(large, present, session, reporter)
        if jobs == 1:  # in this thread, where Ctrl-C unwinds it
            results = [
                run(builder) for builder in _with_prefetch(queue, pending, session, background)
            ]
        else:
            results = run_all(run, queue, jobs, grace=_SECONDS_TO_UNWIND)
    return sorted(results, key=lambda result: result.id)


def _with_prefetch(
    queue: Sequence[ImageBuilder],
    pending: Sequence[Recipe],
    session: BuildSession,
    background: ExitStack,
) -> Sequence[ImageBuilder]:
    """Make each builder start on the next image's layers while its own is being verified."""
    if session.options.free or session.options.builder or not session.options.splice:
        return queue
    following = {recipe.id: after for recipe, after in pairwise(pending)}

    def start_next(builder: ImageBuilder) -> None:
        if after := following.get(builder.recipe.id):  # its own build reports any fault
            layers, with_zstd = (
                stack_order(after.layers).layers,
                session.engine.has_containerd_store,
            )
            background.enter_context(
                making_layers(layers, after.cell.python, session.site, with_zstd, session.downloads)
            )

    return [replace(builder, when_built=partial(start_next, builder)) for builder in queue]


def _estimate_disk(
    pending: Sequence[Recipe], present: Sequence[Recipe], session: BuildSession, reporter: Reporter
) -> None:
    if not pending:
        return
    groups = [[recipe] for recipe in pending] if session.options.free else [pending]
    keeps_blobs = session.engine.has_containerd_store
    needed = max(disk_needed(group, present, keeps_blobs=keeps_blobs) for group in groups)
    free = free_disk(session.engine)
    count = f"{len(pending)} images need" if len(pending) > 1 else "1 image needs"
    reporter.message(f"{count} up to {human_size(needed)} of disk, and {human_size(free)} is free.")
    if needed > free:  # not a refusal: other images may hold the same layers already
        reporter.warning(
            "the disk may run out. Build fewer images, run `imagebuild clean`, or add --free."
        )
