"""A lock of format 1 stays current for every kind of project, unless that was misread."""

from dataclasses import replace

import pytest

from imagebuild.lock.staleness import stale_cells
from imagebuild.matrix.plan import load_plan
from imagebuild.model.locked import Lock, LockedFile, LockedImage
from imagebuild.model.stack import Stack
from imagebuild.resolve.checksums import inputs_of
from tests.support.git import pyproject, write_files
from tests.support.workspace import Workspace

CORP = "https://corp.example.com/simple"
OURS, THEIRS = "a" * 64, "b" * 64
WHEEL = "acme-1.0-py3-none-any.whl"
UV_INDEX = f"[[tool.uv.index]]\nname = 'corp'\nurl = '{CORP}'\n"
POETRY_SOURCE = f"[[tool.poetry.source]]\nname = 'corp'\nurl = '{CORP}'\n"
UV_LOCK = f"""
version = 1
requires-python = '>=3.11'
[[package]]
name = 'acme'
version = '1.0'
source.registry = '{CORP}'
resolution-markers = ["python_full_version >= '3.12'", "sys_platform == 'win32'"]
wheels = [{{url = '{CORP}/{WHEEL}', hash = 'sha256:{OURS}'}}]
[[package]]
name = 'app'
version = '1.0'
source.editable = '.'
dependencies = [{{name = 'acme'}}]
"""
POETRY_LOCK = f"""
[[package]]
name = 'acme'
version = '1.0'
groups = ['main', 'dev']
markers.dev = 'sys_platform == "win32"'
files = [{{file = '{WHEEL}', hash = 'sha256:{OURS}'}}]
source = {{type = 'legacy', url = '{CORP}', reference = 'corp'}}
"""
PYLOCK = f"""
lock-version = '1.0'
created-by = 'hand'
[[packages]]
name = 'acme'
version = '1.0'
marker = "os_name == 'posix' or 'gpu' in extras"
index = '{CORP}'
wheels = [{{url = '{CORP}/{WHEEL}', hashes.sha256 = '{OURS}'}}]
"""
POETRY_1 = """
[tool.poetry.dependencies]
python = '^3.10'
acme = {version = '^1.0', source = 'corp'}
a = [{version = '~0.3.1', python = '^3.8', platform = 'darwin'}, {version = '2.*', python = '<3'}]
b = {version = '~=1.2', extras = ['x'], markers = "os_name == 'nt'", python = '>=3.9,<3.13'}
c = {git = 'https://example.com/c.git', tag = 'v1', python = '^4.1'}
"""
POETRY_2 = "[tool.poetry.dependencies]\nacme = {source = 'corp', platform = 'linux'}\n"
EXPLICIT = "priority = 'explicit'"
PROJECTS = {
    "uv.lock": {"uv.lock": UV_LOCK, "pyproject.toml": pyproject("app", "acme", more=UV_INDEX)},
    "pylock.toml": {"pylock.toml": PYLOCK},
    "Poetry 1": {"poetry.lock": POETRY_LOCK, "pyproject.toml": POETRY_1 + POETRY_SOURCE},
    "Poetry 2": {
        "pyproject.toml": pyproject("app", "acme~=1.0", more=POETRY_2 + POETRY_SOURCE + EXPLICIT)
    },
    "Poetry's or": {"pyproject.toml": "[tool.poetry.dependencies]\nacme = '~1.0 || ~3.0'"},
    "uv's index": {"pyproject.toml": pyproject("app", "acme", more=UV_INDEX)},
}
# The `packages` checksums that commit 360230c wrote for those projects.
RELEASED = {
    "uv.lock": "b1bb448f397756aa",
    "pylock.toml": "991a6ac4cc1d9c84",
    "Poetry 1": "3f555895761775fa",
    "Poetry 2": "7a5010687c7d97be",
    "Poetry's or": "ab292efd3f2c4f37",
    "uv's index": "75e5ff9f17e4fceb",
}


def plan_of(folder, case, **packages):
    write_files(folder, PROJECTS[case])
    packages["requirements"] = next(iter(PROJECTS[case]))
    Workspace(folder).write({"framework": "none"}, packages=packages)
    return load_plan(folder / "matrix.yaml")


def why_stale(plan, case, version="1.0", sha256=OURS, source="index-corp", *others):
    (judgement,) = plan.images
    id_, wanted = judgement.cell.id, inputs_of(judgement, plan.folder)
    filename = WHEEL.replace("1.0", version)
    wheels = (LockedFile("acme", version, filename, sha256, 1, source), *others)
    stack = Stack("none", "", "12.8", "12.8.1", "9.10", None, "3.12.1")
    image = LockedImage(id_, stack, None, (), wheels, ())
    lock = Lock({id_: image}, inputs={id_: replace(wanted, packages=RELEASED[case], format=1)})
    reasons = stale_cells(lock, plan, {id_: wanted})[id_].split("; ")
    return [each for each in reasons if not each.startswith("lacks nvidia-")]


@pytest.mark.parametrize("case", PROJECTS)
def test_a_sound_lock_stays_current_until_the_matrix_is_edited(tmp_path, case):
    assert why_stale(plan_of(tmp_path, case), case) == []
    edited = plan_of(tmp_path, case, pip=["six"])
    assert why_stale(edited, case) == ["has other inputs for its packages"]


@pytest.mark.parametrize(
    ("case", "image", "reason"),
    [
        ("uv.lock", ("1.0", THEIRS, "pypi"), "has another file of acme"),
        ("pylock.toml", ("9.0", THEIRS, "pypi"), "takes acme from PyPI"),
        ("Poetry 1", ("1.5", THEIRS), "has acme 1.5, and its project's lock has 1.0"),
        ("Poetry 2", ("1.0", THEIRS, "pypi"), "takes acme from PyPI, and not from the index corp"),
        ("Poetry's or", ("2.0",), "has acme 2.0, which its project does not allow"),
        ("Poetry's or", ("9.0",), "has acme 9.0, which its project does not allow"),
        (
            "uv's index",
            ("1.0", OURS, "index-corp", LockedFile("inner", "1", "inner.whl", THEIRS, 1)),
            "takes packages from PyPI that the index corp was never asked for",
        ),
    ],
)
def test_what_was_misread_makes_it_stale(tmp_path, case, image, reason):
    (found,) = why_stale(plan_of(tmp_path, case), case, *image)
    assert found.startswith(reason)


def test_an_edit_of_the_projects_lock_makes_it_stale(tmp_path):
    plan_of(tmp_path, "uv.lock")
    write_files(tmp_path, {"uv.lock": UV_LOCK.replace("'1.0'", "'1.1'").replace("-1.0", "-1.1")})
    assert why_stale(load_plan(tmp_path / "matrix.yaml"), "uv.lock") != []
