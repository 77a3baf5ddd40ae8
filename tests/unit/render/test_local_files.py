"""Which of the user's files reach a build context, and how they are written."""

import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from imagebuild.model.cell import Content, FileCopy, ProjectCode, SourcePackage
from imagebuild.model.errors import InputError
from imagebuild.model.locked import LockedSource
from imagebuild.model.sizes import MIB
from imagebuild.render.folders import RenderedFolders
from imagebuild.render.local_files import LocalFiles
from imagebuild.render.stages import plan_layers
from tests.support.git import git, write_files
from tests.support.recipes import wheel
from tests.unit.render.test_recipes import TORCH, varied

TREE = dict.fromkeys(
    [".env", "a.py", "build", "data/x.bin", "data/keep/.env", "data/keep/y.py", "src/build/z.py"],
    "",
)
PATTERNS = [".env", "/.env", "build", "build/", "data/", "data/*", "*.py", "*", "**/keep", "src/**"]
PATTERNS += ["!*/", "!*.py", "!data/keep/", "!data/keep", "!data", "!.env", "!data/keep/*"]


def selected(folder, source="."):
    return set(LocalFiles(folder).select(source).files) - {".gitignore", ".dockerignore"}


def with_files(folder, *copies):
    return varied(folder, content=Content(files=tuple(FileCopy(*each) for each in copies)))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.lists(st.sampled_from(PATTERNS), max_size=4), st.sampled_from(["", "!.env", "keep"]))
def test_a_gitignore_leaves_out_what_git_does(tmp_path, top, nested):
    write_files(tmp_path, TREE | {".gitignore": "\n".join(top), "data/.gitignore": nested})
    git(tmp_path, "init", "--quiet")
    expected = set(git(tmp_path, "ls-files", "--others", "--exclude-standard").split())
    if expected:
        assert set(LocalFiles(tmp_path).select(".").files) == expected


def test_a_dockerignore_wins_and_starts_its_patterns_at_the_top(tmp_path):
    write_files(
        tmp_path, TREE | {".gitignore": "*.py", ".dockerignore": "./.env\ndata\n!data/keep\nbuild"}
    )
    assert selected(tmp_path) == {"a.py", "data/keep/.env", "data/keep/y.py", "src/build/z.py"}
    assert (
        LocalFiles(tmp_path).note_on(".")
        == "Left out, as .dockerignore says: .env, build, data/x.bin"
    )


@pytest.mark.parametrize("pattern", ["data", "data/", "/data/*"])
def test_what_the_matrix_names_is_copied_though_it_is_ignored(tmp_path, pattern):
    write_files(tmp_path, TREE | {".gitignore": f".env\n{pattern}"})
    assert selected(tmp_path, "data") == {"x.bin", "keep/y.py"}
    assert selected(tmp_path, ".env") == {""}


def test_an_ignored_folder_does_not_count_toward_the_limit(tmp_path):
    write_files(tmp_path, {"op/setup.py": "", "op/.gitignore": "out", "op/out/large": ""})
    (tmp_path / "op/out/large").open("wb").truncate(300 * MIB)
    source = LockedSource(SourcePackage("op", path="op", cuda=False), "1", None, ())
    recipe = varied(tmp_path, replace(TORCH.locked, sources=(source,)))
    assert "sources/op/setup.py" in recipe.context
    assert recipe.notes == ("Left out, as .gitignore says: op/out/",)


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


def test_two_matrices_may_not_share_an_images_folder(tmp_path):
    write_files(tmp_path, {"a.yaml": "", "b.yaml": ""})
    RenderedFolders(tmp_path / "a.yaml").write({"one": TORCH.context})
    with pytest.raises(InputError, match="both have an image one"):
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
