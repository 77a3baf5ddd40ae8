import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import imagebuild
from imagebuild.backends import Backend
from imagebuild.build.cleaning import free_image, remove_images
from imagebuild.build.order import stack_order
from imagebuild.build.stack import layer_key
from imagebuild.engine import ledger
from imagebuild.engine.bubblewrap.sandbox import Bubblewrap
from imagebuild.fetch.downloads import cached_path
from imagebuild.model.stack import Platform
from imagebuild.publish.freshness import base_record
from imagebuild.util.files import cache_folder
from tests.support.recipes import made_up_recipe, wheel
from tests.support.stored import as_if_built, image_of, new_layer, stored, unpack, unpacked
from tests.support.users import ordinary_user
from tests.support.workspace import TORCH_ID, Workspace

OLDER_ID = TORCH_ID.replace("3.12", "3.11")


@pytest.fixture(autouse=True)
def _own_cache_and_no_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    monkeypatch.setenv("IMAGEBUILD_SETTINGS", os.devnull)


def spliced(name):
    file = wheel(name)
    cached_path(file.sha256, file.filename).touch()
    unpack(layer := new_layer())
    layer = replace(layer, wheels=(file,))
    stored().store.save_layer(layer)
    return layer


def downloads():
    return {path.name.split("-")[0] for path in cache_folder("downloads").glob("*/*")}


def tags():
    return {tag for each in stored().listed() if stored().find(each.id) for tag in each.tags}


@pytest.fixture
def machine(tmp_path):
    """Two images of one matrix, one of another, one that was pulled, and the base of them all."""
    matrices = {}
    for name in ("ours", "theirs"):
        (tmp_path / name).mkdir()
        Workspace(tmp_path / name, repository=name).write({"python": ["3.11", "3.12"]})
        matrices[name] = tmp_path / name / "matrix.yaml"
    base, shared, pulled = new_layer(), spliced("shared"), new_layer()
    stored().store.save_image(image_of(base), base_record("debian", Platform.AMD64))
    stored().write(image_of(pulled), ["example.test/pulled:1"])
    own = {}
    for name, id_ in (("ours", TORCH_ID), ("ours", OLDER_ID), ("theirs", TORCH_ID)):
        layer = own[f"{name}:{id_}"] = spliced(name + id_[-2:])
        as_if_built(image_of(base, shared, layer, image_id=id_), f"{name}:{id_}", matrices[name])
    unpack(base, pulled)
    return SimpleNamespace(file=matrices["ours"], base=base, shared=shared, own=own)


@pytest.mark.parametrize("engine", ["none", None])
def test_a_pattern_removes_those_images_and_the_trees_that_only_they_have(machine, engine):
    reference = f"ours:{OLDER_ID}"
    before = tags(), unpacked(), downloads()
    assert imagebuild.clean("*3.11", file=machine.file, engine=engine, dry_run=True) == [reference]
    assert (tags(), unpacked(), downloads()) == before

    assert imagebuild.clean("*3.11", file=machine.file, engine=engine) == [reference]

    assert before[0] - tags() == {reference}
    assert before[1] - unpacked() == {machine.own[reference].diff_id}
    assert downloads() == before[2]


@pytest.mark.parametrize("engine", ["none", None])
def test_a_plain_clean_leaves_the_base_and_another_matrixs_image_whole(machine, engine):
    imagebuild.clean(file=machine.file, engine=engine)

    theirs = f"theirs:{TORCH_ID}"
    assert tags() == {theirs}
    assert downloads() == {"shared", "theirs12"}
    kept = (machine.base, machine.shared, machine.own[theirs])
    assert unpacked() == {layer.diff_id for layer in kept}
    store = stored().store
    assert store.find_image(base_record("debian", Platform.AMD64))
    assert not store.holds(machine.own[f"ours:{TORCH_ID}"].own_file)


def test_all_leaves_nothing(machine):
    imagebuild.clean(file=machine.file, everything=True, engine="none")
    assert not [path for path in cache_folder("layers").rglob("*") if path.is_file()]
    assert downloads() == set()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_an_ordinary_user_removes_folders_that_it_cannot_read(monkeypatch):
    with ordinary_user() as user:
        monkeypatch.setenv("XDG_CACHE_HOME", str(user.home / ".cache"))
        unpack(new_layer())
        user.give(user.home)
        done = user.imagebuild("clean", "--engine", "none")
        assert done.returncode == 0, done.stderr
        assert unpacked() == set()


def test_cleaning_an_engine_does_not_disown_the_stores_images(machine):
    engine = SimpleNamespace(prune_build_cache=lambda: None, ids_labelled=lambda _: [])
    before = ledger.recorded()
    ledger.record("sha256:" + "0" * 64)
    remove_images(engine, [], {image.id for image in stored().listed()})
    assert ledger.recorded() == before


def test_free_drops_the_trees_that_nothing_needs_although_the_sandbox_holds_them():
    done, waiting = made_up_recipe(), made_up_recipe(python="3.11")
    shared = new_layer(layer_key(stack_order(waiting.layers).layers[0], "3.11"))
    base, own, compiler, mounted, of_another = (new_layer() for _ in range(5))
    store = stored().store
    store.save_image(image_of(base), base_record("debian", Platform.AMD64))
    as_if_built(image_of(base, shared, own, of_another), "ours:done")
    as_if_built(image_of(of_another), "theirs:1")
    with Bubblewrap(Path("bwrap"), store) as sandbox:
        sandbox.load(image_of(base, shared, own, compiler, mounted, of_another))
        backend = Backend(store, stored(), None, lambda: sandbox)

        with sandbox.trees.mounting([mounted.diff_id]):  # as another image's step does
            free_image(backend, "ours:done", done, [waiting])

        assert tags() == {"theirs:1"}
        assert unpacked() == {each.diff_id for each in (base, shared, mounted, of_another)}
        assert (sandbox.trees.root_of(own.diff_id) / "closed").exists()
