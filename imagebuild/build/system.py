"""The system image: the base with the packages that every image has.

It is made once and reused, because images with different bottom layers share nothing in an engine.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Final, TypeVar

from imagebuild.build.base import BaseImage, obtain_base
from imagebuild.build.session import BuildLog, BuildSession
from imagebuild.engine.client import PullError
from imagebuild.engine.interface import Image
from imagebuild.engine.ledger import named_lock, record
from imagebuild.model.claims import BASE_ORIGIN_LABEL
from imagebuild.model.errors import ImagebuildError
from imagebuild.model.recipe import Recipe

SYSTEM_REPOSITORY: Final = "imagebuild-system"
_Made = TypeVar("_Made")


class SystemImages:
    """The bases and system images of one run. Each is tried once, whichever thread asks."""

    def __init__(self, session: BuildSession) -> None:
        self._session = session
        self._bases: dict[str, BaseImage | ImagebuildError] = {}
        self._references: dict[str, str | ImagebuildError] = {}
        self._published: set[str] = set()

    def base(self, recipe: Recipe, log: BuildLog) -> BaseImage:
        """Return the recipe's base image, pulling or bootstrapping it if need be."""
        session, platform = self._session, recipe.cell.platform
        refresh = session.options.refresh
        return _make_once(
            self._bases,
            f"base-{recipe.system_hash}",
            lambda: obtain_base(
                recipe.base,
                platform,
                session.engine,
                session.site,
                refresh=refresh,
                notify=log.message,
            ),
        )

    def reference(self, recipe: Recipe, log: BuildLog) -> str:
        """Return the local name of the recipe's system image, pulling or building it first."""
        return _make_once(
            self._references,
            _public_tag(recipe),
            lambda: self._pull(recipe, log) or self._build(recipe, log),
        )

    def publish(self, recipe: Recipe) -> None:
        """Push the recipe's system image for other machines, once an image on it has passed."""
        tag, publisher = _public_tag(recipe), self._session.publisher
        reference = self._references.get(tag)
        if publisher and isinstance(reference, str) and tag not in self._published:
            publisher.publish_system(self._session.engine.image(reference).id, tag)
            self._published.add(tag)

    def _pull(self, recipe: Recipe, log: BuildLog) -> str | None:
        session = self._session
        if session.publisher is None or session.options.refresh:
            return None
        published = f"{session.publisher.repository}:{_public_tag(recipe)}"
        with suppress(PullError):
            image = session.engine.pull(published, recipe.cell.platform)
            record(image.id)
            reference = self._tag(image, recipe, image.id)
            session.engine.remove_image(published)
            if session.freshness.has_right_base(image.labels, recipe):
                log.line(f"Reusing {published}")
                self._published.add(_public_tag(recipe))
                return reference
        return None

    def _build(self, recipe: Recipe, log: BuildLog) -> str:
        session = self._session
        base = self.base(recipe, log)
        if not session.options.refresh and session.engine.find_image(_local_name(recipe, base.id)):
            return _local_name(recipe, base.id)
        log.step("system")
        image = session.build_stage(
            recipe,
            "system",
            log,
            start=base.id,
            arguments={"BASE": base.reference},
            labels={BASE_ORIGIN_LABEL: base.origin},
            no_cache=session.options.refresh,
        )
        return self._tag(image, recipe, base.id)

    def _tag(self, image: Image, recipe: Recipe, origin_id: str) -> str:
        self._session.engine.tag(image.id, _local_name(recipe, origin_id))
        return _local_name(recipe, origin_id)


def _public_tag(recipe: Recipe) -> str:
    return f"system-{recipe.system_hash}"


def _local_name(recipe: Recipe, origin_id: str) -> str:
    return f"{SYSTEM_REPOSITORY}:{recipe.system_hash}-{origin_id.removeprefix('sha256:')[:8]}"


def _make_once(
    known: dict[str, _Made | ImagebuildError], key: str, make: Callable[[], _Made]
) -> _Made:
    """Return what `make` gave for this key the first time, or raise its error again."""
    with named_lock(key):
        if key not in known:
            try:
                known[key] = make()
            except ImagebuildError as error:
                known[key] = error
    outcome = known[key]
    if isinstance(outcome, ImagebuildError):
        raise outcome
    return outcome
