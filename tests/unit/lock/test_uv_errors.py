from imagebuild.resolve.uv import _failure


def test_a_servers_status_reaches_the_message():
    error = _failure(
        "error: Failed to unzip wheel: six-1.0-py3-none-any.whl\n"
        "  cause: an upstream reader returned an error\n"
        "  cause: HTTP status server error (500 Internal Server Error) for url (http://m/six)\n",
        {},
    )
    assert error.exit_status == 3
    assert "six-1.0-py3-none-any.whl: HTTP status server error (500" in error.message
