import textwrap

import pytest

from imagebuild.matrix.expand import load_matrix
from imagebuild.model.errors import InputError

ONE_CELL = "matrix: {framework: torch==2.8.0, cuda: 12.8, python: 3.12}\n"


@pytest.fixture
def write(tmp_path):
    """Write a matrix. One that names no image gets a single cell, on its last line."""

    def write(text):
        text = textwrap.dedent(text).strip("\n") + "\n"
        named = "matrix" in text.lower() or "include" in text
        (tmp_path / "matrix.yaml").write_text(text if named else text + ONE_CELL, "utf-8")
        return tmp_path / "matrix.yaml"

    return write


@pytest.fixture
def load(write):
    return lambda text: load_matrix(write(text))


@pytest.fixture
def refusal(load, tmp_path):
    def refusal(text):
        with pytest.raises(InputError) as caught:
            load(text)
        return caught.value.message.replace(f"{tmp_path}/", "")

    return refusal
