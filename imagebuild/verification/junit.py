"""A report as JUnit XML, which CI systems display."""

import re
from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from imagebuild.model.report import Check, Report, Status

_NOT_IN_XML = re.compile("[^\t\n -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_xml(report: Report, image: str) -> str:
    """Return the report as one test suite named after the image, with a test case per check."""
    counts = Counter(check.status for check in report.checks)
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name=image,
        tests=str(len(report.checks)),
        failures=str(counts[Status.FAILED]),
        errors="0",
        skipped=str(counts[Status.SKIPPED]),
    )
    suite.extend([_test_case(check, image) for check in report.checks])
    indent(root)
    text = tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{_NOT_IN_XML.sub("", text)}\n'


def _test_case(check: Check, image: str) -> Element:
    case = Element("testcase", classname=f"{image}.{check.tier}", name=check.name)
    findings = [f"{f.cause}: {f.message}\n{f.remedy}" for f in check.findings]
    if check.status is Status.FAILED:
        cause = check.findings[0].cause.value if check.findings else ""
        SubElement(case, "failure", message=check.detail, type=cause).text = "\n".join(findings)
    elif check.status is Status.SKIPPED:
        SubElement(case, "skipped", message=check.detail)
    else:
        SubElement(case, "system-out").text = "\n".join([check.detail, *findings])
    return case
