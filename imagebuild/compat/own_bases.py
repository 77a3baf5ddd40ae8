"""The rules on a cell whose base is an imagebuild image, and so has its stack already."""

from collections.abc import Iterator

from imagebuild.model.cell import AUTO, Cell
from imagebuild.model.finding import Cause, Finding, error
from imagebuild.model.versions import starts_with

_REMEDY = "Leave the axis out, or name a base that has this version."


def own_base_findings(cell: Cell) -> Iterator[Finding]:
    """Yield an error for each thing that a cell asks for, and its base has in another way."""
    base = cell.own_base
    if base is None:
        return
    stack = base.claims.stack
    if (cell.framework, cell.version) != (stack.framework, stack.version):
        ours = f"{cell.framework} {cell.version}".strip()
        theirs = f"{stack.framework} {stack.version}".strip()
        message = f"The matrix names the framework {ours}, and the base {base.name} has {theirs}."
        yield error(Cause.PACKAGE_CONFLICT, message, _REMEDY)
    versions = {
        "CUDA": (cell.cuda, stack.cuda),
        "cuDNN": (cell.cudnn, stack.cudnn),
        "NCCL": (cell.nccl, stack.nccl or "none"),
        "Python": (cell.python, stack.python),
    }
    for title, (ours, theirs) in versions.items():
        if ours not in (AUTO, base.axes.get(title.lower())) and not starts_with(theirs, ours):
            message = f"The matrix names {title} {ours}, and the base {base.name} has {theirs}."
            yield error(Cause.PACKAGE_CONFLICT, message, _REMEDY)
    if cell.slim and not base.is_slim:
        message = f"The image is to be slim, and the base {base.name} has a compiler."
        yield error(Cause.PACKAGE_CONFLICT, message, "Remove `slim`, or name a slim base.")
