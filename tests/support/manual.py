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


def joined_matrix(*places):
    """One matrix with the keys of the first example at each page and heading, less the axes.

    Lists are joined. Of other values, the later one wins.
    """
    joined = {}
    for page, heading in places:
        example = yaml.safe_load(examples(page, heading, "yaml")[0])
        example.pop("matrix", None)
        for key, value in example.items():
            if isinstance(value, list):
                joined[key] = joined.get(key, []) + value
            else:
                joined[key] = value
    return joined
