"""The views of `plan` that need the lock: what has changed, and the jobs that build it."""

import json
from collections.abc import Sequence

from imagebuild.cli.output import print_json, print_table, warn
from imagebuild.lock.locking import current_lock
from imagebuild.matrix.plan import Plan
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.recipe import Recipe
from imagebuild.model.sizes import human_size, parse_size
from imagebuild.publish.changes import find_changes
from imagebuild.publish.ci import CiJob, guess_jobs, plan_jobs
from imagebuild.registry.connection import AccessError
from imagebuild.render.recipes import recipes_for
from imagebuild.site.settings import load_site


def show_changes(plan: Plan, pattern: str | None, *, as_json: bool) -> None:
    recipes = recipes_for(plan, current_lock(plan), pattern)
    changes = find_changes(plan, recipes, load_site(), count_local=True)
    if as_json:
        print_json(
            {
                "images": [
                    each.as_json() | {"reasons": changes[each.cell.id]}
                    for each in plan.images
                    if each.cell.id in changes
                ],
                "dropped": [each.as_json() for each in plan.narrowed(pattern).dropped],
            }
        )
        return
    if changes:
        print_table(["IMAGE", "WHY"], ([name, "; ".join(why)] for name, why in changes.items()))
        print()
    print(f"{len(changes)} to build, {len(recipes) - len(changes)} up to date.")


def show_jobs(plan: Plan, pattern: str | None, disk: str, *, changed: bool) -> None:
    """On one line, as a step's output must be."""
    try:
        budget = parse_size(disk)
    except ValueError as error:
        raise InputError(f"--disk: {error}.") from error
    jobs = _jobs(plan, pattern, budget, changed)
    if too_large := [job.disk for job in jobs if job.disk > budget]:
        warn(
            f"{len(too_large)} of the jobs may not fit in {human_size(budget)}: one image alone"
            f" needs up to {human_size(max(too_large))}."
        )
    print(json.dumps({"include": [job.as_json() for job in jobs]}))


def _jobs(plan: Plan, pattern: str | None, budget: int, changed: bool) -> list[CiJob]:
    try:
        lock = current_lock(plan)
    except FailedError:
        if changed:
            raise
        warn("The lock is missing or stale, so the jobs' sizes are guesses.")
        return guess_jobs((each.cell for each in plan.select(pattern)), budget)
    recipes = recipes_for(plan, lock, pattern)
    return plan_jobs(unpublished(plan, recipes) if changed else recipes, budget)


def unpublished(plan: Plan, recipes: Sequence[Recipe]) -> Sequence[Recipe]:
    """The jobs run elsewhere, so an image on this host is of no use to them."""
    try:
        changes = find_changes(plan, recipes, load_site(), count_local=False)
    except AccessError as error:  # a reader may get this too for a repository that is not made yet
        warn(f"{error.message} Every image counts as changed.")
        return recipes
    return [recipe for recipe in recipes if recipe.id in changes]
