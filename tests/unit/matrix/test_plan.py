import json

import jsonschema
import pytest
import yaml

from imagebuild.matrix.plan import load_plan
from imagebuild.matrix.schema import json_schema
from imagebuild.model.errors import FailedError, InputError
from tests.support.cli import ROOT, imagebuild

MIXED = "matrix: {framework: torch==2.8.0, cuda: [11.8, 12.8], python: [3.11, 3.12]}"
TOO_OLD = "framework: torch==1.13.1, cuda: 11.7, python: 3.10"
H800 = "targets: {gpus: H800}\n"


def ids(judgements):
    return [judgement.cell.id for judgement in judgements]


def test_a_refused_cell_of_the_product_is_dropped(write):
    plan = load_plan(write(MIXED))
    assert ids(plan.images) == ["torch2.8.0-cuda12.8-py3.11", "torch2.8.0-cuda12.8-py3.12"]
    assert ids(plan.dropped) == ["torch2.8.0-cuda11.8-py3.11", "torch2.8.0-cuda11.8-py3.12"]


@pytest.mark.parametrize("text", [f"{MIXED}\ninclude: {{{TOO_OLD}}}", f"matrix: {{{TOO_OLD}}}"])
def test_a_refused_include_or_an_empty_result_is_an_error_with_the_nearest(write, text):
    with pytest.raises(FailedError) as caught:
        load_plan(write(H800 + text))
    assert caught.value.findings[0].cause == "gpu-arch-unsupported"
    assert "Nearest to torch1.13.1-cuda11.7-py3.10: torch2.1.0" in caught.value.remedy


def test_a_suggestion_with_the_same_id_says_what_to_change(write):
    with pytest.raises(FailedError) as caught:
        load_plan(write("include: {framework: paddle==2.5.0, cuda: 11.8, python: 3.10}"))
    assert "paddle2.5.0-cuda11.8-py3.10 (base ubuntu:20.04)" in caught.value.remedy


def test_excluding_everything_is_an_error(write):
    with pytest.raises(FailedError, match="removes every cell"):
        load_plan(write("exclude: '*'"))


def test_allow_overrules_the_named_cause_only(write):
    entry = H800 + f"include: {{{TOO_OLD}, allow: CAUSE}}"
    (image,) = load_plan(write(entry.replace("CAUSE", "gpu-arch-unsupported"))).images
    assert image.verdict == "warn"
    with pytest.raises(FailedError):
        load_plan(write(entry.replace("CAUSE", "glibc-too-old")))


def test_a_release_newer_than_the_data_is_planned(write):
    plan = load_plan(write("matrix: {framework: torch==9.0.0, cuda: 12.8, python: 3.12}"))
    assert [image.verdict for image in plan.images] == ["unknown"]


def test_select(write):
    plan = load_plan(write(MIXED))
    assert plan.select(None) == plan.images
    assert ids(plan.select("*py3.12")) == ["torch2.8.0-cuda12.8-py3.12"]
    with pytest.raises(FailedError, match="is refused"):
        plan.select("*cuda11.8*")
    for pattern, hint in [("torch", "'*torch*'"), ("torch2.8-cuda12.8-py3.12", "torch2.8.0-cuda")]:
        with pytest.raises(InputError) as caught:
            plan.select(pattern)
        assert hint in caught.value.remedy


def test_init_writes_one_working_cell_and_never_overwrites(tmp_path):
    imagebuild("init", cwd=tmp_path)
    plan = load_plan(tmp_path / "matrix.yaml")
    assert (ids(plan.images), plan.images[0].verdict) == (["torch2.8.0-cuda12.8-py3.12"], "ok")
    (tmp_path / "matrix.yaml").write_text("mine")
    imagebuild("init", cwd=tmp_path, status=2)
    assert (tmp_path / "matrix.yaml").read_text() == "mine"


def test_the_starters_comments_work_when_they_are_uncommented(write):
    starter = (ROOT / "imagebuild/scaffold/starter.yaml").read_text()
    for key in ("repository", "cudnn", "nccl", "targets", "packages", "addons", "tests", "runtime"):
        starter = starter.replace(f"# {key}:", f"{key}:")
    plan = load_plan(write(starter.replace("#   ", "  ")))
    assert [image.cell.content.apt for image in plan.images] == [("git",), ("git",)]


def test_plan_prints_json_even_when_it_fails(write):
    result = imagebuild("plan", "--json", "-f", write(f"{H800}matrix: {{{TOO_OLD}}}"), status=1)
    printed = json.loads(result.stdout)
    assert (printed["images"], printed["dropped"][0]["verdict"]) == ([], "refused")
    assert "Nearest" in result.stderr


def test_hundreds_of_dropped_cells_take_a_screen_or_two(write):
    file = write("""
        matrix:
          framework: [torch==2.1.2, torch==2.8.0, tensorflow==2.20.0, paddle==2.6.2]
          cuda: [11.7, 11.8, 12.1, 12.8, 13.0]
          cudnn: [auto, 8.5, 9.1]
          nccl: [2.14, 2.27]
          python: [3.8, 3.9, 3.13, 3.14]
    """)
    summary = imagebuild("plan", "-f", file).stdout.partition("\nDropped ")[2]
    assert int(summary.split()[0]) > 400
    assert len(summary.splitlines()) < 60


def test_the_committed_schema_is_current():
    """To renew it: imagebuild schema > docs/matrix.schema.json"""
    assert imagebuild("schema").stdout == (ROOT / "docs/matrix.schema.json").read_text()


def test_the_schema_serves_an_editor():
    validator = jsonschema.Draft202012Validator(json_schema())
    validator.check_schema(validator.schema)
    validator.validate(yaml.safe_load((ROOT / "matrix.yaml").read_text()))
    fine = (
        "x-a: 1\nexclude: [a*, {cuda: 12.8}]\nenv:\npackages: {pip: x, source: [y]}\naddons: devel"
    )
    validator.validate(yaml.safe_load(f"{MIXED}\n{fine}"))
    for wrong in ("matrx: {}", "runtime: {ipc: shared}", "addons: [x]", "include: [{cuda: 12.8}]"):
        assert not validator.is_valid(yaml.safe_load(wrong))
