from datetime import datetime

import pytest
from packaging.version import Version

from imagebuild.resolve.ages import releases_as_of
from imagebuild.resolve.lost_names import mentions

DATES = {
    Version("1.0"): datetime(2023, 1, 1),
    Version("1.1"): datetime(2023, 6, 1),
    Version("2.0rc1"): datetime(2023, 6, 15),
    Version("2.0"): datetime(2023, 8, 1),
    Version("1.0.1"): datetime(2023, 6, 20),
    Version("3.0"): datetime(2024, 3, 1),
}


@pytest.mark.parametrize(
    ("day", "ceilings"),
    [
        ((2023, 7, 1), ["1.1", "2.0"]),  # neither a pre-release, nor a late patch of an old series
        ((2015, 1, 1), ["1.0"]),
        ((2024, 4, 1), []),
    ],
)
def test_the_newest_release_of_a_time_comes_first_and_then_later_ones(day, ceilings):
    assert list(map(str, releases_as_of(datetime(*day), DATES, Version("3.0")))) == ceilings


@pytest.mark.parametrize(
    ("source", "has_it"),
    [
        ("class Gone(Base):", True),
        ("async def Gone():", True),
        ("Gone: type = int", True),
        ("from .old import Kept, Gone", True),
        ("from .old import (\n    Kept,\n    Gone,  # noqa\n)", True),
        ('_LAZY = {"old": ["Kept", "Gone"]}', True),
        ("# Gone was removed", False),
        ("from .Gone import other", False),
        ("class GoneFor(Base):\n    x = NotGone", False),
        ('raise AttributeError("Gone is gone")', False),
    ],
)
def test_a_module_has_a_name_that_it_defines_imports_or_lists(source, has_it):
    assert mentions(source, "Gone") == has_it
