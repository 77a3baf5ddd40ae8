"""Working on images that exist: verifying, exporting and removing them."""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, Literal

from imagebuild.api.advice import split_gpus
from imagebuild.compat.gpus import find_gpu
from imagebuild.engine.client import Engine
from imagebuild.frameworks import FRAMEWORKS, find_framework
from imagebuild.launchers.launch import is_image_file
from imagebuild.model.cell import DEFAULT_MATRIX
from imagebuild.model.errors import InputError
from imagebuild.model.progress import SILENT, Reporter
from imagebuild.model.report import Report
from imagebuild.model.sizes import human_size
from imagebuild.registry.reference import Reference
from imagebuild.run.naming import has_matrix, resolve_image
from imagebuild.site.files import atomic_writer
from imagebuild.site.settings import load_site


def verify(
    image: str,
    *,
    gpus: Sequence[str] = (),
    require_gpu: bool = False,
    framework: str | None = None,
    timeout: float = 600,
    file: str | Path = DEFAULT_MATRIX,
    reporter: Reporter = SILENT,
) -> Report:
    """Test an image from inside a container, and return the report. See `Report.passed`.

    `image` is an id of the matrix or a reference, which is pulled if the engine lacks it.
    """
    from imagebuild.verify.verification import verify_image

    # Bad usage is told before the engine is asked anything.
    cards = [name for name in split_gpus(gpus) if find_gpu(name)]
    known = find_framework(framework) if framework else None
    if framework and not known:
        remedy = f"Use one of {', '.join(FRAMEWORKS)}."
        raise InputError(f"{framework!r} is not a framework.", remedy)
    reference = resolve_image(image, Path(file)).reference
    if is_image_file(reference):
        raise InputError(f"{image} is a file.", "Verify the image that it was exported from.")
    engine = Engine.connect()
    if "/" in reference and not engine.find_image(reference):  # with no slash, it is a local name
        source = str(Reference.parse(reference).through(load_site().registry_mirror))
        reporter.message(f"Pulling {source}")
        reference = engine.pull(source, f"linux/{engine.architecture}").id
    return verify_image(
        engine,
        reference,
        gpus=cards,
        require_gpu=require_gpu,
        timeout=timeout,
        framework=known.name if known else None,
        notify=reporter.message,
    )


def export(
    image: str,
    output: str | Path | BinaryIO | None = None,
    *,
    format: Literal["oci", "sif"] = "oci",
    file: str | Path = DEFAULT_MATRIX,
    reporter: Reporter = SILENT,
) -> Path | None:
    """Write a local image to one file, by default named for its tag, and return the path.

    An OCI archive can also go to a stream.
    """
    from imagebuild.layers.archive import archive_chunks, archive_name, write_sif
    from imagebuild.layers.transfer import exported_image

    output = Path(output) if isinstance(output, str) else output
    if isinstance(output, Path) and output.exists() and not output.is_file():
        raise InputError(f"{output} is not a plain file.", "Name a file, such as image.tar.")
    if format == "sif" and not isinstance(output, Path | None):
        raise InputError("A SIF cannot go to standard output.", "Name a file: -o image.sif")
    reference, cell = resolve_image(image, Path(file))
    site, engine = load_site(), Engine.connect()
    if (found := engine.find_image(reference)) is None:
        remedy = f"imagebuild build {cell.id}" if cell else f"docker pull {reference}"
        raise InputError(f"The engine has no image {reference}.", f"Run: {remedy}")
    name, exported = archive_name(reference, found.tags), exported_image(engine, found.id, site)
    stem = name.rpartition(":")[2] if name else found.id.removeprefix("sha256:")[:12]
    output = output or Path(f"{stem}.sif" if format == "sif" else f"{stem}.tar")
    if not isinstance(output, Path):
        output.writelines(archive_chunks(exported, name))
        output.flush()
        return None
    if format == "sif":
        write_sif(exported, output, site, reporter.message)
    else:
        with atomic_writer(output) as stream:
            stream.writelines(archive_chunks(exported, name))
    return output


def clean(
    *patterns: str,
    everything: bool = False,
    dry_run: bool = False,
    file: str | Path = DEFAULT_MATRIX,
    reporter: Reporter = SILENT,
) -> list[str]:
    """Remove the matrix's images and the cached downloads, and return the names of what went.

    With patterns, only the matching images go. `everything` adds all else that imagebuild made.
    """
    from imagebuild.build.cleaning import CleanScope, cache_folders, find_removable, remove
    from imagebuild.engine.ledger import clean_lock, temporary_repository
    from imagebuild.layers.disk import free_disk
    from imagebuild.matrix.expand import load_matrix

    repository = load_matrix(Path(file)).repository if has_matrix(Path(file)) else None
    scope = CleanScope(repository, temporary_repository(), patterns, everything)
    engine = Engine.connect()
    with clean_lock():
        references, folders = find_removable(engine, scope), cache_folders(scope)
        names = [*references, *map(str, folders)]
        for name in names:
            reporter.removal(name)
        if not dry_run:
            reporter.message("Removing these, and their build cache.")
            before = free_disk(engine)
            for reference in remove(engine, references, folders):
                reporter.warning(f"{reference} stays: a container uses it.")
                names.remove(reference)
            reporter.message(f"Freed {human_size(max(0, free_disk(engine) - before))}.")
    return names
