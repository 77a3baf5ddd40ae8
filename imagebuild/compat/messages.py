"""The wording that findings share."""

from collections.abc import Iterable
from dataclasses import dataclass

from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.finding import Cause, Finding, Severity


def unless_confirmed(finding: Finding, confirmed: bool) -> Finding:
    """Turn an error into a warning if no source confirms it."""
    if confirmed:
        return finding
    return finding.as_warning("No source confirms this.")


def join_words(items: Iterable[str], last_word: str = "and") -> str:
    """Join words as a sentence does, without repeats: `a, b and c`."""
    *others, last = dict.fromkeys(items)
    if others:
        return f"{', '.join(others)} {last_word} {last}"
    return last


@dataclass(frozen=True)
class DataGap(Finding):
    """Something that the data does not cover. It makes the verdict `unknown`."""


def data_gap(message: str) -> Finding:
    """Return a warning that the data does not cover something, which `lock` will look up."""
    remedy = "`imagebuild lock` will look it up on the index, and verification tests the image."
    return DataGap(Cause.NO_DATA, Severity.WARNING, message, remedy)


def release_title(framework: str, version: str, cuda: str = "") -> str:
    """Return a release's title: `PyTorch 2.8.0`, or `PyTorch 2.8.0 for CUDA 12.8`."""
    title = FRAMEWORKS[framework].title if framework in FRAMEWORKS else framework
    release = f"{title} {version}" if version else "The image"
    if cuda:
        return f"{release} for CUDA {cuda}"
    return release
