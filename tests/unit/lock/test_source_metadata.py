import zipfile
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagebuild.lock.source_metadata import archive_files, folder_files, read_source_metadata
from tests.support.wheels import make_sdist, metadata

COMPUTED = "import torch\nsetup(name='a', install_requires=find())"
SHAPES = {
    "PKG-INFO": {"setup.py": COMPUTED, "PKG-INFO": metadata("a", "1", ["six>=1"])},
    "egg-info": {
        "setup.py": COMPUTED,
        "PKG-INFO": metadata("a", "1"),
        "src/a.egg-info/requires.txt": "six>=1\n",
    },
    "pyproject": {"pyproject.toml": "[project]\nname='a'\ndependencies=['six>=1']"},
    "pyproject and a file": {
        "pyproject.toml": "[project]\ndynamic=['dependencies']\n"
        "[tool.setuptools.dynamic]\ndependencies={file='requirements/run.txt'}",
        "requirements/run.txt": "# why\nsix>=1  # and why\n",
    },
    "setup.cfg": {"setup.py": "setup()", "setup.cfg": "[options]\ninstall_requires=\n  six>=1"},
    "a literal": {"setup.py": "import torch\nsetuptools.setup(install_requires=['six>=1'])"},
    "a constant": {"setup.py": "NEEDS = ['six>=1']\nsetup(install_requires=NEEDS)"},
    "a file that the script reads": {
        "setup.py": "setup(install_requires=open('requirements.txt').readlines())",
        "requirements.txt": "six>=1\n",
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_requirements_are_found_without_running_anything(shape):
    assert read_source_metadata(SHAPES[shape]).requires == ("six>=1",)


@pytest.mark.parametrize(
    "script",
    [
        COMPUTED,
        "NEEDS = ['six']\nNEEDS.append('idna')\nsetup(install_requires=NEEDS)",
        "setup(**options)",
        "print 'old'",
    ],
)
def test_computed_requirements_are_unknown_rather_than_guessed(script):
    assert read_source_metadata({"setup.py": script}).requires is None


def test_a_package_may_need_nothing():
    found = read_source_metadata({"setup.py": "setup(version='1.2')", "requirements.txt": "pytest"})
    assert (found.version, found.requires) == ("1.2", ())
    assert found.build_requires == ("setuptools", "wheel")


def test_build_requirements_come_from_every_place():
    files = {
        "pyproject.toml": "[build-system]\nrequires=['cython']",
        "setup.py": "setup(setup_requires=['psutil'])",
    }
    assert read_source_metadata(files).build_requires == ("cython", "psutil")


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"pyproject.toml": "["},
        {"pyproject.toml": "project = 1"},
        {"pyproject.toml": "[project]\ndependencies=1"},
        {"setup.py": "setup(install_requires=['two words'])"},
    ],
)
def test_what_cannot_be_locked_is_a_value_error(files):
    with pytest.raises(ValueError, match=r"."):
        read_source_metadata(files)


NAMES = ["setup.py", "setup.cfg", "pyproject.toml", "PKG-INFO", "a.egg-info/requires.txt"]
TEXTS = [text for files in SHAPES.values() for text in files.values()]


@given(st.dictionaries(st.sampled_from(NAMES), st.text() | st.sampled_from(TEXTS)))
def test_no_text_raises_anything_but_a_value_error(files):
    with suppress(ValueError):
        assert read_source_metadata(files).version


def test_folders_tar_files_and_zip_files_give_the_same_files(tmp_path):
    files = {"setup.py": "setup()", "requirements/run.txt": "six"}
    others = {"docs/setup.py": "", "a.py": ""}
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path, text in (files | others).items():
            archive.writestr(f"a-1/{path}", text)
        archive.extractall(tmp_path)
    assert archive_files(tmp_path / "a.zip") == folder_files(tmp_path / "a-1") == files
    sdist = make_sdist(tmp_path, "a", "1", files | others)
    assert archive_files(sdist).keys() == {*files, "PKG-INFO"}
    sdist.write_bytes(sdist.read_bytes()[:60])
    with pytest.raises(ValueError, match="cannot be unpacked"):
        archive_files(sdist)


def test_requirements_by_address_are_kept_apart():
    found = read_source_metadata({"setup.py": "setup(install_requires=['a @ https://x/a', 'b'])"})
    assert (found.requires, len(found.references)) == (("b",), 1)
