"""A matrix on a base that its lock describes: its cells, its lock and its recipe, offline."""

import json
from dataclasses import replace

import pytest
import yaml

from imagebuild.build.disk import disk_needed
from imagebuild.inventory.reasons import reasons_for
from imagebuild.lock.lockfile import describe_changes, format_lock, parse_lock
from imagebuild.matrix.own_bases import own_base_json
from imagebuild.matrix.plan import load_plan
from imagebuild.model.claims import from_labels, to_labels
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.locked import Inputs, Lock
from imagebuild.model.own_base import OwnBase
from imagebuild.model.service import Service
from imagebuild.model.sizes import GIB
from imagebuild.model.stack import Platform
from imagebuild.model.steps import InstallSystemPackages, RunCommand
from imagebuild.render.recipes import labels_of, make_recipe
from tests.support.recipes import wheel
from tests.unit.render.test_recipes import TORCH, dockerfile

CLAIMS = replace(
    TORCH.claims,
    addons=("openmpi",),
    tests=("test -e here",),
    packages=("shelf",),
    service=Service(command=("serve",), user="app", entrypoint=("start",)),
)
BASE = OwnBase(
    name="127.0.0.1:1/base:1",
    platform=Platform.AMD64,
    digest=f"sha256:{'a' * 64}",
    system="rockylinux:9",
    labels=to_labels(CLAIMS),
    packages={"shelf": "1.0", "torch": "2.8.0"},
    not_from_pypi=(),
    conda_packages={"python": TORCH.locked.stack.python},
    system_packages={"gcc-c++": "11", "git": "2.4", "openssl": "3.0"},
    size=4 * GIB,
)
LOCKED = replace(
    TORCH.locked, python=(), wheels=(wheel("lamp", 9),), system_libraries=(), own_base=BASE
)


@pytest.fixture
def cell_of(tmp_path):
    def cell_of(**settings):
        (tmp_path / "matrix.lock").write_text(json.dumps({"own_bases": [own_base_json(BASE)]}))
        (tmp_path / "matrix.yaml").write_text(yaml.safe_dump({"base": BASE.name, **settings}))
        [judgement] = load_plan(tmp_path / "matrix.yaml").images
        return judgement.cell

    return cell_of


@pytest.mark.parametrize(
    "settings", [{}, {"matrix": {"python": "3.12"}}, {"base": None, "include": {"base": BASE.name}}]
)
def test_the_base_gives_the_axes_that_are_left_out(cell_of, settings):
    cell = cell_of(**settings)
    assert (cell.id, cell.system_base, cell.start.user) == (TORCH.id, "rockylinux:9", "app")


def test_a_plain_base_gives_no_axes(cell_of):
    with pytest.raises(InputError, match="'cuda' is missing"):
        cell_of(base="debian:12-slim", matrix={"framework": "none", "python": "3.12"})


def test_allow_does_not_overrule_another_version_than_the_bases(cell_of):
    with pytest.raises(FailedError) as refused:
        cell_of(matrix={"cuda": "12.6"}, allow="package-conflict")
    assert f"CUDA 12.6, and the base {BASE.name} has 12.8" in refused.value.findings[0].message


def test_a_new_entry_point_drops_the_bases_command(cell_of):
    assert cell_of().start.command == ("serve",)
    assert cell_of(entrypoint="other").start.command == ()


def test_only_what_the_base_lacks_is_installed(cell_of, tmp_path):
    cell = cell_of(addons="openmpi", packages={"apt": ["git", "jq"], "pip": ["lamp"]})
    recipe = make_recipe(LOCKED, cell, tmp_path)
    installs = [step for step in recipe.steps if isinstance(step, InstallSystemPackages)]
    assert [(step.installer, step.names) for step in installs] == [("install-dnf.sh", ("jq",))]
    assert not any(isinstance(step, RunCommand) and step.is_users for step in recipe.steps)
    assert "LD_LIBRARY_PATH" not in dockerfile(recipe)
    assert b"torch==2.8.0" in recipe.context["pins/constraints.txt"].data
    assert disk_needed([recipe]) > 2 * BASE.size

    claims = from_labels({**BASE.labels, **labels_of(recipe.claims, cell)})
    assert claims == recipe.claims
    assert (claims.packages, claims.addons, claims.tests) == (("lamp", "shelf"), ("openmpi",), ())


def test_the_lock_keeps_the_base_and_says_how_it_has_changed():
    def lock_on(base):
        image = replace(LOCKED, own_base=base, base_digest=None)
        inputs = {image.id: Inputs(*["0" * 16] * 3)}
        return Lock({image.id: image}, {}, inputs, own_bases={base.key: base})

    before = lock_on(BASE)
    assert parse_lock(format_lock(before).encode()) == before
    after = lock_on(replace(BASE, system_packages={**BASE.system_packages, "openssl": "3.1"}))
    assert list(describe_changes(before, after)) == [f"{TORCH.id}: openssl (system) 3.0 -> 3.1"]


def test_why_names_the_base_for_what_it_holds():
    reasons = reasons_for("shelf", TORCH.cell, LOCKED, {})
    assert reasons == ["The base 127.0.0.1:1/base:1 has shelf 1.0."]
