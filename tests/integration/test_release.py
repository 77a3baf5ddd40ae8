"""What each release left in an engine or a cache is still read, and its JSON still printed."""

import shutil

import pytest

import imagebuild
from tests.support.release import (
    RELEASES,
    engine_outputs,
    keep_report,
    key_paths,
    leaves,
    read_json,
    stand_in,
)
from tests.support.small_image import read_report
from tests.support.workspace import TORCH_ID, Workspace

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture(scope="module")
def outputs(built_workspace, tmp_path_factory, engine):
    return engine_outputs(built_workspace, tmp_path_factory.mktemp("outputs"), engine)


@pytest.fixture
def left_behind(release, tmp_path, engine):
    """A workspace whose image has the released labels, and nothing of torch."""
    workspace = Workspace(tmp_path, {"XDG_CACHE_HOME": str(tmp_path / "cache")}).write()
    image = stand_in(workspace, read_json(release / "labels.json"))
    keep_report(read_json(release / "report.json"), image, tmp_path / "cache")
    yield workspace
    workspace.remove_images(engine)


def test_every_json_key_is_still_printed(release, outputs):
    for name, keys in read_json(release / "surface.json")["json_with_engine"].items():
        assert not set(keys) - key_paths(outputs[name]), name


def test_a_built_image_has_every_label(release, built_image, engine):
    # The others depend on the matrix, and the Dockerfile's test has them.
    optional = {"imagebuild.gpu.targets", "imagebuild.tests"}
    released = read_json(release / "labels.json").keys()
    assert not released - optional - engine.image(built_image).labels.keys()


def test_verify_returns_the_released_attributes(release, left_behind):
    report = imagebuild.verify(f"{left_behind.repository}:{TORCH_ID}")
    assert not report.passed
    assert not set(read_json(release / "surface.json")["report"]) - set(dir(report))


def test_the_report_is_read_whole_and_spares_a_verification(
    release, built_workspace, built_image, engine, tmp_path
):
    report = read_json(release / "report.json")
    keep_report(report, engine.image(built_image).id, tmp_path)
    result = built_workspace.build(env={"XDG_CACHE_HOME": str(tmp_path)})[TORCH_ID]
    assert (result["status"], result["log"]) == ("unchanged", None)
    for released, present in zip(report["checks"], result["checks"], strict=True):
        assert leaves(released) <= leaves(present)


def test_the_catalogue_is_replaced_and_reads_the_labels_as_before(release, left_behind):
    (left_behind / "catalog").mkdir()
    file = shutil.copy(release / "catalog.json", left_behind / "catalog/catalog.json")
    left_behind.run("catalog")
    [released], [present] = (read_json(f)["images"] for f in (release / "catalog.json", file))
    assert present["reference"] == f"{left_behind.repository}:{TORCH_ID}"
    versions = ("version", "cuda", "cudnn", "nccl", "python")
    for key in (*versions, "architectures", "lowest_driver", "created", "tiers"):
        assert present[key] == released[key], key


def test_an_image_starts_with_the_needs_in_its_labels(release, left_behind, tmp_path_factory):
    image, no_matrix = f"{left_behind.repository}:{TORCH_ID}", tmp_path_factory.mktemp("empty")
    given = read_report(Workspace(no_matrix).run("run", image, "--", "report").stdout)
    labels = read_json(release / "labels.json")
    for need in ("shm-size", "memlock", "stack"):
        size = labels[f"imagebuild.runtime.{need}"]
        kib = int(size[:-1]) * 1024 ** "kmg".index(size[-1])
        assert given[f"{need.removesuffix('-size')}_kib"] == str(kib), need
