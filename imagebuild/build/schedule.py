"""Building many images."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from multiprocessing.pool import ThreadPool

from imagebuild.build.builder import BuildResult, ImageBuilder
from imagebuild.build.cleaning import free_image
from imagebuild.build.session import BuildSession, Stoppable, SystemImages, Watcher
from imagebuild.engine.ledger import build_lock
from imagebuild.layers.disk import disk_needed, free_disk
from imagebuild.layers.pipeline import making_layers
from imagebuild.matrix.plan import Plan
from imagebuild.model.recipe import Recipe
from imagebuild.model.sizes import human_size

_SECONDS_TO_UNWIND = 5


def build_images(
    recipes: Sequence[Recipe], plan: Plan, shop: BuildSession, watcher: Watcher, jobs: int = 1
) -> list[BuildResult]:
    systems = SystemImages(shop)
    # Images with the same lower layers follow each other, so `--free` can drop downloads early.
    ordered = sorted(recipes, key=lambda r: [f.filename for layer in r.layers for f in layer.files])
    queue = [ImageBuilder(recipe, plan, shop, systems) for recipe in ordered]
    unfinished = {recipe.id: recipe for recipe in recipes}

    stoppable = Stoppable(watcher)

    def run(job: ImageBuilder) -> BuildResult:
        stoppable.check()
        result = job.run(stoppable)
        del unfinished[job.recipe.id]
        if shop.options.free and result.image and not result.error:
            free_image(shop.engine, result.reference, job.recipe, keep=list(unfinished.values()))
        return result

    with build_lock(), ExitStack() as background:
        present = [job.recipe for job in queue if job.local_image()]
        pending = [j.recipe for j in queue if j.recipe not in present and not j.is_published()]
        _estimate_disk(pending, present, shop, watcher)
        if jobs == 1:  # in this thread, where Ctrl-C unwinds it
            results = [run(job) for job in _looking_ahead(queue, pending, shop, background)]
        else:
            results = _in_threads(run, queue, jobs, stoppable)
    return sorted(results, key=lambda result: result.id)


def _looking_ahead(
    queue: Sequence[ImageBuilder],
    pending: Sequence[Recipe],
    shop: BuildSession,
    background: ExitStack,
) -> Sequence[ImageBuilder]:
    """Each job starts on the next one's layers, which that job then finds in the cache."""
    if shop.options.free or shop.options.builder or not shop.options.splice:
        return queue
    following = {recipe.id: after for recipe, after in pairwise(pending)}

    def start_next(job: ImageBuilder) -> None:
        if after := following.get(job.recipe.id):  # its own job reports any fault
            background.enter_context(making_layers(after.layers, after.cell.python, shop.site))

    return [replace(job, when_built=partial(start_next, job)) for job in queue]


def _in_threads(
    run: Callable[[ImageBuilder], BuildResult],
    queue: Sequence[ImageBuilder],
    jobs: int,
    stoppable: Stoppable,
) -> list[BuildResult]:
    with ThreadPool(jobs) as pool:  # unlike an executor's, its threads end with the process
        results = pool.map_async(run, queue, chunksize=1)
        try:
            return results.get()
        finally:
            stoppable.stop()
            results.wait(_SECONDS_TO_UNWIND)


def _estimate_disk(
    pending: Sequence[Recipe], present: Sequence[Recipe], shop: BuildSession, watcher: Watcher
) -> None:
    if not pending:
        return
    groups = [[recipe] for recipe in pending] if shop.options.free else [pending]
    needed = max(disk_needed(group, present) for group in groups)
    free = free_disk(shop.engine)
    count = f"{len(pending)} images need" if len(pending) > 1 else "1 image needs"
    watcher.notice(f"{count} up to {human_size(needed)} of disk, and {human_size(free)} is free.")
    if needed > free:  # not a refusal: other images may hold the same layers already
        watcher.notice(
            "warning: the disk may run out. Build fewer images, run `imagebuild clean`,"
            " or add --free."
        )
