"""Plans the steps that put a cell's downloads in its image."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Final

from imagebuild.addons import content_of
from imagebuild.fetch.hub import file_path
from imagebuild.model import layout
from imagebuild.model.cell import Cell, Pairs
from imagebuild.model.downloads import (
    DEFAULT_REVISION,
    HUB_SCHEME,
    Download,
    LockedDownload,
    OriginKind,
    PinnedFile,
)
from imagebuild.model.locked import LockedImage
from imagebuild.model.recipe import ContextFile
from imagebuild.model.steps import AddDownload, CopyFromImage, RunCommand, Step
from imagebuild.render.calls import SHELL
from imagebuild.render.templating import quote_shell

_LARGEST_LAYER: Final = 9 * 10**9  # GHCR takes none over 10 GB


def hub_variables(cell: Cell) -> Pairs:
    """Return the variables that make Hugging Face's libraries use the image's models, if any."""
    if all(each.destination for each in content_of(cell).downloads):
        return ()
    return (("HF_HUB_CACHE", layout.HUB_CACHE), ("HF_HUB_OFFLINE", "1"))


def download_steps(locked: LockedImage, cell: Cell) -> tuple[Step, ...]:
    """Return the steps for the cell's downloads, in the order written."""
    content = content_of(cell)
    pins = {each.origin: each for each in locked.downloads}
    cache = dict(content.env).get("HF_HUB_CACHE", layout.HUB_CACHE)
    steps: list[Step] = []
    if hub_variables(cell):
        line = f"install -d -m 1777 {quote_shell(cache)}"  # so that any user can add other models
        steps.append(RunCommand("making the cache of models", (*SHELL, line)))
    for number, download in enumerate(content.downloads, start=1):
        pin, origin, stage = pins[download.origin], download.origin, f"download-{number}"
        if origin.kind is OriginKind.IMAGE:
            image = f"{origin.address.partition('@')[0]}@{pin.revision}"
            steps.append(CopyFromImage(stage, image, download.path, download.destination))
        elif origin.kind is OriginKind.ADDRESS:
            whole = pin.only(pin.files)
            steps.append(
                AddDownload(stage, whole, download.destination, download.path, mode=download.mode)
            )
        elif download.destination:
            steps += _in_layers(AddDownload(stage, pin, download.destination))
        else:
            steps += _in_layers(_into_cache(stage, pin, cache, content.downloads))
    return tuple(steps)


def _into_cache(
    stage: str, pin: LockedDownload, cache: str, downloads: Sequence[Download]
) -> AddDownload:
    """Lay a model out as the libraries' cache does. Code that names no revision gets it too."""
    repository = pin.origin.repository
    cached = [each.origin.repository for each in downloads if not each.destination]
    names = {repository.revision} - {pin.revision}
    if repository._replace(revision=DEFAULT_REVISION) not in cached:
        names.add(DEFAULT_REVISION)
    return AddDownload(
        stage,
        pin,
        f"{cache.rstrip('/')}/{repository.cache_folder}",
        prefix=f"snapshots/{pin.revision}/",
        refs=tuple(f"refs/{name}" for name in sorted(names)),
    )


def _in_layers(step: AddDownload) -> Iterator[AddDownload]:
    """Split a model that is too large for one layer."""
    parts: list[list[PinnedFile]] = [[]]
    size = 0
    for file in step.download.files:
        if parts[-1] and size + file.size > _LARGEST_LAYER:
            parts.append([])
            size = 0
        parts[-1].append(file)
        size += file.size
    yield replace(step, download=step.download.only(tuple(parts[0])))
    for number, part in enumerate(parts[1:], start=2):
        download = step.download.only(tuple(part))
        yield replace(step, stage=f"{step.stage}-{number}", download=download, refs=())


def download_pins(steps: Sequence[Step]) -> dict[str, ContextFile]:
    """Return the files under `pins/` that `download.sh` reads: a hash, an address and a path."""
    files = {}
    for step in steps:
        if not isinstance(step, AddDownload):
            continue
        download, lines = step.download, []
        for file in download.files:
            address = download.origin.address
            if download.origin.kind is OriginKind.HUB:
                repository = download.origin.repository
                address = HUB_SCHEME + file_path(repository, download.revision, file.path)
            lines.append(f"{file.sha256}\t{address}\t{step.prefix}{file.path or step.name}\n")
        files[f"pins/{step.stage}.txt"] = ContextFile("".join(lines).encode())
    return files


def image_argument(step: CopyFromImage) -> str:
    """Return the build argument that names the image of a step: `DOWNLOAD_1`."""
    return step.stage.replace("-", "_").upper()
