"""Builds many images, in an order that lets them share downloads and layers."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise

from imagebuild.build.bases import SystemImages
from imagebuild.build.builder import BuildResult, ImageBuilder
from imagebuild.build.cleaning import free_image
from imagebuild.build.session import BuildSession
from imagebuild.engine.ledger import build_lock
from imagebuild.layers.disk import disk_needed, free_disk
from imagebuild.layers.pipeline import making_layers
from imagebuild.matrix.plan import Plan
from imagebuild.model.progress import Reporter
from imagebuild.model.recipe import Recipe
from imagebuild.model.sizes import human_size
from imagebuild.site.tasks import run_all

_SECONDS_TO_UNWIND = 5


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
        result = builder.run(reporter)
        del unfinished[builder.recipe.id]
        if session.options.free and result.image and not result.error:
            free_image(
                session.engine, result.reference, builder.recipe, keep=list(unfinished.values())
            )
        return result

    with build_lock(), ExitStack() as background:
        present = [builder.recipe for builder in queue if builder.local_image()]
        pending = [b.recipe for b in queue if b.recipe not in present and not b.is_published()]
        _estimate_disk(pending, present, session, reporter)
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
            background.enter_context(making_layers(after.layers, after.cell.python, session.site))

    return [replace(builder, when_built=partial(start_next, builder)) for builder in queue]


def _estimate_disk(
    pending: Sequence[Recipe], present: Sequence[Recipe], session: BuildSession, reporter: Reporter
) -> None:
    if not pending:
        return
    groups = [[recipe] for recipe in pending] if session.options.free else [pending]
    needed = max(disk_needed(group, present) for group in groups)
    free = free_disk(session.engine)
    count = f"{len(pending)} images need" if len(pending) > 1 else "1 image needs"
    reporter.message(f"{count} up to {human_size(needed)} of disk, and {human_size(free)} is free.")
    if needed > free:  # not a refusal: other images may hold the same layers already
        reporter.warning(
            "the disk may run out. Build fewer images, run `imagebuild clean`, or add --free."
        )
