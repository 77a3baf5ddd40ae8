"""Publishes verified images: blobs, then the manifest by digest, its evidence, and tags last."""

import json
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from imagebuild.engine.abilities import gpu_route
from imagebuild.engine.client import Engine
from imagebuild.engine.ledger import find_report
from imagebuild.layers.store import CachedLayer, as_gzip_blob, as_zstd_blob
from imagebuild.layers.transfer import cached_image
from imagebuild.matrix.plan import Plan
from imagebuild.model.claims import RECIPE_LABEL
from imagebuild.model.errors import FailedError
from imagebuild.model.progress import SILENT, Meter
from imagebuild.model.recipe import Compression, Recipe
from imagebuild.model.report import Report, Tier
from imagebuild.publish.changes import Freshness, published_images, require_destination
from imagebuild.publish.sbom import list_system_packages, make_sbom
from imagebuild.publish.scanning import VulnerabilityGate
from imagebuild.publish.tags import Tagger, candidate_tag, valid_tag
from imagebuild.registry.connection import RequestRefusedError
from imagebuild.registry.evidence import (
    REPORT_TYPE,
    SBOM_TYPE,
    attach,
    read_attachment,
    read_report,
)
from imagebuild.registry.manifests import (
    CREATED,
    ZSTD_TYPE,
    Blob,
    Manifest,
    OciImage,
    RemoteImage,
    digest_of,
)
from imagebuild.registry.repository import Registry
from imagebuild.site.settings import Site
from imagebuild.site.tasks import run_all
from imagebuild.verify.verification import verify_image

_COMPRESSORS = 2  # each holds a window of 128 MiB


@dataclass(frozen=True)
class Published:
    """An image in the registry, with the tags that point to it."""

    digest: str  # of the manifest
    tags: tuple[str, ...]
    uploaded: int  # bytes
    moved: tuple[str, ...] = ()  # the tags that this run set
    index: str | None = None  # the digest of the index that holds it and its other platform


@dataclass(frozen=True)
class PushResult:
    """What `push` did with one image. It has either `published` or `error`."""

    id: str
    repository: str
    published: Published | None = None
    error: FailedError | None = None

    def as_json(self) -> dict[str, Any]:
        """Return it as `push --json` prints it."""
        if (published := self.published) is None:
            return {"id": self.id, "status": "failed", "error": str(self.error)}
        return {
            "id": self.id,
            "status": "pushed" if published.moved or published.uploaded else "unchanged",
            "reference": f"{self.repository}@{published.digest}",
            "digest": published.digest,
            "index": published.index and f"{self.repository}@{published.index}",
            "tags": published.tags,
            "moved": published.moved,
            "uploaded": published.uploaded,
        }


class Publisher:
    """Writes images to the matrix's repository.

    With `hold`, an image gets only its candidate tag, and a later `push` sets the public ones.
    `require_own` is given each tag that would move, with its image's labels and ids, and may raise.
    """

    def __init__(
        self,
        plan: Plan,
        engine: Engine | Callable[[], Engine],
        site: Site,
        notify: Callable[[str], None],
        *,
        hold: bool = False,
        meter: Meter | None = None,
        require_own: Callable[[str, Mapping[str, str], Iterable[str]], None] | None = None,
    ) -> None:
        destination, meter = require_destination(plan, site), meter or Meter(SILENT, "uploading")
        self.registry = Registry(destination, site, to_push=True, on_sent=meter.update)
        self.repository = self.registry.reference.name
        self._engine = engine if callable(engine) else lambda: engine  # tags alone need none
        self.freshness = Freshness(site, None if callable(engine) else engine)
        self._site = site
        self._notify = notify
        self._hold = hold
        self._require_own = require_own
        self._plan = plan
        self._gate = plan.scan and VulnerabilityGate(plan.scan, plan.folder, site, notify)
        self._zstd_layers: dict[str, tuple[str, int]] | None = None
        self._reading = threading.Lock()
        self._tagger = Tagger(self.registry, plan.release, {one.cell.id for one in plan.images})
        self._early_uploads: dict[str, int] = {}
        self._tagging = threading.Lock()

    def find(self, recipe: Recipe, tag: str) -> RemoteImage | None:
        """Return the image under a tag, if it is up to date with the recipe."""
        image = self.registry.read_image(tag, recipe.cell.platform)
        is_current = image and self.freshness.is_up_to_date(image.labels, recipe)
        return (
            image if image and is_current and image.compression == self._plan.compression else None
        )

    def is_published(self, recipe: Recipe, *, passed_on_gpu: bool = False) -> bool:
        """Return True if the recipe's id is on an up-to-date image, tested on a GPU if asked."""
        image = self.find(recipe, recipe.id)
        if image is None or not passed_on_gpu:
            return image is not None
        report = read_report(self.registry, image.digest)
        return report is not None and Tier.GPU in report.tiers_passed

    def upload_early(self, layer: CachedLayer) -> None:
        """Upload a layer before verification. That is safe: no manifest refers to it yet."""
        blob = self._blob_of(layer, self._plan.compression)
        if sent := self.registry.upload(blob):
            self._early_uploads[blob.digest] = sent

    def publish(self, recipe: Recipe, image_id: str, report: Report) -> Published:
        """Upload a local image that has passed, with its SBOM and report, and then tag it."""
        engine = self._engine()
        _check_evidence(recipe, engine, image_id, report)
        self._notify(f"{recipe.id}: pushing to {self.repository}")
        manifest, sent = self._upload(engine, image_id, recipe.id, self._plan.compression)
        sbom = make_sbom(recipe, manifest.digest, list_system_packages(engine, image_id, recipe))
        evidence = {SBOM_TYPE: sbom, **self._report_to_store(manifest, report)}
        sent += attach(self.registry, manifest, evidence)
        return self.tag(recipe, manifest, sent)

    def publish_system(self, image_id: str, tag: str) -> None:
        """Upload and tag a system image, for builds on other machines to start from."""
        manifest, _ = self._upload(self._engine(), image_id, tag, "gzip")  # any engine pulls that
        try:
            self._tagger.apply(manifest, (tag,))
        except RequestRefusedError as error:  # where tags are immutable, the first job's stays
            self._notify(f"Other machines will not start from this system image. {error.message}")

    def add_missing_tags(self, recipe: Recipe) -> Published:
        """Tag a published image for a new release, or finish an interrupted run's tagging."""
        image = self.find(recipe, recipe.id)
        if image is None:
            raise FailedError(
                f"{recipe.id} has just changed in {self.repository}.", "Run the command again."
            )
        if not self.is_public(recipe, image.manifest):
            report = read_report(self.registry, image.digest)
            if report is not None and not report.passed:
                raise FailedError(
                    f"The published image of {recipe.id} has since failed verification,"
                    " so it gets no more tags.",
                    f"`imagebuild push {recipe.id}` verifies it again.",
                    report.findings,
                )
        return self.tag(recipe, image.manifest)

    def attach_report(self, manifest: Manifest, report: Report) -> int:
        """Store a report beside an image, and return the bytes sent."""
        return attach(self.registry, manifest, self._report_to_store(manifest, report))

    def _report_to_store(self, manifest: Manifest, report: Report) -> dict[str, bytes]:
        """Return the report as evidence to attach, or nothing.

        A pass does not replace an earlier pass of more tiers. If the image failed the GPU tier,
        only a pass of that tier is accepted.
        """
        earlier = read_report(self.registry, manifest.digest)
        if (
            report.passed
            and earlier
            and earlier.failed_on_gpu
            and Tier.GPU not in report.tiers_passed
        ):
            raise FailedError(
                f"{self.repository}@{manifest.digest} failed on a GPU,"
                " and a test without one does not clear it.",
                "Run `imagebuild push --require-gpu` on a host with one.",
            )
        known = set(earlier.tiers_passed) if earlier and earlier.passed else set()
        if report.passed and set(report.tiers_passed) < known:
            return {}
        return {REPORT_TYPE: json.dumps(report.as_json(), indent=1).encode()}

    def is_public(self, recipe: Recipe, manifest: Manifest) -> bool:
        """Return True if this manifest already has all its public tags."""
        tagger = self._tagger
        if tagger.lacking(manifest, (recipe.id,)):
            return False
        return self._hold or not tagger.lacking(manifest, tagger.tags_for(recipe, manifest.digest))

    def tag(self, recipe: Recipe, manifest: Manifest, uploaded: int = 0) -> Published:
        """Point the recipe's tags at a manifest. The caller must have checked its report."""
        tagger = self._tagger
        with self._tagging:  # two cells may be due the same full tag
            if self._hold:
                held = (valid_tag(candidate_tag(recipe.id)),)
                self._check_holders(recipe, manifest, tagger.lacking(manifest, held))
                return Published(manifest.digest, held, uploaded, tagger.apply(manifest, held))
            tags = tagger.tags_for(recipe, manifest.digest)
            lacking = tagger.lacking(manifest, tags)
            self._check_holders(
                recipe, manifest, [*lacking, *tagger.shared_tags(recipe.cell, lacking)]
            )
            if self._gate and lacking:
                self._gate.check(
                    recipe.id, read_attachment(self.registry, manifest.digest, SBOM_TYPE)
                )
            moved = tagger.apply(manifest, tags, recipe.cell)
            return Published(manifest.digest, tags, uploaded, moved, tagger.index_of(recipe.cell))

    def _check_holders(self, recipe: Recipe, manifest: Manifest, tags: Iterable[str]) -> None:
        """Raise FailedError if one of these tags is on another project's image."""
        config_digest = manifest.json()["config"]["digest"]  # the same in any compression
        for tag in dict.fromkeys(tags):
            holder = self.registry.read_image(tag, recipe.cell.platform)
            if holder and holder.config_digest != config_digest and self._require_own:
                ids = (holder.config_digest, holder.digest)  # engines use one or the other
                self._require_own(f"{self.repository}:{tag}", holder.labels, ids)

    def _upload(
        self, engine: Engine, image_id: str, tag: str, compression: Compression
    ) -> tuple[Manifest, int]:
        local = cached_image(engine, image_id)
        # Layers can compress differently elsewhere; the same image keeps its one manifest.
        present = self.registry.read_image(tag)
        is_there = present and present.config_digest == digest_of(local.config)
        if present and is_there and present.compression == compression:
            return present.manifest, 0
        to_blob = partial(self._blob_of, compression=compression)
        image = OciImage(local.config, tuple(run_all(to_blob, local.layers, _COMPRESSORS)))
        manifest, sent = self.registry.upload_image(image)
        early = sum(self._early_uploads.pop(layer.digest, 0) for layer in image.layers)
        return manifest, sent + early

    def _blob_of(self, layer: CachedLayer, compression: Compression) -> Blob:
        """Return a layer as it is published. The registry's zstd of it is taken, if it has one."""
        if compression == "gzip":
            return as_gzip_blob(layer, self._site)
        with self._reading:
            if self._zstd_layers is None:
                cells = [each.cell for each in self._plan.images]
                images = published_images(self.registry, cells).values()
                self._zstd_layers = {k: v for each in images for k, v in each.zstd_layers.items()}
        if known := self._zstd_layers.get(layer.diff_id):
            return Blob(*known, lambda: as_zstd_blob(layer, self._site).read(), ZSTD_TYPE)
        return as_zstd_blob(layer, self._site)


def _check_evidence(recipe: Recipe, engine: Engine, image_id: str, report: Report) -> None:
    """Raise FailedError unless this is the recipe's image, and the one that passed."""
    image = engine.find_image(image_id)
    if image is None or image.labels.get(RECIPE_LABEL) != recipe.hash or image.id != report.image:
        raise FailedError(
            f"The local image of {recipe.id} is not the one that was built and tested.",
            f"Run `imagebuild build {recipe.id}`.",
        )
    require_pass(recipe, report)


def require_pass(recipe: Recipe, report: Report) -> None:
    """Raise FailedError if the report did not pass."""
    if not report.passed:
        raise FailedError(
            f"{recipe.id} failed verification, so it is not published.",
            f"`imagebuild verify {recipe.id}` shows the checks.",
            report.findings,
        )


@dataclass(frozen=True)
class Pusher:
    """Carries out `push`: finds each image, here or in the registry, and sees that it passed."""

    publisher: Publisher
    local_repository: str
    connect: Callable[[], Engine]  # not called when only tags are missing
    notify: Callable[[str], None]
    require_gpu: bool = False
    force: bool = False  # push the local image even if its recipe is published

    def push(self, recipe: Recipe) -> Published:
        """Publish one recipe's image, verifying it first if no report is good enough."""
        remote = None if self.force else self._newest_remote(recipe)
        if remote is None:
            return self._push_local(recipe)
        public = self.publisher.is_public(recipe, remote.manifest)
        sent = 0 if public else self._ensure_report(recipe, remote)
        return self.publisher.tag(recipe, remote.manifest, sent)

    def _newest_remote(self, recipe: Recipe) -> RemoteImage | None:
        """Return the published image or the candidate, which is newer after `build --refresh`."""
        found = (self.publisher.find(recipe, tag) for tag in (recipe.id, candidate_tag(recipe.id)))
        current = [image for image in found if image is not None]
        return max(current, key=lambda image: image.labels.get(CREATED, ""), default=None)

    def _ensure_report(self, recipe: Recipe, remote: RemoteImage) -> int:
        """Verify an image of the registry unless its report is enough. Return the bytes sent."""
        earlier = read_report(self.publisher.registry, remote.digest)
        if self._is_enough(earlier):
            return 0
        require_gpu = self.require_gpu or bool(earlier and earlier.failed_on_gpu)
        report = replace(self, require_gpu=require_gpu)._verify_remote(recipe, remote)
        sent = self.publisher.attach_report(remote.manifest, report)
        require_pass(recipe, report)
        return sent

    def _is_enough(self, report: Report | None) -> bool:
        if report is None or not report.passed:
            return False
        return Tier.GPU in report.tiers_passed or not self.require_gpu

    def _push_local(self, recipe: Recipe) -> Published:
        engine = self.connect()
        image = engine.find_image(f"{self.local_repository}:{recipe.id}")
        if image is None or image.labels.get(RECIPE_LABEL) != recipe.hash:
            state = "has changed since it was built" if image else "is not built"
            raise FailedError(f"{recipe.id} {state}.", f"Run `imagebuild build {recipe.id}`.")
        report = find_report(image.id)
        if report is None or not self._is_enough(report):
            report = self._verify(recipe, image.id)
        return self.publisher.publish(recipe, image.id, report)

    def _verify_remote(self, recipe: Recipe, remote: RemoteImage) -> Report:
        engine = self.connect()
        if self.require_gpu and gpu_route(engine) is None:
            raise FailedError(
                f"{recipe.id} has not passed the GPU tier, and this engine has no GPU to test on.",
                "Run `imagebuild push --require-gpu` on a host with one.",
            )
        reference = f"{self.publisher.repository}@{remote.digest}"
        if engine.find_image(reference):
            return self._verify(recipe, reference)
        self.notify(f"{recipe.id}: pulling {reference}")
        engine.pull(reference, recipe.cell.platform)
        try:
            return self._verify(recipe, reference)
        finally:
            engine.remove_image(reference)

    def _verify(self, recipe: Recipe, image: str) -> Report:
        self.notify(f"{recipe.id}: verifying")
        return verify_image(self.connect(), image, require_gpu=self.require_gpu, notify=self.notify)
