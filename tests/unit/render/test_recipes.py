"""Recipes of the shipped lock, with the cell varied."""

import re
import subprocess
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagebuild.build.disk import disk_needed
from imagebuild.frameworks import commands_for
from imagebuild.lock.locking import current_lock
from imagebuild.matrix.plan import load_plan
from imagebuild.model.cell import Addon, Content, FileCopy, SourcePackage, Targets
from imagebuild.model.errors import InputError
from imagebuild.model.locked import LockedSource
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.recipe import ContextFile
from imagebuild.model.sizes import GIB
from imagebuild.model.steps import LayerKind
from imagebuild.render.folders import folder_contents
from imagebuild.render.recipes import make_recipe, recipes_for
from tests.support.cli import ROOT, imagebuild
from tests.support.workspace import TORCH_ID

PLAN = load_plan(ROOT / "matrix.yaml")
RECIPES = {recipe.id: recipe for recipe in recipes_for(PLAN, current_lock(PLAN))}
TORCH = RECIPES[TORCH_ID]


def varied(folder=ROOT, locked=TORCH.locked, **changes):
    return make_recipe(locked, replace(TORCH.cell, **changes), folder)


def dockerfile(recipe):
    return recipe.context["Dockerfile"].data.decode()


def keywords(recipe):
    lines = dockerfile(recipe).replace("\\\n", " ").split("\n")
    return [line.split()[0] for line in lines if line.strip() and not line.startswith("#")]


def test_the_committed_lock_and_dockerfiles_are_current():
    imagebuild("lock", "--check", cwd=ROOT)
    imagebuild("render", "--check", cwd=ROOT)


@pytest.mark.parametrize(
    ("name", "value", "stages"), [("TORCH_CUDA_ARCH_LIST", '"9.0;10.0"', 2), ("FORCE_CUDA", "1", 1)]
)
def test_what_stands_in_for_a_gpu_serves_builds_and_does_not_stay_set(name, value, stages):
    locked = next(recipe.locked for recipe in RECIPES.values() if recipe.locked.compiler)
    recipe = varied(locked=locked, own_addons=("deepspeed",), targets=Targets(("B300", "H100")))
    lines = [line for line in dockerfile(recipe).splitlines() if name in line]
    argument = f"ARG {name}={value}"
    assert lines == [argument] * stages + [f"ONBUILD {argument}"]
    script = recipe.context["scripts/entrypoint.sh"].data.decode()
    for device, expected in [("/dev/absent", value.strip('"')), ("/dev/null", "")]:
        command = ["sh", "-c", re.sub("/dev/(nvidiactl|dxg)", device, script), "-", "printenv"]
        done = subprocess.run([*command, name], capture_output=True, text=True)
        assert done.stdout.strip() == expected


def test_the_shipped_matrix_covers_what_it_should():
    stacks = [recipe.locked.stack for recipe in RECIPES.values()]
    assert 12 <= len(stacks) <= 16
    assert len({stack.framework for stack in stacks}) == 5
    assert {stack.cuda[:4] for stack in stacks} >= {"11.8", "12.8", "13.0"}
    assert len({stack.python[:4] for stack in stacks}) >= 3


def test_no_rendered_file_holds_an_address():
    for recipe in RECIPES.values():
        for name, file in recipe.context.items():
            assert not re.search(rb"https?://\w", file.data), name


def test_every_script_passes_shellcheck():
    scripts = {path.name: path for path in sorted(ROOT.glob("dockerfiles/**/*.sh"))}
    ours = [*ROOT.glob("imagebuild/render/scripts/*.sh"), ROOT / ".ci/run", ROOT / "scripts/setup"]
    spark = varied(own_addons=("spark",), needs=RuntimeNeeds(memlock=2**20, ipc="host"))
    entrypoint = spark.context["scripts/entrypoint.sh"].data
    subprocess.run(["shellcheck", *scripts.values(), *ours, "-"], input=entrypoint, check=True)


def test_each_locked_wheel_is_in_one_layer_and_pinned_by_hash():
    for recipe in RECIPES.values():
        layered = [f for layer in recipe.layers for f in layer.files]
        assert sorted(map(repr, layered)) == sorted(
            map(repr, recipe.locked.wheels + recipe.locked.python)
        )
        for layer in recipe.layers:
            pins = recipe.context[f"pins/{layer.name}.txt"].data.decode()
            assert all(file.sha256 in pins for file in layer.files)


def test_the_frameworks_on_one_cuda_share_their_lowest_layers():
    on_12_8 = [recipe for recipe in RECIPES.values() if recipe.cell.cuda == "12.8"]
    assert len({recipe.cell.framework for recipe in on_12_8}) == 4
    assert len({(recipe.system_hash, recipe.layers[:2]) for recipe in on_12_8}) == 1


def test_a_second_python_needs_disk_only_for_what_it_does_not_share():
    second = RECIPES["torch2.8.0-cuda12.8-py3.11"]
    nvidia = [[x for x in r.layers if x.kind is LayerKind.NVIDIA] for r in (TORCH, second)]
    assert nvidia[0] == nvidia[1]
    assert 11 * GIB < disk_needed([TORCH]) < 13 * GIB
    assert 3 * GIB < disk_needed([second], present=[TORCH]) < 4 * GIB


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({"needs": RuntimeNeeds(shm_size=GIB)}, {"runtime"}),
        ({"content": Content(apt=("git",))}, {"content"}),
        ({"base": "ubuntu:24.04"}, {"base", "system"}),
    ],
)
def test_a_change_shows_in_the_hash_and_in_its_own_part(changes, parts):
    changed = varied(**changes)
    assert changed.hash != TORCH.hash
    before, after = TORCH.claims.inputs, changed.claims.inputs
    assert {name for name in before if before[name] != after[name]} == parts


def test_a_copied_files_contents_are_in_the_hash(tmp_path):
    content = Content(files=(FileCopy("a.txt", "/opt/"),))
    hashes = set()
    for text in ("one", "two", "one"):
        (tmp_path / "a.txt").write_text(text)
        hashes.add(varied(tmp_path, content=content).hash)
    assert len(hashes) == 2


def test_a_link_cannot_carry_a_hosts_file_into_the_image(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/key").symlink_to(ROOT / "pyproject.toml")
    with pytest.raises(InputError, match="leads out"):
        varied(tmp_path, content=Content(files=(FileCopy("app", "/app"),)))


def test_a_pinned_base_is_named_by_digest():
    digest = "sha256:" + "a" * 64
    pinned = varied(locked=replace(TORCH.locked, base_digest=digest))
    assert f"ARG BASE=debian:12-slim@{digest}\n" in dockerfile(pinned)


def test_the_dnf_family_downloads_in_a_debian_stage():
    text = dockerfile(varied(base="rockylinux:9"))
    assert "/imagebuild/install-dnf.sh ca-certificates findutils gcc-c++" in text
    assert "FROM ${FETCH_BASE} AS fetch" in text


def test_a_base_with_its_own_user_is_built_on_as_root():
    assert "AS system\nUSER root\n" in dockerfile(varied(base="registry.example/notebook:1"))


@pytest.mark.parametrize(
    ("nccl", "is_set"),
    [(None, False), ("2.23.4", False), ("2.24.3", True), ("2.26.2", True), ("2.26.5", False)],
)
def test_an_nccl_that_cannot_fall_back_is_told_not_to_need_numa(nccl, is_set):
    locked = replace(TORCH.locked, stack=replace(TORCH.locked.stack, nccl=nccl))
    assert ("\nENV NCCL_CUMEM_HOST_ENABLE=0\n" in dockerfile(varied(locked=locked))) == is_set


def test_a_vendors_wheel_is_asked_of_its_index_alone():
    wheels = tuple(
        replace(wheel, source="pytorch-cu126") if wheel.name in ("torch", "filelock") else wheel
        for wheel in TORCH.locked.wheels
    )
    text = dockerfile(varied(locked=replace(TORCH.locked, wheels=wheels)))
    assert "ARG PYTORCH_CU126_INDEX=https://download.pytorch.org/whl/cu126" in text
    asked = re.findall(r'PYTHON_INDEX="\$PYTORCH_CU126_INDEX" .* (\S+)', text)
    assert asked == ["wheel-torch.txt", "wheel-filelock.txt"]


def test_nvcc_stays_in_the_builder_stage():
    package = SourcePackage("my_ops", git="https://git.example/ops", commit="a" * 40)
    source = LockedSource(package, "1.0", None, ())
    locked = replace(TORCH.locked, sources=(source,), compiler=TORCH.locked.python)
    text = dockerfile(varied(locked=locked, content=Content(sources=(package,))))
    builder, final = text.split("FROM prepared AS compile-my-ops")[1].split("AS final")
    assert text.count("--from=nvcc") == builder.count("--from=nvcc") == 1
    assert "COPY --from=compile-my-ops /layer/ /" in final


@pytest.mark.parametrize("cuda", [True, False])
def test_a_package_is_told_to_compile_its_cuda_code_only_where_it_has_nvcc(cuda):
    package = SourcePackage("ops", git="https://git.example/ops", commit="a" * 40, cuda=cuda)
    source = LockedSource(package, "1.0", None, ())
    locked = replace(TORCH.locked, sources=(source,), compiler=TORCH.locked.python if cuda else ())
    text = dockerfile(varied(locked=locked, content=Content(sources=(package,))))
    builder = text.split("FROM prepared AS compile-ops")[1].split("AS final")[0]
    assert text.count("FORCE_CUDA") == builder.count("\nARG FORCE_CUDA=1\n") == cuda


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% block extar %}{% endblock %}", "no block 'extar'"),
        ("RUN true", "no block"),
        ("{% block extra %}\n{% if %}{% endblock %}", r"mine\.j2:2"),
        ("{% block extra %}{{ nonsense }}{% endblock %}", "nonsense"),
        ("{% block extra %}{{ cell.__class__.__mro__ }}{% endblock %}", "unsafe"),
    ],
)
def test_a_broken_template_is_named(tmp_path, template, words):
    (tmp_path / "mine.j2").write_text(template)
    with pytest.raises(InputError, match=words):
        varied(tmp_path, content=Content(templates=("mine.j2",)))


def with_text(text):
    return Content(env=(("A", text),), steps=(text,), tests=(text,), apt=(text,))


@given(st.text(st.sampled_from("a \"'\\$`#{}%;\t你"), min_size=1))
def test_a_users_text_adds_no_instruction(text):
    assert keywords(varied(content=with_text(text))) == keywords(varied(content=with_text("a")))


def test_a_line_break_is_kept_in_a_step_and_refused_in_a_variable():
    text = "a\nUSER root"
    assert "USER" not in keywords(varied(content=Content(steps=(text,), tests=(text,))))
    with pytest.raises(InputError, match="line break"):
        varied(content=Content(env=(("A", text),)))


def with_addon(folder=ROOT, **keys):
    addon = Addon(**{"name": "mine", "check": "true"} | keys)
    return varied(folder, shared_addons=("jupyter", "mine"), defined_addons=(addon,))


def test_only_a_user_defined_addons_check_is_in_the_labels():
    recipe = with_addon(check="mine --version")
    assert recipe.claims.addon_checks == {"mine": "mine --version"}
    assert "imagebuild.addons.checks=" in dockerfile(recipe)
    assert "addons.checks" not in dockerfile(varied(shared_addons=("jupyter",)))


def test_an_addons_script_cannot_replace_one_of_ours():
    recipe = with_addon(scripts=(("fetch", "#!/bin/sh\n"),))
    assert "--mount=source=addons/fetch," in dockerfile(recipe)
    assert recipe.context["addons/fetch"] == ContextFile(b"#!/bin/sh\n", executable=True)
    assert recipe.context["scripts/fetch.sh"] == TORCH.context["scripts/fetch.sh"]


def test_an_addons_entrypoint_text_runs_before_the_command():
    script = with_addon(entrypoint="export A='{{ 1 }}'").context["scripts/entrypoint.sh"].data
    done = subprocess.run(["sh", "-c", script, "-", "printenv", "A"], capture_output=True)
    assert done.stdout == b"{{ 1 }}\n"


@pytest.mark.parametrize(
    "keys",
    [
        lambda text: {"entrypoint": text},
        lambda text: {"check": text},
        lambda text: {"scripts": (("a", text),)},
        lambda text: {"content": Content(steps=(text,))},
    ],
)
def test_a_users_comment_is_in_the_hashes(keys):
    one, two = (with_addon(**keys(f"true\n# {word}\ntrue")) for word in ("one", "two"))
    assert one.hash != two.hash
    assert one.claims.inputs["content"] != two.claims.inputs["content"]


def test_a_comment_in_a_users_template_is_in_the_hashes(tmp_path):
    recipes = []
    for word in ("one", "two"):
        text = f"{{% block system %}}\nCOPY <<END /a\n# {word}\nEND\n{{% endblock %}}"
        (tmp_path / "mine.j2").write_text(text)
        recipes.append(varied(tmp_path, content=Content(templates=("mine.j2",))))
    assert len({each.hash for each in recipes}) == 2


def test_a_module_wraps_the_frameworks_own_commands():
    folders = folder_contents(replace(PLAN, launchers=("module",)), RECIPES.values())
    for name, files in folders.items():
        assert (f"wrappers/{name}/torchrun" in files) == name.startswith("torch")
        assert commands_for(name) == (("torchrun",) if name.startswith("torch") else ())
