import os
import shutil

import pytest

from imagebuild.util.files import cache_folder
from imagebuild.util.intact import keep_intact
from imagebuild.util.programs import fetched_program
from tests.support.hosts import write_program

DAMAGE = {
    "truncated": lambda path: os.truncate(path, 2),
    "changed": lambda path: path.write_text("DRIVER"),
    "removed": lambda path: path.unlink(),
    "its list is truncated": lambda path: os.truncate(path.parents[2] / ".tool.files", 9),
}


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Returns the file of a tool, and how often the tool has been made."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    file, made = tmp_path / "tool/lib/driver.so", []

    def make():
        file.parent.mkdir(parents=True)
        made.append(file.write_text("driver"))
        os.utime(file, (0, 0))

    def get():
        assert keep_intact(tmp_path / "tool", make) == tmp_path / "tool"
        return file, len(made)

    return get


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_folder_is_made_again_once(tool, damage):
    file, _ = tool()
    damage(file)

    assert tool() == tool() == (file, 2)
    assert file.read_text() == "driver"


def test_a_restored_or_hand_made_folder_is_taken_as_it_is(tool, tmp_path):
    file, _ = tool()
    file.touch()  # as a CI job's cache may come back
    assert tool() == (file, 1)

    (tmp_path / ".tool.files").unlink()
    assert tool() == (file, 1)
    shutil.rmtree(tmp_path / "tool")
    assert tool() == (file, 2)


def test_a_damaged_program_counts_as_not_fetched(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    prefix = cache_folder("tools") / "apptainer"
    keep_intact(prefix, lambda: write_program(prefix / "bin", "apptainer", "#!/bin/sh\n"))

    os.truncate(fetched_program("apptainer", "apptainer"), 2)

    assert fetched_program("apptainer", "apptainer") is None
