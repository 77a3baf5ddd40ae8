"""A draft makes its layers on demand, and says at once if one fails."""

import json
from concurrent.futures import Future

import pytest

from imagebuild.build.draft import Draft, PlannedLayer
from imagebuild.oci.image import Image

EMPTY = Draft.on(Image(json.dumps({"config": {"Env": ["PATH=/bin"]}}).encode(), ()))


def in_background(future):
    return PlannedLayer("layer", lambda: "identity", future.result, start=lambda: future)


def test_a_failure_above_does_not_wait_for_a_download_below():
    download, apt = Future(), Future()
    apt.set_exception(OSError("no such package"))
    with pytest.raises(OSError, match="no such package"):
        EMPTY.with_layers(in_background(download), in_background(apt)).image()


def test_it_is_hashed_without_making_a_layer():
    draft = EMPTY.with_layers(PlannedLayer("layer", lambda: "identity", pytest.fail))
    assert draft.identity() != EMPTY.identity()
    assert draft.with_working_folder("app").identity() != draft.identity()
