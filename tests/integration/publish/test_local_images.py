"""Images that are built, and not published yet."""

import json

from imagebuild.engine.ledger import find_report, save_report
from imagebuild.model.report import Check, Report, Status
from tests.support.registry import running_registry
from tests.support.workspace import TORCH_ID


def test_a_local_image_is_up_to_date_but_still_needs_a_job(built_workspace):
    assert built_workspace.run("plan", "--changed").stdout == "0 to build, 1 up to date.\n"
    jobs = json.loads(built_workspace.run("plan", "--changed", "--format", "github").stdout)
    assert [job["images"] for job in jobs["include"]] == [TORCH_ID]


def test_with_no_repository_the_catalogue_lists_local_images(
    built_workspace, built_image, tmp_path
):
    printed = built_workspace.run("catalog", "--output", tmp_path, "--json").stdout
    [image] = json.loads(printed)["images"]
    assert (image["reference"], image["tiers"]) == (built_image, ["static"])
    assert "pull" not in image["commands"]


def test_push_verifies_an_image_that_has_no_pass_on_record(built_workspace, built_image, engine):
    image_id = engine.image(built_image).id
    passed = find_report(image_id)
    save_report(Report(image_id, (Check("earlier", Status.FAILED, ""),)))
    try:
        with running_registry() as server:
            result = built_workspace.run("push", env={"IMAGEBUILD_REPOSITORY": f"{server.host}/ml"})
        assert find_report(image_id).passed
    finally:
        save_report(passed)
    assert result.stdout.splitlines()[1].split()[:2] == [TORCH_ID, "pushed"]
