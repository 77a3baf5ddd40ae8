"""What the client does when it races with the engine, which a real one shows only by chance."""

from unittest.mock import Mock

from docker.errors import APIError, NotFound
from requests import ReadTimeout

from imagebuild.engine.client import Engine


def test_a_container_that_the_engine_is_removing_is_watched_until_it_has_gone():
    api = Mock()
    api.remove_container.side_effect = APIError("removal is already in progress")
    api.wait.side_effect = ReadTimeout
    api.inspect_container.side_effect = [{}, {}, NotFound("no such container")]

    Engine(api).remove_container("id")

    assert api.inspect_container.call_count == 3
