"""Works out which image a name means: an id of the matrix, a framework or a reference."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from imagebuild.cli.output import say, warn
from imagebuild.engine.program import EngineProgram
from imagebuild.launchers.launch import is_image_file
from imagebuild.model.cell import DEFAULT_MATRIX, DEFAULT_REPOSITORY, Cell
from imagebuild.model.errors import FailedError, InputError, NetworkError
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.versions import starts_with
from imagebuild.registry.reference import Reference
from imagebuild.run import search
from imagebuild.run.host import Host
from imagebuild.run.search import IMAGE_ID, FoundImage
from imagebuild.site.files import cache_folder, read_text, write_atomically

_ENGINE_ID = re.compile(r"(sha256:)?[0-9a-f]{12,64}")
_MatrixImage = tuple[str, RuntimeNeeds]  # the image's reference, and its needs


class NamedImage(NamedTuple):
    reference: str
    cell: Cell | None = None  # where the matrix has it


def resolve_image(name: str, file: Path) -> NamedImage:
    """Beside a matrix, a bare word must be one of its ids: a slip never reaches a registry."""
    if is_bare(name):
        if has_matrix(file):
            return NamedImage(*from_matrix(name, file))
        if IMAGE_ID.fullmatch(name):
            return NamedImage(f"{site_repository() or DEFAULT_REPOSITORY}:{name}")
    if not is_image_file(name):
        try:
            Reference.parse(name)
        except ValueError as error:
            raise InputError(f"{error}.", "Name an id of the matrix, or REPOSITORY:TAG.") from None
    return NamedImage(name)


def in_matrix(name: str, file: Path) -> tuple[str, Cell] | None:
    """The matrix's image that an id or a whole reference names. It needs no engine or network."""
    if not has_matrix(file):
        return None
    if is_bare(name):
        return from_matrix(name, file)
    with suppress(InputError, FailedError):
        reference, cell = from_matrix(name.rpartition(":")[2], file)
        if reference == name:
            return reference, cell
    return None


def is_bare(name: str) -> bool:
    return not (re.search("[:/@]", name) or is_image_file(name) or _ENGINE_ID.fullmatch(name))


def has_matrix(file: Path) -> bool:
    """A file that the user named counts, so that its absence is reported."""
    return file != DEFAULT_MATRIX or file.exists()


def from_matrix(name: str, file: Path) -> tuple[str, Cell]:
    from imagebuild.matrix.plan import load_plan

    plan = load_plan(file)
    try:
        first, *others = (each.cell for each in plan.select(name))
    except InputError as error:
        hint = "" if IMAGE_ID.fullmatch(name) else " Any other image needs its tag: NAME:TAG."
        raise InputError(error.message, error.remedy + hint) from None
    if others:
        raise InputError(
            f"{name!r} matches {len(others) + 1} images.", f"Name one, such as {first.id}."
        )
    return f"{plan.repository}:{first.id}", first


def site_repository() -> str | None:
    from imagebuild.site.settings import load_site

    return load_site().repository


def _cached_lookup(name: str, matrix: Path, read: Callable[[], _MatrixImage]) -> _MatrixImage:
    """`read` is called only if the file's text, or one of our defaults, has changed."""
    key = hashlib.sha256(repr((name, read_text(matrix), RuntimeNeeds())).encode()).hexdigest()
    with suppress(OSError, ValueError, TypeError):
        reference, needs = json.loads((cache_folder("ids") / key).read_bytes())
        return reference, RuntimeNeeds(**needs)
    reference, needs = read()
    with suppress(OSError):  # a read-only home only costs time
        write_atomically(cache_folder("ids") / key, json.dumps([reference, asdict(needs)]))
    return reference, needs


def find_image(
    name: str | None, file: Path, program: EngineProgram | None, host: Host, *, force: bool
) -> tuple[FoundImage, RuntimeNeeds | None]:
    """The image with its labels, and its needs where the user's own matrix states them."""
    if name is None and has_matrix(file):
        from imagebuild.matrix.plan import load_plan

        plan = load_plan(file)
        needs = {each.cell.id: each.cell.needs for each in plan.images}
        if len(needs) > 1:
            repository = plan.repository if "/" in plan.repository else site_repository()
            best = _choose_for_host(str(file), needs.__contains__, repository, program, host, force)
            return best, needs[best.reference.rpartition(":")[2]]
        [name] = needs
    if name is None:
        repository = site_repository()
        return _choose_for_host("any framework", _any_id, repository, program, host, force), None
    if wanted := ids_of_framework(name):
        repository = site_repository() or _matrix_repository(file)
        return _choose_for_host(name, wanted, repository, program, host, force), None
    return _find_named(name, file, program, host)


def ids_of_framework(name: str) -> Callable[[str], bool] | None:
    """For `torch` or `torch==2.8`, a test of ids. None if the name is no framework's."""
    if not is_bare(name) or search.IMAGE_ID.fullmatch(name):
        return None
    from imagebuild.compat.spellings import parse_framework

    try:
        framework, version = parse_framework(name)
    except ValueError:
        return None

    def wanted(tag: str) -> bool:
        id_ = search.IMAGE_ID.fullmatch(tag)
        return bool(
            id_ and id_["framework"] == framework and starts_with(id_["version"], version or "")
        )

    return wanted


def _find_named(
    name: str, file: Path, program: EngineProgram | None, host: Host
) -> tuple[FoundImage, RuntimeNeeds | None]:
    def read_matrix() -> _MatrixImage:
        reference, cell = from_matrix(name, file)
        return reference, cell.needs

    needs = None
    if is_bare(name) and has_matrix(file):
        reference, needs = _cached_lookup(name, file, read_matrix)
    else:
        reference = resolve_image(name, file).reference
    if "/" not in reference and (needs or search.IMAGE_ID.fullmatch(name)):
        reference = _find_id(reference, program, in_matrix=bool(needs))
    return search.look_up(reference, program, host.platform, warn), needs


def _find_id(reference: str, program: EngineProgram | None, *, in_matrix: bool) -> str:
    """An id whose repository is only a local name, and so must not be sought on Docker Hub."""
    if program and program.find_image(reference):
        return reference
    id_ = reference.rpartition(":")[2]
    if repository := site_repository():
        return f"{repository}:{id_}"
    if in_matrix:
        raise InputError(f"{reference} has not been built.", f"Run: imagebuild build {id_}")
    for candidate in search.local_images(program) if program else ():
        if candidate.reference.endswith(f":{id_}"):
            return candidate.reference
    raise InputError(
        f"No image has the id {id_}, and there is no {DEFAULT_MATRIX} here.",
        "Name the matrix with -f, set IMAGEBUILD_REPOSITORY, or give the whole reference.",
    )


def _choose_for_host(
    what: str,
    wanted: Callable[[str], bool],
    repository: str | None,
    program: EngineProgram | None,
    host: Host,
    force: bool,
) -> FoundImage:
    from imagebuild.run.choice import choose_image

    local = search.local_images(program) if program else []
    candidates = [each for each in local if each.claims and wanted(each.claims.id)]
    try:
        if repository:
            candidates += search.remote_images(repository, wanted, host.platform)
    except NetworkError as error:
        if not any(each.is_verified for each in candidates):
            raise
        warn(f"Choosing among local images only. {error.message}")
    choice = choose_image(what, candidates, host, force=force)
    say(choice.reason)
    return choice.candidate


def _any_id(tag: str) -> bool:
    return search.IMAGE_ID.fullmatch(tag) is not None


def _matrix_repository(file: Path) -> str | None:
    if not has_matrix(file):
        return None
    from imagebuild.matrix.expand import load_matrix

    repository = load_matrix(file).repository
    return repository if "/" in repository else None
