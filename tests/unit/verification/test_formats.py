import json
from contextlib import suppress
from dataclasses import asdict, fields
from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

from imagebuild.model.finding import Cause, Finding, Severity
from imagebuild.model.report import Check, Report, Status, Tier
from imagebuild.probe.facts import FACTS_PREFIX, Facts, ProbeRequest
from imagebuild.verification.container import probe_environment, read_facts
from imagebuild.verification.evidence import Evidence, ProbeResult
from imagebuild.verification.junit import junit_xml
from imagebuild.verification.static import static_checks
from tests.support.evidence import CLAIMS, FACTS

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


def line(value):
    return f"{FACTS_PREFIX}{json.dumps(value)}\n"


def test_facts_survive_the_journey_among_other_output():
    assert read_facts(f'a banner\n{line(asdict(FACTS))}{FACTS_PREFIX}{{"cut') == FACTS


def test_later_outcomes_add_to_earlier_ones_and_replace_their_own():
    sent = [{"a": {"state": "started"}}, {"a": {"state": "done"}}, {"b": {"state": "started"}}]
    facts = read_facts("".join(line({"outcomes": part}) for part in sent))
    assert {name: each.state for name, each in facts.outcomes.items()} == {
        "a": "done",
        "b": "started",
    }


@given(st.dictionaries(st.sampled_from([f.name for f in fields(Facts)]), JSON, max_size=2) | JSON)
def test_whatever_a_container_says_is_judged_or_refused(said):
    facts = Facts()
    with suppress(ValueError):
        facts = read_facts(line(asdict(FACTS)) + line(said))
    assert "framework" in [
        check.name for check in static_checks(Evidence(ProbeResult(facts), CLAIMS))
    ]


def test_the_probe_fits_in_an_environment_variable():
    assert max(map(len, probe_environment(ProbeRequest(1)).values())) < 128 * 1024


def test_junit_counts_and_marks_each_status():
    finding = Finding(Cause.CUDNN_MISMATCH, Severity.ERROR, "It is 8.", "Install 9.")
    checks = (
        Check("python", Status.PASSED, "3.12"),
        Check("cudnn", Status.FAILED, "It is 8.", findings=(finding,)),
        Check("gpu-matmul", Status.SKIPPED, "no GPU", Tier.GPU),
    )
    [suite] = ElementTree.fromstring(junit_xml(Report("id", checks), "ml:torch").encode())
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert [case[0].tag for case in suite] == ["system-out", "failure", "skipped"]
    assert suite[1][0].get("type") == "cudnn-mismatch"


@given(st.text(st.characters(exclude_categories=())))
def test_text_stays_text_in_junit(text):
    report = Report("id", (Check(f"<a>{text}", Status.FAILED, f"\x1b]]>\"'{text}"),))
    root = ElementTree.fromstring(junit_xml(report, text).encode())
    assert [node.tag for node in root.iter()] == ["testsuites", "testsuite", "testcase", "failure"]
