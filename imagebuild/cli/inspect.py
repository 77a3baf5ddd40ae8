"""The commands that list images, compare them, and say what is in them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import imagebuild
from imagebuild.cli.app import AS_JSON, FILE, argument, option, switch
from imagebuild.cli.output import TERMINAL, print_json, print_table, printable
from imagebuild.model.sizes import human_size

if TYPE_CHECKING:
    from imagebuild.api.inspecting import ListedImage
    from imagebuild.inventory.contents import Difference

_PATTERN = argument("A glob over image ids, such as 'torch*'.", None)
_MOST_LAYERS = 12
_LONGEST_NAME = 70
_LONGEST_MARKDOWN = 60_000  # GitHub refuses a longer description


def list_images(pattern: str | None = _PATTERN, file: Path = FILE, as_json: bool = AS_JSON) -> None:
    """List the matrix's images, local and published, and say which are stale.

    Example: imagebuild list 'torch*'
    """
    images = imagebuild.Project.load(file, reporter=TERMINAL).images(pattern)
    if as_json:
        print_json({"images": [asdict(image) for image in images]})
    else:
        rows: list[Sequence[str]] = []
        for image in images:
            rows += _rows(image)
        print_table(["IMAGE", "WHERE", "SIZE", "PASSED", "STATE"], rows)


def diff(
    old: str = argument("A lock file, an id or a reference."),
    new: str | None = argument("Another of the same kind. Default: the matrix's lock.", None),
    form: Literal["text", "json", "markdown"] = option("How to print.", "--format", default="text"),
    file: Path = FILE,
    as_json: bool = AS_JSON,
) -> None:
    """Compare two locks or two images, by package and by the bytes to pull.

    \b
    Examples:
      imagebuild diff <(git show HEAD:matrix.lock)
      imagebuild diff ghcr.io/acme/ml:torch2.8.0-cuda12.8-py3.12-1.4 torch2.8.0-cuda12.8-py3.12
    """
    found = imagebuild.diff(old, new, file=file, reporter=TERMINAL)
    if as_json or form == "json":
        print_json({"images": [each.as_json() for each in found]})
    elif not found:
        print("No package or layer differs.")
    elif form == "markdown":
        print(printable(_markdown(found)))
    else:
        for each in found:
            print(printable(f"{each.id}: {_summary(each)}"))
            if each.packages:
                print_table(
                    ["  PACKAGE", "OLD", "NEW"], ([f"  {n}", *r] for n, *r in _changes(each))
                )


def why(
    package: str = argument("A Python, conda or system package."),
    pattern: str | None = _PATTERN,
    file: Path = FILE,
    as_json: bool = AS_JSON,
) -> None:
    """Say why a package is in the locked images.

    Example: imagebuild why sympy
    """
    found = imagebuild.Project.load(file, reporter=TERMINAL).why(package, pattern)
    if as_json:
        print_json({"images": [{"id": name, "reasons": lines} for name, lines in found.items()]})
    else:
        print(printable("\n".join("\n  ".join([name, *lines]) for name, lines in found.items())))


def size(
    image: str | None = argument("An id or a reference. Default: the matrix's only image.", None),
    everything: bool = switch("--all", "Show every layer, not only the largest."),
    file: Path = FILE,
    as_json: bool = AS_JSON,
) -> None:
    """Show what makes an image large, as the bytes to download.

    Example: imagebuild size torch2.8.0-cuda12.8-py3.12
    """
    parts = imagebuild.size(image, file=file, reporter=TERMINAL)
    total = sum(part.size for part in parts)
    if as_json:
        print_json({"size": total, "parts": [{"name": p.name, "size": p.size} for p in parts]})
        return
    shown = parts if everything else parts[:_MOST_LAYERS]
    rows = [(part.size, part.name) for part in shown]
    if rest := parts[len(rows) :]:
        rows.append((sum(part.size for part in rest), f"{len(rest)} more"))
    print_table(
        ["SIZE", "SHARE", "WHAT"],
        (
            [human_size(size), f"{size / (total or 1):.0%}", name[:_LONGEST_NAME]]
            for size, name in (*rows, (total, "in all"))
        ),
    )


def _rows(image: "ListedImage") -> Iterator[list[str]]:
    for place, copy in (("local", image.local), ("published", image.published)):
        if copy:
            state = f"stale: {'; '.join(copy.stale)}" if copy.stale else "up to date"
            yield [image.id, place, human_size(copy.size), ", ".join(copy.tiers) or "-", state]
    if not (image.local or image.published):
        yield [image.id, "-", "-", "-", "not built"]


def _summary(change: "Difference") -> str:
    count = len(change.packages)
    least = change.bytes_to_pull
    most = change.bytes_to_pull_classic
    noun = "package" if count == 1 else "packages"
    summary = f"{count} {noun} changed, {human_size(least)} to pull"
    if most != least:
        summary += f" ({human_size(most)} on Docker's classic store)"
    return summary


def _changes(change: "Difference") -> list[list[str]]:
    return [[name, old or "-", new or "-"] for name, (old, new) in change.packages.items()]


def _markdown(found: Sequence["Difference"]) -> str:
    summary = "\n".join(f"- `{each.id}`: {_summary(each)}" for each in found)
    distinct = set()
    for each in found:
        for change in _changes(each):
            distinct.add("| `{}` | `{}` | `{}` |".format(*change))
    rows = sorted(distinct)
    text = "\n".join([summary, "", "| Package | Old | New |", "|---|---|---|", *rows])
    if len(text) <= _LONGEST_MARKDOWN:
        return text
    return text[:_LONGEST_MARKDOWN].rpartition("\n")[0]
