"""Add-ons that a matrix defines for itself."""

import jsonschema
import pytest
import yaml

from imagebuild.addons import ADDONS, addons_of, content_of, keeps_nvcc
from imagebuild.matrix.schema import json_schema
from tests.support.cli import ROOT

AXES = "framework: torch==2.8.0, cuda: 12.8, python: 3.12"
TOOLS = "define_addons: {tools: {check: 'true'}}\n"


def test_it_is_named_like_a_builtin_one_and_only_its_cells_carry_it(load):
    matrix = load(f"""
        matrix: {{framework: torch==2.8.0, cuda: 12.8, python: [3.10, 3.11]}}
        overrides: {{select: "*py3.11", addons: [MY_TOOLS, jupyter]}}
        include: {{{AXES}, addons: my-tools}}
        Define-Addons:
          My-Tools: {{packages: {{pip: rich}}, frameworks: PyTorch, nvcc: yes, check: rich -h}}
    """)
    plain, shared, own = matrix.cells
    assert (plain.defined_addons, matrix.warnings) == ((), ())
    assert own.id == "torch2.8.0-cuda12.8-py3.12-my-tools"
    assert [addon.name for addon in addons_of(shared)] == ["jupyter", "my-tools"]
    assert content_of(shared).pip == ("jupyterlab", "rich")
    assert addons_of(own)[0].frameworks == ("torch",)
    assert keeps_nvcc(own)
    assert len({plain, shared, own}) == 3


def test_a_builtin_definition_means_the_same_in_a_matrix(load):
    text = (ROOT / "imagebuild/addons/builtin.yaml").read_text()
    definitions = {
        f"my-{name}": each for name, each in yaml.safe_load(text)["define_addons"].items()
    }
    file = {"define_addons": definitions, "addons": list(definitions)}
    [cell] = load(f"matrix: {{{AXES}}}\n{yaml.safe_dump(file, sort_keys=False)}").cells
    for mine in addons_of(cell):
        builtin = ADDONS[mine.name.removeprefix("my-")]
        assert vars(mine) == vars(builtin) | {"name": mine.name}


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        ("Devel: {check: a}", "'Devel' is a built-in add-on"),
        ("a/b: {check: a}", "cannot be part of a tag"),
        ("a-b: {check: a}\n  A_B: {check: b}", "'a-b' is defined twice"),
        ("a: {steps: b}", "'check' is missing or empty"),
        ("a:", "expected `key: value` entries"),
        ("a: {check: a, nvc: true}", "did you mean 'nvcc'"),
        ("a: {check: a, frameworks: torhc}", "torhc"),
        ("a: {check: a, frameworks: torch==2.8.0}", "write only torch"),
        ("a: {check: a, system_packages: {apk: b}}", "'apk' is not a key"),
        ("a: {check: a, scripts: {../b: '#!/bin/sh'}}", "not a script's name"),
        ("a: {check: a, scripts: {b: echo}}", "starts with its interpreter"),
        ("a: {check: a, files: {source: absent, destination: /a}}", "no file or folder"),
    ],
)
def test_a_mistake_is_reported_with_its_line(refusal, definition, words):
    lines = refusal(f"define_addons:\n  {definition}").splitlines()
    assert any("matrix.yaml:2: " in line and words in line for line in lines), lines


def test_a_misspelt_name_comes_with_the_other_faults(refusal):
    message = refusal(f"{TOOLS}addons: tols\nrelease: x")
    assert "matrix.yaml:2: addons: 'tols' is not an add-on; did you mean 'tools'?" in message
    assert "matrix.yaml:3: release" in message


def test_a_definition_holds_for_its_own_file_only(load, refusal):
    load(f"{TOOLS}addons: tools")
    assert "'tools' is not an add-on" in refusal("addons: tools")


def test_an_unused_definition_is_a_warning(load):
    [warning] = load(TOOLS).warnings
    assert warning.endswith(":1: no cell has the add-on tools; name it under `addons`")


@pytest.mark.parametrize("use", ["addons: tools", "overrides: [{select: a*, addons: [tools]}]"])
def test_an_editor_accepts_a_new_name_only_beside_definitions(use):
    validator = jsonschema.Draft202012Validator(json_schema())
    assert validator.is_valid(yaml.safe_load(TOOLS + use))
    assert not validator.is_valid(yaml.safe_load(use))
