"""An old package gets the dependencies of its own time, and a lock is the same on every mirror."""

import shutil
from datetime import UTC, datetime

import pytest

from imagebuild.lock.locking import site_for, trial_lock
from imagebuild.matrix.plan import load_plan
from imagebuild.model.errors import NetworkError
from imagebuild.model.report import ImportFault
from imagebuild.model.stack import Platform
from imagebuild.resolve.ages import OwnTimes, could_mend, installed_versions
from imagebuild.resolve.request import TargetSystem
from imagebuild.resolve.resolver import Resolver
from tests.support.wheels import make_sdist
from tests.support.workspace import TORCH_ID

pytestmark = pytest.mark.extended

SYSTEM = TargetSystem("3.12.0", "2.36", Platform.AMD64)
IN_DEMO = ImportFault("demo", ("demo",), "hub")


@pytest.fixture
def release(project):
    def publish(day, name, version, *requires, **options):
        project.index.dates[project.publish(name, version, *requires, **options).name] = day

    publish("2022-01-01", "hub", "1.0", files={"hub/__init__.py": "class Folder: ..."})
    publish("2023-01-01", "hub", "2.0", files={"hub/__init__.py": "class Folder: ..."})
    publish("2024-01-01", "hub", "3.0")
    publish("2025-01-01", "hub", "4.0")
    publish("2022-01-01", "table", "1.0")
    publish("2025-01-01", "table", "2.0")
    publish("2022-06-01", "demo", "1.0", "hub")
    return publish


def first_trial(project, fault, *project_times):
    """What the first trial for a fault would change."""
    lock = project.lock()
    plan = load_plan(project.workspace / "matrix.yaml")
    before, site = lock.images[TORCH_ID], site_for(plan)
    for attempt in OwnTimes(before, SYSTEM, project_times, Resolver(site, print)).attempts(fault):
        resolver = Resolver(site, print, attempt.ceilings)
        after = trial_lock(plan, lock, TORCH_ID, resolver).images[TORCH_ID]
        if could_mend(fault, before, after):
            return dict(installed_versions(after).items() - installed_versions(before).items())
    return None


def test_only_what_the_old_package_needs_goes_back(project, release):
    assert first_trial(project.require("demo==1.0\ntable"), IN_DEMO) == {"hub": "1.0"}


def test_a_later_package_holds_a_dependency_as_near_to_that_time_as_it_can(project, release):
    release("2023-02-01", "models", "1.0", "hub>=2")
    assert first_trial(project.require("demo==1.0\nmodels==1.0"), IN_DEMO) == {"hub": "2.0"}


def test_a_release_with_no_wheel_for_this_python_is_passed_over(project, release):
    release("2021-01-01", "old", "1.0", "fast")
    release("2020-06-01", "fast", "1.0", tag="cp38-cp38-manylinux2014_x86_64")
    make_sdist(project.index.folder, "fast", "1.0", {"setup.py": ""})
    release("2024-01-01", "fast", "2.0")
    release("2025-01-01", "fast", "3.0")
    fault = ImportFault("old", ("old",), "fast")
    assert first_trial(project.require("old"), fault) == {"fast": "2.0"}


def test_what_the_project_pins_or_locks_stays(project, release):
    assert first_trial(project.require("demo==1.0\nhub==4.0"), IN_DEMO) is None
    project.put("pyproject.toml", "[project]\nname='a'\nversion='1'\ndependencies=['demo']")
    project.uv("lock")
    assert first_trial(project.write(packages={"requirements": "uv.lock"}), IN_DEMO) is None


def test_a_new_package_goes_back_to_the_time_of_an_old_one_that_it_calls(project, release):
    release("2023-01-10", "tuning", "1.0", "hub")
    release("2025-02-01", "tuning", "2.0", "hub")
    fault = ImportFault("tuning", ("tuning",), "hub")
    assert first_trial(project.require("tuning\nhub==2.0"), fault) == {"tuning": "1.0"}


def test_a_package_that_fails_alone_goes_back_to_the_frameworks_time(project, release):
    project.index.dates["torch-2.8.0-py3-none-any.whl"] = "2024-02-01"
    release("2025-01-01", "torch", "2.9.0")
    assert first_trial(project.require("hub"), ImportFault("hub")) == {"hub": "3.0"}


def test_the_projects_own_import_goes_by_its_time_or_else_by_the_name(project, release):
    fault = ImportFault(lacking="hub", error="cannot import name 'Folder' from 'hub'")
    project.require("hub\ntable")
    then = datetime(2022, 3, 1, tzinfo=UTC)
    assert first_trial(project, fault, then) == {"hub": "1.0", "table": "1.0"}
    assert first_trial(project, fault, then.replace(year=2024)) == {"hub": "2.0"}
    assert first_trial(project, fault) == {"hub": "2.0"}
    assert (
        first_trial(project, ImportFault(lacking="hub", error="No module named 'hub.typo'")) is None
    )


def test_a_release_from_before_a_package_pinned_the_framework_is_no_fit(project):
    project.publish("server", "0.1", "torch")
    project.publish("server", "3.0", "torch==2.9.0")
    assert project.require("server").versions()["server"] == "0.1"
    project.lock_file.unlink()
    project.publish("server", "1.0", "torch==2.4.0")
    assert "No release of server is made for torch 2.8.0" in project.refusal()


def test_older_source_archives_are_read_until_one_fits(project):
    for minor in range(7):
        needs = ["torch>=2.9" if minor else "torch"]
        make_sdist(project.index.folder, "speed", f"1.{minor}", {"setup.py": ""}, needs)
    assert [source.version for source in project.require("speed").image().sources] == ["1.0"]


@pytest.mark.parametrize("kept", [{}, {"hub-1.0-py3-none-any.whl": None}], ids=["none", "some"])
def test_a_mirror_that_lacks_upload_times_gives_the_same_lock(
    project, release, other, monkeypatch, kept
):
    project.require("demo\ntable", exclude_newer="2022-12-31").lock()
    expected = project.lock_file.read_text()
    assert project.versions()["hub"] == "1.0"
    project.lock_file.unlink()
    shutil.copytree(project.index.folder, other.folder, dirs_exist_ok=True)
    other.dates = kept and project.index.dates | kept
    other.password = "s3cret"
    monkeypatch.setenv("IMAGEBUILD_PYTHON_INDEX", other.url.replace("//", "//builder:s3cret@"))
    project.index.requests.clear()
    project.lock()
    assert project.lock_file.read_text() == expected
    assert not project.has_said("warning")
    assert not [path for _, path, _ in project.index.requests if path.startswith("/files/")]


def test_upload_times_that_cannot_be_had_are_no_conflict(project, release, other, monkeypatch):
    project.index.dates.clear()
    project.require("hub", exclude_newer="2022-12-31").lock()
    assert project.has_said("`exclude_newer` is not applied to hub")

    project.lock_file.unlink()
    other.password = "s3cret"
    monkeypatch.setenv("IMAGEBUILD_UPLOAD_TIMES", other.url)
    with pytest.raises(NetworkError, match="does not say when its files were uploaded"):
        project.lock()
    assert project.require("hub").versions()["hub"] == "4.0"


def test_a_package_is_not_left_old_for_the_sake_of_an_indirect_dependency(project):
    for version in ("12.0", "16.0"):
        project.publish("sockets", version)
    project.publish("ui-client", "1.0", "sockets<13")
    project.publish("ui-client", "2.0")
    project.publish("ui", "3.0", "ui-client")
    project.publish("ui", "4.0", "ui-client==1.0")
    project.publish("api", "1.0", "sockets")
    project.publish("app", "1.0", "ui")
    versions = project.require("api\napp").versions()
    assert (versions["ui"], versions["sockets"]) == ("4.0", "12.0")
