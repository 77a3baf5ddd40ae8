"""The sweep's choice of cells, its records, and what `check` and `plan` make of them."""

import json
import runpy
from dataclasses import replace
from subprocess import CompletedProcess
from types import SimpleNamespace

import pytest

from imagebuild.compat import builds as records
from imagebuild.compat.advice import OPEN, advise, nearest
from imagebuild.compat.builds import release_line, sweep_results
from imagebuild.compat.judge import judge
from imagebuild.model.cell import Cell
from tests.support.cli import ROOT, imagebuild

script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/sweep.py")))
CELLS = script.cells_by_line()


@pytest.fixture
def with_result(monkeypatch):
    def change(line, **fields):
        changed = sweep_results() | {line: replace(sweep_results()[line], **fields)}
        monkeypatch.setattr(records, "sweep_results", lambda: changed)
        records.sweep_result.cache_clear()

    yield change
    records.sweep_result.cache_clear()


def test_every_line_has_passed_or_is_refused():
    """After a change to the data, run scripts/sweep.py."""
    assert script.pending_lines(CELLS, sweep_results()) == []


def test_the_status_page_shows_the_recorded_results():
    shown = script.TABLE.search((ROOT / script.STATUS_PAGE).read_text())[0]
    assert shown == script.status_table(list(sweep_results().values()))


def test_each_cell_is_of_its_line_and_the_axes_vary():
    accepted = {line: judge(cell) for line, cell in CELLS.items() if not judge(cell).errors}
    assert all(release_line(each.build) == line for line, each in accepted.items())
    assert len({each.cell.python for each in accepted.values()}) >= 6
    assert any(each.cell.cuda != each.build.cuda for each in accepted.values())
    for axis in ("cudnn", "nccl"):
        assert any(getattr(each.cell, axis) != "auto" for each in accepted.values())


def test_a_run_goes_on_with_what_is_missing_failed_or_has_a_newer_patch():
    missing, failed, patched = "torch 2.5, CUDA 12", "jax 0.5, CUDA 12", "tensorflow 2.19, CUDA 12"
    results = {line: result for line, result in sweep_results().items() if line != missing}
    results[failed] = replace(results[failed], status="failed")
    results[patched] = replace(results[patched], id="tensorflow2.19.0-cuda12.5-py3.12")
    assert set(script.pending_lines(CELLS, results)) == {missing, failed, patched}


def test_a_pass_without_the_driver_is_not_recorded():
    check = {"name": "cudnn", "tier": "static", "status": "skipped", "detail": "needs libcuda.so.1"}
    printed = json.dumps({"images": [{"passed": True, "checks": [check]}]})
    assert script.outcome_of(CompletedProcess([], 0, printed, ""))[0] == "untested"


def test_only_pypis_builds_for_x86_count_as_swept(judged):
    assert judged("torch 2.8.0", "12.8").sweep == "passed"
    assert judged("torch 2.7.0", "12.6").sweep == "passed"
    assert judged("torch 2.8.0", "12.6").sweep == "untested"


def test_a_line_that_failed_warns_and_is_not_suggested(with_result, judged, cell):
    refused = cell("onnxruntime 1.27.0", "12.8", "3.12")
    assert "onnxruntime1.26.0-cuda12.8-py3.12" in [each.cell.id for each in nearest(refused)]
    with_result("onnxruntime 1.26, CUDA 12", status="failed", detail="It crashed.")
    assert "It crashed." in judged("onnxruntime 1.26.0", "12.8", "3.12").warnings[0].message
    assert "onnxruntime1.25.1-cuda12.8-py3.12" in [each.cell.id for each in nearest(refused)]


def test_advice_prefers_a_line_that_has_passed_and_names_the_newer_one():
    advice = advise(Cell("paddle", OPEN, OPEN, OPEN))
    assert (advice.answer.cell.version, advice.answer.sweep) == ("2.6.2", "passed")
    assert [other.sweep for other in advice.others] == ["untested"]


def test_check_and_plan_say_whether_the_line_has_passed(tmp_path):
    said = imagebuild("check", "--framework=torch==2.8.0", "--cuda=12.8").stdout
    assert "sweep    passed: torch2.8.0-cuda12.8-" in said
    matrix = "matrix: {framework: torch==2.8.0, cuda: [12.6, 12.8], python: 3.12}"
    (tmp_path / "matrix.yaml").write_text(matrix)
    rows = imagebuild("plan", cwd=tmp_path).stdout.splitlines()[:3]
    assert [row.split()[-1] for row in rows] == ["SWEEP", "untested", "passed"]
