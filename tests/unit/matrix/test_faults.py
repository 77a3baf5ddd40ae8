"""What is broken or ambiguous is refused, with its line and its cause."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from imagebuild.matrix.expand import load_matrix
from imagebuild.model.errors import InputError

AXES = "framework: torch==2.8.0, cuda: 12.8, python: 3.12"
COMMIT = "a" * 40


def test_every_fault_comes_at_once_with_its_line(refusal):
    message = refusal("""
        matrix:
          framework: [torch==2.8.0, pytorh==2.7.0]
          cuda:
            - 12.8
            - twelve
          pyhton: [3.12]
        targets: {gpus: [H8000]}
        runtime: {shm_size: 8}
        targets: {}
    """)
    assert [line.strip().partition(" ")[0] for line in message.splitlines()[1:]] == [
        f"matrix.yaml:{line}:" for line in (1, 2, 5, 6, 7, 8, 9)
    ]
    for hint in ("'python' is missing", "did you mean torch", "did you mean 'python'", "line 7"):
        assert hint in message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("matrix:\n\tcuda: 12.8", ":2: this line is not YAML: it is indented with a tab"),
        ("version: 1\nbase：debian", ":2: this line is not YAML: it has a full-width colon"),
        ("base:debian\nrelease: 1.0.0", ":1: this line is not YAML: a key needs a space"),
        ("version: 1\ntests: [true\nrelease: 1.0.0", ":2: a bracket or quote"),
        ("version: 1\n<<<<<<< HEAD\n", ":2: this line is not YAML: it holds a merge conflict"),
        ("version: 1\nbase: a\x01", ":2: this line holds a control character"),
        ("version: 1\n---\nversion: 1", ":3: a second document"),
        ("# no matrix yet", ":1: the file is empty"),
        ("- matrix", "expected `key: value` entries"),
        ("matrix:", "names no image"),
        ("base: a\nBase: b", ":2: 'Base' is set twice"),
        ("exclude: [*torch]", "names no anchor"),
        ("base: !!python/name:os.system x", "has no meaning here"),
        ("version: 2", "upgrade imagebuild"),
        ("cuda: 12.8", "belongs under `matrix`"),
        ("shm_size: 8g", "belongs under `runtime`"),
        (f"matrix: {{{AXES}, exclude: x}}", "belongs at the top"),
        ("matrix: {framework: torch, cuda: 12.8, python: 3.12}", "needs a version"),
        ("matrix: {framework: torch==2.8.0+cu126, cuda: 12.8, python: 3.12}", "tagged for CUDA"),
        ("exclude: [{cuda: }]", "would match every cell"),
        ("addons: [deepsped]", "did you mean 'deepspeed'"),
        ("launchers: [k9s]", "not a runtime"),
        ("allow: [everything]", "not a cause"),
        ("runtime: {stack: unlimited}", "NCCL"),
        ("runtime: {stack: 8192}", "give a unit"),
        ("runtime: {shm_size: -1}", "needs a size"),
        ("runtime: {ipc: shared}", "private, host"),
        ("release: 1.4.0+build", "must fit in a tag"),
        ("release: latest", "not a semantic version"),
        ("repository: ghcr.io/acme/ml:latest", "has a tag"),
        ("base: 'debian:12 AS x'", "not an image reference"),
        ('base: "debian\\nRUN id"', "not an image reference"),
        ("base: nvidia/cuda:{python}", "unknown placeholder"),
        (f"include: [{{{AXES}, name: ../up}}]", "cannot be part of a tag"),
        (f"include: [{{{AXES}, name: {'x' * 90}}}]", "longer than the limit"),
        ("packages: {apt: ['git; id']}", "not a package name"),
        ("packages: {apt: [--allow-unauthenticated]}", "not a package name"),
        ("packages: {pip: [--index-url x]}", "site settings"),
        ("packages: {pip: ['x @ https://example.com/x.whl']}", "not a wheel's whole name"),
        ("packages: {pip: [x.whl]}", "there is no file"),
        ("packages: {pip: [numpy>=1, <2]}", "quote a requirement"),
        ("packages: {pip: [numpy=1.26]}", "write =="),
        ("packages: {pip: ['x===$HOME']}", "no package can have"),
        ('packages: {pip: ["x\\n-e ."]}', "one plain line"),
        ("packages: {requirements: none.txt}", "there is no file 'none.txt'"),
        ("packages: {source: {name: x, git: 'https://example.com/x'}}", "go together"),
        ("packages: {source: {name: x, git: 'https://a.example/x', commit: main}}", "40 digits"),
        (f"packages: {{source: {{name: x, git: 'ext::sh -c id', commit: {COMMIT}}}}}", "no folder"),
        ("packages: {source: {name: x==1, path: .}}", "give only the name"),
        ("packages: {source: {name: x, imports: 'a;b'}}", "Python module"),
        ("env: {A B: x}", "not a variable's name"),
        ('env: {A: "x\\nRUN id"}', "one plain line"),
        ("env: [A=1, A=2]", "set twice"),
        ("env: [A=1, A =2]", "set twice"),
        ("env: {A: 1, 'A ': 2}", "set twice"),
        ("packages: {source: [my-op==1, My_Op==2]}", ":1: packages.source: my-op is listed twice"),
        ("steps:\n  - echo a: b", ":2: steps: expected text, found a mapping"),
        ("files: {source: ../secret, destination: /x}", "outside the matrix's folder"),
        ("files: {source: /etc/passwd, destination: /x}", "must be relative"),
        ("files: {source: ., destination: x}", "must be an absolute path"),
    ],
)
def test_a_fault_is_named(refusal, tmp_path, text, expected):
    assert expected in refusal(text)


def test_a_link_may_not_lead_out_of_the_folder(refusal, tmp_path):
    (tmp_path / "out").symlink_to(tmp_path.parent)
    assert "outside the matrix's folder" in refusal("files: {source: out, destination: /x}")


@pytest.mark.parametrize(
    "text",
    [
        f"packages: {{source: {{name: x, git: 'https://u:hunter2@example/x', commit: {COMMIT}}}}}",
        f"packages: {{source: {{name: x, git: 'https://u:[hunter2]@a/x', commit: {COMMIT}}}}}",
        "packages: {pip: ['git+https://hunter2@a.example/x']}",
        "repository: u:hunter2@a.example/x",
        "base: u:hunter2@a.example/x",
    ],
)
def test_a_password_is_refused_and_not_repeated(refusal, text):
    assert "hunter2" not in refusal(text)


def test_a_missing_file_points_to_init_or_to_its_twin(tmp_path):
    for remedy in ("imagebuild init", "matrix.yml"):
        with pytest.raises(InputError) as caught:
            load_matrix(tmp_path / "matrix.yaml")
        assert remedy in caught.value.remedy
        (tmp_path / "matrix.yml").touch()


KEYS = "matrix include exclude overrides select framework cuda python packages pip source env files"
WORDS = st.sampled_from([*KEYS.split(), "name", "git", "base", "<<", "12.8", "torch 2.8", "~", "."])
VALUES = st.recursive(
    WORDS | st.text(max_size=8).map(ascii),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.dictionaries(WORDS, inner, max_size=3).map(
            lambda entries: "{" + ", ".join(f"{k}: {v}" for k, v in entries.items()) + "}"
        )
    ),
    max_leaves=8,
)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(KEYS.split()), VALUES)
def test_any_shape_loads_or_is_an_input_error(load, key, value):
    try:
        cells = load(f"{key}: {value}").cells
    except InputError as error:
        assert "matrix.yaml:" in error.message  # noqa: PT017
    else:
        assert len(cells) <= 1
