"""Files as people save and type them."""

import pytest

from imagebuild.matrix.expand import load_matrix
from imagebuild.model.errors import InputError

CLEAN = """\
version: 1
repository: ghcr.io/acme/ml
release: 1.4.0
matrix:
  framework: [torch==2.8.0, paddle==2.6.2]
  cuda: [12.8]
  cudnn: [auto, 9.10]
  python: [3.10, 3.12]
targets: {gpus: [A100, H800]}
runtime: {shm_size: 8g, memlock: unlimited}
packages: {apt: [git], pip: [numpy>=1.26]}
"""


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("version: 1\n", ""),
        ("version: 1", "---\nVersion: '1'  # 版本"),
        ("version: 1", "```yaml\nversion: 1"),
        ("version: 1", "version: 1\nexclude:\ninclude: []\nenv: {}\ntests:\n  -\n\t"),
        ("ghcr.io/acme/ml", "ghcr.io/Acme/ML/"),
        ("1.4.0", "v1.4"),
        ("matrix:", "MATRIX :"),
        ("\n  ", "\n\xa0\xa0"),
        ("torch==2.8.0", "PyTorch 2.8"),
        ("torch==2.8.0", "pytorch:2.8.0"),
        ("torch==2.8.0", "torch: 2.8.0"),
        ("torch==2.8.0", "torch == 2.8.0, torch==2.8"),
        ("torch==2.8.0", "torch==2.8.0+cu128"),
        ("[torch==2.8.0, paddle==2.6.2]", "{torch: [2.8.0], paddlepaddle-gpu: 2.6.2}"),
        ("[12.8]", "cu128"),
        ("[12.8]", "１２．８"),
        ("[12.8]", "'12.8'\n  nccl:\n  platform: AMD64"),
        ("[12.8]", "!!str 12.8"),
        ("[3.10, 3.12]", "[cp312, py310, 3.12]"),
        ("[3.10, 3.12]", "[cp310-cp310, cp312-cp312-manylinux_2_28_x86_64]"),
        ("[3.10, 3.12]", "3.12, 3.10"),
        ("[3.10, 3.12]", "[3.10，3.12]"),
        ("[3.10, 3.12]", "\n  - 3.10\n  - Python 3.12"),
        ("[auto, 9.10]", "[AUTO, v9.10]"),
        ("matrix:\n", "x-common: &common {cuda: 11.8, nccl: auto}\nmatrix:\n  <<: *common\n"),
        ("[A100, H800]", "[NVIDIA H800, a100, A100-SXM4-80GB]"),
        ("shm_size: 8g", "shm-size: 8G"),
        ("shm_size: 8g", "SHM Size: 8Gi"),
        ("8g", "8 GB"),
        ("unlimited", "-1"),
        ("[git]", "git"),
        ("[numpy>=1.26]", "[NumPy >= 1.26, numpy>=1.26]"),
    ],
)
def test_another_spelling_gives_the_same_matrix(load, clean, typed):
    assert clean in CLEAN
    assert load(CLEAN.replace(clean, typed)) == load(CLEAN)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-8"])
def test_another_encoding_gives_the_same_matrix(load, encoding, ending):
    text = f"# 训练镜像\n{CLEAN}env: {{GREETING: 你好}}\n"
    expected = load(text)
    expected.file.write_bytes(text.replace("\n", ending).encode(encoding))
    assert load_matrix(expected.file) == expected


@pytest.mark.parametrize(("word", "encoding"), [("Köln", "cp1252"), ("训练", "gbk")])
def test_a_legacy_encoding_is_harmless_in_a_comment_and_refused_in_a_value(load, word, encoding):
    expected = load(CLEAN)
    expected.file.write_text(f"# {word}\n{CLEAN}", encoding=encoding)
    assert load_matrix(expected.file) == expected

    expected.file.write_text(
        f"# {word}\nenv:\n  A: |\n    a\n    {word}\n{CLEAN}", encoding=encoding
    )
    with pytest.raises(InputError, match=r":5: this line has bytes that are not UTF-8.*iconv"):
        load_matrix(expected.file)


def test_versions_are_read_as_typed(load):
    matrix = load("matrix: {framework: torch 2.10, cuda: 12.8.1, cudnn: [9.1, 9.10], python: 3.10}")
    assert [cell.id for cell in matrix.cells] == [
        "torch2.10.0-cuda12.8.1-cudnn9.1-py3.10",
        "torch2.10.0-cuda12.8.1-cudnn9.10-py3.10",
    ]
