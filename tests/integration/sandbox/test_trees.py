"""Unpacking layers, also hostile ones, and keeping the trees sound."""

import os
import stat
import subprocess
import tarfile
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from imagebuild.engine.bubblewrap import trees as trees_module
from imagebuild.engine.bubblewrap.namespaces import is_real_root
from imagebuild.engine.bubblewrap.overlay import Overlay
from imagebuild.engine.bubblewrap.owners import recorded_owner
from imagebuild.engine.bubblewrap.trees import Trees, kept_trees, remove_tree, trees_folder
from imagebuild.engine.sandbox import NotStartedError
from imagebuild.model.errors import FailedError
from imagebuild.model.sizes import MIB
from imagebuild.oci import tars
from imagebuild.util.tasks import run_all
from tests.support.sandboxes import entry, folder, hard_link, symlink, tar_of

LONG = "/".join(["naïve-" + "n" * 40] * 4)
VARIED = (
    folder("./", 0o751),
    folder("closed", 0o500, owner=(5, 6)),
    entry("closed/setuid", "run", mode=0o4755, owner=(3_000_000, 7)),
    hard_link("closed/again", "closed/setuid"),
    entry("empty"),
    entry(LONG, os.urandom(1500)),
    symlink("far", f"../{LONG}"),
    entry("pipe", kind=tarfile.FIFOTYPE),
)


@pytest.fixture
def trees(store):
    trees = Trees(store, is_real_root())
    yield trees
    trees.release()


@pytest.fixture
def unpackings(monkeypatch):
    made, real = [], trees_module.Unpacker
    monkeypatch.setattr(trees_module, "Unpacker", lambda *each: made.append(each) or real(*each))
    return made


def listing(root):
    form = [
        "(",
        "-type",
        "d",
        "-printf",
        "%P d\\n",
        "-o",
        "-printf",
        "%P %y %m %n %s %l %T@\\n",
        ")",
    ]
    return sorted(subprocess.check_output(["find", root, *form], text=True).splitlines())


def owner_of(path):
    if is_real_root():
        return path.stat().st_uid, path.stat().st_gid
    return recorded_owner(str(path), follow=False)


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize("chunk", [1, 511, 700, MIB])
def test_an_intake_unpacks_what_gnu_tar_does(store, trees, tmp_path, unpackings, form, chunk):
    tar = tar_of(*VARIED, form=form)
    layer = store.keep_tar([tar])
    with trees.intake() as intake:
        for start in range(0, len(tar), chunk):
            intake.write(tar[start : start + chunk])
        intake.finish(layer)
    expected = tmp_path / "cache/expected"
    expected.mkdir()
    subprocess.run(["tar", "-xp", "-C", expected], input=tar, check=True)
    root = trees.root_of(layer.diff_id)
    assert listing(root) == listing(expected)
    assert (root / LONG).read_bytes() == (expected / LONG).read_bytes()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (root, root / "closed")] == [0o751, 0o500]
    assert [owner_of(root / "closed"), owner_of(root / "closed/again")] == [(5, 6), (3_000_000, 7)]
    assert len(unpackings) == 1
    assert stat.S_IMODE(trees_folder(store).stat().st_mode) == 0o700


def test_a_ustar_name_has_its_prefix(store, trees):
    name = "a" * 90 + "/" + "b" * 90
    layer = store.keep_tar([tar_of(entry(name, "here"), form=tarfile.USTAR_FORMAT)])
    assert (trees.root_of(layer.diff_id) / name).read_text() == "here"


def test_an_unfinished_intake_leaves_nothing(store, trees):
    with trees.intake() as intake:
        intake.write(tar_of(folder("closed", 0), entry("closed/file", bytes(9000)))[:3000])
    assert not list(trees_folder(store).iterdir())


def test_memory_does_not_grow_with_a_file(trees):
    chunk = bytes(MIB)
    tracemalloc.start()
    with trees.intake() as intake:
        intake.write(tars.file_header("large", 32 * MIB))
        for _ in range(32):
            intake.write(chunk)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < MIB


def test_links_lead_inside_the_tree(store, trees, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    tar = tar_of(
        symlink("absolute", outside),
        entry("absolute/one", "1"),
        symlink("relative", "../../../.."),
        entry("relative/two", "2"),
        symlink("replaced", outside / "three"),
        entry("replaced", "3"),
        entry("/rooted", "4"),
        entry("null", kind=tarfile.CHRTYPE),
    )
    root = trees.root_of(store.keep_tar([tar]).diff_id)
    places = [f"{outside}/one"[1:], "two", "replaced", "rooted"]
    assert [(root / place).read_text() for place in places] == ["1", "2", "3", "4"]
    assert not list(outside.iterdir())
    assert not (root / "null").exists()


@pytest.mark.parametrize(
    ("tar", "reason"),
    [
        (tar_of(entry("../out")), "outside the image"),
        (tar_of(hard_link("link", "../../stamp")), "outside the image"),
        (tar_of(symlink("to", "/etc"), hard_link("link", "to/passwd")), "no file of this layer"),
        (tar_of(entry("file"), entry("file/inside")), "no folder"),
        (tar_of(symlink("loop", "loop"), entry("loop/file")), "symbolic links"),
        (tar_of(symlink(".", "/")), "root is no folder"),
        (tar_of(entry("a/.wh...")), "whiteout of no file"),
        (tar_of(entry("file", bytes(2000)))[:1000], "ends in the middle"),
        (tar_of(entry("file", pax={"comment": "x" * 2 * MIB})), "larger than a MiB"),
        (b"not a tar. " * 100, "not a tar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_layer_is_refused_and_leaves_nothing(store, trees, tar, reason):
    with pytest.raises(FailedError, match=reason):
        trees.root_of(store.keep_tar([tar]).diff_id)
    assert not list(trees_folder(store).iterdir())


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_no_layer_changes_anything_outside(store, trees, tmp_path, data):
    outside = tmp_path / "outside"
    if not outside.exists():
        (outside / "b").mkdir(parents=True)
        (outside / "a").write_text("mine")

    def state():
        return {path: path.lstat().st_ctime_ns for path in [outside, *outside.rglob("*")]}

    names = st.sampled_from(["a", "b", "a/a", "a/b", "a/b/a", "b/a", "a/.wh.a", "a/.wh..wh..opq"])
    targets = st.sampled_from([outside, outside / "a", "../" * 20 + str(outside), "a", "a/a", "b"])
    entries = st.one_of(
        st.builds(entry, names),
        st.builds(folder, names),
        st.builds(symlink, names, targets),
        st.builds(hard_link, names, targets),
    )
    before = state()
    tar = tar_of(symlink("a", outside), *data.draw(st.lists(entries, min_size=1, max_size=6)))
    with suppress(FailedError):
        trees.root_of(store.keep_tar([tar]).diff_id)
    assert state() == before


def rewrite_in_secret(root):
    before = (root / "file").stat()
    while (root / "file").stat().st_ctime_ns == before.st_ctime_ns:
        (root / "file").write_text("EDIT")
        os.utime(root / "file", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "damage",
    [
        rewrite_in_secret,
        lambda root: (root / "file").unlink(),
        lambda root: (root / "more").touch(),
        lambda root: (root.parent / "stamp").write_text("{"),
        lambda root: root.rename(root.parent / "gone"),
    ],
)
def test_a_damaged_tree_is_unpacked_again(store, trees, damage):
    diff_id = store.keep_tar([tar_of(entry("file", "good"))]).diff_id
    damage(trees.root_of(diff_id))
    trees.release()
    assert [file.read_text() for file in trees.root_of(diff_id).iterdir()] == ["good"]


def test_runs_at_once_unpack_a_layer_once(store, unpackings):
    diff_id = store.keep_tar([tar_of(*VARIED)]).diff_id
    runs = [Trees(store, is_real_root()) for _ in range(4)]
    assert len(set(run_all(lambda run: run.root_of(diff_id), runs, 4))) == 1
    assert len(unpackings) == 1
    for run in runs:
        run.release()


def test_a_tree_tells_its_size_and_use_and_goes_only_when_unused(store, trees):
    diff_id = store.keep_tar([tar_of(entry("file", bytes(MIB)), folder("shut", 0))]).diff_id
    os.utime(trees.root_of(diff_id).parent / "stamp", (1, 1))
    trees.release()
    root = trees.root_of(diff_id)
    [kept] = kept_trees(store)
    assert (kept.diff_id, kept.size // MIB) == (diff_id, 1)
    assert kept.last_used > 1
    assert not remove_tree(store, diff_id)
    assert root.exists()
    trees.release()
    assert remove_tree(store, diff_id)
    assert not list(trees_folder(store).iterdir())


def test_a_lost_layer_is_named(trees):
    with pytest.raises(NotStartedError, match="lost the image's layer sha256:00"):
        trees.root_of("sha256:" + "0" * 64)


def test_a_file_of_the_host_is_never_read_for_one_of_the_image(store, trees):
    root = trees.root_of(store.keep_tar([tar_of(symlink("etc", "/../usr"))]).diff_id)
    overlay = Overlay([root])
    assert overlay.resolve("/etc/bin") == "/usr/bin"
    assert overlay.find("/etc/bin") is None
