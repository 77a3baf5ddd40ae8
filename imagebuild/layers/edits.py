"""An edit of the user's files: which paths it changed, and a new top layer that holds it."""

import json
import posixpath
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import IO, Final

from imagebuild.engine.client import Engine
from imagebuild.engine.interface import Image
from imagebuild.layers import store, tars
from imagebuild.layers.streams import Hasher, as_stream, chunks_of
from imagebuild.layers.transfer import CachedImage, cheaply_cached_image, load_image
from imagebuild.model.recipe import CopiedFile, Recipe
from imagebuild.model.sizes import MIB
from imagebuild.projects.copies import checked_chunks, checked_link
from imagebuild.site.settings import Site

_MOST_COMPARED: Final = 500 * MIB  # more would take about as long as verifying everything


def with_new_project(
    earlier: Image, recipe: Recipe, labels: Mapping[str, str], engine: Engine, site: Site
) -> Image | None:
    """Make the recipe's image out of one that differs only in its top layer, the project's.

    Return None if that needs a build after all.
    """
    old, project = cheaply_cached_image(engine, earlier.id), recipe.cell.project
    if old is None or project is None:
        return None
    top = posixpath.normpath(project.destination).strip("/")
    # The folders above the project keep the owners and modes that the engine gave them.
    with tarfile.open(fileobj=as_stream(store.tar_chunks(old.layers[-1], site)), mode="r|") as tar:
        above = [each for each in tar if f"{top}/".startswith(f"{each.name}/") and each.isdir()]
    if top not in (each.name for each in above):  # it is reached through a link
        return None
    entries = (
        (path, _entry(path, file))
        for name, file in sorted(recipe.project.items())
        if isinstance(file, CopiedFile)
        for path in [posixpath.join(top, posixpath.relpath(name, project.path))]
    )

    def chunks() -> Iterator[bytes]:
        yield from (folder.tobuf(tarfile.PAX_FORMAT) for folder in above)
        yield from tars.with_folders(entries, top)
        yield tars.END

    layer, config = store.keep_tar(chunks()), json.loads(old.config)
    config["rootfs"]["diff_ids"][-1] = layer.diff_id
    config["config"]["Labels"] |= labels
    config["created"] = labels.get("org.opencontainers.image.created", config.get("created"))
    data = json.dumps(config, separators=(",", ":")).encode()
    return load_image(engine, CachedImage(data, (*old.layers[:-1], layer)), site)


def _entry(path: str, file: CopiedFile) -> Iterator[bytes]:
    if file.is_link:
        yield tars.link_header(path, checked_link(file))
    else:
        yield from tars.file_entry(path, file.size, checked_chunks(file), file.mode)


def changed_paths(
    earlier: Image, image: Image, engine: Engine, site: Site
) -> dict[str, bool] | None:
    """Return each path that differs between two images, and whether it is a file or a folder.

    A link, a device and a mark of deletion are neither. Return None if comparing costs too much.
    """
    if not (earlier.diff_ids and image.diff_ids):  # the engine would not show them
        return None
    pairs = zip(earlier.diff_ids, image.diff_ids, strict=False)
    shared = len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])
    if earlier.diff_ids == image.diff_ids:
        return {}
    others = {*earlier.diff_ids[shared:], *image.diff_ids[shared:]}
    if any(layer.wheels for layer in filter(None, map(store.find_layer, others))):
        return None
    old, new = (cheaply_cached_image(engine, each.id) for each in (earlier, image))
    if old is None or new is None:
        return None
    if sum(layer.size for layer in new.layers[shared:]) > _MOST_COMPARED:
        return None
    before, after = (_contents(each.layers[shared:], site) for each in (old, new))
    return {
        path: all(side[path][0] for side in (before, after) if path in side)
        for path in before.keys() | after.keys()
        if before.get(path) != after.get(path)
    }


def _contents(layers: Sequence[store.CachedLayer], site: Site) -> dict[str, tuple[object, ...]]:
    """Describe each path of the layers by all but its time. The first item says if it is plain."""
    found: dict[str, tuple[object, ...]] = {}
    for layer in layers:
        with tarfile.open(fileobj=as_stream(store.tar_chunks(layer, site)), mode="r|") as tar:
            for each in tar:
                path = posixpath.normpath(f"/{each.name}")
                stream = tar.extractfile(each) if each.isfile() else None
                content = _digest(stream) if stream else each.linkname
                is_plain = (each.isfile() or each.isdir()) and "/.wh." not in path
                found[path] = (is_plain, each.type, each.mode & 0o7777, each.uid, each.gid, content)
    return found


def _digest(stream: IO[bytes]) -> str:
    hasher = Hasher()
    for chunk in chunks_of(stream):
        hasher.add(chunk)
    return hasher.digest
