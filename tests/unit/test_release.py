"""Each release's files still open whole, and all that it offered is still there."""

import json
import os
import re
import shutil
from dataclasses import replace

import pytest

from imagebuild.lock.lockfile import format_lock, read_lock
from imagebuild.lock.locking import current_lock
from imagebuild.matrix.plan import load_plan
from imagebuild.resolve.checksums import inputs_of
from imagebuild.site.settings import load_site
from tests.support import release as reading
from tests.support.cli import imagebuild
from tests.support.release import RELEASES, key_paths, leaves, parameters, public, read_json

pytestmark = pytest.mark.usefixtures("no_registry")
LOCKED_AGAIN = ("e560863",)  # its checksums covered values from its data


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def surface(release):
    return reading.promised(read_json(release / "surface.json"))


@pytest.fixture
def project(relocked, tmp_path):
    return shutil.copytree(relocked, tmp_path / "project")


@pytest.fixture(scope="module")
def relocked(release, tmp_path_factory, no_registry):
    """The release's project. A lock that needs `imagebuild lock` gets today's checksums."""
    project = reading.copy_project(release, tmp_path_factory.mktemp("relocked"))
    if release.name in LOCKED_AGAIN:
        plan = load_plan(project / "matrix.yaml")
        inputs = {each.cell.id: inputs_of(each, project) for each in plan.images}
        lock = replace(read_lock(project / "matrix.lock"), inputs=inputs)
        (project / "matrix.lock").write_text(format_lock(lock, project))
    return project


@pytest.fixture(scope="module")
def rendered(relocked, tmp_path_factory):
    """Rendered over the files that the release listed, and one file of the user's."""
    project = shutil.copytree(relocked, tmp_path_factory.mktemp("rendered") / "project")
    [listing] = project.glob("dockerfiles/*/.rendered.json")
    for name in [*read_json(listing)["files"], "mine.txt"]:
        (listing.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (listing.parent / name).write_text("earlier")
    imagebuild("render", cwd=project)
    return listing.parent


def lost(released, present):
    """For each name, what was released and is there no longer."""
    gone = {name: set(items) - set(present(name)) for name, items in released.items()}
    return {name: items for name, items in gone.items() if items}


def test_there_is_a_release_to_hold():
    assert RELEASES


def test_the_matrix_gives_the_same_cells_with_all_their_options(project, surface):
    plan = load_plan(project / "matrix.yaml")
    cells = {judgement.cell.id: judgement.cell for judgement in plan.images}
    assert cells.keys() == surface["cells"].keys()
    for name, released in surface["cells"].items():
        assert not lost(released, lambda field, c=cells[name]: leaves(getattr(c, field))), name
    assert not plan.warnings


@pytest.mark.parametrize("folder", [each for each in RELEASES if each.name not in LOCKED_AGAIN])
def test_the_lock_is_current_and_is_left_as_it_is(folder, tmp_path):
    project = reading.copy_project(folder, tmp_path)
    imagebuild("lock", "--check", cwd=project)
    imagebuild("lock", cwd=project)
    assert (project / "matrix.lock").read_bytes() == (folder / "project/matrix.lock").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("folder", [each for each in RELEASES if each.name in LOCKED_AGAIN])
def test_locking_again_keeps_every_pin(folder, tmp_path):
    project = reading.copy_project(folder, tmp_path)
    imagebuild("lock", cwd=project)
    imagebuild("lock", "--check", cwd=project)
    before, after = (read_json(each / "matrix.lock") for each in (folder / "project", project))
    assert (after["version"], after["files"]) == (2, before["files"])


def test_every_pin_of_the_lock_is_read(release, project):
    written = read_json(release / "project/matrix.lock")
    images = current_lock(load_plan(project / "matrix.yaml")).images
    assert images.keys() == written["images"].keys()
    for name, image in written["images"].items():
        files = [written["files"][key] for key in leaves(image) & written["files"].keys()]
        versions = [image["stack"].get(part) for part in ("cuda", "cudnn", "nccl", "python")]
        pins = leaves([[list(file.values()) for file in files], versions, image.get("overrides")])
        assert files
        assert not pins - leaves(images[name]), name


def test_render_takes_over_the_released_folder(rendered):
    untouched = [p for p in rendered.rglob("*") if p.is_file() and p.read_bytes() == b"earlier"]
    assert untouched == [rendered / "mine.txt"]
    imagebuild("render", "--check", cwd=rendered.parents[1])


def test_render_writes_every_launcher_again(release, rendered):
    listed = read_json(release / "project/dockerfiles" / rendered.name / ".rendered.json")["files"]
    assert [name for name in listed if "/" not in name and not (rendered / name).exists()] == []


def test_every_block_can_be_overridden(rendered, surface):
    overridden = re.findall(r"BLOCK_(\w+)=overridden", (rendered / "Dockerfile").read_text())
    assert set(overridden) == set(surface["blocks"])


def test_every_label_is_still_set(rendered, surface):
    assert not set(surface["labels"]) - reading.dockerfile_labels(rendered.parents[1])


def test_the_settings_are_read_whole(release, surface, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("IMAGEBUILD_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("IMAGEBUILD_SETTINGS", str(release / "site/settings.yaml"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("MIRROR_TOKEN", "from-a-variable")
    site = load_site()
    assert not lost(surface["site"], lambda field: leaves(getattr(site, field)))
    assert (release / "site/ca.pem").read_text() in site.ca_bundle.read_text()
    logins = site.netrc.read_text()
    assert "from-a-variable" in logins
    assert (release / "site/netrc").read_text().split()[-1] in logins


def test_the_host_profile_is_read_whole(release, tmp_path):
    profile = release / "host.json"
    printed = imagebuild("doctor", "--json", "--host", profile, cwd=tmp_path, status=None).stdout
    released, present = read_json(profile), json.loads(printed)
    facts = released.keys() - {"format", "findings", "images"}
    assert not lost({key: leaves(released[key]) for key in facts}, lambda key: leaves(present[key]))


def test_every_json_key_is_still_printed(release, project, surface):
    outputs = reading.offline_outputs(project, release / "host.json")
    assert not lost(surface["json"], lambda name: key_paths(outputs[name]))


def test_every_command_takes_the_released_arguments_and_flags(surface):
    for name, released in surface["commands"].items():
        present = reading.usage(reading.command(*name.split()))
        count = len(released["arguments"])
        pairs = list(zip(released["arguments"], present["arguments"][:count], strict=True))
        by_name = {each: flag for flag in present["flags"].values() for each in flag["names"]}
        assert not released["flags"].keys() - by_name.keys(), name
        for flag, old in released["flags"].items():
            new = by_name[flag]
            lists = {key: old[key] for key in ("names", "variables", "choices")}
            if not new["choices"]:  # it takes any text
                del lists["choices"]
            assert not lost(lists, new.get), (name, flag)
            assert new["takes_value"] == old["takes_value"], (name, flag)
            pairs.append((old, new))
        assert [old for old, new in pairs if old["many"] and not new["many"]] == [], name
        required = [new for old, new in pairs if old["required"]]
        for new in [*present["arguments"], *present["flags"].values()]:
            assert not new["required"] or any(new is each for each in required), (name, new)


def test_every_released_call_still_fits(surface):
    for path, released in surface["signatures"].items():
        present = parameters(public(path))
        by_name = {each["name"]: each for each in present}
        for position, old in enumerate(released):
            new = by_name.pop(old["name"], None)
            assert new, (path, old)
            if old["kind"] != "KEYWORD_ONLY":
                assert (present.index(new), new["kind"]) == (position, old["kind"]), (path, old)
            assert new["optional"] or not old["optional"], (path, old)
            assert "default" not in old or new.get("default") == old["default"], (path, old)
        assert [name for name, new in by_name.items() if not new["optional"]] == [], path


def test_the_values_and_the_results_keep_their_attributes(project, surface):
    def members(path):
        return [*dir(public(path)), *reading.attributes(public(path))]

    assert not lost(surface["values"], members)
    returned = reading.returned_values(project)
    assert not lost(surface["returned"], lambda name: dir(returned[name]))


def test_the_errors_keep_their_statuses_and_families(surface):
    for path, released in surface["errors"].items():
        error = public(path)("cause", "remedy")
        assert (error.message, error.remedy, error.findings) == ("cause", "remedy", ())
        assert error.exit_status == released["exit_status"], path
        assert set(released["bases"]) <= {base.__name__ for base in type(error).__mro__}, path
