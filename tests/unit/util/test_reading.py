import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagebuild.model.errors import InputError
from imagebuild.util.files import read_text
from imagebuild.util.yaml_tree import YamlSyntaxError, parse_yaml


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\x7fELF\x02\x01\x01\0\0\0", "not a text file"),
        (b"x" * 65, "limit"),
    ],
)
def test_what_is_not_text_is_an_input_error(tmp_path, data, reason):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(InputError, match=reason):
        read_text(tmp_path / "file", limit=64)


def test_a_folder_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="Is a directory"):
        read_text(tmp_path)


def test_scalars_stay_text_and_keep_their_lines():
    root = parse_yaml("a: 3.10\nb:\n  - no\n  -\n  - 'null'\nc: ~").root
    assert root == {"a": "3.10", "b": ["no", "null"], "c": None}
    assert (root.lines, root["b"].lines) == ({"a": 1, "b": 2, "c": 6}, [3, 5])


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later():
    root = parse_yaml("a: &a {x: a, y: a}\nb: &b {y: b, z: b}\nc: {<<: [*a, *b], x: c}").root
    assert root["c"] == {"x": "c", "y": "a", "z": "b"}


def test_an_alias_inside_its_own_anchor_is_refused():
    with pytest.raises(YamlSyntaxError, match="names no anchor"):
        parse_yaml("a: &a [*a]")


@given(st.text(alphabet="ab:-[]{},&*!<>|'\"#?%\n\t \x85\\"))
def test_any_text_is_read_or_refused_with_a_line(text):
    try:
        problems = parse_yaml(text).problems
    except YamlSyntaxError as error:
        problems = [error.problem]
    assert all(1 <= problem.line <= len(text) + 1 for problem in problems)
