"""The entries of the layers that hold downloads, and files of other images."""

import posixpath
import tarfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from imagebuild.build.files import folder_entry
from imagebuild.model.downloads import PinnedFile
from imagebuild.model.errors import FailedError
from imagebuild.model.stack import Platform
from imagebuild.model.steps import AddDownload, CopyFromImage
from imagebuild.oci.changes import entries_in
from imagebuild.oci.image import Image
from imagebuild.oci.outline import WHITEOUT, Outline, layer_outline, outline_of, path_in_image
from imagebuild.oci.pulling import pull_image
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.oci.store import Store, write_temporary
from imagebuild.oci.streams import file_chunks
from imagebuild.oci.tars import PLAIN_MODE, Entry
from imagebuild.site.settings import Site


def download_entries(
    step: AddDownload, below: Outline, fetched: Callable[[], Mapping[PinnedFile, Path]]
) -> list[Entry]:
    """Return the entries of a download. Nothing is fetched until one of them is read."""

    def content(file: PinnedFile) -> Iterator[bytes]:
        return file_chunks(fetched()[file])

    entries = []
    for file in step.download.files:
        path = step.destination
        if file.path:
            path = f"{path}/{step.prefix}{file.path}"
        elif is_folder(path, below):
            path = f"{path}/{step.name}"
        entry = Entry(path_in_image(path), tarfile.REGTYPE, step.mode, size=file.size)
        entries.append(replace(entry, content=partial(content, file)))
    commit = step.download.revision.encode()
    for ref in step.refs:
        path = path_in_image(f"{step.destination}/{ref}")
        entry = Entry(path, tarfile.REGTYPE, PLAIN_MODE, size=len(commit))
        entries.append(replace(entry, content=lambda: [commit]))
    return entries


def is_folder(destination: str, below: Outline) -> bool:
    """Return True if a file goes into this destination, and does not take its name."""
    return destination.endswith("/") or below.has_folder(destination)


def pull_source(step: CopyFromImage, platform: Platform, store: Store, site: Site) -> Image:
    """Copy the image that a step takes files from into the store."""
    reference = Reference.parse(step.image).through(site.registry_mirror)
    registry = Registry(reference, site)
    remote = registry.read_image(reference.version, platform)
    if remote is None:
        raise FailedError(
            f"{reference.registry} has no image {step.image} for {platform}.",
            "Name another under `files`. If it was deleted, run `imagebuild lock --refresh-base`.",
        )
    return pull_image(registry, remote, store)


@contextmanager
def image_entries(
    step: CopyFromImage, image: Image, store: Store, *, into_folder: bool
) -> Iterator[list[Entry]]:
    """Yield the entries that `COPY --from` would give: a file, or the contents of a folder."""
    source = outline_of(image.layers, store).resolve(step.source)
    with ExitStack() as scope:
        found = _files_under(source, image, store, scope)
        destination = path_in_image(step.destination)
        if source in found and not found[source].is_folder:
            if into_folder:
                destination = posixpath.join(destination, posixpath.basename(step.source))
            yield [replace(found[source], path=destination)]
            return
        if not found:
            raise FailedError(f"{step.image} has no {step.source}.", "Check `source` in `files`.")
        entries = [folder_entry(destination)]
        for path, entry in found.items():
            if path != source:
                inside = path.removeprefix(source).lstrip("/")
                entries.append(replace(entry, path=posixpath.join(destination, inside)))
        yield entries


def _files_under(source: str, image: Image, store: Store, scope: ExitStack) -> dict[str, Entry]:
    """Return what an image has at a path and below it. The entries last as long as `scope`."""
    scratch = scope.enter_context(store.scratch())
    found: dict[str, Entry] = {}
    for layer in image.layers:
        outline = layer_outline(layer, store)
        gone = {*outline.removed, *outline.links}
        folders = tuple(f"{path.rstrip('/')}/" for path in gone)
        found = {p: e for p, e in found.items() if p not in gone and not p.startswith(folders)}
        tar = write_temporary(scratch, store.tar_chunks(layer))
        with ExitStack() as opened:
            archive = opened.enter_context(tarfile.open(tar.path))
            tar.path.unlink()  # so that its room is free as soon as it is closed
            own = {}
            for entry in entries_in(archive):
                is_inside = not source or f"{entry.path}/".startswith(f"{source}/")
                if is_inside and not posixpath.basename(entry.path).startswith(WHITEOUT):
                    shared_as = entry.shared_as and f"{layer.diff_id}/{entry.shared_as}"
                    own[entry.path] = replace(entry, shared_as=shared_as)
            if own:
                found |= own
                scope.enter_context(opened.pop_all())
    return found
