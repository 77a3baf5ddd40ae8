"""Working on images that exist: verifying, exporting and removing them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal

from imagebuild.api.options import split_gpus
from imagebuild.backends import Backend, Backends
from imagebuild.build.cache_limit import using_limited_cache
from imagebuild.compat.gpus import find_gpu
from imagebuild.engine.apptainer import find_apptainer, sif_labels
from imagebuild.engine.connecting import connect_engine
from imagebuild.engine.interface import NO_ENGINE, BuildEngine, host_architecture
from imagebuild.engine.ledger import find_report, save_report, temporary_repository
from imagebuild.engine.sif import SifFile
from imagebuild.fetch.conda import conda_tool
from imagebuild.frameworks import FRAMEWORKS, find_framework
from imagebuild.inventory.naming import has_matrix, resolve_image
from imagebuild.launchers.launch import is_image_file
from imagebuild.model.cell import Cell
from imagebuild.model.claims import MADE_LABEL, from_labels
from imagebuild.model.defaults import DEFAULT_MATRIX
from imagebuild.model.errors import InputError, NetworkError, OutsideError
from imagebuild.model.progress import SILENT, Reporter
from imagebuild.model.report import Report
from imagebuild.model.sizes import MIB, human_size
from imagebuild.model.stack import Platform
from imagebuild.oci.archive import ArchiveFile, archive_name
from imagebuild.oci.image import Destination, ImageInfo
from imagebuild.oci.local import StoredImages
from imagebuild.oci.reference import Reference
from imagebuild.run.search import look_up
from imagebuild.run.sifs import record_sif
from imagebuild.site.settings import Site, load_site
from imagebuild.util.files import read_text, write_atomically
from imagebuild.util.locks import cleaning_cache, image_lock, using_cache

if TYPE_CHECKING:
    from imagebuild.verification.demands import Demands

_LARGEST_FACTS = 64 * MIB


def verify(
    image: str | None = None,
    *,
    here: bool = False,
    facts: str | Path | None = None,
    gpus: Sequence[str] = (),
    gpu_ids: Sequence[str] | None = (),
    require_gpu: bool = False,
    framework: str | None = None,
    imports: Sequence[str] = (),
    excuse: Sequence[str] = (),
    skip: Sequence[str] = (),
    timeout: float = 600,
    engine: BuildEngine | None = None,
    file: str | Path = DEFAULT_MATRIX,
    reporter: Reporter = SILENT,
) -> Report:
    """Test an image from inside a container, and return the report. See `Report.passed`.

    `image` is an id of the matrix, a SIF file, or a reference, which is pulled if this machine
    lacks it. In its place, `here` tests this environment, and `facts` judges what the script of
    `write_probe` printed. `gpus` are cards that it must have code for. `gpu_ids` are this host's
    GPUs to test on: all if it is empty, and none if it is None. `skip` turns checks off, by
    their names or by globs.
    """
    from imagebuild.verification import local
    from imagebuild.verification.verifier import Verifier

    if [bool(image), here, bool(facts)].count(True) != 1:
        raise InputError("Name one thing to verify.", "Give an image, --here, or --facts FILE.")
    demands = _demands(gpus, framework, imports, excuse)
    demands = replace(demands, require_gpu=require_gpu, skip=tuple(skip))
    if facts:
        return local.judge_output(read_text(Path(facts), _LARGEST_FACTS), str(facts), demands)
    if not image:
        reporter.message("Testing this environment")
        output = local.run_here(local.probe_script(demands, timeout, gpu_ids))
        return local.judge_output(output, "this environment", demands)
    reference = resolve_image(image, Path(file)).reference
    if is_image_file(reference):
        with using_cache(reporter.message):
            return _verify_sif(Path(reference), demands, timeout, gpu_ids, reporter)
    site = load_site()
    with (
        using_limited_cache(site, reporter.message),
        Backends(engine, site, reporter.message) as backends,
    ):
        backend, found = backends.holding(reference) or _pulled(
            backends.default(), reference, reporter
        )
        return Verifier(backend, site, reporter.message, timeout, gpu_ids).verify(found, demands)


def write_probe(
    output: str | Path,
    image: str | None = None,
    *,
    gpus: Sequence[str] = (),
    gpu_ids: Sequence[str] | None = (),
    framework: str | None = None,
    imports: Sequence[str] = (),
    skip: Sequence[str] = (),
    timeout: float = 600,
    file: str | Path = DEFAULT_MATRIX,
) -> None:
    """Write a script that gathers the facts for `verify`, on a machine that has only Python.

    With `image`, it is for a container of that image, and tests what the labels claim.
    """
    from imagebuild.verification.local import probe_script

    demands = replace(_demands(gpus, framework, imports, ()), skip=tuple(skip))
    if image:
        reference = resolve_image(image, Path(file)).reference
        found = Backends(None, load_site(), SILENT.message).holding(reference)
        if found is None:
            raise _no_such_image(reference)
        demands = replace(demands, claims=from_labels(found[1].labels))
    write_atomically(Path(output), probe_script(demands, timeout, gpu_ids))


def _demands(
    gpus: Sequence[str], framework: str | None, imports: Sequence[str], excuse: Sequence[str]
) -> "Demands":
    """Check the caller's demands, so that bad usage is told before the engine is asked anything."""
    from imagebuild.projects.values import parse_module, parse_package_name
    from imagebuild.verification.demands import Demands

    known = find_framework(framework) if framework else None
    if framework and not known:
        raise InputError(
            f"{framework!r} is not a framework.", f"Use one of {', '.join(FRAMEWORKS)}."
        )
    try:
        modules = [*map(parse_module, imports)]
        excused = [*map(parse_package_name, excuse)]
    except ValueError as error:
        raise InputError(f"{error}.") from error
    cards = [name for name in split_gpus(gpus) if find_gpu(name)]
    return Demands(None, cards, False, known.name if known else None, modules, excused)


def _pulled(
    backend: Backend, reference: str, reporter: Reporter, platform: str | None = None
) -> tuple[Backend, ImageInfo]:
    """Pull an image, by default for this machine's processor."""
    if "/" not in reference:  # it is a local name
        raise _no_such_image(reference)
    source = str(Reference.parse(reference).through(load_site().registry_mirror))
    reporter.message(f"Pulling {source}")
    architecture = backend.engine.architecture if backend.engine else host_architecture()
    return backend, backend.images.pull(source, platform or f"linux/{architecture}")


def _no_such_image(reference: str) -> InputError:
    return InputError(f"This machine has no image {reference}.", "Build it or pull it first.")


def _verify_sif(
    sif: Path, demands: "Demands", timeout: float, gpu_ids: Sequence[str] | None, reporter: Reporter
) -> Report:
    from imagebuild.verification import local

    if sif.suffix != ".sif" or not sif.is_file():
        remedy = "Name a SIF. In any other container, run `imagebuild verify --here`."
        raise InputError(f"{sif} is not a SIF file.", remedy)
    site = load_site()
    notify = reporter.message
    program = _apptainer(site, notify)
    claims = from_labels(sif_labels(str(sif), program))
    script = local.probe_script(replace(demands, claims=claims), timeout, gpu_ids)
    notify(f"Testing {sif}")
    output = local.run_in_sif(script, sif.absolute(), program, claims is not None, site, notify)
    return replace(local.judge_output(output, str(sif), demands), sandbox="apptainer")


def _apptainer(site: Site, notify: Callable[[str], None]) -> Path:
    """Return this host's Apptainer, fetching one if it has none."""
    return find_apptainer() or conda_tool("apptainer", site, notify) / "bin/apptainer"


def export(
    image: str,
    output: str | Path | BinaryIO | None = None,
    *,
    format: Literal["oci", "sif"] = "oci",
    engine: BuildEngine | None = None,
    file: str | Path = DEFAULT_MATRIX,
    reporter: Reporter = SILENT,
) -> Path | None:
    """Write an image to one file, by default named for its tag, and return the path.

    One that this machine lacks is fetched from its registry. An OCI archive can go to a stream.
    """
    output = Path(output) if isinstance(output, str) else output
    if isinstance(output, Path) and output.exists() and not output.is_file():
        raise InputError(f"{output} is not a plain file.", "Name a file, such as image.tar.")
    if format == "sif" and not isinstance(output, Path | None):
        raise InputError("A SIF cannot go to standard output.", "Name a file: -o image.sif")
    reference, cell = resolve_image(image, Path(file))
    site = load_site()
    notify = reporter.message
    with using_limited_cache(site, notify), image_lock(reference, notify):
        backends = Backends(engine, site, notify)
        backend, found = backends.holding(reference) or _published(
            backends, reference, cell, reporter
        )
        name = archive_name(reference, found.tags)
        stem = name.rpartition(":")[2] if name else found.id.removeprefix("sha256:")[:12]
        output = output or Path(f"{stem}.sif" if format == "sif" else f"{stem}.tar")
        destination: Destination = ArchiveFile(output, backend.store)
        if format == "sif" and isinstance(output, Path):
            destination = SifFile(output, _apptainer(site, notify), backend.store)
        destination.write(backend.images.read(found.id), [name] if name else [])
        if format == "sif" and isinstance(output, Path):
            record_sif(output, reference, found)
    if isinstance(output, Path):
        return output
    return None


def _published(
    backends: Backends, reference: str, cell: Cell | None, reporter: Reporter
) -> tuple[Backend, ImageInfo]:
    """Fetch an image into the store, which takes no engine."""
    if cell is None:
        platform = Platform(f"linux/{host_architecture()}")
        return _pulled_with_report(backends, reference, reporter, platform)
    not_built = InputError(f"{reference} has not been built.", f"Run: imagebuild build {cell.id}")
    if "/" not in reference:
        repository = load_site().repository
        if repository is None:
            raise not_built
        reference = f"{repository}:{cell.id}"
    try:
        return _pulled_with_report(backends, reference, reporter, cell.platform)
    except NetworkError as error:
        raise InputError(f"{not_built.message} {error.message}", not_built.remedy) from error


def _pulled_with_report(
    backends: Backends, reference: str, reporter: Reporter, platform: Platform
) -> tuple[Backend, ImageInfo]:
    """Pull an image into the store, and keep its report, so that `run` may choose its SIF."""
    backend, image = _pulled(backends.without_engine, reference, reporter, platform)
    with suppress(InputError):  # its labels are damaged, or its tag has just gone
        published = look_up(reference, None, platform, SILENT.warning)
        if published.report and image.id in published.ids and not find_report(image.id):
            save_report(replace(published.report, image=image.id))
    return backend, image


def clean(
    *patterns: str,
    everything: bool = False,
    dry_run: bool = False,
    engine: BuildEngine | None = None,
    file: str | Path = DEFAULT_MATRIX,
    reporter: Reporter = SILENT,
) -> list[str]:
    """Remove the matrix's images and the cached downloads, and return the names of what went.

    With patterns, only the matching images go. `everything` adds all else that imagebuild made.
    """
    from imagebuild.build import cleaning
    from imagebuild.build.disk import free_disk
    from imagebuild.matrix.expand import load_matrix
    from imagebuild.matrix.plan import judge_matrix

    scope = cleaning.CleanScope(None, temporary_repository(), patterns, everything)
    if has_matrix(Path(file)):
        plan = judge_matrix(load_matrix(Path(file)))
        ids = {each.cell.id for each in (*plan.images, *plan.dropped)}
        scope = replace(scope, repository=plan.repository, matrix=plan.file, ids=ids)
    site = load_site()
    backends = Backends(engine, site, reporter.message)
    stored = StoredImages(backends.store, site)
    with nullcontext() if dry_run else cleaning_cache(reporter.message):
        connected = None
        in_engine = []
        try:
            if backends.name != NO_ENGINE:
                connected = connect_engine(backends.name)
                in_engine = cleaning.find_removable(connected.images_labelled(MADE_LABEL), scope)
        except OutsideError as error:
            connected = None
            if patterns and backends.name:
                raise
            reporter.warning(f"Only the cache is cleaned, with its images. {error.message}")
        in_store = cleaning.find_removable(stored.listed(), scope)
        folders = cleaning.cache_folders(scope)
        names = [*dict.fromkeys(in_engine + in_store), *map(str, folders)]
        for name in names:
            reporter.removal(name)
        if folders and not everything:
            reporter.message("The cache keeps bases, and what other matrices' images need.")
        if dry_run:
            return names
        reporter.message("Removing these, and their build cache.")
        before = free_disk(connected)
        # The cache goes first, since an engine on a full disk cannot even remove.
        cleaning.clean_cache(stored, in_store, folders, scope)
        if connected:
            staying = {image.id for image in stored.listed()}
            for reference in cleaning.remove_images(connected, in_engine, staying):
                reporter.warning(f"{reference} stays: a container uses it.")
                names.remove(reference)
        reporter.message(f"Freed {human_size(max(0, free_disk(connected) - before))}.")
    return names
