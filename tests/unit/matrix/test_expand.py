import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from imagebuild.model.cell import Content, FileCopy, SourcePackage, Targets
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.sizes import GIB

AXES = "framework: torch==2.8.0, cuda: 12.8, python: 3.12"
FOUR = "matrix: {framework: [torch==2.8.0, jax==0.6.2], cuda: 12.8.1, python: [3.10, 3.12]}\n"
COMMIT = "0123456789abcdef0123456789abcdef01234567"


def ids(matrix):
    return [cell.id for cell in matrix.cells]


def test_an_id_has_its_own_addons_platform_and_name_but_not_shared_addons(load):
    matrix = load(f"""
        addons: jupyter
        include:
          - {{{AXES}, nccl: 2.28, addons: [openmpi, devel], platform: arm64, name: Big}}
    """)
    (cell,) = matrix.cells
    assert cell.id == "torch2.8.0-cuda12.8-nccl2.28-py3.12-devel-openmpi-arm64-big"
    assert (cell.required, cell.addons) == (True, ("devel", "jupyter", "openmpi"))


@pytest.mark.parametrize(
    ("selector", "left"),
    [
        ("{framework: jax}", ["torch-3.10", "torch-3.12"]),
        ("{framework: torch 2.8, python: py310}", ["jax-3.10", "jax-3.12", "torch-3.12"]),
        ("{cuda: 12.8, python: [3.9, 3.10], cudnn: auto}", ["jax-3.12", "torch-3.12"]),
        ("'jax*-py3.12'", ["jax-3.10", "torch-3.10", "torch-3.12"]),
    ],
)
def test_exclude(load, selector, left):
    matrix = load(f"{FOUR}exclude: [{selector}]")
    assert [f"{cell.framework}-{cell.python}" for cell in matrix.cells] == left
    assert matrix.warnings == ()


def test_a_selector_that_matches_nothing_is_pointed_out(load):
    matrix = load(f"{FOUR}exclude:\n  - {{python: 3.1}}\noverrides: {{select: tf*, addons: devel}}")
    assert len(matrix.cells) == 4
    assert [warning.split(":")[1] for warning in matrix.warnings] == ["3", "4"]


def test_exclude_does_not_reach_include(load):
    matrix = load(f"{FOUR}exclude: '*'\ninclude: {{{AXES}}}")
    assert ids(matrix) == ["torch2.8.0-cuda12.8-py3.12"]


def test_naming_a_cell_again_makes_it_required(load):
    (cell,) = load(f"matrix: {{{AXES}}}\ninclude: [{{{AXES}, allow: numpy-abi}}, {{{AXES}}}]").cells
    assert (cell.required, cell.allow) == (True, {"numpy-abi"})


def test_two_different_images_may_not_share_an_id(refusal):
    message = refusal(f"matrix: {{{AXES}}}\ninclude:\n  - {{{AXES}, packages: {{apt: git}}}}")
    assert message.startswith("matrix.yaml:3: another, different image already has the id")


def test_options_are_laid_down_from_the_top_to_the_entry(load):
    matrix = load(f"""
        matrix: {{framework: jax==0.6.2, cuda: 12.8, python: 3.12}}
        targets: {{gpus: A100, driver: 535}}
        runtime: {{shm_size: 2g}}
        packages: {{apt: git, source: x==1}}
        env: {{A: top, B: top, C: top}}
        overrides:
          - select: [{{framework: torch}}, "torch*"]
            base: nvidia/cuda:{{cuda}}-base-ubuntu22.04
            addons: devel
            env: {{B: override, C: override}}
            steps: echo once
        include:
          - {{{AXES}, targets: {{gpus: H800}}, runtime: {{ipc: host}}, env: [C=own],
             packages: {{apt: vim, source: x==2}}}}
    """)
    jax, torch = matrix.cells
    assert (jax.base, jax.addons, jax.content.apt) == ("debian:12-slim", (), ("git",))
    assert torch.id == "torch2.8.0-cuda12.8-py3.12"
    assert (torch.base, torch.addons) == ("nvidia/cuda:12.8.1-base-ubuntu22.04", ("devel",))
    assert torch.targets == Targets(("H800",), "535")
    assert torch.needs == RuntimeNeeds(shm_size=2 * GIB, ipc="host")
    assert torch.content == Content(
        apt=("git", "vim"),
        sources=(SourcePackage("x", "==2"),),
        env=(("A", "top"), ("B", "override"), ("C", "own")),
        steps=("echo once",),
    )


def test_the_users_own_content(load, tmp_path):
    (tmp_path / "my ops").mkdir()
    (tmp_path / "my ops/extra.j2").touch()
    (cell,) = load(f"""
        packages:
          source:
            - {{name: My_Op, path: ./my ops/, cuda: no, imports: my_op._C, env: {{MAX_JOBS: 2}}}}
            - {{name: a, git: "git@example.com:acme/a.git", commit: {COMMIT.upper()}}}
            - {{name: b, git: my ops, commit: {COMMIT}}}
        env: {{PRICE: " $5 ", EMPTY: , SWITCH: on, VERSION: 1.10}}
        files: {{source: my ops, destination: /opt//app/}}
        templates: my ops\\extra.j2
        steps:
          - |
            cd /opt/app
            make
    """).cells
    assert cell.content == Content(
        sources=(
            SourcePackage(
                "my-op", path="my ops", cuda=False, env=(("MAX_JOBS", "2"),), imports=("my_op._C",)
            ),
            SourcePackage("a", git="ssh://git@example.com/acme/a.git", commit=COMMIT),
            SourcePackage("b", git=(tmp_path / "my ops").as_uri(), commit=COMMIT),
        ),
        env=(("EMPTY", ""), ("PRICE", " $5 "), ("SWITCH", "on"), ("VERSION", "1.10")),
        files=(FileCopy("my ops", "/opt/app/"),),
        steps=("cd /opt/app\nmake",),
        templates=("my ops/extra.j2",),
    )


def test_requirements_files_are_read_as_pip_reads_them(load, refusal, tmp_path):
    (tmp_path / "deps").mkdir()
    main = "# 依赖\r\nnumpy >=1.26, \\\r\n  <2  # why\r\n\r\n-r more.txt\r\n"
    (tmp_path / "deps/main.txt").write_bytes(main.encode("utf-16"))
    (tmp_path / "deps/more.txt").write_text("Tqdm[slack]; os_name=='posix'\n-r main.txt")
    text = "packages: {pip: rich, requirements: deps/main.txt}"
    expected = ("numpy<2,>=1.26", "rich", 'tqdm[slack]; os_name == "posix"')
    assert load(text).cells[0].content.pip == expected
    (tmp_path / "deps/more.txt").write_text("tqdm\n--no-such-option\n-e ./missing")
    assert "deps/more.txt:2: " in refusal(text)
    assert "deps/more.txt:3: " in refusal(text)


LISTS = {
    "framework": ["torch==2.8.0", "jax==0.6.2", "tf 2.20"],
    "cuda": ["12.6", "12.8"],
    "python": ["3.10", "3.11", "3.12"],
    "exclude": [{"framework": "jax", "cuda": "12.6"}, {"python": "3.11"}, "tensor*py3.10"],
    "include": [
        {"framework": "torch 2.8", "cuda": "12.8", "python": "3.12", "allow": "numpy-abi"},
        {"framework": "torch 2.8", "cuda": "12.8", "python": "3.12"},
        {"framework": "torch 2.6", "cuda": "12.4", "python": "3.11"},
    ],
    "gpus": ["A100", "H800"],
    "pip": ["rich", "tqdm"],
}


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.fixed_dictionaries({key: st.permutations(values) for key, values in LISTS.items()}))
def test_expansion_does_not_depend_on_the_order_of_lists(load, shuffled):
    def text(lists):
        return json.dumps(
            {
                "matrix": {axis: lists[axis] for axis in ("framework", "cuda", "python")},
                "exclude": lists["exclude"],
                "include": lists["include"],
                "targets": {"gpus": lists["gpus"]},
                "packages": {"pip": lists["pip"]},
            }
        )

    assert load(text(shuffled)) == load(text(LISTS))
