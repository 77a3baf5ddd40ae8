"""A project's lock means its files, and its indexes rank as in its own tool.

PyPI's stand-in has a stranger's package under each private name.
"""

import hashlib
import json
import random
import shutil
import tomllib
from functools import partial

import pytest
from packaging.markers import Marker

import imagebuild
from imagebuild.lock.locking import current_lock
from imagebuild.matrix.plan import load_plan
from imagebuild.model.errors import FailedError
from tests.support.git import pyproject
from tests.support.index import serve_index
from tests.support.wheels import make_sdist, make_wheel
from tests.support.workspace import Workspace

OLD_PYTHON = "cp311-cp311-manylinux_2_17_x86_64"
PYTHONS = "requires-python = '>=3.11'\n"


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def files(image):
    archives = [source.archive for source in image.sources if source.archive]
    return {file.name: file for file in (*image.wheels, *archives)}


def reading(project, file, **settings):
    return project.write(packages={"requirements": file}, **settings)


def uv_index(index, name="corp", more=""):
    return f"[[tool.uv.index]]\nname = '{name}'\nurl = '{index.url}'\n{more}\n"


def poetry_source(index, priority, name="corp"):
    return f"[[tool.poetry.source]]\nname='{name}'\nurl='{index.url}'\npriority='{priority}'\n"


def poetry_entry(wheel, index=None, more="groups = ['main']"):
    name, version = wheel.name.split("-")[:2]
    text = f"[[package]]\nname = '{name}'\nversion = '{version}'\n{more}\n"
    text += f"files = [{{file = '{wheel.name}', hash = 'sha256:{digest(wheel)}'}}]\n"
    if index:
        text += f"source = {{type = 'legacy', url = '{index.url[:-1]}', reference = 'corp'}}\n"
    return text


@pytest.fixture
def private(project, other):
    """The private `acmecore`, which the public `front` needs."""
    project.publish("front", "1.0", "acmecore")
    project.publish("stowaway", "1.0")
    make_wheel(other.folder, "stowaway", "1.0")
    for version in ("1.0", "9.0"):
        project.publish("acmecore", version, "stowaway")
    wheel = make_wheel(other.folder, "acmecore", "1.0")
    return wheel.rename(wheel.with_name(wheel.name.replace("acmecore", "AcmeCore")))


def write_lock(project, other, private, kind):
    """Write a project that needs `front`, with a lock of one kind. Return the lock's name."""
    if kind == "poetry.lock":
        table = f"[tool.poetry.dependencies]\nfront = '*'\n{poetry_source(other, 'primary')}"
        front = next(project.index.folder.glob("front-*"))
        entries = poetry_entry(front, more="groups = ['main']\ndependencies.acmecore = '*'")
        project.put("pyproject.toml", table).put(kind, entries + poetry_entry(private, other))
        return kind
    project.put("pyproject.toml", pyproject("app", "front", more=PYTHONS + uv_index(other)))
    project.uv("lock")
    if kind != "uv.lock":
        project.uv("export", "--no-emit-project", "-o", "pylock.toml")
        (project.workspace / "pyproject.toml").unlink()
    return kind


KINDS = pytest.mark.parametrize("kind", ["uv.lock", "pylock.toml", "poetry.lock"])


@KINDS
def test_a_locked_package_keeps_its_index_and_its_hash(project, other, private, kind):
    reading(project, write_lock(project, other, private, kind))
    make_wheel(other.folder, "acmecore", "2.0")
    found = files(project.image())
    assert (found["acmecore"].sha256, found["front"].source) == (digest(private), "pypi")
    assert "stowaway" not in found
    assert not project.has_said("warning")

    project.index.requests.clear()
    other.requests.clear()
    current_lock(load_plan(project.workspace / "matrix.yaml"))
    assert project.index.requests == other.requests == []

    lock = project.workspace / kind
    lock.write_text(lock.read_text().replace(digest(private), "1" * 64))
    assert "the project's lock names another file" in project.refusal()


@KINDS
def test_a_release_that_the_matrix_forces_comes_from_the_same_index(project, other, private, kind):
    lock = write_lock(project, other, private, kind)
    later = make_wheel(other.folder, "acmecore", "2.0")
    project.write(packages={"requirements": lock, "constraint_dependencies": ["acmecore>1"]})
    assert files(project.image())["acmecore"].sha256 == digest(later)
    assert project.has_said("acmecore 2.0 (not ==1.0)")
    project.write(packages={"requirements": lock, "constraint_dependencies": ["acmecore>2"]})
    assert "acmecore" in project.refusal()


def test_a_lock_that_names_no_index_gives_the_file_at_its_address(project, other, private):
    reading(project, write_lock(project, other, private, "pylock.toml"))
    lock = project.workspace / "pylock.toml"
    lines = [line for line in lock.read_text().splitlines() if not line.startswith("index")]
    lock.write_text("\n".join(lines))
    found = files(project.image())
    assert (found["acmecore"].sha256, found["front"].source) == (digest(private), "pypi")
    lock.write_text(lock.read_text().replace(private.name, f"acmecore-1.0-{OLD_PYTHON}.whl"))
    assert "no file of acmecore for Python 3.12" in project.refusal()


def test_a_lock_needs_no_hashes_and_may_have_archives_and_a_folder_of_wheels(project, tmp_path):
    for name in ("mine", "built", "unhashed"):
        project.publish(name, "0.1")
    mine = make_wheel(project.workspace / "wheels", "mine", "1.0")
    built = make_sdist(project.index.folder, "built", "1.0", {"setup.py": ""})
    unhashed = make_wheel(tmp_path / "plain", "unhashed", "1.0")
    with serve_index(tmp_path / "plain", pass_on=False, hashes=False) as plain:
        more = f"{PYTHONS}[tool.uv]\nfind-links = ['wheels']\n{uv_index(plain)}"
        project.put("pyproject.toml", pyproject("app", "mine", "built", "unhashed", more=more))
        project.uv("lock")
        lock = project.workspace / "uv.lock"
        lock.write_text(lock.read_text().replace(f', hash = "sha256:{digest(unhashed)}"', ""))
        project.publish("built", "1.0")  # a wheel that the lock does not know
        found = files(reading(project, "uv.lock").image())
    hashes = [found[name].sha256 for name in ("mine", "built", "unhashed")]
    assert hashes == list(map(digest, (mine, built, unhashed)))


RANKS = {
    "uv": (lambda index: pyproject("app", "front", more=uv_index(index)), "corp"),
    "uv's explicit": (
        lambda index: pyproject("app", "front", more=uv_index(index, more="explicit = true")),
        "pypi",
    ),
    "uv's best match": (
        lambda index: pyproject(
            "app", "front", more=f"[tool.uv]\nindex-strategy='unsafe-best-match'\n{uv_index(index)}"
        ),
        "pypi",
    ),
    "Poetry's primary": (
        lambda index: f"[tool.poetry.dependencies]\nfront='*'\n{poetry_source(index, 'primary')}",
        "corp",
    ),
    "Poetry's supplemental": (
        lambda i: f"[tool.poetry.dependencies]\nfront='*'\n{poetry_source(i, 'supplemental')}",
        "pypi",
    ),
    "Poetry 2's source": (
        lambda index: (
            pyproject("app", "acmecore", more="[tool.poetry.dependencies]\n")
            + f"acmecore = {{source = 'corp'}}\n{poetry_source(index, 'explicit')}"
        ),
        "corp",
    ),
}


@pytest.mark.parametrize("case", RANKS)
def test_with_no_lock_indexes_rank_as_in_the_projects_own_tool(project, other, private, case):
    text, source = RANKS[case]
    found = files(reading(project.put("pyproject.toml", text(other)), "pyproject.toml").image())
    assert found["acmecore"].source.removeprefix("index-") == source
    assert ("stowaway" in found) == (source == "pypi")


def test_uvs_first_index_with_a_package_is_the_only_one(project, other, private):
    project.put("pyproject.toml", pyproject("app", "acmecore>2", more=uv_index(other)))
    assert "acmecore" in reading(project, "pyproject.toml").refusal()


def test_pips_extra_index_serves_what_fits_and_pypi_the_rest(project, other, private):
    project.publish("later", "1.0", "acmecore>2")
    for name, version in (("front", "1.0"), ("later", "9.0")):
        image = project.require(f"--extra-index-url {other.url}\n{name}").image(upgrade=True)
        assert files(image)["acmecore"].version == version
        assert (files(image)["acmecore"].source == "pypi") == (version == "9.0")


def test_a_builds_own_needs_come_from_the_projects_index_too(project, other, private):
    table = {"pyproject.toml": "[build-system]\nrequires = ['acmecore']"}
    make_sdist(project.index.folder, "ops", "1.0", table)
    project.put("pyproject.toml", pyproject("app", "ops", more=uv_index(other)))
    (source,) = reading(project, "pyproject.toml").image().sources
    assert digest(private) in [file.sha256 for file in source.build_wheels]


def test_poetrys_alternatives_hold_and_so_does_a_pin_with_a_marker_for_one_group(project):
    wheels = {v: project.publish("six", v) for v in ("1.24.1", "1.25.0", "1.26.1", "1.27.0")}
    project.publish("wants-less", "1.0", "six<1.26")
    table = "[tool.poetry.dependencies]\nsix = '~1.24 || ~1.26'\n"
    assert (
        reading(project.put("pyproject.toml", table), "pyproject.toml").versions()["six"]
        == "1.26.1"
    )
    project.put("pyproject.toml", f"{table}wants-less = '*'")
    assert project.versions()["six"] == "1.24.1"

    groups = """groups = ['main', 'dev']\nmarkers = {dev = 'sys_platform == "win32"'}"""
    project.put("pyproject.toml", table).put(
        "poetry.lock", poetry_entry(wheels["1.24.1"], None, groups)
    )
    assert project.versions(reading(project, "poetry.lock").image(upgrade=True))["six"] == "1.24.1"


@pytest.fixture
def member(project, other, private):
    """The project, moved to a member of a workspace whose root places its packages."""
    project.publish("common", "9.0")
    root = "[tool.uv]\nworkspace.members = ['apps/*', 'libs/*']\nsources.common.workspace = true\n"
    project.put("pyproject.toml", root + uv_index(other))
    project.put("libs/common/pyproject.toml", pyproject("common", "front", more=PYTHONS))
    project.put("apps/api/pyproject.toml", pyproject("api", "common", "torch==2.8.0", more=PYTHONS))
    (project.workspace / "matrix.yaml").unlink()
    project.uv("lock")
    make_wheel(other.folder, "acmecore", "2.0")
    project.workspace = Workspace(project.workspace / "apps/api")
    return project


def test_a_member_gets_its_sibling_and_the_roots_lock_and_indexes(member, private, tmp_path):
    imagebuild.Project.init(member.workspace / "matrix.yaml")
    image = member.image()
    paths = {source.package.name: source.package.path for source in image.sources}
    assert paths == {"api": ".", "common": "../../libs/common"}
    assert (files(image)["acmecore"].sha256, "common" in files(image)) == (digest(private), False)

    moved = shutil.copytree(member.workspace / "../..", tmp_path / "moved") / "apps/api"
    imagebuild.Project.load(moved / "matrix.yaml").render()
    assert list(moved.glob("dockerfiles/*/sources/common/pyproject.toml"))

    (tmp_path / "moved/secrets").mkdir()
    lock = moved / "matrix.lock"
    lock.write_text(lock.read_text().replace("../../libs/common", "../../secrets"))
    with pytest.raises(FailedError, match="secrets, which its project does not name"):
        current_lock(load_plan(moved / "matrix.yaml"))


def test_a_project_whose_files_the_matrix_does_not_list_keeps_its_sources(member, other):
    found = files(member.write(project=".").image())
    assert (found["acmecore"].address, "common" in found) == (other.url, False)


def some_requirements(chance, among, most=2):
    lines = []
    for name in chance.sample(among, min(len(among), chance.randint(0, most))):
        line = name + chance.choice(["", "", "<3", "<2", "[more]"])
        marker = chance.choice(["", "", "", "os_name == 'nt'", "python_version >= '3.12'"])
        lines.append(f"{line}; {marker}" if marker else line)
    return lines


def generate(project, indexes, chance):
    """Write a workspace whose packages are spread over indexes. Return a member and its choices."""
    names = [f"p{number}" for number in range(9)]
    homes = {}

    needs = partial(some_requirements, chance)
    for position, name in enumerate(names):
        homes[name] = [each for each in indexes if chance.random() < 0.4]
        for index in (project.index, *homes[name]):
            for version in ("1.0", *chance.sample(["1.5", "2.0", "3.0"], 2)):
                later = names[position + 1 :]
                requires = needs(later) + [f"{each}; extra == 'more'" for each in later[:1]]
                make_wheel(index.folder, name, version, {f"{name}.py": index.url}, requires)

    root = "[tool.uv]\nworkspace.members = ['members/*']\n"
    root += "sources.lib.workspace = true\nsources.base.workspace = true\n"
    for name in names:
        if homes[name] and chance.random() < 0.2:
            root += f"sources.{name}.index = 'i{indexes.index(homes[name][-1])}'\n"
    for number, index in enumerate(indexes):
        root += uv_index(index, f"i{number}", chance.choice(["", "", "explicit = true"]))
    project.put("pyproject.toml", pyproject("top", "lib", *needs(names, 3), more=PYTHONS + root))
    for name, *siblings in (("base",), ("lib", "base"), ("app", "lib")):
        project.publish(name, "9.0")
        more = f"{PYTHONS}optional-dependencies.x = {needs(names)}\n"
        more += f"[dependency-groups]\ndev = {needs(names)}"
        text = pyproject(name, *siblings, *needs(names, 3), more=more)
        project.put(f"members/{name}/pyproject.toml", text)
    if chance.random() < 0.3:
        return ".", [], []
    return "members/app", chance.choice([[], ["x"]]), chance.choice([[], ["dev"]])


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 60))]
)
def test_the_lock_has_what_uv_exports(project, other, tmp_path, seed):
    (tmp_path / "second").mkdir()
    with serve_index(tmp_path / "second", pass_on=False) as second:
        home, extras, groups = generate(project, [other, second], random.Random(seed))
        project.uv("lock")
        options = ["--frozen", "--no-emit-project", "--no-default-groups", "--format=pylock.toml"]
        options += [*(f"--extra={e}" for e in extras), *(f"--group={g}" for g in groups)]
        exported = tomllib.loads(project.uv("export", *options, inside=home))
        for index in (project.index, other, second):  # none of these may be taken
            for number in range(9):
                make_wheel(index.folder, f"p{number}", "1.9")
        project.workspace = Workspace(project.workspace / home)
        file = "uv.lock" if home == "." else "pyproject.toml"
        image = reading(project, {"path": file, "extras": extras, "groups": groups}).image()

    expected = set()
    for package in exported["packages"]:
        if Marker(package.get("marker", "os_name != ''")).evaluate(
            {"python_full_version": "3.12.1"}
        ):
            (wheel,) = package.get("wheels") or [{"hashes": {"sha256": None}}]
            expected.add((package["name"], package.get("version"), wheel["hashes"]["sha256"]))
    stack = ("torch", "numpy", "pip", "nvidia-")
    found = {(f.name, f.version, f.sha256) for f in image.wheels if not f.name.startswith(stack)}
    found |= {(source.package.name, None, None) for source in image.sources}
    assert found == expected, json.dumps(project.said)
