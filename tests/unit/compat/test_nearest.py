from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from imagebuild.compat.advice import OPEN, advise, changed_axes, nearest
from imagebuild.compat.builds import releases
from imagebuild.compat.judge import Verdict, judge
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.cell import Cell, Targets
from imagebuild.model.stack import Platform

one_of = st.sampled_from
cells = one_of(list(FRAMEWORKS)).flatmap(
    lambda name: st.builds(
        Cell,
        framework=st.just(name),
        version=one_of([*releases(name), "2.0.99", "99.0.0"]),
        cuda=one_of(["10.2", "11.2", "11.8", "12.1", "12.4.1", "12.7", "12.8", "13.0", "14.0"]),
        python=one_of(["3.6", "3.8", "3.10", "3.12", "3.14"]),
        cudnn=one_of(["auto", "auto", "8.1", "8.9.7", "9", "9.12"]),
        nccl=one_of(["auto", "auto", "2.16", "2.28"]),
        platform=one_of([Platform.AMD64, *Platform]),
        base=one_of(["debian:12-slim", "centos:7", "nvidia/cuda:12.4.1-devel-ubuntu22.04"]),
        own_addons=one_of([(), (), ("devel",), ("apex",)]),
        targets=st.builds(
            Targets,
            gpus=st.lists(one_of(["K80", "V100", "A100", "H800", "5090"]), max_size=2).map(tuple),
            driver=one_of([None, "470", "535.104.05", "580"]),
        ),
    )
)


@given(cells)
def test_every_suggestion_is_accepted_and_keeps_the_hardware(cell):
    for suggestion in nearest(cell):
        assert judge(suggestion.cell).verdict in (Verdict.OK, Verdict.WARN)
        assert suggestion.cell.targets == cell.targets
        assert suggestion.cell.platform == cell.platform
        assert changed_axes(cell, suggestion.cell)


@given(cells)
def test_an_accepted_cell_has_a_build_and_judging_it_again_changes_nothing(cell):
    judgement = judge(cell)
    assert judgement.build or judgement.verdict in (Verdict.REFUSED, Verdict.UNKNOWN)
    assert judge(judgement.cell).cell == judgement.cell


def test_hopper_needs_a_later_release_and_cuda_and_one_that_has_passed_is_preferred(cell):
    [suggestion] = nearest(cell("torch 1.13.1", "11.7", gpu="H800"))
    assert suggestion.cell.id == "torch2.1.0-cuda12.1-py3.10"  # not 2.0.0 from the vendor


def test_one_change_comes_before_two(cell):
    ids = [s.cell.id for s in nearest(cell("torch 2.8.0", "12.8", "3.8"))]
    assert ids[0] == "torch2.8.0-cuda12.8-py3.9"
    passed, untested = nearest(cell("torch 2.8.0", "12.8", gpu="GTX 1080"))
    assert (passed.cell.version, untested.cell.cuda) == ("2.5.1", "12.6")
    assert nearest(cell("torch 2.8.0", "12.8", base="centos:7"))[0].cell.base == "debian:12-slim"


def test_there_may_be_none(cell):
    assert nearest(cell("torch 2.8.0", "12.8", gpu="RTX 5090", driver="535")) == ()
    assert nearest(cell("torch 2.8.0", "12.8")) == ()


def test_open_axes_get_the_newest_that_works_without_a_warning():
    question = Cell("torch", OPEN, OPEN, OPEN, targets=Targets(("H800",), "535"))
    advice = advise(question)
    assert (advice.answer.verdict, advice.answer.cell.id) == ("ok", "torch2.4.1-cuda12.1-py3.12")
    aided, unaided = advice.others
    assert aided.forward_driver is not None
    assert unaided.cell.id == "torch2.14.1-cuda12.6-py3.12"
    anything = advise(replace(question, targets=Targets())).answer
    assert (anything.cell.version, anything.build.source) == (list(releases("torch"))[-1], "pypi")


def test_a_named_variant_is_judged_itself(cell):
    advice = advise(cell("torch 2.7.0", "12.8", gpu="RTX 5090"), variant="12.6")
    assert advice.answer.verdict is Verdict.REFUSED
    assert [other.build.source for other in advice.others] == ["pytorch-cu128"]
