"""Writes a repository's CI files. They serve all its matrices, and keep the user's edits."""

import os
from contextlib import suppress
from pathlib import Path

from imagebuild.addons import content_of
from imagebuild.matrix.expand import load_matrix
from imagebuild.model.errors import InputError
from imagebuild.model.progress import Reporter
from imagebuild.scaffold.ci import (
    GITLAB_PIPELINE,
    CiService,
    Served,
    own_source,
    pipeline_files,
    repository_root,
    served_by,
)
from imagebuild.util.files import decode, scratch_folder, write_atomically
from imagebuild.util.programs import capture

_INCLUDED = ".gitlab/images.yml"


def write_workflows(file: Path, service: CiService, reporter: Reporter) -> None:
    """Write a CI service's files for a matrix, or add it to those that serve other matrices.

    Raises InputError, and writes nothing, if another file is in the way.
    """
    root = repository_root(file)
    source = own_source()
    matrix = (file.parent.resolve() / file.name).relative_to(root).as_posix()
    places = {}
    for name in pipeline_files({matrix: ()}, source, service):
        places[name] = Path(os.path.relpath(root / name))
    has_own_pipeline = GITLAB_PIPELINE in places and _is_users(places[GITLAB_PIPELINE])
    if has_own_pipeline:
        places[GITLAB_PIPELINE] = Path(os.path.relpath(root / _INCLUDED))
    present = {name: _text_of(path) for name, path in places.items() if os.path.lexists(path)}

    listed = served_by("\n".join(present.values()))
    wanted = {path: _secrets_of(root / path) for path in _to_serve([*listed], matrix, root)}
    texts = pipeline_files(wanted, source, service)
    for name, text in present.items():
        if text != texts[name]:
            texts[name] = _updated(places[name], name, wanted, source, service)

    for name, text in texts.items():
        write_atomically(places[name], text)
        if present.get(name, text) == text:
            reporter.message(f"Wrote {places[name]}.")
        else:
            reporter.message(f"Updated {places[name]}, for {', '.join(wanted)}.")
    if has_own_pipeline and GITLAB_PIPELINE not in present:
        reporter.warning(
            f"{GITLAB_PIPELINE} exists, and stays as it is. Add `{_INCLUDED}` to its `include`,"
            " and plan, build, tag and pages to its `stages`."
        )
    if wanted[matrix]:
        reporter.message(f"Give the CI service these secrets: {', '.join(wanted[matrix])}.")
    if source is None and len(present) < len(places):
        reporter.warning(
            "This imagebuild was installed from a local path, which a runner cannot reach. In those"
            " files, set SOURCE to what pip should install, such as a Git URL, or set the CI"
            " variable IMAGEBUILD_SOURCE."
        )


def _updated(path: Path, name: str, wanted: Served, source: str | None, service: CiService) -> str:
    """Return one of our files as it must be for these matrices, with the user's edits."""
    text = _text_of(path)
    earlier = served_by(text)
    if not earlier or list(earlier.items()) == list(wanted.items()):
        raise InputError(f"{path} exists already.", "Remove it to get a new one.")
    original = pipeline_files(earlier, source, service)[name]
    merged = _merged(text, original, pipeline_files(wanted, source, service)[name])
    if merged is None:
        raise InputError(
            f"{path} has been changed where it must change now.",
            f"Move the CI files away, run `imagebuild init --ci {service} -f FILE` for each of"
            f" {', '.join(wanted)} in that order, and make your changes again.",
        )
    return merged


def _to_serve(listed: list[str], matrix: str, root: Path) -> list[str]:
    """Return the listed matrices that still exist, and this one. The first keeps its place."""
    kept = [path for path in listed if path == matrix or (root / path).is_file()]
    if kept[:1] == listed[:1]:
        return [*dict.fromkeys([*kept, matrix])]
    if matrix not in kept:  # it is the first, moved or renamed
        return [matrix, *kept]
    raise InputError(
        f"The CI files start with {listed[0]}, which is gone. In its place, {kept[0]} would publish"
        " to another repository, unless it names its own.",
        "Remove those files, and run `imagebuild init --ci` for each matrix.",
    )


def _is_users(path: Path) -> bool:
    return os.path.lexists(path) and not served_by(_text_of(path))


def _text_of(path: Path) -> str:
    """Return a file's text, or nothing for a broken link or a file that is not text."""
    try:
        return decode(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return ""


def _secrets_of(file: Path) -> tuple[str, ...]:
    """Return the names of a matrix's secrets. It may not be written yet, or not be finished."""
    names: set[str] = set()
    with suppress(InputError):
        for cell in load_matrix(file).cells:
            names.update(content_of(cell).secrets)
    return tuple(sorted(names))


def _merged(edited: str, original: str, wanted: str) -> str | None:
    """Return `wanted` with the user's edits of `original`, or None if they conflict."""
    if edited == original:
        return wanted
    with scratch_folder() as scratch:
        versions = {"edited": edited, "original": original, "wanted": wanted}
        for name, text in versions.items():
            (scratch / name).write_text(text, encoding="utf-8")
        done = capture(("git", "merge-file", "--stdout", *versions), cwd=scratch)
    if done.returncode:
        return None
    return done.stdout
