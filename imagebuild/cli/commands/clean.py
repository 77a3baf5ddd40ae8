from typing import Annotated

import typer

from imagebuild.cli.options import MatrixFile, Patterns
from imagebuild.cli.output import say, warn
from imagebuild.model.cell import DEFAULT_MATRIX
from imagebuild.model.sizes import human_size


def command(
    patterns: Patterns = None,
    file: MatrixFile = DEFAULT_MATRIX,
    everything: Annotated[
        bool, typer.Option("--all", help="Other matrices' images, bases and fetched tools too.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
) -> None:
    """Remove this matrix's images, failed builds and cached downloads.

    With a pattern, only the matching images go. Nothing goes that imagebuild did not make here.

    Example: imagebuild clean 'tensorflow*'
    """
    from imagebuild.build.cleaning import CleanScope, cache_folders, find_removable, remove
    from imagebuild.engine.client import Engine
    from imagebuild.engine.ledger import clean_lock, temporary_repository
    from imagebuild.layers.disk import free_disk
    from imagebuild.matrix.expand import load_matrix

    has_matrix = file != DEFAULT_MATRIX or file.exists()
    repository = load_matrix(file).repository if has_matrix else None
    scope = CleanScope(repository, temporary_repository(), tuple(patterns or ()), everything)
    engine = Engine.connect()
    with clean_lock():
        references, folders = find_removable(engine, scope), cache_folders(scope)
        for item in (*references, *folders):
            print(item)
        if dry_run:
            return
        say("Removing these, and their build cache.")
        before = free_disk(engine)
        for reference in remove(engine, references, folders):
            warn(f"{reference} stays: a container uses it.")
        say(f"Freed {human_size(max(0, free_disk(engine) - before))}.")
