"""Writing a first matrix, and the workflows that publish its images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from imagebuild.api.options import parse_targets
from imagebuild.compat.gpus import find_gpu
from imagebuild.model.cell import Targets
from imagebuild.model.errors import InputError
from imagebuild.model.progress import Reporter
from imagebuild.projects.packages.listing import Listing, joined, parse_package
from imagebuild.scaffold import starter
from imagebuild.site.settings import load_site
from imagebuild.util.files import write_atomically

if TYPE_CHECKING:
    from imagebuild.scaffold.ci import CiService

_STARTER_FRAMEWORK = "torch"
_INCLUDED = ".gitlab/images.yml"


def first_matrix(
    file: Path,
    from_file: str | Path | None,
    packages: Sequence[str],
    gpus: Sequence[str],
    driver: str | None,
    reporter: Reporter,
) -> str:
    """Return the text of a new matrix, and report why it has its axes."""
    folder = file.absolute().parent
    given = parse_targets(gpus, driver)
    targets = Targets(tuple(find_gpu(name).name for name in given.gpus), given.driver)
    if from_file or packages:
        wanted = _asked_for(from_file, packages, folder)
    elif found := starter.find_project(folder, reporter.warning):
        wanted = found
    elif targets == Targets():
        return starter.starter_text()
    else:
        wanted = starter.Wanted(Listing.of(_STARTER_FRAMEWORK))

    from imagebuild.resolve.resolver import Resolver
    from imagebuild.scaffold.axes import AxesFinder

    if wanted.file:
        reporter.message(
            f"Reading {wanted.file}" + "".join(f", with its extra {e}" for e in wanted.extras)
        )
    resolver = Resolver(load_site(), reporter.message)
    axes = AxesFinder(wanted.listing, targets, folder, resolver).find()
    cell = axes.cell
    why = axes.reasons
    reporter.message(f"Framework: {f'{cell.framework} {cell.version}'.strip()}. {why['framework']}")
    reporter.message(f"CUDA: {cell.cuda}. {why['cuda']}")
    reporter.message(f"Python: {cell.python}. {why['python']}")
    if axes.exclude_newer:
        reporter.message(f"Packages as of {axes.exclude_newer}. {starter.WHY_DATED}")
    return starter.matrix_text(wanted, cell, why, axes.exclude_newer, folder)


def _asked_for(file: str | Path | None, packages: Sequence[str], folder: Path) -> starter.Wanted:
    try:
        path = os.path.relpath(Path(file).absolute(), folder) if file else ""
        read = starter.read_wanted(path, folder) if path else starter.Wanted(Listing())
        named = joined(Listing.of(parse_package(each, folder)) for each in packages)
    except ValueError as error:
        raise InputError(
            f"{error}.".replace("?.", "?"), "Correct it, and run `init` again."
        ) from error
    return starter.Wanted(read.listing + named, read.file, read.extras, tuple(packages))


def write_workflows(file: Path, service: "CiService", reporter: Reporter) -> None:
    """Write a CI service's files for a matrix. Raises InputError if another is in the way."""
    from imagebuild.scaffold.ci import GITLAB_PIPELINE, own_source, repository_root, workflow_files

    def differs(path: Path, text: str) -> bool:
        return os.path.lexists(path) and path.read_bytes() != text.encode()

    root = repository_root(file)
    source = own_source()
    matrix = (file.parent.resolve() / file.name).relative_to(root).as_posix()
    files = workflow_files(matrix, source, service)
    if GITLAB_PIPELINE in files and differs(root / GITLAB_PIPELINE, files[GITLAB_PIPELINE]):
        files[_INCLUDED] = files.pop(GITLAB_PIPELINE)
        reporter.warning(
            f"{GITLAB_PIPELINE} exists, and stays as it is. Add `{_INCLUDED}` to its `include`,"
            " and plan, build, tag and pages to its `stages`."
        )
    wanted = {Path(os.path.relpath(root / name)): text for name, text in files.items()}
    for path, text in wanted.items():
        if differs(path, text):
            raise InputError(f"{path} exists already.", "Remove it to get a new one.")
    for path, text in wanted.items():
        write_atomically(path, text)
        reporter.message(f"Wrote {path}.")
    if source is None:
        reporter.warning(
            "This imagebuild was installed from a local path, which a runner cannot reach. In those"
            " files, set SOURCE to what pip should install, such as a Git URL, or set the CI"
            " variable IMAGEBUILD_SOURCE."
        )
