import json

import pytest

from imagebuild.model.errors import InputError
from imagebuild.model.recipe import ContextFile
from imagebuild.render.folders import RenderedFolders

FILES = {"Dockerfile": ContextFile(b"FROM a\n"), "bin/run.sh": ContextFile(b"#!", executable=True)}


@pytest.fixture
def folders(tmp_path):
    folders = RenderedFolders(tmp_path / "matrix.yaml")
    folders.write({"one": FILES, "two": FILES})
    return folders


def test_written_files_are_not_stale(folders):
    assert folders.stale_paths({"one": FILES, "two": FILES}) == []
    assert (folders.root / "one/bin/run.sh").stat().st_mode & 0o111


def test_an_edit_a_lost_mode_and_a_dropped_image_are_stale(folders):
    (folders.root / "one/Dockerfile").write_text("FROM b\n")
    (folders.root / "one/bin/run.sh").chmod(0o644)
    stale = {str(path.relative_to(folders.root)) for path in folders.stale_paths({"one": FILES})}
    assert stale == {"one/Dockerfile", "one/bin/run.sh", "two/Dockerfile", "two/bin/run.sh"}


def test_a_dropped_images_folder_goes(folders):
    folders.write({"one": FILES})
    assert [path.name for path in folders.root.iterdir()] == ["one"]


def test_the_users_files_stay(folders):
    (folders.root / "two/notes.txt").write_text("mine")
    (folders.root / "mine").mkdir()
    (folders.root / "mine/Dockerfile").write_text("mine")
    folders.write({"one": FILES})
    assert [path.name for path in (folders.root / "two").iterdir()] == ["notes.txt"]
    assert (folders.root / "mine/Dockerfile").read_text() == "mine"


def test_a_users_file_is_not_overwritten(folders):
    (folders.root / "one/compose.yaml").write_text("mine")
    with pytest.raises(InputError, match="did not write it"):
        folders.write({"one": FILES | {"compose.yaml": ContextFile(b"ours")}})
    assert (folders.root / "one/compose.yaml").read_text() == "mine"


def test_another_matrix_in_the_same_folder_keeps_its_images(folders, tmp_path):
    RenderedFolders(tmp_path / "other.yaml").write({"three": FILES})
    assert sorted(path.name for path in folders.root.iterdir()) == ["one", "three", "two"]


def test_a_listing_cannot_reach_outside_its_folder(folders, tmp_path):
    (tmp_path / "precious").write_text("mine")
    listing = {"format": 1, "matrix": "matrix.yaml", "files": ["../../precious"]}
    (folders.root / "two/.rendered.json").write_text(json.dumps(listing))
    folders.write({"one": FILES})
    assert (tmp_path / "precious").read_text() == "mine"


def test_a_truncated_listing_is_stale_and_is_made_again(folders):
    listing = folders.root / "one/.rendered.json"
    whole = listing.read_text()
    listing.write_text(whole[:30])
    changed = {"one": FILES | {"Dockerfile": ContextFile(b"FROM b\n")}, "two": FILES}
    assert listing in folders.stale_paths(changed)
    folders.write(changed)
    assert (listing.read_text(), folders.stale_paths(changed)) == (whole, [])
