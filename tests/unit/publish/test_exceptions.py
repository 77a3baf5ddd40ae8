from datetime import date
from pathlib import Path

import pytest

from imagebuild.model.errors import InputError
from imagebuild.model.scan import ScanPolicy
from imagebuild.publish.scanning import Vulnerability, blocking, parse_exceptions


def read(text):
    return parse_exceptions(text, Path("accepted.txt"), date(2027, 1, 31))


def test_an_exception_holds_through_its_last_day():
    text = "# why\nghsa-aa-bb\n\nCVE-1-1 exp:2027-01-31 # soon\n CVE-1-2  EXP: 2027-01-30"
    assert read(text) == {"GHSA-AA-BB", "CVE-1-1"}


@pytest.mark.parametrize("line", ["CVE-1-1 exp:soon", "CVE-1-1, CVE-1-2", "- CVE-1-1", "*"])
def test_a_line_that_is_no_exception_is_named(line):
    with pytest.raises(InputError, match=r"accepted\.txt:2"):
        read(f"\n{line}")


def test_any_of_a_findings_ids_excepts_it():
    found = [Vulnerability(("GHSA-aa-bb", "CVE-1-1"), "torch", "2.8.0", "critical", "")]
    assert blocking(found, ScanPolicy(), set()) == found
    assert blocking(found, ScanPolicy(), {"CVE-1-1"}) == []
