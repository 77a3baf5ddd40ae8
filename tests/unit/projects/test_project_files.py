import shutil

import pytest
from packaging.requirements import Requirement
from poetry.core.constraints.version import Version, parse_constraint

from imagebuild.model.dependencies import IndexRole, ReferenceKind
from imagebuild.projects.packages import read_project_file
from imagebuild.projects.packages.conda import parse_spec
from imagebuild.projects.packages.pyproject import is_package
from imagebuild.resolve.source_metadata import archive_files, folder_files, read_source_metadata
from tests.support.git import pyproject, write_files


@pytest.fixture
def read(tmp_path):
    def read(files, **options):
        return read_project_file(next(iter(files)), write_files(tmp_path, files), **options)

    return read


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-e .[gpu]", {"kind": ReferenceKind.FOLDER, "location": ".", "extras": ("gpu",)}),
        ("git+https://example.com/a/b.git", {"location": "https://example.com/a/b.git"}),
        ("-e git+https://example.com/b@v1#egg=B_c", {"revision": "v1", "name": "b-c"}),
        (
            "b @ git+ssh://git@example.com/b@a/b",
            {"location": "ssh://git@example.com/b", "revision": "a/b"},
        ),
        (
            "https://example.com/a-1%2Bcu12-py3-none-any.whl",
            {"kind": ReferenceKind.WHEEL, "name": "a"},
        ),
        ("b @ https://u:secret@example.com/main.zip", {"location": "https://example.com/main.zip"}),
        ("b @ https://example.com/b.zip ; os_name=='nt'", {"marker": 'os_name == "nt"'}),
    ],
)
def test_a_reference_is_read_as_pip_reads_it(read, line, expected):
    (reference,) = read({"requirements.txt": line, "setup.py": ""}).dependencies.references
    assert vars(reference).items() >= expected.items()


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"r.txt": "six\n--frobnicate"}, "r.txt:2: '--frobnicate' is not an option"),
        ({"r.txt": "-e ../elsewhere"}, "leads outside"),
        ({"r.txt": "-r https://example.com/r.txt"}, "keep a copy"),
        ({"r.txt": "git+https://example.com/b@$(id)"}, "not a branch"),
        ({"pyproject.toml": "[project"}, "not valid TOML"),
        ({"pyproject.toml": "project = 3"}, "wrong shape"),
        ({"uv.lock": "version = 1"}, "none is beside it"),
        ({"environment.yml": "name: x"}, "no list of `dependencies`"),
    ],
)
def test_a_bad_file_names_its_fault(read, files, said):
    with pytest.raises(ValueError, match=said):
        read(files)


def test_extras_groups_and_sources_of_a_pyproject(read):
    more = """
        optional-dependencies = {gpu = ['attn'], all = ['app[gpu]', 'idna'], cpu = ['other']}
        [dependency-groups]
        test = ['pytest']
        dev = [{include-group = 'test'}]
        [tool.uv]
        override-dependencies = ['six==1']
        workspace.members = ['libs/*']
        sources.client = {workspace = true}
        sources.attn = [{index = 'fast', extra = 'gpu'}, {index = 'slow', extra = 'cpu'}]
        index = [{name = 'fast', url = 'https://example.com/simple', explicit = true}]
    """
    files = {"pyproject.toml": pyproject("app", "client", more=more)}
    files["libs/c/pyproject.toml"] = pyproject("client", "msgpack")
    listing = read(files, extras=["all"], groups=["dev"])
    assert set(listing.requirements) == {"attn", "idna", "pytest", "msgpack"}
    steering = listing.dependencies
    assert [(each.packages, each.role) for each in steering.indexes] == [
        (("attn",), IndexRole.EXPLICIT)
    ]
    assert ([each.location for each in steering.references], steering.overrides) == (
        ["libs/c"],
        ("six==1",),
    )


def test_poetrys_constraints_and_lock(read):
    table = "[tool.poetry.dependencies]\npython = '^3.10'\nsix = '^1.2'\nidna = '~0.3.1'\n"
    table += "tool = {git = 'https://example.com/t', branch = 'main'}"
    lock = "[[package]]\nname = 'six'\nversion = '1.5'\n[[package]]\nname = 'tool'\nversion = '1'\n"
    lock += f"source = {{type='git', url='https://example.com/t', resolved_reference='{'a' * 40}'}}"
    listing = read({"poetry.lock": lock, "pyproject.toml": table})
    assert listing.requirements == ("six<2.0,>=1.2", "idna<0.4.0,>=0.3.1")
    assert (listing.dependencies.kept_lines, listing.python) == (["six==1.5"], (">=3.10,<4.0",))
    assert listing.dependencies.references[0].revision == "a" * 40


@pytest.mark.parametrize(
    ("text", "specifier"),
    [
        ("numpy=1.26", "==1.26.*"),
        ("conda-forge::numpy=1.26.4=py312_0", "==1.26.4.*"),
        ("numpy >= 1.2, <2", ">=1.2,<2"),
        ("numpy 1.26.*", "==1.26.*"),
        ("numpy=*=*mkl", ""),
    ],
)
def test_condas_spellings(text, specifier):
    assert (parse_spec(text).name, parse_spec(text).specifier) == ("numpy", specifier)


def test_a_project_is_a_package_where_uv_would_install_it(tmp_path):
    for text, expected in (
        (pyproject("app"), True),
        ("[project]\nname = 'app'", False),
        (pyproject("app", more="[tool.uv]\npackage = false"), False),
    ):
        assert is_package(write_files(tmp_path, {"pyproject.toml": text})) is expected


def test_an_archive_may_have_its_files_at_its_top(tmp_path):
    folder = write_files(tmp_path / "tree", {"pyproject.toml": pyproject("bare", "six")})
    archive = tmp_path / shutil.make_archive(tmp_path / "bare", "gztar", folder)
    assert read_source_metadata(archive_files(archive)).requires == ("six",)


SAMPLES = {
    "requirements.txt": "six>=1 \\\n  --hash=sha256:00\n-r more.txt\n",
    "more.txt": "idna\n",
    "pyproject.toml": pyproject(
        "app", "six", "lib", more="[tool.uv]\nworkspace.members = ['lib']\n"
    )
    + "sources.lib.workspace = true\n",
    "lib/pyproject.toml": pyproject("lib"),
    "uv.lock": "version = 1\nrequires-python = '>=3.9'\nmanifest.members = ['app', 'lib']\n"
    "[[package]]\nname = 'app'\nversion = '1.0'\nsource.editable = '.'\n"
    "dependencies = [{name = 'lib'}]\n"
    "[[package]]\nname = 'lib'\nversion = '1.0'\nsource.editable = 'lib'\n",
    "poetry.lock": "[[package]]\nname = 'six'\nversion = '1.5'\n",
    "pylock.toml": "lock-version = '1.0'\n[[packages]]\nname = 'six'\nversion = '1.5'\n",
    "environment.yml": "dependencies:\n  - python=3.11\n  - six\n  - pip:\n    - idna\n",
    "old/setup.py": "setup(name='old')\n",
    "old/setup.cfg": "[options]\ninstall_requires = file: requirements.txt\n",
    "old/requirements.txt": "six>=1\n",
}
WAYS_TO_SAVE = {
    "a BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "a comment in Windows-1252": lambda text: f"# café\n{text}".encode("cp1252"),
    # Its last byte is that of a backslash.
    "a comment in Shift JIS": lambda text: f"# 一覧表\n{text}".encode("shift_jis"),
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_every_kind_of_file_is_read_alike_however_it_is_saved(tmp_path, way):
    def everything():
        listings = [read_project_file(name, tmp_path) for name in SAMPLES if "/" not in name]
        return listings, read_source_metadata(folder_files(tmp_path / "old"))

    write_files(tmp_path, SAMPLES)
    clean = everything()
    assert clean[1].requires == ("six>=1",)
    for name, text in SAMPLES.items():
        (tmp_path / name).write_bytes(WAYS_TO_SAVE[way](text))
    assert everything() == clean


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("requirements.txt", "six\n./café"),
        ("pyproject.toml", "[project]\ndependencies = ['x @ ./café']"),
        ("environment.yml", "dependencies:\n- café"),
    ],
)
def test_a_value_in_another_encoding_is_refused_with_its_line(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode("cp1252"))
    with pytest.raises(ValueError, match=rf"{name}:2: this line has bytes that are not.*iconv"):
        read_project_file(name, tmp_path)


@pytest.mark.parametrize(
    ("home", "is_member"), [("apps/api", True), ("apps/left", False), ("tools/x", False)]
)
def test_only_a_member_of_a_workspace_gets_its_roots_settings(tmp_path, home, is_member):
    root = "[tool.uv]\nworkspace = {members = ['apps/*'], exclude = ['apps/left']}\n"
    files = {"pyproject.toml": f"{root}constraint-dependencies = ['six<2']"}
    write_files(tmp_path, files | {f"{home}/pyproject.toml": pyproject("app", "six")})
    listing = read_project_file("pyproject.toml", tmp_path / home)
    assert bool(listing.dependencies.constraints) == is_member


@pytest.mark.parametrize(
    "constraint",
    ["~1.24 || ~1.26", "1.24.0 || 1.26.3", "^0.9 || >=1.26.1", "<1.25 || >1.26", "!=1.25.*"],
)
def test_poetrys_alternatives_allow_what_poetry_allows(read, constraint):
    listing = read({"pyproject.toml": f"[tool.poetry.dependencies]\nsix = '{constraint}'"})
    (wanted,) = map(Requirement, listing.requirements)
    gaps = [Requirement(line).specifier for line in listing.dependencies.gaps]
    for version in ("0.8", "0.9.1", "1.0", "1.24.0", "1.24.9", "1.25.2", "1.26", "1.26.3", "2.0"):
        is_allowed = version in wanted.specifier and not any(version in gap for gap in gaps)
        assert is_allowed == parse_constraint(constraint).allows(Version.parse(version)), version
