from typing import TYPE_CHECKING, Annotated, Any

import typer

from imagebuild.cli.options import AsJson, MatrixFile, Patterns
from imagebuild.cli.output import print_json, print_table, say, show_error
from imagebuild.model.cell import DEFAULT_MATRIX
from imagebuild.model.errors import FailedError
from imagebuild.model.recipe import Recipe
from imagebuild.model.sizes import human_size

if TYPE_CHECKING:
    from imagebuild.publish.publisher import Pusher


def command(
    patterns: Patterns = None,
    file: MatrixFile = DEFAULT_MATRIX,
    require_gpu: Annotated[
        bool, typer.Option("--require-gpu", help="Move no tag until the GPU tier has passed.")
    ] = False,
    hold: Annotated[
        bool, typer.Option("--hold", help="Set only candidate-<id>. A later push moves the tags.")
    ] = False,
    release: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="Default: the matrix's. `none` sets no release tags."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Push the local image even if its recipe is published.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Publish verified images, each with its report and its SBOM. Tags move last.

    Example: imagebuild build && imagebuild push 'torch*'
    """
    from dataclasses import replace
    from functools import cache

    from imagebuild.engine.client import Engine
    from imagebuild.lock.locking import current_lock
    from imagebuild.matrix.plan import load_plan
    from imagebuild.publish.publisher import Publisher, Pusher
    from imagebuild.publish.tags import chosen_release
    from imagebuild.render.recipes import recipes_for
    from imagebuild.site.settings import load_site

    plan = load_plan(file)
    plan = replace(plan, release=chosen_release(plan.release, release))
    connect = cache(Engine.connect)
    publisher = Publisher(plan, connect, load_site(), say, hold=hold)
    pusher = Pusher(publisher, plan.repository, connect, say, require_gpu, force)
    recipes = recipes_for(plan, current_lock(plan), *patterns or ())
    results = [_push(pusher, recipe) for recipe in recipes]
    if as_json:
        print_json({"images": results})
    else:
        print_table(["IMAGE", "RESULT", "UPLOADED", "TAGS SET"], map(_row, results))
    if any(result["status"] == "failed" for result in results):
        raise typer.Exit(FailedError.exit_status)


def _push(pusher: "Pusher", recipe: Recipe) -> dict[str, Any]:
    """One image's failure does not hold back the others. The registry's failure does."""
    try:
        published = pusher.push(recipe)
    except FailedError as error:
        show_error(error)
        return {"id": recipe.id, "status": "failed", "error": error.message}
    return {
        "id": recipe.id,
        "status": "pushed" if published.moved or published.uploaded else "unchanged",
        "reference": f"{pusher.publisher.repository}@{published.digest}",
        "digest": published.digest,
        "tags": published.tags,
        "moved": published.moved,
        "uploaded": published.uploaded,
    }


def _row(result: dict[str, Any]) -> list[str]:
    uploaded = human_size(result.get("uploaded", 0))
    return [result["id"], result["status"], uploaded, " ".join(result.get("moved", ()))]
