"""Writing a first matrix, and the workflows that publish its images."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from imagebuild.api.options import parse_targets
from imagebuild.compat.gpus import find_gpu
from imagebuild.model.cell import Targets
from imagebuild.model.defaults import DEFAULT_REPOSITORY
from imagebuild.model.errors import InputError
from imagebuild.model.progress import Reporter
from imagebuild.projects.packages.listing import Listing, index_name
from imagebuild.resolve.resolver import Resolver
from imagebuild.scaffold import starter
from imagebuild.scaffold.axes import AxesFinder
from imagebuild.scaffold.package_files import Chosen, FileReader
from imagebuild.scaffold.repository import Repository
from imagebuild.scaffold.survey import Survey
from imagebuild.scaffold.trials import Trials
from imagebuild.scaffold.workspaces import member_named
from imagebuild.site.settings import load_site
from imagebuild.util.files import read_text, write_atomically

if TYPE_CHECKING:
    from imagebuild.scaffold.ci import CiService

_STARTER_FRAMEWORK = "torch"
_LONGEST_NAME = 60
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

    def notify(text: str) -> None:
        if not text.startswith(
            "Reading "
        ):  # a source archive, which is none of the project's files
            reporter.message(text)

    resolver = Resolver(load_site(), notify)
    finder = AxesFinder(Trials(folder, resolver), targets)
    member = None
    if len(packages) == 1 and not from_file:
        member = member_named(packages[0], folder)
    name = DEFAULT_REPOSITORY
    if not member and (from_file or packages):
        chosen, listing = _asked_for(from_file, packages, folder)
        draft = starter.Draft(finder.find(listing), chosen)
    else:
        home = folder / (member or "")
        found = Survey(Repository(home), Trials(home, resolver), targets, reporter).draft()
        if found:
            draft = found.seen_from_above(member) if member else found
            name = home.resolve().name
        elif member:
            chosen, listing = _asked_for(folder / member / "pyproject.toml", (), folder)
            draft = starter.Draft(finder.find(listing), chosen, starter.ProjectEntry(member))
            name = home.name
        elif targets == Targets():
            reporter.message(
                "Nothing here lists or imports a package, so this is a starter matrix."
            )
            return starter.starter_text()
        else:
            draft = starter.Draft(finder.find(Listing.of(_STARTER_FRAMEWORK)), Chosen())
    starter.report(draft, reporter)
    return starter.matrix_text(draft, _repository_for(file, name))


def _asked_for(
    file: str | Path | None, packages: Sequence[str], folder: Path
) -> tuple[Chosen, Listing]:
    reader = FileReader(folder)
    chosen = Chosen(pip=tuple(packages))
    try:
        if file:
            chosen += Chosen((reader.for_gpu(os.path.relpath(Path(file).absolute(), folder)),))
        return chosen, reader.listing(chosen)
    except ValueError as error:
        raise InputError(
            f"{error}.".replace("?.", "?"), "Correct it, and run `init` again."
        ) from error


def _repository_for(file: Path, name: str) -> str:
    """Return a name for the images that no other matrix in the folder gives its own."""
    name = index_name(name)[:_LONGEST_NAME].strip("-")
    for other in file.absolute().parent.glob("*.y*ml"):
        with suppress(InputError):
            if re.search(rf"(?m)^repository: *{name}(\s|$)", read_text(other)):
                return f"{name}-{index_name(file.stem)[:_LONGEST_NAME].strip('-')}"
    return name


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
