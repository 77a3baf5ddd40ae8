"""The parts of the Python API that need no engine, and the rules that keep the code readable."""

import ast
import inspect
import subprocess
import sys

import pytest

import imagebuild
from tests.support.cli import ROOT

SOURCES = sorted((ROOT / "imagebuild").rglob("*.py"))


def python(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True).strip()


def test_importing_it_loads_no_step():
    loaded = python("import imagebuild, sys; print(*sorted(sys.modules))").split()
    ours = {name for name in loaded if name.startswith("imagebuild")}
    assert ours == {"imagebuild"}


def test_a_start_loads_nothing_that_only_a_build_needs():
    modules = ("command", "host_files", "staleness")
    imports = "".join(f", imagebuild.run.{name}" for name in modules)
    imports += ", imagebuild.inventory.naming"
    program = f"import sys, imagebuild.cli.run, imagebuild.api.running{imports}"
    loaded = python(f"{program}; print(*sys.modules)").split()
    slow = {"docker", "pydantic", "requests", "imagebuild.model.cell", "imagebuild.model.locked"}
    assert not slow & set(loaded)


@pytest.mark.parametrize("name", imagebuild.__all__)
def test_each_public_name_is_callable_and_documented(name):
    value = getattr(imagebuild, name)
    assert callable(value)
    assert inspect.getdoc(inspect.unwrap(value))
    assert f"{name}" in (ROOT / "docs/api.md").read_text()


def test_a_function_and_a_package_share_a_name():
    program = """
import imagebuild.diagnosis.reader
from imagebuild import explain
log = "CUDA error: no kernel image is available for execution"
print(explain(log) == imagebuild.diagnosis.reader.explain_text(log) != ())
"""
    assert python(program) == "True"
    assert "require_gpu" in inspect.signature(imagebuild.verify).parameters


def test_explain_takes_text_or_a_file(tmp_path):
    (tmp_path / "log").write_text(text := "libnccl.so.2: cannot open shared object file")
    assert imagebuild.explain(tmp_path / "log") == imagebuild.explain(text)
    assert [finding.cause for finding in imagebuild.explain(text)] == ["nccl-mismatch"]


def test_check_answers_and_prints_nothing(capfd):
    advice = imagebuild.check(framework="torch==1.13.1", gpus=["H800"], driver="535", cuda="11.7")
    assert [finding.cause for finding in advice.answer.errors] == ["gpu-arch-unsupported"]
    assert advice.others[0].verdict in ("ok", "warn")
    with pytest.raises(imagebuild.ImagebuildError, match="not a driver version"):
        imagebuild.check(framework="torch", driver="new")
    assert capfd.readouterr() == ("", "")


def test_a_project_starts_from_the_starter_and_keeps_dropped_cells(tmp_path):
    file = tmp_path / "matrix.yaml"
    imagebuild.Project.init(file)
    assert [each.cell.id for each in imagebuild.Project.load(str(file)).plan().images] == [
        "torch2.8.0-cuda12.8-py3.12"
    ]
    file.write_text("matrix: {framework: torch==2.8.0, cuda: 12.8, python: 3.7}")
    project = imagebuild.Project.load(file)
    assert (project.plan().images, len(project.plan().dropped)) == ((), 1)
    with pytest.raises(imagebuild.ImagebuildError, match="No cell"):
        project.lock()


def undocumented(node, inherited=False):
    """A method may leave its docstring to a base class or a Protocol."""
    for each in node.body:
        if isinstance(each, ast.FunctionDef | ast.ClassDef) and not each.name.startswith("_"):
            if not (ast.get_docstring(each) or each.name in inherited):
                yield each.name
            if isinstance(each, ast.ClassDef):
                yield from undocumented(each, inherited)


def test_every_public_function_and_class_has_a_docstring():
    trees = {path: ast.parse(path.read_text()) for path in SOURCES}
    classes = (n for tree in trees.values() for n in ast.walk(tree) if isinstance(n, ast.ClassDef))
    declared = {
        method.name
        for each in classes
        for method in each.body
        if isinstance(method, ast.FunctionDef) and ast.get_docstring(method)
    }
    missing = {
        str(path.relative_to(ROOT)): names
        for path, tree in trees.items()
        # It is copied into users' build contexts, and so it changes only when it must.
        if path.name != "conda_install.py" and (names := list(undocumented(tree, declared)))
    }
    assert missing == {}
