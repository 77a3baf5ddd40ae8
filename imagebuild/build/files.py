"""The entries of layers that need no command: our files, the user's, and links."""

import posixpath
import tarfile
from collections.abc import Iterable
from functools import partial

from imagebuild.model.errors import InputError
from imagebuild.model.recipe import ContextFile, ContextFiles, CopiedFile, Recipe
from imagebuild.model.steps import AddFiles, CopyFiles, CopyProject, LinkBuiltFiles
from imagebuild.oci.outline import WHITEOUT, Outline
from imagebuild.oci.tars import EXECUTABLE_MODE, PLAIN_MODE, Entry
from imagebuild.projects.copies import checked_chunks, checked_link


def added_entries(step: AddFiles, context: ContextFiles) -> list[Entry]:
    """Return the entries of imagebuild's own files."""
    return [_file(each.destination, context[each.source], each.mode) for each in step.added]


def copied_files(step: CopyFiles, context: ContextFiles) -> ContextFiles:
    """Return those files of the build context that a step copies."""
    sources = tuple(f"{source}/" for source, _ in step.copies)
    return {path: file for path, file in context.items() if f"{path}/".startswith(sources)}


def copied_entries(step: CopyFiles, context: ContextFiles, below: Outline) -> list[Entry]:
    """Return the entries of the user's files. One whose destination is a folder goes into it."""
    entries = []
    for position, (source, destination) in enumerate(step.copies):
        file = context.get(source)
        if file is None:
            entries += _tree(destination, context, source)
        elif below.has_folder(destination):
            entries.append(_file(posixpath.join(destination, step.names[position]), file))
        else:
            entries.append(_file(destination, file))
    return entries


def project_entries(step: CopyProject, recipe: Recipe) -> list[Entry]:
    """Return the entries of the project's files and empty folders."""
    entries = _tree(step.destination, recipe.project, step.path)
    for name in recipe.empty_folders:
        inside = posixpath.relpath(name, step.path)
        entries.append(folder_entry(posixpath.join(step.destination, inside)))
    return entries


def link_entries(
    step: LinkBuiltFiles, built: Iterable[str], project: Iterable[Entry]
) -> list[Entry]:
    """Return links to the `built` files, where the project has their folder but not them."""
    site_packages, top = step.site_packages.strip("/"), step.destination.strip("/")
    present = {entry.path for entry in project}
    folders = set()
    for path in present:
        while path := posixpath.dirname(path):
            folders.add(path)
    links = []
    for path in built:
        name = path.removeprefix(f"{site_packages}/")
        link = posixpath.normpath(posixpath.join(top, name))
        if name == path or "/" not in name or "/__pycache__/" in name:
            continue
        if posixpath.dirname(link) in folders and link not in present and link not in folders:
            links.append(Entry(link, tarfile.SYMTYPE, 0o777, target=f"/{path}"))
    return links


def folder_entry(path: str) -> Entry:
    """Return the entry of a plain folder."""
    return Entry(_from_root(path), tarfile.DIRTYPE, EXECUTABLE_MODE)


def _tree(destination: str, files: ContextFiles, source: str) -> list[Entry]:
    prefix = "" if source == "." else f"{source}/"
    entries = [folder_entry(destination)]
    for path, file in files.items():
        if path.startswith(prefix):
            entries.append(_file(posixpath.join(destination, path.removeprefix(prefix)), file))
    return entries


def _file(destination: str, file: ContextFile | CopiedFile, mode: int | None = None) -> Entry:
    path = _from_root(destination)
    if f"/{WHITEOUT}" in f"/{path}":
        raise InputError(
            f"An image cannot hold /{path}: a name that starts with {WHITEOUT} marks a deletion.",
            "Rename it, or ignore it in .dockerignore.",
        )
    if isinstance(file, ContextFile):
        mode = mode or (EXECUTABLE_MODE if file.executable else PLAIN_MODE)
        return Entry(path, tarfile.REGTYPE, mode, size=len(file.data), content=lambda: [file.data])
    if file.is_link:
        return Entry(path, tarfile.SYMTYPE, file.mode, target=checked_link(file))
    content = partial(checked_chunks, file)
    return Entry(path, tarfile.REGTYPE, file.mode, size=file.size, content=content)


def _from_root(path: str) -> str:
    return posixpath.normpath(f"/{path}").lstrip("/")
