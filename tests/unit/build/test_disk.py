from dataclasses import replace
from pathlib import Path

from imagebuild.build.disk import Storage, disk_needed
from imagebuild.lock.locking import current_lock
from imagebuild.matrix.plan import load_plan
from imagebuild.model.recipe import CopiedFile
from imagebuild.model.sizes import GIB
from imagebuild.render.recipes import recipes_for
from tests.support.cli import ROOT
from tests.support.recipes import made_up_recipe
from tests.support.workspace import TORCH_ID


def test_pytorch_takes_about_twelve_gigabytes_with_no_engine():
    plan = load_plan(ROOT / "matrix.yaml")
    recipes = recipes_for(plan, current_lock(plan), TORCH_ID)
    assert 11.5e9 < disk_needed(recipes, storage=Storage.TREES) < 13e9


def test_the_store_shares_a_layer_whatever_lies_below_it():
    first = made_up_recipe()
    second = replace(first, system_hash="on another base")
    assert disk_needed([second], [first], Storage.TREES) < GIB
    assert disk_needed([second], [first], Storage.ENGINE) > 4 * GIB


def test_a_large_file_of_the_project_counts_once_for_each_copy():
    plain = made_up_recipe()
    weights = CopiedFile(Path("weights.bin"), 0o644, "0" * 64, size=5 * GIB)
    large = replace(plain, project={"weights.bin": weights})
    for storage, copies in ((Storage.ENGINE, 2), (Storage.CONTAINERD, 3)):
        more = disk_needed([large], storage=storage) - disk_needed([plain], storage=storage)
        assert more == copies * 5 * GIB
