import zipfile
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagebuild.resolve.source_metadata import archive_files, folder_files, read_source_metadata
from tests.support.wheels import make_sdist, metadata

COMPUTED = "import torch\nsetup(name='a', install_requires=find())"
HATCH = "build-system.build-backend = 'hatchling.build'\nproject.dynamic = ['dependencies']\n"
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
    "setup.cfg and files": {
        "setup.py": "setup()",
        "setup.cfg": "[options]\ninstall_requires = file: requirements.txt",
        "requirements.txt": "-r requirements/run.txt",
        "requirements/run.txt": "six>=1 \\\n  --hash=sha256:0",
    },
    "Poetry 1": {
        "pyproject.toml": "build-system.build-backend = 'poetry.core.masonry.api'\n"
        "[tool.poetry.dependencies]\npython = '^3.9'\nsix = '>=1'\n"
        "[tool.poetry.group.dev.dependencies]\npytest = '*'"
    },
    "hatch and a file": {
        "pyproject.toml": f"{HATCH}[tool.hatch.metadata.hooks.requirements_txt]\n"
        "files = ['requirements.txt']",
        "requirements.txt": "six>=1",
    },
    "flit's own table": {
        "pyproject.toml": "build-system.build-backend = 'flit_core.buildapi'\n"
        "[tool.flit.metadata]\nrequires = ['six>=1']"
    },
    "pbr": {"setup.py": "setup(pbr=True)", "requirements.txt": "six>=1"},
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


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": f"{HATCH}[tool.hatch.metadata.hooks.custom]"},
        {"pyproject.toml": HATCH.replace("hatchling.build", "pdm.backend")},
        {"setup.py": "setup()", "setup.cfg": "[options]\ninstall_requires = file: deps/base.in"},
    ],
)
def test_what_a_backend_computes_is_unknown_too(files):
    assert read_source_metadata(files).requires is None


def test_a_poetry_packages_extras_and_places_are_read():
    table = """
        build-system.build-backend = 'poetry.core.masonry.api'
        tool.poetry.version = '1.2'
        tool.poetry.extras.fast = ['orjson']
        tool.poetry.dependencies.orjson = {version = '^3.1', optional = true}
        tool.poetry.dependencies.tool = {git = 'https://example.com/t.git', tag = 'v1'}
    """
    found = read_source_metadata({"pyproject.toml": table})
    assert (found.version, found.extras) == ("1.2", ("fast",))
    assert found.requires == ('orjson<4.0,>=3.1; extra == "fast"',)
    assert found.references == ("tool @ git+https://example.com/t.git@v1",)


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
