"""How the user's files are written to a build context."""

import os
import tracemalloc
from dataclasses import replace

import pytest

from imagebuild.model.cell import Content, FileCopy, ProjectCode, SourcePackage
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.locked import LockedSource
from imagebuild.model.sizes import MIB
from imagebuild.render.context import write_file
from imagebuild.render.folders import RenderedFolders, folder_contents
from imagebuild.render.stages import plan_layers
from tests.support.git import commit, git, write_files
from tests.support.recipes import wheel
from tests.unit.render.test_recipes import PLAN, TORCH, varied

TREE = dict.fromkeys(
    [".env", "a.py", "build", "data/x.bin", "data/keep/.env", "data/keep/y.py", "src/build/z.py"],
    "",
)


def with_files(folder, *copies):
    return varied(folder, content=Content(files=tuple(FileCopy(*each) for each in copies)))


def test_an_ignored_folder_does_not_count_toward_the_limit(tmp_path):
    write_files(tmp_path, {"op/setup.py": "", "op/.gitignore": "out", "op/out/large": ""})
    (tmp_path / "op/out/large").open("wb").truncate(300 * MIB)
    source = LockedSource(SourcePackage("op", path="op", cuda=False), "1", None, ())
    recipe = varied(tmp_path, replace(TORCH.locked, sources=(source,)))
    assert "sources/op/setup.py" in recipe.context
    assert recipe.notes == ("Left out, as Git ignores them: op/out/",)


def test_a_private_file_stays_private_and_a_large_one_is_held_once(tmp_path):
    (tmp_path / "key").open("wb").truncate(60 * MIB)
    (tmp_path / "key").chmod(0o600)
    tracemalloc.start()
    context = with_files(tmp_path, ("key", "/key")).context
    RenderedFolders(tmp_path / "matrix.yaml").write({"one": context, "two": context})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * MIB
    copy = (tmp_path / "dockerfiles/two/files/1").stat()
    assert (copy.st_mode & 0o777, copy.st_nlink) == (0o600, 2)


def test_a_folder_may_take_the_place_of_a_file_and_the_reverse(tmp_path):
    write_files(tmp_path, TREE)
    folders = RenderedFolders(tmp_path / "matrix.yaml")
    for source in ("a.py", "src", "a.py"):
        wanted = {"one": with_files(tmp_path, (source, "/x")).context}
        folders.write(wanted)
        assert folders.stale_paths(wanted) == []


def test_two_matrices_never_share_an_images_folder(tmp_path):
    write_files(tmp_path, {"a.yaml": "", "b.yaml": ""})
    RenderedFolders(tmp_path / "a.yaml").write({"one": TORCH.context})
    assert RenderedFolders(tmp_path / "a.yaml").name_for("one") == "one"
    assert RenderedFolders(tmp_path / "b.yaml").name_for("one") == "one@b"
    with pytest.raises(InputError, match=r"a\.yaml has just been rendered"):
        RenderedFolders(tmp_path / "b.yaml").write({"one": TORCH.context})


def test_an_edit_of_the_project_changes_the_hash_and_no_rendered_file(tmp_path):
    before = varied(write_files(tmp_path, TREE), project=ProjectCode("."))
    after = varied(
        write_files(tmp_path, {"a.py": "edited", "new.py": ""}), project=ProjectCode(".")
    )
    assert before.hash != after.hash
    assert before.context == after.context
    assert before.system_hash == TORCH.system_hash


def test_no_layer_has_more_wheels_than_a_process_may_open():
    wheels = tuple(wheel(f"p{number}", size=1) for number in range(1100))
    layers = plan_layers(replace(TORCH.locked, wheels=wheels, python=()))
    assert sum(len(layer.files) for layer in layers) == 1100
    assert max(len(layer.files) for layer in layers) <= 250
    assert len({layer.name for layer in layers}) == len(layers)


def rendered(folder, *copies):
    """Write `dockerfiles/`, and return a function that lists what is stale in it."""
    plan = replace(PLAN, file=folder / "matrix.yaml")
    folders = RenderedFolders(plan.file)
    wanted = folder_contents(plan, [with_files(folder, *copies)])
    folders.write(wanted)
    return lambda: folders.stale_paths(wanted)


def staged_with(folder, text):
    git(folder, "add", "--all")
    names = git(folder, "ls-files", "-z").strip("\0").split("\0")
    return [name for name in names if text in (folder / name).read_text()]


@pytest.mark.parametrize("ignored_by", [".gitignore", ".git/info/exclude"])
@pytest.mark.parametrize("source", [".env", "link", "private", "private/key", "clone"])
def test_an_ignored_file_is_never_copied_to_where_git_would_commit_it(tmp_path, ignored_by, source):
    commit(tmp_path, {"open.txt": "public"})
    files = {".env": "hush", "private/key": "hush", "private/.gitignore": "!key"}
    write_files(tmp_path, files | {ignored_by: "/.env\n/private/\n/clone\n/link"})
    commit(tmp_path / "clone", {"code.py": "hush"})
    (tmp_path / "link").symlink_to(".env")
    stale = rendered(tmp_path, (source, "/x"), ("open.txt", "/y"))
    home = f"dockerfiles/{TORCH.id}"
    assert list((tmp_path / home).glob("files/1*"))
    assert staged_with(tmp_path, "hush") == []
    assert f"{home}/files/2" in staged_with(tmp_path, "public")
    git(tmp_path, "clean", "-fdXq", "dockerfiles")  # as in a new clone
    assert stale() == []


def test_a_copy_that_git_tracks_is_not_replaced_by_an_ignored_file(tmp_path):
    write_files(tmp_path, {".gitignore": ".env", ".env": "hush", "open.txt": "public"})
    rendered(tmp_path, ("open.txt", "/y"))
    commit(tmp_path, {})
    with pytest.raises(InputError, match="Git tracks") as caught:
        rendered(tmp_path, (".env", "/x"), ("open.txt", "/y"))
    assert staged_with(tmp_path, "hush") == []
    git(tmp_path, *caught.value.remedy.splitlines()[0].split()[2:])
    rendered(tmp_path, (".env", "/x"), ("open.txt", "/y"))
    assert staged_with(tmp_path, "hush") == []
    rendered(tmp_path, ("open.txt", "/y"))
    assert staged_with(tmp_path, "hush") == []
    assert len(staged_with(tmp_path, "public")) == 2


def retarget(path):
    path.unlink()
    path.symlink_to("other")


def edit_in_place(path):
    before = path.stat()
    path.write_text("two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("a.py", edit_in_place),
        ("a.py", lambda path: path.write_text("one more")),
        ("a.py", lambda path: path.write_text("")),
        ("a.py", os.unlink),
        ("a.py", retarget),
        ("link", retarget),
        ("link", os.unlink),
    ],
)
def test_a_file_that_changed_since_it_was_hashed_is_not_copied(tmp_path, name, change):
    write_files(tmp_path, {"a.py": "one", "other": "two"})
    (tmp_path / "link").symlink_to("a.py")
    file = varied(tmp_path, project=ProjectCode(".")).project[name]
    write_file(tmp_path / "before", file)
    assert (tmp_path / "before").read_text() == "one"
    change(tmp_path / name)
    with pytest.raises(FailedError, match=f"{name} changed during the build"):
        write_file(tmp_path / "after", file)
    assert not os.path.lexists(tmp_path / "after")


def test_another_clone_finds_the_ignore_file_of_a_plain_build_current(tmp_path):
    commit(tmp_path, {"a.py": ""})
    write_files(tmp_path, {".git/info/exclude": "mine", "mine": "", ".cache/.gitignore": "*"})
    before = varied(tmp_path, project=ProjectCode(".")).context
    assert {"mine", ".cache/**"} < set(before["Dockerfile.dockerignore"].data.decode().split())
    RenderedFolders(tmp_path / "matrix.yaml").write({TORCH.id: before})
    git(tmp_path, "clean", "-fdXq")
    assert varied(tmp_path, project=ProjectCode(".")).context == before
    write_files(tmp_path, {".git/info/exclude": "", "mine": ""})
    after = varied(tmp_path, project=ProjectCode(".")).context
    assert "mine" not in after["Dockerfile.dockerignore"].data.decode().split()
