from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from semver import Version

from imagebuild.model.errors import InputError
from imagebuild.model.stack import Platform
from imagebuild.publish.tags import chosen_release, full_tag, moving_tags, release_tag
from tests.support.recipes import STACK, made_up_recipe


def test_the_full_tag_has_all_five_versions_and_the_ids_suffixes():
    cell = made_up_recipe(own_addons=("openmpi",), platform=Platform.ARM64, name="x").cell
    expected = "torch2.8.0-cuda12.8.1-cudnn9.10.2.21-nccl2.27.3-py3.12.15-openmpi-arm64-x"
    assert full_tag(cell, STACK) == expected


def test_the_full_tag_names_what_the_framework_uses():
    cell = made_up_recipe(nccl="2.28").cell
    assert "-nccl2.27.3-" in full_tag(cell, STACK)
    assert "nccl" not in full_tag(cell, replace(STACK, nccl=None))


@pytest.mark.parametrize(
    ("release", "existing", "expected"),
    [
        ("1.4.0", [], ("i-1.4", "i-1")),
        ("1.4.0", ["i-1.4.0", "i-1.3.9", "i-2.0.0"], ("i-1.4", "i-1")),
        ("1.3.1", ["i-1.4.0"], ("i-1.3",)),
        ("1.9.0", ["i-1.10.0"], ("i-1.9",)),
        ("1.4.0", ["i-1.4.1_build.5"], ()),
        ("1.4.0", ["i-1.5.0-rc.1", "i-arm64-1.9.0", "j-1.9.0"], ("i-1.4", "i-1")),
        ("2.0.0-rc.1", [], ()),
    ],
)
def test_moving_tags(release, existing, expected):
    assert moving_tags("i", release, existing) == expected


@given(st.lists(st.builds(Version, *[st.integers(0, 2)] * 3, st.sampled_from([None, "rc.1"]))))
def test_in_any_order_each_moving_tag_ends_on_the_latest_of_its_family(versions):
    tags = {}
    for version in versions:
        moved = [release_tag("i", str(version)), *moving_tags("i", str(version), tags)]
        tags |= dict.fromkeys(moved, version)
    stable = sorted(version for version in versions if not version.prerelease)
    latest = {f"i-{name}": v for v in stable for name in (v.major, f"{v.major}.{v.minor}")}
    assert {tag: version for tag, version in tags.items() if tag.count(".") < 2} == latest


def test_build_metadata_is_spelled_as_a_tag_allows():
    assert release_tag("i", "1.4.0+build.5") == "i-1.4.0_build.5"


@pytest.mark.parametrize(
    ("stated", "asked", "expected"),
    [("1.4.0", None, "1.4.0"), ("1.4.0", "none", None), (None, "v1.5.0", "1.5.0")],
)
def test_the_release_comes_from_the_matrix_or_a_git_tag(stated, asked, expected):
    assert chosen_release(stated, asked) == expected


@pytest.mark.parametrize("asked", ["v1.5.0", "1.4", ""])
def test_a_release_that_is_malformed_or_contradicts_the_matrix_is_refused(asked):
    with pytest.raises(InputError):
        chosen_release("1.4.0", asked)
