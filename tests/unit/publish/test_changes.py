from dataclasses import replace

import pytest

from imagebuild.inventory.changes import reasons
from imagebuild.model.claims import to_labels
from tests.support.recipes import STACK, made_up_recipe

NOW = made_up_recipe().claims


def earlier(**differences):
    return to_labels(replace(NOW, recipe="0", **differences))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (None, "new"),
        ({}, "its tag is on an image whose labels cannot be read"),
        (
            earlier() | {"imagebuild.cuda": "<b>"},
            "its tag is on an image whose labels cannot be read",
        ),
        (earlier(inputs={**NOW.inputs, "base": "0"}), "the base image changed"),
        (earlier(stack=replace(STACK, python="3.12.14")), "Python 3.12.14 is now 3.12.15"),
        (earlier(), "the Dockerfile changed"),
        (to_labels(NOW), "it is on a bootstrapped base, and the real one can be pulled"),
    ],
)
def test_the_reason_names_what_changed(labels, expected):
    assert reasons(NOW, labels) == (expected,)


def test_hashes_of_an_earlier_release_are_not_taken_for_changes():
    labels = to_labels(replace(NOW, recipe="other", inputs=dict.fromkeys(NOW.inputs, "0ld")))
    assert reasons(NOW, labels) == ("another release of imagebuild built it",)
