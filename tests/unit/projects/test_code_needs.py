"""Which imports of pkg_resources count as a need of setuptools."""

import subprocess

import pytest

from imagebuild.projects.code_needs import (
    programs_for_folder,
    setuptools_for,
    setuptools_for_folder,
)
from tests.support.git import write_files

IMPORT = "import pkg_resources\n"


@pytest.mark.parametrize(
    ("code", "requirement"),
    [
        ("import os, pkg_resources as pkg", "setuptools<82"),
        ("\ufefffrom pkg_resources import get_distribution\r\n", "setuptools<82"),
        ('__import__("pkg_resources").declare_namespace(__name__)', "setuptools<82"),
        (IMPORT + "from pkg_resources import packaging", "setuptools<70"),
        ("try:\n  import a\nexcept ImportError:\n  import pkg_resources", ""),
        ("if old:\n  import pkg_resources", ""),
        ("def version():\n  import pkg_resources", ""),
        ('"""\nimport pkg_resources\n"""', ""),
        ("from .pkg_resources import a\nimport pkg_resources_shim", ""),
        (IMPORT + "print 'Python 2'", ""),
    ],
)
def test_only_an_import_that_surely_runs_counts(code, requirement):
    assert setuptools_for([code.encode()]) == requirement


def test_a_folder_is_read_without_its_tests_and_what_git_ignores(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    unused = ("setup.py", "tests/a.py", "old/a.py", "env/a.py", "notes.txt")
    write_files(
        tmp_path, dict.fromkeys(unused, IMPORT) | {".gitignore": "old", "env/pyvenv.cfg": ""}
    )
    assert setuptools_for_folder(tmp_path, tmp_path) == ""
    write_files(tmp_path, {"app/utils/a.py": f"def check():\n    {IMPORT}"})
    assert setuptools_for_folder(tmp_path, tmp_path) == "setuptools<82"


@pytest.mark.parametrize(
    ("code", "programs"),
    [
        ('subprocess.run(["ffmpeg", "-i", path])', {"ffmpeg"}),
        ("command = [\n    'ffprobe',\n    '-v', 'error']", {"ffprobe"}),
        ('os.system(f"ffmpeg -y -i {path}")', {"ffmpeg"}),
        ('# os.system("ffmpeg -y")', set()),
        ('writer = writers["ffmpeg"]\nprint("ffmpeg is slow")', set()),
    ],
)
def test_a_program_counts_where_a_command_starts_with_it(code, programs, tmp_path):
    write_files(tmp_path, {"app.py": code})
    assert programs_for_folder(tmp_path, tmp_path) == programs
