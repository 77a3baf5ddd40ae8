"""A project builds and runs in its image as it does in its own checkout."""

import json

import pytest

from tests.support.containers import output_in
from tests.support.git import commit, git, pyproject, write_files
from tests.support.index import serve_index
from tests.support.wheels import make_sdist, make_wheel
from tests.support.workspace import TORCH_ID, Workspace

pytestmark = pytest.mark.extended

EXTENSION = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C(void) { return PyModuleDef_Init(&module); }
"""
SETUP = """
import os, setuptools
open("demo/_made.py", "w").write(f"SEEN = {[os.environ[name] for name in ('FLAVOUR', 'SHARED')]}")
setuptools.setup(packages=["demo"], ext_modules=[setuptools.Extension("demo._C", ["demo/_C/c.c"])])
"""
SHOW = "import demo; from demo import _C, _made; print(demo.WORD, _C.__file__[:5], *_made.SEEN)"
VERSIONS = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"


def dynamic(name, requires, backend="setuptools.build_meta", more=""):
    return (
        f"[build-system]\nrequires = {requires}\nbuild-backend = '{backend}'\n"
        f"[project]\nname = '{name}'\ndynamic = ['version']\n{more}"
    )


@pytest.fixture(scope="module")
def demo(tmp_path_factory, site_env, engine):
    folder = tmp_path_factory.mktemp("demo")
    files = {
        "pyproject.toml": dynamic(
            "demo", ["setuptools", "setuptools-scm"], more="[tool.setuptools_scm]"
        ),
        "setup.py": SETUP,
        "demo/__init__.py": "WORD = 'built'",
        "demo/gone.py": "",
        "demo/_C/c.c": EXTENSION,
        "app.py": "print('started')",
        ".gitignore": "*.so",
    }
    commit(folder, files)
    git(folder, "tag", "v1.2.0")
    git(folder, "remote", "add", "origin", "https://git.example.com/acme/private-place.git")
    (folder / "app.py").chmod(0o600)
    folder.chmod(0o755)  # the image's user reads the mounted folder
    workspace = Workspace(folder, site_env).write(
        project={"env": {"FLAVOUR": "mint"}},
        env={"SHARED": "salt"},
        user="app:ml",
        command="python app.py",
    )
    workspace.image = workspace.build()[TORCH_ID]["reference"]
    yield workspace
    workspace.remove_images(engine)


def test_it_starts_as_a_new_user_and_group_that_can_read_a_private_file(demo):
    assert output_in(demo.image) == "started"
    assert output_in(demo.image, "sh", "-c", 'echo "$(id -un):$(id -gn)$FLAVOUR"') == "app:ml"


def test_what_its_wheel_leaves_out_is_found_in_its_folder(demo):
    where = "cd /; python -c 'import app, demo; print(app.__file__, demo.__file__[:4])'"
    assert output_in(demo.image, "sh", "-c", where).split() == ["started", "/app/app.py", "/opt"]


def test_it_has_the_version_of_its_tag_and_nothing_else_of_git(demo):
    assert output_in(demo.image, "python", "-c", VERSIONS, "demo") == "1.2.0"
    traces = "command -v git; find / -xdev -name .git 2> /dev/null; grep -rl private-place /app; :"
    assert output_in(demo.image, "sh", "-c", traces) == ""


def test_a_commit_builds_nothing_and_a_tag_changes_no_dockerfile(demo):
    git(demo.folder, "commit", "--quiet", "--allow-empty", "--message", "Nothing")
    assert demo.build()[TORCH_ID]["status"] == "unchanged"
    git(demo.folder, "tag", "v1.3.0")
    demo.run("render", "--check")
    assert TORCH_ID in demo.run("plan", "--changed").stdout
    git(demo.folder, "tag", "--delete", "v1.3.0")


def test_what_its_build_made_imports_beside_the_mounted_sources(demo):
    (demo / "demo/__init__.py").write_text("WORD = 'edited'")
    (demo / "demo/gone.py").unlink()
    assert demo.run("run", TORCH_ID, "--", "python", "-Bc", SHOW).stdout.split() == [
        *("edited", "/opt/", "mint", "salt")
    ]
    (demo / "demo/_C.abi3.so").write_text("compiled for another system")
    said = demo.run("run", TORCH_ID, "--", "python", "-Bc", f"{SHOW}; import demo.gone", status=1)
    assert said.stdout.startswith("edited /opt/")
    assert "No module named 'demo.gone'" in said.stderr


BACK_ENDS = {
    "hatched": (
        ["hatchling", "hatch-vcs"],
        "hatchling.build",
        "[tool.hatch.version]\nsource = 'vcs'\nraw-options.root = '../..'",
    ),
    "poem": (
        ["poetry-core", "poetry-dynamic-versioning"],
        "poetry_dynamic_versioning.backend",
        "[tool.poetry]\nversion = '0.0.0'\n[tool.poetry-dynamic-versioning]\nenable = true",
    ),
    "violet": (
        ["hatchling", "uv-dynamic-versioning"],
        "hatchling.build",
        "[tool.hatch.version]\nsource = 'uv-dynamic-versioning'",
    ),
    "pdmed": (["pdm-backend"], "pdm.backend", "[tool.pdm.version]\nsource = 'scm'"),
    "eer": (
        ["setuptools", "versioneer"],
        "setuptools.build_meta",
        "[tool.versioneer]\nVCS = 'git'\ntag_prefix = 'v'\nversionfile_source = 'eer/_version.py'",
    ),
    "ingit": (["setuptools", "versioningit"], "setuptools.build_meta", "[tool.versioningit]"),
    "gitted": (
        ["setuptools", "setuptools-git-versioning"],
        "setuptools.build_meta",
        "[tool.setuptools-git-versioning]\nenabled = true",
    ),
}


@pytest.mark.slow
def test_each_back_end_finds_the_last_tag(workspace):
    files = {"pkgs/eer/setup.py": "import setuptools, versioneer\n"}
    files["pkgs/eer/setup.py"] += "setuptools.setup(version=versioneer.get_version())"
    for name, (requires, backend, settings) in BACK_ENDS.items():
        files[f"pkgs/{name}/pyproject.toml"] = dynamic(name, requires, backend, settings)
        files[f"pkgs/{name}/{name}/__init__.py"] = ""
    for tag in ("v1.9.0", "v1.10.0"):
        commit(workspace.folder, files | {"news": tag})
        git(workspace.folder, "tag", tag)
    commit(workspace.folder, {"news": "later"})
    workspace.write(project=".", packages={"pip": [f"./pkgs/{name}" for name in BACK_ENDS]})
    image = workspace.build()[TORCH_ID]["reference"]
    versions = output_in(image, "python", "-c", VERSIONS, *BACK_ENDS).split()
    assert dict(zip(BACK_ENDS, versions, strict=True)) == dict.fromkeys(BACK_ENDS, "1.10.0")


@pytest.mark.parametrize("home", [".", "apps/api"])
def test_a_member_of_a_workspace_runs_with_its_sibling(workspace, home):
    root = "[tool.uv]\nworkspace.members = ['apps/*', 'libs/*']\nsources.common.workspace = true\n"
    settings = "[tool.hatch.version]\nsource = 'vcs'\nraw-options.root = '../..'"
    files = {
        "pyproject.toml": root,
        "libs/common/pyproject.toml": dynamic(
            "common", ["hatchling", "hatch-vcs"], "hatchling.build", settings
        ),
        "libs/common/src/common/__init__.py": "WORD = 'shared'",
        "apps/api/pyproject.toml": pyproject("api", "common", more="scripts.serve = 'api:main'"),
        "apps/api/api/__init__.py": "import common\ndef main(): print(common.WORD)",
        "apps/other/pyproject.toml": pyproject("other", "not-on-any-index"),
    }
    (workspace / "matrix.yaml").unlink()
    commit(workspace.folder, files)
    git(workspace.folder, "tag", "v2.0")
    member = Workspace(workspace / home, workspace.env, workspace.repository)
    path = "apps/api" if home == "." else "."
    member.write(project=path, packages={"requirements": f"{path}/pyproject.toml"})

    image = member.build()[TORCH_ID]["reference"]
    assert member.run("run", TORCH_ID, "--", "serve").stdout == "shared\n"
    assert output_in(image, "python", "-c", VERSIONS, "common") == "2.0"
    write_files(workspace.folder, {"libs/common/src/common/__init__.py": "WORD = 'edited'"})
    assert TORCH_ID in member.run("plan", "--changed").stdout


@pytest.mark.parametrize(
    "how", ["--engine=none", pytest.param("--no-splice", marks=pytest.mark.slow)]
)
def test_a_failed_compile_names_the_package_the_cause_and_a_remedy(workspace, tmp_path, how):
    setup = "import setuptools as s\ns.setup(ext_modules=[s.Extension('codec', ['codec.c'])])"
    files = {"pyproject.toml": pyproject("codec"), "setup.py": setup}
    archive = make_sdist(
        tmp_path / "served", "codec", "1.0", files | {"codec.c": "#include <no.h>"}
    )
    with serve_index(archive.parent, pass_on=False) as index:
        workspace.write(packages={"pip": [f"codec @ {index.root}/files/{archive.name}"]})
        error = workspace.build(how, status=1)[TORCH_ID]["error"]
    assert "compiling codec failed: codec.c:1:10: fatal error: no.h" in error["message"]
    assert "subprocess" not in json.dumps(error)
    assert "`packages.apt`" in error["remedy"]


def test_a_failed_compile_names_the_nearest_release_with_a_wheel(workspace, wheel_index):
    setup = "raise SystemExit('pkg-config is required')"
    files = {"pyproject.toml": pyproject("made-up-codec"), "setup.py": setup}
    make_sdist(wheel_index.folder, "made-up-codec", "1.0", files)
    for version in ("0.9", "1.1rc1", "1.2", "1.3"):
        make_wheel(wheel_index.folder, "made-up-codec", version)
    make_wheel(wheel_index.folder, "made-up-codec", "1.1", tag="cp312-cp312-win_amd64")

    workspace.write(packages={"pip": ["made-up-codec==1.0"]})
    error = workspace.build("--engine=none", status=1)[TORCH_ID]["error"]
    assert "`packages.override_dependencies: [made-up-codec==1.2]`" in error["remedy"]

    packages = {"pip": ["made-up-codec==1.0"], "override_dependencies": ["made-up-codec==1.2"]}
    workspace.write(packages=packages).run("lock")
    assert "made_up_codec-1.2-py3" in (workspace / "matrix.lock").read_text()


def test_an_empty_folder_and_a_name_that_is_not_utf8_are_in_the_image(workspace):
    commit(workspace.folder, {"caf\udce9.txt": "", ".gitignore": "cache/"})
    for name in ("outputs/empty", "cache"):
        (workspace / name).mkdir(parents=True)
    image = workspace.write(project=".").build()[TORCH_ID]["reference"]
    listed = output_in(image, "sh", "-c", "LC_ALL=C ls -bd * outputs/*")
    assert listed.split() == ["caf\\351.txt", "outputs", "outputs/empty"]
    refused = workspace.build("--no-splice", "--force", status=2)[TORCH_ID]
    assert "not UTF-8: caf\\xe9.txt" in refused["error"]["message"]
