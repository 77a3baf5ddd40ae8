from pathlib import Path
from typing import Annotated

import typer

from imagebuild.cli.options import AsJson, MatrixFile
from imagebuild.cli.output import print_json, say, warn
from imagebuild.model.cell import DEFAULT_MATRIX


def command(
    file: MatrixFile = DEFAULT_MATRIX,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The folder. Default: catalog/ beside the matrix."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a page where people find the image for their GPU, and the same as JSON.

    Example: imagebuild push && imagebuild catalog --output site
    """
    from imagebuild.matrix.plan import load_plan
    from imagebuild.publish.catalog import write_catalog
    from imagebuild.site.settings import load_site

    plan = load_plan(file)
    folder = output or file.parent / "catalog"
    document = write_catalog(plan, load_site(), folder, warn)
    listed = f"{len(document['images'])} of the matrix's {len(plan.images)} images"
    say(f"Wrote {folder / 'index.html'}, with {listed}.")
    if as_json:
        print_json(document)
