from typing import Annotated

import typer

from imagebuild.cli.options import MatrixFile
from imagebuild.cli.output import say
from imagebuild.model.cell import DEFAULT_MATRIX
from imagebuild.model.errors import FailedError

_MOST_SHOWN = 10


def command(
    file: MatrixFile = DEFAULT_MATRIX,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing, and fail if a file is stale. Offline.")
    ] = False,
) -> None:
    """Write each image's Dockerfile and launchers in dockerfiles/<id>/.

    Example: imagebuild render && docker build dockerfiles/torch2.8.0-cuda12.8-py3.12
    """
    from imagebuild.lock.locking import current_lock, update_lock
    from imagebuild.matrix.plan import load_plan
    from imagebuild.render.folders import RenderedFolders, folder_contents
    from imagebuild.render.recipes import recipes_for
    from imagebuild.site.settings import load_site

    plan = load_plan(file)
    lock = current_lock(plan) if check else update_lock(plan, load_site(), notify=say)
    wanted = folder_contents(plan, recipes_for(plan, lock))
    folders = RenderedFolders(file)
    stale = folders.stale_paths(wanted)
    if not stale:
        say(f"{folders.root} is up to date.")
    elif check:
        shown = "".join(f"\n  {path}" for path in stale[:_MOST_SHOWN])
        more = f"\n  and {len(stale) - _MOST_SHOWN} more" if len(stale) > _MOST_SHOWN else ""
        raise FailedError(f"These files are stale:{shown}{more}", "Run `imagebuild render`.")
    else:
        folders.write(wanted)
        say(f"Wrote {folders.root}.")
