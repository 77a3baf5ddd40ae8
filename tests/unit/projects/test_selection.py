"""Which files of a folder go in an image."""

import cProfile
import os
import pstats
import shutil

import pytest

from imagebuild.model.errors import InputError
from imagebuild.projects.local_files import LocalFiles
from tests.support import trees
from tests.support.git import commit, git, write_files

IGNORE_FILES = {".gitignore", ".dockerignore"}


def chosen(folder, source="."):
    return trees.chosen(folder, source) - IGNORE_FILES


def empty(*names):
    return dict.fromkeys(names, "")


@pytest.fixture(params=["repository", "plain folder"])
def folder(request, tmp_path):
    if request.param == "repository":
        git(tmp_path, "init", "--quiet")
    return tmp_path


def test_generated_trees_lose_what_git_ignores_in_a_repository_and_outside_one(tmp_path):
    left_out = 0
    for rng in trees.seeds(40):
        files = trees.random_tree(rng)
        for home in ("", rng.choice(["src/", "data/", "src/data/"])):
            files[f"{home}.gitignore"] = trees.random_patterns(rng)
        folder = write_files(tmp_path / "tree", files)
        outside = trees.chosen(folder)
        git(folder, "init", "--quiet", "--template=")
        git(folder, "add", "--all")
        expected = set(git(folder, "ls-files", "-z").split("\0")) - {""}
        (folder / ".git/index").unlink(missing_ok=True)
        patterns = {name: text for name, text in files.items() if text}
        assert outside == expected, patterns
        assert trees.chosen(folder) == expected, patterns
        left_out += len(files) - len(expected)
        shutil.rmtree(folder)
    assert left_out > 100


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [
        ("*\n!src", {"src/a.py"}),
        ("data/*\n!data/.gitkeep", {"src/a.py", "secrets/key.pem", "data/.gitkeep"}),
    ],
)
def test_an_exception_in_a_dockerignore_lets_in_only_what_it_names(folder, patterns, kept):
    files = empty("src/a.py", "secrets/key.pem", "data/.gitkeep", "data/raw/x")
    assert chosen(write_files(folder, files | {".dockerignore": patterns})) == kept


def test_what_either_tool_ignores_stays_out(folder):
    files = empty(".env", "notes", "a.log", "a.py", "svc/b.log", "svc/c", "svc/d")
    ignoring = {".gitignore": ".env\nnotes", ".dockerignore": "**/*.log", "svc/.dockerignore": "c"}
    write_files(folder, files | ignoring)
    assert chosen(folder, "svc") == {"d"}
    assert chosen(folder) == {"a.py", "svc/.dockerignore", "svc/c", "svc/d"}
    assert LocalFiles(folder).notes_on(["."]) == (
        "Left out, as Git ignores them: .env, notes",
        "Left out, as .dockerignore says: a.log, svc/b.log",
    )


def test_the_clones_and_the_users_own_ignore_files_hold(tmp_path):
    folder = tmp_path / "clone"
    commit(folder, empty("a.py"))
    write_files(folder, empty("one", "two") | {".git/info/exclude": "one", "../mine": "two"})
    git(folder, "config", "core.excludesFile", str(tmp_path / "mine"))
    assert chosen(folder) == {"a.py"}


def test_a_list_of_what_to_keep_holds_in_a_named_folder(folder):
    write_files(folder, empty("svc/a.py", "svc/key") | {".gitignore": "*\n!*/\n!*.py"})
    assert chosen(folder, "svc") == {"a.py"}


def test_a_tracked_file_is_not_lost_to_a_gitignore(tmp_path):
    commit(tmp_path, empty("data/vocab.txt", "data/raw", "gone") | {".gitignore": "data/"})
    git(tmp_path, "add", "--force", "data/vocab.txt")
    (tmp_path / "gone").unlink()
    assert chosen(tmp_path) == {"data/vocab.txt"}
    assert chosen(tmp_path, "data") == {"vocab.txt"}


def test_submodules_nested_repositories_and_worktrees_answer_for_themselves(tmp_path):
    main, tool = tmp_path / "main", tmp_path / "tool"
    commit(tool, {"t.py": "", ".gitignore": "own"})
    commit(main, {"a.py": "", "copy/c.py": ""})
    git(main, "-c", "protocol.file.allow=always", "submodule", "--quiet", "add", tool, "sub")
    git(main, "clone", "--quiet", tool, "nested")
    write_files(main, empty("sub/own", "nested/own", "nested/new") | {"copy/.git": "gitdir: gone"})
    found = {name for name in chosen(main) if "/.git" not in name}
    assert found == {".gitmodules", "a.py", "copy/c.py", "sub/t.py", "nested/t.py", "nested/new"}
    assert chosen(main, "sub") == {"t.py"}
    git(main, "worktree", "add", "--quiet", tmp_path / "other")
    write_files(tmp_path, {"main/.git/info/exclude": "mine", "other/mine": ""})
    assert chosen(tmp_path / "other") == {"a.py", "copy/c.py"}


def test_a_hooks_variables_do_not_point_git_at_another_repository(tmp_path, monkeypatch):
    commit(tmp_path / "other", empty("key"))
    commit(tmp_path / "main", empty("a.py", "key") | {".gitignore": "key"})
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "other/.git"))
    assert chosen(tmp_path / "main") == {"a.py"}


def test_where_git_cannot_answer_nothing_is_guessed(tmp_path, monkeypatch):
    write_files(tmp_path, empty("plain/a.py"))
    commit(tmp_path / "clone", empty("a.py"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    with pytest.raises(InputError, match="dubious ownership") as caught:
        chosen(tmp_path / "clone")
    assert f"safe.directory {tmp_path}/clone" in caught.value.remedy
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="only Git can say"):
        chosen(tmp_path / "clone")
    assert chosen(tmp_path / "plain") == {"a.py"}


@pytest.mark.parametrize("name", sorted(IGNORE_FILES))
@pytest.mark.parametrize("pattern", ["data", "data/", "/data/*"])
def test_what_the_matrix_names_is_copied_though_it_is_ignored(folder, name, pattern):
    files = empty("a.log", "data/x.bin", "data/in/y.py", "data/in/b.log")
    write_files(folder, files | {name: f"**/*.log\n{pattern}"})
    assert chosen(folder, "data") == {"x.bin", "in/y.py"}
    assert chosen(folder, "a.log") == {""}


def test_a_named_folder_may_ignore_itself_but_the_matrixs_own_may_not(folder):
    write_files(folder, empty("weights/a.bin") | {"weights/.gitignore": "*"})
    assert chosen(folder, "weights") == {"a.bin"}
    assert chosen(folder / "weights") == set()


def test_a_matrix_in_an_ignored_folder_still_has_its_project(tmp_path):
    commit(tmp_path, {".gitignore": "scratch/\n*.log"})
    write_files(tmp_path, empty("scratch/try/a.py", "scratch/try/a.log"))
    assert chosen(tmp_path / "scratch/try") == {"a.py"}


@pytest.mark.parametrize("name", sorted(IGNORE_FILES))
def test_a_folder_whose_files_are_each_ignored_is_not_copied_whole(folder, name):
    write_files(folder, empty("conf/a", "conf/b") | {name: "conf/a\nconf/b"})
    with pytest.raises(InputError, match=r"Nothing of the folder conf .*: conf/"):
        LocalFiles(folder).select("conf")


@pytest.mark.parametrize("target", ["notes", "a.log", "id_rsa"])
def test_a_link_in_a_named_folder_does_not_bring_in_what_stays_out(folder, target):
    write_files(folder, empty(target, "conf/a") | {".gitignore": "notes", ".dockerignore": "*.log"})
    (folder / "conf/link").symlink_to(f"../{target}")
    with pytest.raises(InputError, match="ignored or holds credentials"):
        LocalFiles(folder).followed("conf")


TEXT = "one\n# Schlüssel\nzwölf\n"
SAVED = {
    "a BOM": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": f"\ufeff{TEXT}".encode("utf-16-be"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "a legacy comment": TEXT.encode().replace("ü".encode(), b"\xfc"),
}


@pytest.mark.parametrize("name", sorted(IGNORE_FILES))
@pytest.mark.parametrize("form", SAVED)
def test_an_ignore_file_means_the_same_however_it_is_saved(folder, name, form):
    (write_files(folder, empty("one", "zwölf", "a.py")) / name).write_bytes(SAVED[form])
    assert chosen(folder) == {"a.py"}


@pytest.mark.parametrize("name", [".git/info/exclude", "src/.gitignore"])
def test_utf_16_holds_in_gits_other_ignore_files_too(tmp_path, name):
    commit(tmp_path, empty("src/zwölf"))
    (write_files(tmp_path, empty("src/one")) / name).write_bytes(SAVED["UTF-16"])
    assert chosen(tmp_path, "src") == {"zwölf"}


@pytest.mark.parametrize("name", sorted(IGNORE_FILES))
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.encode("cp1252"), "ignore:3: this line has bytes that are not UTF-8"),
        (b"one\n" + "zwölf\r\n".encode("utf-16-le"), "UTF-16 with no BOM"),  # PowerShell's >>
    ],
)
def test_a_pattern_that_cannot_be_read_stops_the_build(folder, name, data, message):
    (write_files(folder, empty("zwölf", "a.py")) / name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        chosen(folder)


def test_the_work_is_linear_in_the_number_of_files(folder):
    def calls(count):
        names = [f"d{n % 5}/{n}.{end}" for n in range(count) for end in ("py", "log", "a.log")]
        write_files(folder, empty(*names) | {".gitignore": "*.log\n!*.a.log"})
        with cProfile.Profile() as profile:
            local = LocalFiles(folder)
            assert len(local.project(".")) == 2 * count + 1
            local.dockerignore(".", "dockerfiles/id/")
            local.notes_on(["."])
        return pstats.Stats(profile).total_calls

    assert calls(60) * 4.2 > calls(240)


def test_an_empty_folder_is_kept_unless_it_is_ignored(folder):
    ignoring = {".gitignore": "cache/\nlogs/*", ".dockerignore": "tmp"}
    write_files(folder, empty("src/a.py") | ignoring)
    for name in ("out/deep", "src/new", "cache/deep", "logs/old", "tmp/deep", ".venv"):
        (folder / name).mkdir(parents=True)
    assert LocalFiles(folder).empty_folders(".") == ("out/deep", "src/new")
