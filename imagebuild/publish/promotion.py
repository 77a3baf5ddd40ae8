"""Promotes published images to another repository, or points the moving tags back at them.

All that it needs is in the registry: the labels, the tags and the evidence.
"""

from dataclasses import dataclass
from typing import Any

from imagebuild.model.claims import Claims, from_labels
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.progress import Meter, Reporter
from imagebuild.model.report import Report, Tier
from imagebuild.model.stack import Platform
from imagebuild.oci import evidence
from imagebuild.oci.connection import RequestRefusedError
from imagebuild.oci.copying import Copier
from imagebuild.oci.manifests import Manifest, RemoteImage
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.publish import tags as rules
from imagebuild.publish.ownership import differing_marks, marks_in
from imagebuild.publish.places import PARALLEL_READS
from imagebuild.site.settings import Site
from imagebuild.util.tasks import run_all

_MOST_NAMED = 8


@dataclass(frozen=True)
class Promoted:
    """An image that `promote` has put in a repository, with the tags that lead to it."""

    id: str
    repository: str
    digest: str  # the same as at its source
    tags: tuple[str, ...]
    moved: tuple[str, ...]  # the tags that this run set
    uploaded: int  # bytes

    def as_json(self) -> dict[str, Any]:
        """Return it as `promote --json` prints it."""
        return {
            "id": self.id,
            "status": "promoted" if self.moved or self.uploaded else "unchanged",
            "reference": f"{self.repository}@{self.digest}",
            "digest": self.digest,
            "tags": self.tags,
            "moved": self.moved,
            "uploaded": self.uploaded,
        }


@dataclass(frozen=True)
class PromotionOptions:
    """What the user asks of one promotion, beyond its two places."""

    release: str | None = None
    require_gpu: bool = False
    take_over: bool = False
    signatures: bool = True


@dataclass(frozen=True)
class _Chosen:
    """An image of the source, and what its tags should lead to: itself, or an index of two."""

    image: RemoteImage
    claims: Claims
    tagged: Manifest

    @property
    def id(self) -> str:
        """The image's id."""
        return self.claims.id


class Promoter:
    """Carries out `promote`. It checks every image and every tag before it writes anything."""

    def __init__(
        self,
        source: Reference,
        destination: Reference,
        options: PromotionOptions,
        site: Site,
        reporter: Reporter,
    ) -> None:
        self._named = source
        self._own_tag = destination.tag
        self._options = options
        self._reporter = reporter
        self._stays = source.name == destination.name
        self._destination = Registry(
            destination,
            site,
            to_push=True,
            mounts_from=None if self._stays else source,
            on_sent=Meter(reporter, "copying").update,
        )
        self._source = Registry(source, site)

    def promote(self) -> list[Promoted]:
        """Copy the images and their evidence, and then move the tags."""
        chosen = self._choose()
        if self._own_tag and not self._named.tag and not self._named.digest and chosen[1:]:
            raise InputError(
                f"{len(chosen)} images cannot all get the tag {self._own_tag}.",
                "Name one image, or leave the tag out.",
            )
        for each in chosen:
            self._require_pass(each)
        plans = [(each, self._plan_tags(each, is_first=each is chosen[0])) for each in chosen]
        # An index comes after the images that it names.
        plans.sort(key=lambda plan: plan[0].tagged is not plan[0].image.manifest)
        sent = {each.id: self._copy(each) for each, _ in plans}
        results = []
        for each, tags in plans:
            moved = []
            for tag, manifest in tags.items():
                if self._destination.digest(tag) != manifest.digest:
                    self._destination.put_manifest(manifest, tag)
                    moved.append(tag)
            repository = self._destination.reference.name
            results.append(
                Promoted(
                    each.id, repository, each.tagged.digest, (*tags,), (*moved,), sent[each.id]
                )
            )
        return sorted(results, key=lambda result: result.id)

    def _choose(self) -> list[_Chosen]:
        named = self._named
        release = self._options.release
        if not named.tag and not named.digest:
            return self._whole_release()
        chosen = self._images_under(named.version)
        image_id = chosen[0].id
        if release is None or not self._names_a_moving_tag(image_id):
            return chosen
        exact = rules.valid_tag(rules.release_tag(image_id, release))
        if self._source.digest(exact):
            return self._images_under(exact)
        if self._stays:  # a slip in a rollback must not make a new release of the latest image
            known = sorted(rules.releases_among(image_id, self._source.tags()), reverse=True)
            listed = ", ".join(map(str, known[:_MOST_NAMED])) or "none"
            raise InputError(
                f"{named.name} has no release {release} of {image_id}. It has: {listed}.",
                f"To make that release of this image, name it as {named.name}@"
                f"{chosen[0].tagged.digest}.",
            )
        return chosen

    def _names_a_moving_tag(self, image_id: str) -> bool:
        tag = self._named.tag
        if self._named.digest or tag is None or tag == rules.candidate_tag(image_id):
            return False
        return rules.release_in(tag, image_id) is None

    def _whole_release(self) -> list[_Chosen]:
        name = self._named.name
        release = self._options.release
        if release is None:
            raise InputError(
                f"{name} names no image.", "Add a tag, or --release VERSION for all of its images."
            )
        found: dict[str, _Chosen] = {}
        for tag in sorted(self._source.tags()):
            if tag.endswith(rules.release_tag("", release)):
                chosen = self._images_under(tag)
                if tag == rules.release_tag(chosen[0].id, release):
                    found |= {each.id: each for each in chosen}
        if not found:
            raise InputError(
                f"{name} has no image of release {release}.",
                "Check the version. To give an image that release, name it with its tag.",
            )
        first, *others = found.values()
        for other in others:
            if differing_marks(marks_in(first.image.labels), marks_in(other.image.labels)):
                raise InputError(
                    f"{first.id} and {other.id} both have a release {release},"
                    " and they come from two matrices.",
                    f"Name each image that you mean, such as {name}:{first.id}.",
                )
        return [first, *others]

    def _images_under(self, version: str) -> list[_Chosen]:
        """Return the image with a tag or a digest or, for an index, both. amd64 comes first."""
        separator = "@" if ":" in version else ":"
        reference = f"{self._named.name}{separator}{version}"
        named = self._source.manifest(version)
        if named is None:
            raise InputError(f"There is no image {reference}.", "Check the name, or push it.")
        chosen: list[_Chosen] = []
        parts = self._source.parts_of(named.digest)
        for image in map(self._source.read_image, parts or [named.digest]):
            claims = from_labels(image.labels) if image else None
            if image is None or claims is None or not claims.id:
                raise FailedError(
                    f"{reference} was not published by imagebuild, so it has not been verified.",
                    "Copy it with a tool such as crane or skopeo.",
                )
            is_shared = parts and image.architecture == Platform.AMD64.architecture
            chosen.append(_Chosen(image, claims, named if is_shared else image.manifest))
        return sorted(chosen, key=lambda each: each.image.architecture)

    def _require_pass(self, chosen: _Chosen) -> None:
        digest = chosen.image.digest
        report = evidence.read_report(self._source, digest)
        reference = f"{self._named.name}@{digest}"
        if report is None:
            raise FailedError(
                f"{reference} has no verification report, so it is not promoted.",
                "Publish it with `imagebuild push`, which stores one.",
            )
        reports = {reference: report}
        if not self._stays and (later := self._report_at_destination(digest)):
            reports[f"{self._destination.reference.name}@{digest}"] = later
        for place, each in reports.items():
            if not each.passed:
                raise FailedError(
                    f"{place} has failed verification, so it is not promoted.",
                    "Promote a release that has passed.",
                    each.findings,
                )
        if self._options.require_gpu and Tier.GPU not in report.tiers_passed:
            raise FailedError(
                f"{reference} has not passed the GPU tier, so it is not promoted.",
                "Run `imagebuild push --require-gpu` on a host with a GPU.",
            )

    def _report_at_destination(self, digest: str) -> Report | None:
        if self._destination.digest(digest) is None:
            return None
        return evidence.read_report(self._destination, digest)

    def _plan_tags(self, chosen: _Chosen, *, is_first: bool) -> dict[str, Manifest]:
        """Return what each tag should lead to, in the order in which to set them."""
        tags: dict[str, Manifest] = {}
        if self._own_tag is None:
            tags[chosen.id] = chosen.tagged
            full = rules.full_tag_of(chosen.id, chosen.claims.stack)
            holder = self._holder(rules.valid_tag(full), chosen)
            claims = from_labels(holder.labels) if holder else None
            if claims is None or claims.id == chosen.id:  # two cells may be due the same
                tags.setdefault(full, chosen.image.manifest)
        elif is_first:
            tags[self._own_tag] = chosen.tagged
        for tag in self._release_tags(chosen):
            tags[tag] = chosen.tagged
        if self._own_tag is None:
            for tag in rules.recorded_tags(self._source, chosen.image.digest):
                tags.setdefault(tag, chosen.image.manifest)
        for tag, manifest in tags.items():
            self._check_holder(rules.valid_tag(tag), manifest, chosen)
        return tags

    def _release_tags(self, chosen: _Chosen) -> list[str]:
        if self._own_tag and not self._options.release:
            return []
        asked = self._options.release
        named = None if self._named.digest else rules.release_in(self._named.tag or "", chosen.id)
        releases = [asked or str(named)] if asked or named else self._releases_of(chosen)
        tags = []
        for release in releases:
            exact = rules.release_tag(chosen.id, release)
            family = rules.moving_tags(chosen.id, release, ())
            existing = rules.listed_tags(self._destination, (exact, *family))
            is_rollback = self._stays and exact in existing and str(named or release) == release
            moving = family if is_rollback else rules.moving_tags(chosen.id, release, existing)
            tags += [exact, *moving]
            if family[len(moving) :]:
                self._reporter.message(
                    f"{family[-1]} stays on a later release. To roll it back, run:"
                    f" imagebuild promote {self._destination.reference.name}:{exact}"
                )
        return tags

    def _releases_of(self, chosen: _Chosen) -> list[str]:
        """Return the releases of the source that are this very image."""
        releases = [str(each) for each in rules.releases_among(chosen.id, self._source.tags())]
        exact_tags = [rules.release_tag(chosen.id, release) for release in releases]
        digests = run_all(self._source.digest, exact_tags, PARALLEL_READS)
        pairs = zip(releases, digests, strict=True)
        return [release for release, digest in pairs if digest == chosen.tagged.digest]

    def _holder(self, tag: str, chosen: _Chosen) -> RemoteImage | None:
        is_arm64 = chosen.image.architecture == Platform.ARM64.architecture
        return self._destination.read_image(tag, Platform.ARM64 if is_arm64 else Platform.AMD64)

    def _check_holder(self, tag: str, manifest: Manifest, chosen: _Chosen) -> None:
        """Raise FailedError if a tag may not move from where it is."""
        if self._destination.digest(tag) in (None, manifest.digest):
            return
        place = f"{self._destination.reference.name}:{tag}"
        holder = self._holder(tag, chosen)
        theirs = from_labels(holder.labels) if holder else None
        if rules.release_in(tag, theirs.id if theirs else chosen.id):
            raise FailedError(
                f"{place} is published already, with other content, and a release never changes.",
                "Name another release with --release.",
            )
        if holder is None or self._options.take_over:
            return
        if differing_marks(marks_in(holder.labels), marks_in(chosen.image.labels)):
            raise FailedError(
                f"{place} is another project's image.",
                "Promote to a repository of this project's own. If it is the same project, moved"
                " or renamed, add --take-over once.",
            )
        if theirs and holder.index_digest and manifest is chosen.image.manifest:
            raise FailedError(
                f"{place} serves two platforms, and would lose one.",
                "Name a tag or an index that has both, or add --take-over.",
            )

    def _copy(self, chosen: _Chosen) -> int:
        if self._stays:
            return 0
        self._reporter.message(f"{chosen.id}: copying to {self._destination.reference.name}")
        copier = Copier(self._source, self._destination)
        sent = 0
        for manifest in dict.fromkeys((chosen.image.manifest, chosen.tagged)):
            sent += copier.copy_manifest(manifest)
            if self._options.signatures:
                sent += self._copy_signatures(copier, manifest)
        return sent + self._copy_evidence(chosen.image.manifest)

    def _copy_signatures(self, copier: Copier, manifest: Manifest) -> int:
        try:
            return copier.copy_signatures(manifest.digest)
        except RequestRefusedError as error:
            raise RequestRefusedError(
                f"The signatures could not be copied. {error.message}",
                "Add --no-signatures, and sign the image again where it arrives.",
            ) from error

    def _copy_evidence(self, manifest: Manifest) -> int:
        """Attach our own documents anew, since the destination may need them in another form."""
        documents = {}
        for kind in evidence.OUR_TYPES:
            if document := evidence.read_attachment(self._source, manifest.digest, kind):
                documents[kind] = document
        present = evidence.read_report(self._destination, manifest.digest)
        if present and Tier.GPU in present.tiers_passed:
            documents.pop(evidence.REPORT_TYPE, None)  # no report says more
        return evidence.attach(self._destination, manifest, documents)
