"""The data on undeclared needs is whole, and a framework among the packages is noticed."""

import pytest
from packaging.utils import canonicalize_name

from imagebuild.compat.binaries import system_package_of
from imagebuild.compat.datafiles import load_data
from imagebuild.compat.judge import judge
from imagebuild.diagnosis.providers import package_with_header, package_with_program
from imagebuild.model.cell import Cell, Content
from imagebuild.model.defaults import DEFAULT_BASE

TABLE = load_data("needs.toml")
DERIVED = load_data("debian_needs.json")["needs"]


def test_the_default_base_has_a_package_for_every_need():
    for row in (*TABLE["needs"], *TABLE["builds"], *DERIVED.values()):
        for name in row.get("packages", ()):
            assert name == canonicalize_name(name)
        for name in (*row.get("programs", ()), *row.get("to_build", ())):
            assert package_with_program(name) or package_with_header(name), name
        for soname in row.get("libraries", ()):
            assert system_package_of(soname, DEFAULT_BASE), soname


def test_what_is_taken_back_from_debian_is_there():
    assert TABLE["not_from_debian"].keys() <= DERIVED.keys()


@pytest.mark.parametrize(
    ("line", "axis"),
    [
        ("jax==0.6.2", "jax==0.6.2"),
        ("jax[cuda12]>=0.6", "jax==VERSION"),
        ("torch==2.8.0", "torch==2.8.0"),
        ("tensorflow_cpu==2.20.0", "tensorflow==2.20.0"),
        ("paddlepaddle==2.6.2", "paddle==2.6.2"),
        ("onnxruntime-gpu", "onnxruntime==VERSION"),
        ("onnxruntime", None),
        ("jaxtyping", None),
    ],
)
def test_a_framework_among_the_packages_warns_only_where_the_axis_has_none(line, axis):
    content = Content(pip=(line,))
    findings = judge(Cell("none", "", "12.8", "3.12", content=content)).warnings
    assert [each.remedy for each in findings] == (
        [f"Write `framework: {axis}` instead."] if axis else []
    )
    assert not judge(Cell("torch", "2.8.0", "12.8", "3.12", content=content)).warnings
