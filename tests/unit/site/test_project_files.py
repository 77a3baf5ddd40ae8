import shutil

import pytest

from imagebuild.lock.source_metadata import archive_files, read_source_metadata
from imagebuild.model.dependencies import IndexRole, ReferenceKind
from imagebuild.site.project_files import read_project_file
from imagebuild.site.project_files.conda import parse_spec
from imagebuild.site.project_files.pyproject import is_package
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
    lock += f"source.resolved_reference = '{'a' * 40}'"
    listing = read({"poetry.lock": lock, "pyproject.toml": table})
    assert listing.requirements == ("six<2,>=1.2", "idna<0.4,>=0.3.1")
    assert (listing.dependencies.kept[0], listing.python) == ("six==1.5", (">=3.10,<4",))
    assert listing.dependencies.references[0].revision == "a" * 40


def test_a_uv_lock_with_a_version_for_each_of_many_systems(read):
    systems = ("linux", "darwin", "win32")
    markers = [
        f"python_full_version == '3.{n}.*' and sys_platform == '{s}' and extra == 'e'"
        for n in range(9, 15)
        for s in systems
    ]
    lock = f"[[package]]\nname = 'six'\nversion = '1'\nresolution-markers = {markers}"
    kept = read({"uv.lock": lock, "pyproject.toml": pyproject("app", "six")}).dependencies.kept
    assert len(kept) == 6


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
