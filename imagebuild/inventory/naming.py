"""Works out which image a name means: an id of the matrix, a framework or a reference."""

import hashlib
import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from imagebuild.engine.interface import ContainerEngine
from imagebuild.engine.ledger import matrix_of
from imagebuild.launchers.launch import is_image_file, repository_of
from imagebuild.model.defaults import DEFAULT_MATRIX, DEFAULT_REPOSITORY
from imagebuild.model.errors import FailedError, InputError, NetworkError
from imagebuild.model.needs import RunDefaults, RuntimeNeeds
from imagebuild.model.progress import Reporter
from imagebuild.model.stack import NO_FRAMEWORK
from imagebuild.model.versions import starts_with
from imagebuild.oci.reference import Reference
from imagebuild.run import search
from imagebuild.run.host import Host
from imagebuild.run.search import IMAGE_ID, FoundImage
from imagebuild.run.sifs import exported_references, find_sif
from imagebuild.run.stored import from_stored_image, is_same_image, stored_images
from imagebuild.util.files import SIZE_LIMIT, cache_folder, write_atomically

if TYPE_CHECKING:
    from imagebuild.model.cell import Cell

_ENGINE_ID = re.compile(r"(sha256:)?[0-9a-f]{12,64}")


class NamedImage(NamedTuple):
    """The reference that a name stands for."""

    reference: str
    cell: "Cell | None" = None  # where the matrix has it


class Stated(NamedTuple):
    """What the user's own matrix says of how to start an image."""

    needs: RuntimeNeeds
    run: RunDefaults


@dataclass(frozen=True)
class ImageFinder:
    """Finds the image that `run` or `launcher` is to start, or chooses one for the host."""

    file: Path  # the matrix, which need not exist
    engine: ContainerEngine | None
    host: Host
    reporter: Reporter
    force: bool = False  # choose an image even if the host cannot run it

    def find(self, name: str | None) -> tuple[FoundImage, Stated | None]:
        """Return the image, and what the user's own matrix states of it."""
        if name is None and has_matrix(self.file):
            from imagebuild.matrix.plan import load_plan

            plan = load_plan(self.file)
            needs = {each.cell.id: Stated(each.cell.needs, each.cell.run) for each in plan.images}
            if len(needs) > 1:
                repository = plan.repository if "/" in plan.repository else site_repository()
                references = [f"{plan.repository}:{id_}" for id_ in needs]
                best = self._choose(str(self.file), needs.keys(), repository, references)
                return best, needs[best.reference.rpartition(":")[2]]
            [name] = needs
        if name is None:
            return self._choose("any framework", IMAGE_ID.fullmatch, site_repository()), None
        if wanted := ids_of_framework(name):
            repository = site_repository() or _matrix_repository(self.file)
            return self._choose(name, wanted, repository), None
        return self._find_named(name)

    def _find_named(self, name: str) -> tuple[FoundImage, Stated | None]:
        needs = None
        if is_bare(name) and has_matrix(self.file):
            reference, needs = _cached_lookup(name, self.file)
        else:
            reference = resolve_image(name, self.file).reference
        beside = self.file.parent if needs else None
        if found := self._outside_engine(reference, beside):
            return found, needs
        try:
            located = reference
            if "/" not in reference and (needs or IMAGE_ID.fullmatch(name)):
                located = self._locate_id(reference, in_matrix=bool(needs))
            found = self._outside_engine(located, None) if located != reference else None
            platform = self.host.platform
            warn = self.reporter.warning
            return found or search.look_up(located, self.engine, platform, warn), needs
        except InputError as error:
            raise self._why_not_found(name, reference, beside) or error from None

    def _outside_engine(self, reference: str, beside: Path | None) -> FoundImage | None:
        """Return an image's SIF for Apptainer or, for an engine, the store's if it lacks that."""
        if is_image_file(reference):
            return None
        if self.engine is None:
            return find_sif(reference, beside)
        stored = stored_images().get(reference)
        if stored is None:
            return None
        loaded = self.engine.find_image(reference)
        if loaded and is_same_image(loaded, stored):
            return None
        # A build with an engine takes its name from the store, so this one is the newer.
        return from_stored_image(reference, stored)

    def _why_not_found(self, name: str, reference: str, beside: Path | None) -> InputError | None:
        """Return the error for an image that is here, but in a form that this engine cannot run."""
        if self.engine is None and reference in stored_images():
            return InputError(
                f"{reference} has been built, but Apptainer starts it only from a SIF.",
                f"Make one: imagebuild export {name} --format sif",
            )
        if self.engine:
            found = find_sif(reference, beside)
            if found:
                return InputError(
                    f"The engine has no {reference}, but {found.sif} holds it.",
                    "Add --engine apptainer.",
                )
        return None

    def _images_here(self, of_matrix: Collection[str] = ()) -> list[FoundImage]:
        """List the images that are tagged with their own id. `of_matrix` may lie beside it."""
        places: dict[str, Path | None] = {}
        if self.engine:
            images = {each.reference: each for each in search.local_images(self.engine)}
            places.update(dict.fromkeys(stored_images()))
        else:
            images = {}
            places.update(dict.fromkeys(exported_references()))
            places.update(dict.fromkeys(of_matrix, self.file.parent))
        for reference, beside in places.items():
            with suppress(InputError):  # one image's damaged labels must not hide the others
                found = self._outside_engine(reference, beside)
                if found and found.claims and reference.endswith(f":{found.claims.id}"):
                    images[reference] = found
        return list(images.values())

    def _locate_id(self, reference: str, *, in_matrix: bool) -> str:
        """Find an id whose repository is only a local name, without asking Docker Hub."""
        if self.engine and self.engine.find_image(reference):
            return reference
        id_ = reference.rpartition(":")[2]
        if repository := site_repository():
            return f"{repository}:{id_}"
        if in_matrix:
            raise InputError(f"{reference} has not been built.", f"Run: imagebuild build {id_}")
        for image in self._images_here():
            if image.reference.endswith(f":{id_}"):
                return image.reference
        raise InputError(
            f"No image has the id {id_}, and there is no {DEFAULT_MATRIX} here.",
            "Name the matrix with -f, set IMAGEBUILD_REPOSITORY, or give the whole reference.",
        )

    def _choose(
        self,
        what: str,
        wanted: Callable[[str], object] | Collection[str],
        repository: str | None,
        of_matrix: Collection[str] = (),
    ) -> FoundImage:
        from imagebuild.run.search import choose_image

        local = self._images_here(of_matrix)
        accepts = wanted if callable(wanted) else wanted.__contains__
        images = [each for each in local if each.claims and accepts(each.claims.id)]
        try:
            if repository:
                images += search.remote_images(repository, wanted, self.host)
        except NetworkError as error:
            if not any(each.is_verified for each in images):
                raise
            self.reporter.warning(f"Choosing among local images only. {error.message}")
        if not images and self.engine is None:
            for reference in stored_images():
                id_ = reference.rpartition(":")[2]
                if accepts(id_):
                    unstartable = self._why_not_found(id_, reference, None)
                    if unstartable:
                        raise unstartable
        choice = choose_image(what, images, self.host, force=self.force)
        self.reporter.message(choice.reason)
        return choice.image


def resolve_image(name: str, file: Path) -> NamedImage:
    """Turn an id or a reference into a reference, with no engine or network.

    Beside a matrix, a bare word must be one of its ids, so that a typo never reaches a registry.
    """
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


def in_matrix(name: str, file: Path) -> tuple[str, "Cell"] | None:
    """Return the reference and cell of the matrix's image with this id or reference, if any."""
    if not has_matrix(file):
        return None
    if is_bare(name):
        return from_matrix(name, file)
    with suppress(InputError, FailedError):
        reference, cell = from_matrix(name.rpartition(":")[2], file)
        if reference == name:
            return reference, cell
    return None


def is_third_party(image: FoundImage, file: Path) -> bool:
    """Return False for an image that was built here, or is in the user's own repository.

    Labels cannot tell, since anyone may write them.
    """
    with suppress(OSError, InputError):
        if image.local and matrix_of(image.local.id):
            return False
    repository = repository_of(image.reference)
    with suppress(InputError):
        if repository == site_repository():
            return False
        if has_matrix(file):
            from imagebuild.matrix.expand import load_matrix

            return repository != load_matrix(file).repository
    return True


def is_bare(name: str) -> bool:
    """Return True for a word that is not a reference, a file or an engine's image id."""
    return not (re.search("[:/@]", name) or is_image_file(name) or _ENGINE_ID.fullmatch(name))


def has_matrix(file: Path) -> bool:
    """Return True if the default matrix exists, or the user named one, existing or not."""
    return file != DEFAULT_MATRIX or file.exists()


def from_matrix(name: str, file: Path) -> tuple[str, "Cell"]:
    """Return the reference and cell of the one image that a pattern matches in the matrix."""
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
    """Return the repository that the site settings name, if any."""
    from imagebuild.site.settings import load_site

    return load_site().repository


def ids_of_framework(name: str) -> Callable[[str], bool] | None:
    """Return a test of ids for a name such as `torch==2.8`, or None for any other name."""
    if not is_bare(name) or search.IMAGE_ID.fullmatch(name):
        return None
    from imagebuild.compat.spellings import parse_framework

    try:
        framework, version = parse_framework(name)
    except ValueError:
        return None

    def wanted(tag: str) -> bool:
        id_ = search.IMAGE_ID.fullmatch(tag)
        if id_ is None or (id_["framework"] or NO_FRAMEWORK) != framework:
            return False
        return starts_with(id_["version"] or "", version or "")

    return wanted


def _matrix_repository(file: Path) -> str | None:
    if not has_matrix(file):
        return None
    from imagebuild.matrix.expand import load_matrix

    repository = load_matrix(file).repository
    if "/" in repository:
        return repository
    return None


def _cached_lookup(name: str, matrix: Path) -> tuple[str, Stated]:
    """Return an id's reference and settings. They are cached, as reading a matrix slows a start."""
    key = hashlib.sha256(json.dumps([name, asdict(RuntimeNeeds()), asdict(RunDefaults())]).encode())
    with suppress(OSError, ValueError, TypeError):
        with matrix.open("rb") as stream:
            key.update(stream.read(SIZE_LIMIT + 1))
        reference, needs, run = json.loads((cache_folder("ids") / key.hexdigest()).read_bytes())
        return reference, Stated(RuntimeNeeds(**needs), RunDefaults(*map(tuple, run)))
    reference, cell = from_matrix(name, matrix)
    with suppress(OSError):  # a read-only home only costs time
        entry = json.dumps([reference, asdict(cell.needs), astuple(cell.run)])
        write_atomically(cache_folder("ids") / key.hexdigest(), entry)
    return reference, Stated(cell.needs, cell.run)
