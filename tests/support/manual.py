"""The manual's examples, found by their page and heading."""

import re

import yaml

from tests.support.cli import ROOT

_PART = re.compile(r"^```(\w*)\n(.*?)^```|^#+ ([^\n]*)", re.MULTILINE | re.DOTALL)


def examples(page, heading, language):
    """The blocks in one language, from a heading to the next."""
    found = []
    current = None
    for kind, text, title in _PART.findall((ROOT / "docs" / page).read_text()):
        current = title or current
        if current == heading and kind == language:
            found.append(text)
    assert found, f"{page} has no {language} under {heading}"
    return found


def joined_matrix(*places, swaps=()):
    """One matrix with the keys of the first example at each page and heading, less the axes.

    `swaps` are pairs of a text, such as a host's name, and what stands in for it.
    """
    joined = {}
    for page, heading in places:
        text = examples(page, heading, "yaml")[0]
        for old, new in swaps:
            text = text.replace(old, new)
        joined = _joined(joined, yaml.safe_load(text))
    joined.pop("matrix", None)
    return joined


def _joined(earlier, later):
    """Lists and mappings are joined. Of other values, the later one wins."""
    if isinstance(earlier, list) and isinstance(later, list):
        return earlier + later
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: _joined(earlier.get(key), value) for key, value in later.items()}
    return later
