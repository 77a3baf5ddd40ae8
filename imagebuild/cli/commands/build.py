from typing import Annotated

import typer

from imagebuild.cli.options import AsJson, MatrixFile, Patterns
from imagebuild.cli.output import finding_lines, print_json, say, warn
from imagebuild.model.cell import DEFAULT_MATRIX
from imagebuild.model.errors import FailedError, InputError


def _switch(name: str, help: str) -> object:
    return typer.Option(name, help=help)


def command(
    patterns: Patterns = None,
    file: MatrixFile = DEFAULT_MATRIX,
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, help="Images to build at once.")] = 1,
    push: Annotated[bool, _switch("--push", "Publish each image that passes.")] = False,
    hold: Annotated[
        bool, _switch("--hold", "With --push: leave the public tags to a later `push`.")
    ] = False,
    free: Annotated[bool, _switch("--free", "Remove each image once it is done.")] = False,
    force: Annotated[bool, _switch("--force", "Build images that are up to date too.")] = False,
    refresh: Annotated[
        bool, _switch("--refresh", "Build all again on a fresh base and system packages.")
    ] = False,
    splice: Annotated[
        bool, _switch("--splice/--no-splice", "Make the stack's layers from the wheels directly.")
    ] = True,
    builder: Annotated[
        str | None, typer.Option(metavar="NAME", help="Hand the Dockerfiles to a buildx builder.")
    ] = None,
    require_gpu: Annotated[
        bool, _switch("--require-gpu", "Fail an image if the GPU tier cannot run.")
    ] = False,
    verbose: Annotated[bool, _switch("--verbose", "Show each line of the logs.")] = False,
    as_json: AsJson = False,
) -> None:
    """Lock if needed, render, build and verify. An image gets its tag once it has passed.

    Example: imagebuild build 'torch2.8*' --push
    """
    from imagebuild.build.schedule import build_images
    from imagebuild.build.session import BuildOptions, BuildSession
    from imagebuild.cli.progress import watching
    from imagebuild.cli.results import print_results, show_failures, show_how_to_run
    from imagebuild.engine.client import Engine
    from imagebuild.lock.locking import update_lock
    from imagebuild.matrix.plan import load_plan
    from imagebuild.publish.publisher import Publisher
    from imagebuild.render.folders import RenderedFolders, folder_contents
    from imagebuild.render.recipes import recipes_for
    from imagebuild.site.settings import load_site

    if hold and not push:
        raise InputError("--hold only goes with --push.", "Add --push.")
    plan = load_plan(file)
    chosen = {j.cell.id: j for pattern in patterns or ["*"] for j in plan.select(pattern)}
    if plan.dropped and not patterns:
        warn(f"{len(plan.dropped)} of the matrix's cells cannot work: see `imagebuild plan`.")
    for name, judgement in chosen.items():
        for finding in judgement.findings:
            say(f"{name}: {finding_lines(finding)}")
    site, engine = load_site(), Engine.connect()

    lock = update_lock(plan, site, notify=say)
    if not chosen.keys() & lock.images.keys():
        findings = [finding for name in chosen for finding in lock.dropped[name]]
        raise FailedError("The wheels of every chosen cell refuse it.", findings=findings)
    recipes = recipes_for(plan, lock)
    RenderedFolders(file).write(folder_contents(plan, recipes))
    with watching(verbose) as watcher:
        publisher = Publisher(plan, engine, site, watcher.notice, hold=hold) if push else None
        options = BuildOptions(splice, builder, refresh, force, free, require_gpu)
        shop = BuildSession(engine, site, options, publisher)
        results = build_images([r for r in recipes if r.id in chosen], plan, shop, watcher, jobs)

    if as_json:
        print_json({"images": [result.as_json() for result in results]})
    else:
        print_results(results)
        show_how_to_run(results)
    show_failures(results)
    raise typer.Exit(max((r.error.exit_status for r in results if r.error), default=0))
