from pathlib import Path

import pytest

from imagebuild.engine.buildx import BuildRequest, build_failure, find_buildx
from imagebuild.engine.client import _our_records
from tests.support.hosts import write_program

STEP_FAILED = ["#7 ERROR: process did not complete successfully", "ERROR: failed to solve"]


@pytest.mark.parametrize(
    ("tail", "status", "words"),
    [
        (["#7 0.3 E: Unable to locate package gti", *STEP_FAILED], 1, "locate package gti"),
        (["#7 9.1 Temporary failure resolving 'mirror'", *STEP_FAILED], 3, "could not download"),
        (["#7 4.0 cp: No space left on device", *STEP_FAILED], 3, "disk is full"),
        (["ERROR: write /var/lib/docker/x: no space left on device"], 3, "disk is full"),
        (["ERROR: Cannot connect to the Docker daemon at unix:///x"], 3, "does not answer"),
        # A step that recovered from a fault is not the one that failed.
        (["#5 1.0 Connection refused, retrying", "#7 0.1 oops", *STEP_FAILED], 1, "oops"),
    ],
)
def test_a_failure_is_put_down_to_its_cause(tail, status, words):
    error = build_failure(tail)
    assert error.exit_status == status
    assert words in error.message


def test_a_proxy_is_passed_by_name_and_a_path_stays_one_field():
    request = BuildRequest(
        Path(), "final", "linux/amd64", {"https_proxy": None}, secrets={"ca": Path("/a,b/ca.pem")}
    )
    assert "--build-arg=https_proxy" in request.flags()
    assert '--secret=id=ca,"src=/a,b/ca.pem"' in request.flags()


def test_only_our_build_cache_is_chosen_and_from_the_top_down():
    records = [
        {"ID": "base", "Description": "pulled"},
        {"ID": "copy", "Parent": "base", "Description": "fileop target"},
        {"ID": "ours", "Parents": ["copy"], "Description": "exec /imagebuild/link-libraries.sh"},
        {"ID": "theirs", "Parent": "base", "Description": "exec make"},
        {"ID": "derived", "Parent": "ours", "Description": "exec pip install"},
    ]
    assert _our_records(records) == ["ours", "copy", "base"]


def test_the_snaps_command_gives_way_to_a_buildx_that_can_read_tmp(tmp_path, monkeypatch):
    write_program(tmp_path, "snap", "#!/bin/sh\n")
    monkeypatch.setenv("PATH", write_program(tmp_path, "docker", "#!/bin/sh\n")["PATH"])
    assert find_buildx({}, "remote", lambda: Path("/fetched")).program == ("docker", "buildx")

    (tmp_path / "docker").unlink()
    (tmp_path / "docker").symlink_to("snap")  # as /snap/bin/docker is
    assert find_buildx({}, "remote", lambda: Path("/fetched")).program == ("/fetched",)
