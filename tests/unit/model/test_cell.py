from dataclasses import replace

from imagebuild.model.cell import Cell, Content
from imagebuild.model.report import Check, Report, Status, Tier
from imagebuild.model.stack import Platform

CELL = Cell("torch", "2.8.0", "12.8", "3.12")


def test_an_id_names_only_what_is_the_cells_own():
    assert CELL.id == "torch2.8.0-cuda12.8-py3.12"
    assert replace(CELL, shared_addons=("jupyter",), base="ubuntu:24.04").id == CELL.id
    full = replace(
        CELL,
        cudnn="9.12",
        nccl="2.28",
        own_addons=("openmpi", "deepspeed"),
        platform=Platform.ARM64,
        name="lab",
    )
    assert full.id == "torch2.8.0-cuda12.8-cudnn9.12-nccl2.28-py3.12-deepspeed-openmpi-arm64-lab"


def test_later_content_adds_to_earlier_and_wins_on_variables():
    earlier = Content(apt=("git",), env=(("A", "1"), ("B", "1")), steps=("make",))
    later = Content(apt=("git", "vim"), env=(("A", "2"),), steps=("make",))
    assert earlier + later == Content(
        apt=("git", "vim"), env=(("A", "2"), ("B", "1")), steps=("make", "make")
    )


def test_a_skipped_tier_is_not_a_passed_one():
    static, gpu = Check("a", Status.PASSED, ""), Check("b", Status.SKIPPED, "", Tier.GPU)
    report = Report("sha256:1", (static, gpu))
    assert report.passed
    assert report.tiers_passed == (Tier.STATIC,)
    assert not Report("sha256:1", (gpu,)).passed
    assert Report.from_json(report.as_json()) == report
