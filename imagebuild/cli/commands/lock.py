"""`imagebuild lock`"""

from typing import Annotated

import typer

from imagebuild.cli.options import MatrixFile
from imagebuild.cli.output import finding_lines, print_table, say, warn
from imagebuild.model.cell import DEFAULT_MATRIX
from imagebuild.model.errors import InputError
from imagebuild.model.sizes import human_size


def command(
    file: MatrixFile = DEFAULT_MATRIX,
    check: Annotated[
        bool, typer.Option("--check", help="Only say, offline, whether the lock is current.")
    ] = False,
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="Forget every pin, and take the newest that fit.")
    ] = False,
    refresh_base: Annotated[
        bool, typer.Option("--refresh-base", help="Pin each base's newest digest.")
    ] = False,
) -> None:
    """Pin every file of every image, by hash, in a lock file beside the matrix.

    Only cells that are new or have changed are resolved, and they keep the pins that still fit.

    Examples:

        imagebuild lock

        imagebuild lock --check

        imagebuild lock --upgrade -f images/matrix.yaml
    """
    from imagebuild.lock.locking import current_lock, lock_path, update_lock
    from imagebuild.matrix.plan import load_plan
    from imagebuild.site.settings import load_site

    if check and (upgrade or refresh_base):
        raise InputError(
            "--check changes nothing, so it cannot go with --upgrade or --refresh-base.",
            "Give one of them.",
        )
    plan = load_plan(file)
    if check:
        current_lock(plan)
        say(f"{lock_path(plan)} is current.")
        return

    lock = update_lock(plan, load_site(), upgrade=upgrade, refresh_base=refresh_base, notify=say)
    for id_, findings in lock.dropped.items():
        warn("\n".join([f"{id_} is dropped:", *(finding_lines(f, "  ") for f in findings)]))
    if plan.dropped:
        say(f"Cells that cannot work were left out ({len(plan.dropped)}): see `imagebuild plan`.")
    print_table(
        ["Image", "CUDA", "cuDNN", "NCCL", "Python", "Download"],
        (
            [
                image.id,
                image.stack.cuda,
                image.stack.cudnn,
                image.stack.nccl or "none",
                image.stack.python,
                human_size(sum(file.size for file in image.wheels + image.python + image.compiler)),
            ]
            for image in lock.images.values()
        ),
    )
