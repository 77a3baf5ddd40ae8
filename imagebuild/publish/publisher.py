"""Publishes verified images: blobs, then the manifest by digest, its evidence, and tags last."""

import json
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from imagebuild.backends import Backend, Backends
from imagebuild.engine.ledger import find_report
from imagebuild.fetch.own_bases import base_components, find_base
from imagebuild.matrix.plan import Plan
from imagebuild.model.claims import RECIPE_LABEL
from imagebuild.model.errors import FailedError
from imagebuild.model.progress import SILENT, Meter
from imagebuild.model.recipe import Recipe
from imagebuild.model.report import Report, Tier
from imagebuild.oci.evidence import (
    REPORT_TYPE,
    SBOM_TYPE,
    attach,
    published_at,
    read_attachment,
    read_report,
)
from imagebuild.oci.image import ImageInfo, StoredLayer
from imagebuild.oci.manifests import (
    VERSION,
    Manifest,
    RemoteImage,
)
from imagebuild.oci.pushing import RegistryDestination
from imagebuild.oci.registry import Registry
from imagebuild.publish.freshness import Freshness
from imagebuild.publish.ownership import Ownership
from imagebuild.publish.places import published_images, require_destination
from imagebuild.publish.relabelling import relabelled
from imagebuild.publish.sbom import list_system_packages, make_sbom
from imagebuild.publish.scanning import VulnerabilityGate
from imagebuild.publish.tags import (
    Tagger,
    candidate_tag,
    chosen_release,
    record_tags,
    release_tag,
    valid_tag,
)
from imagebuild.site.settings import Site
from imagebuild.verification.demands import Demands
from imagebuild.verification.verifier import Verifier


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
        published = self.published
        if published is None:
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
    `release` is that of `push --release`.
    `require_own` is given each tag that would move, with its image's labels and ids, and may raise.
    """

    def __init__(
        self,
        plan: Plan,
        backends: Backends,
        site: Site,
        notify: Callable[[str], None],
        *,
        release: str | None = None,
        hold: bool = False,
        meter: Meter | None = None,
        require_own: Callable[[str, Mapping[str, str], Iterable[str]], None] | None = None,
    ) -> None:
        release = chosen_release(plan.release, release)
        destination = require_destination(plan, site)
        meter = meter or Meter(SILENT, "uploading")
        self.registry = Registry(destination, site, to_push=True, on_sent=meter.update)
        self.repository = self.registry.reference.name
        self.freshness = Freshness(site, backends)
        self._destination = RegistryDestination(
            self.registry, backends.store, plan.compression, self._held
        )
        self._notify = notify
        self._hold = hold
        self._require_own = require_own
        self._plan = plan
        self._site = site
        self._gate = plan.scan and VulnerabilityGate(plan.scan, plan.folder, site, notify)
        ids = {one.cell.id for one in plan.images}
        self._tagger = Tagger(self.registry, release, ids, Ownership(plan).is_foreign)
        self._tagging = threading.Lock()

    def find(self, recipe: Recipe, tag: str) -> RemoteImage | None:
        """Return the image under a tag, if it is up to date with the recipe."""
        image = self.registry.read_image(tag, recipe.cell.platform)
        if image is None:
            return None
        self._destination.note(image)
        if image.compression != self._plan.compression:
            return None
        if self.freshness.is_up_to_date(image.labels, recipe):
            return image
        return None

    def is_published(self, recipe: Recipe, *, passed_on_gpu: bool = False) -> bool:
        """Return True if the recipe's id is on an up-to-date image, tested on a GPU if asked."""
        image = self.find(recipe, recipe.id)
        if image is None or not passed_on_gpu:
            return image is not None
        report = read_report(self.registry, image.digest)
        return report is not None and Tier.GPU in report.tiers_passed

    def upload_early(self, layer: StoredLayer) -> int:
        """Upload a layer that no manifest refers to yet, and return the bytes sent."""
        return self._destination.upload_layer(layer)

    def publish(
        self, recipe: Recipe, backend: Backend, info: ImageInfo, report: Report
    ) -> Published:
        """Upload a local image that has passed, with its SBOM and report, and then tag it."""
        if info.labels.get(RECIPE_LABEL) != recipe.hash or info.id != report.image:
            raise FailedError(
                f"The local image of {recipe.id} is not the one that was built and tested.",
                f"Run `imagebuild build {recipe.id}`.",
            )
        require_pass(recipe, report)
        self._notify(f"{recipe.id}: pushing to {self.repository}")
        image = backend.images.read(info.id)
        # Layers can compress differently elsewhere; the same image keeps its one manifest.
        present = self.registry.read_image(recipe.id, recipe.cell.platform)
        if present:
            self._destination.note(present)
        of_base = self._share_base(recipe) if recipe.cell.own_base else []
        is_there = present and present.config_digest == image.id
        if present and is_there and present.compression == self._plan.compression:
            manifest = present.manifest
            sent = 0
        else:
            manifest, sent = self._destination.write(image)
        sbom = make_sbom(
            recipe, manifest.digest, list_system_packages(backend, image, info), of_base
        )
        evidence = {SBOM_TYPE: sbom, **self._report_to_store(manifest, report)}
        sent += attach(self.registry, manifest, evidence)
        return self.tag(recipe, manifest, sent)

    def _share_base(self, recipe: Recipe) -> list[dict[str, Any]]:
        """Link the blobs of a base of your own into this repository. Return its SBOM's components.

        Where the registry cannot link them, they are uploaded like any other layers.
        """
        source, base = find_base(recipe.base, recipe.cell.platform, self._site)
        target = Registry(
            self.registry.reference, self._site, to_push=True, mounts_from=source.reference
        )
        digests = [blob.digest for blob in base.blobs.values()]
        if all(target.has_blob(digest) or target.mount(digest) for digest in digests):
            self._destination.note(base)
        return base_components(source, base)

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
        if self._hold:
            return True
        if self._mislabelled(recipe, manifest):
            return False
        tags = tagger.tags_for(recipe, manifest.digest, self._own_tags(recipe))
        return not tagger.lacking(manifest, tags)

    def tag(self, recipe: Recipe, manifest: Manifest, uploaded: int = 0) -> Published:
        """Point the recipe's tags at a manifest. The caller must have checked its report."""
        tagger = self._tagger
        with self._tagging:  # two cells may be due the same full tag
            if self._hold:
                held = (valid_tag(candidate_tag(recipe.id)),)
                self._check_holders(recipe, manifest, tagger.lacking(manifest, held))
                return Published(manifest.digest, held, uploaded, tagger.apply(manifest, held))
            manifest, sent = self._with_release_label(recipe, manifest)
            uploaded += sent
            own = self._own_tags(recipe)
            tags = tagger.tags_for(recipe, manifest.digest, own)
            lacking = tagger.lacking(manifest, tags)
            self._check_holders(
                recipe, manifest, [*lacking, *tagger.shared_tags(recipe.cell, lacking)]
            )
            if self._gate and lacking:
                self._gate.check(
                    recipe.id, read_attachment(self.registry, manifest.digest, SBOM_TYPE)
                )
            if own and lacking:
                uploaded += record_tags(self.registry, manifest, own)
            moved = tagger.apply(manifest, tags, recipe.cell)
            return Published(manifest.digest, tags, uploaded, moved, tagger.index_of(recipe.cell))

    def _own_tags(self, recipe: Recipe) -> list[str]:
        """Return the matrix's `tags`. Those that name its release wait until that is made."""
        stated = self._plan.release
        if stated and not self._tagger.release:
            return [tag for tag in recipe.cell.tags if stated.replace("+", "_") not in tag]
        return list(recipe.cell.tags)

    def _mislabelled(self, recipe: Recipe, manifest: Manifest) -> RemoteImage | None:
        """Return the image if the matrix's release is being made, and its label says another."""
        stated = self._plan.release
        if not (stated and self._tagger.release) or VERSION in dict(recipe.cell.service.labels):
            return None
        image = self.registry.read_image(manifest.digest)
        if image and image.labels.get(VERSION, stated) != stated:
            return image
        return None

    def _with_release_label(self, recipe: Recipe, manifest: Manifest) -> tuple[Manifest, int]:
        """Return the manifest that is to get the release's tags, and the bytes sent to make it."""
        image = self._mislabelled(recipe, manifest)
        release = self._plan.release
        if image is None or release is None:
            return manifest, 0
        exact = valid_tag(release_tag(recipe.id, release))
        released = self.registry.read_image(exact, recipe.cell.platform)
        if released is None:
            return relabelled(self.registry, image, release)
        is_same = released.diff_ids == image.diff_ids
        if is_same and released.labels.get(RECIPE_LABEL) == recipe.hash:
            report = read_report(self.registry, released.digest)
            if report and report.passed:
                return released.manifest, 0
        return manifest, 0  # which is refused, unless it is that release itself

    def _check_holders(self, recipe: Recipe, manifest: Manifest, tags: Iterable[str]) -> None:
        """Raise FailedError if one of these tags is on another project's image."""
        config_digest = manifest.json()["config"]["digest"]  # the same in any compression
        for tag in dict.fromkeys(tags):
            holder = self.registry.read_image(tag, recipe.cell.platform)
            if holder and holder.config_digest != config_digest and self._require_own:
                ids = (holder.config_digest, holder.digest)  # engines use one or the other
                self._require_own(f"{self.repository}:{tag}", holder.labels, ids)

    def _held(self) -> Iterable[RemoteImage]:
        """Return the matrix's published images, whose blobs a new one may share."""
        return published_images(self.registry, [each.cell for each in self._plan.images]).values()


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
    backends: Backends  # not asked for any when only tags are missing
    site: Site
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
        if len({image.digest for image in current}) > 1:
            return max(current, key=lambda image: published_at(self.publisher.registry, image))
        if not current:
            return None
        return current[0]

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
        found = self.backends.holding(f"{self.local_repository}:{recipe.id}")
        if found is None or found[1].labels.get(RECIPE_LABEL) != recipe.hash:
            state = "has changed since it was built" if found else "is not built"
            raise FailedError(f"{recipe.id} {state}.", f"Run `imagebuild build {recipe.id}`.")
        backend, image = found
        report = find_report(image.id)
        if report is None or not self._is_enough(report):
            report = self._verify(recipe, backend, image)
        return self.publisher.publish(recipe, backend, image, report)

    def _verify_remote(self, recipe: Recipe, remote: RemoteImage) -> Report:
        backend = self.backends.default()
        if self.require_gpu and not backend.may_have_gpu():
            raise FailedError(
                f"{recipe.id} has not passed the GPU tier, and there is no GPU here to test on.",
                "Run `imagebuild push --require-gpu` on a host with one.",
            )
        reference = f"{self.publisher.repository}@{remote.digest}"
        if image := backend.images.find(reference):
            return self._verify(recipe, backend, image)
        self.notify(f"{recipe.id}: pulling {reference}")
        image = backend.images.pull(reference, recipe.cell.platform)
        try:
            return self._verify(recipe, backend, image)
        finally:
            backend.images.remove(reference)

    def _verify(self, recipe: Recipe, backend: Backend, image: ImageInfo) -> Report:
        self.notify(f"{recipe.id}: verifying")
        verifier = Verifier(backend, self.site, self.notify)
        return verifier.verify(image, Demands(None, require_gpu=self.require_gpu))
