"""A newer CUDA on an older driver: `check`, `run`, the catalogue and the entry point agree."""

import json
import subprocess
from dataclasses import replace

import pytest

import imagebuild
from imagebuild.compat.advice import OPEN, advise
from imagebuild.lock.locking import current_lock
from imagebuild.matrix.plan import load_plan
from imagebuild.model.claims import from_labels, to_labels
from imagebuild.model.errors import InputError
from imagebuild.model.finding import Cause, errors_among
from imagebuild.model.report import Check, Report, Status
from imagebuild.model.stack import ForwardDriver, Platform
from imagebuild.publish.catalog import HardwareVerdicts
from imagebuild.render.recipes import make_recipe, recipes_for
from imagebuild.run.host import Host, HostGpu
from imagebuild.run.search import FoundImage, choose_image, findings_on
from tests.support.cli import ROOT
from tests.support.hosts import MIDDLE, NEW

FORWARD = ForwardDriver("590.48.01", ("535", "550", "570", "575"))
AIDED = replace(NEW, stack=replace(NEW.stack, forward_driver=FORWARD))
# The data's name for each card, and the name and capability that nvidia-smi gives.
CARDS = {"H800": ("NVIDIA H800", "9.0"), "RTX 4090": ("NVIDIA GeForce RTX 4090", "8.9")}


def host(card, driver):
    return Host((HostGpu(0, *CARDS[card]),), driver)


@pytest.mark.parametrize(
    ("cuda", "gpu", "driver", "chosen"),
    [
        ("13.0", "H800", "535.104.05", "590.48.01 for 535 550 570 575"),
        ("13.2", "A100", "570", "595.45.04 for 535 570"),
        ("13.2", "A100", "550", "590.48.01 for 535 550 570 575"),  # the newer does not serve it
        ("13.4", "A100", "535", "595.45.04 for 535 570"),
        ("13.0", "H800", "560", None),  # none lists that branch
        ("13.0", "H800", "580", None),
        ("12.8", "H800", "535", None),
        ("13.0", "RTX 4090", "550", None),
        ("13.0", "sm_90", "550", None),
        ("13.0", None, "550", None),
    ],
)
def test_it_is_chosen_only_where_it_is_needed_and_serves(judged, cuda, gpu, driver, chosen):
    judgement = judged("none", cuda, "3.12", gpu, driver)

    assert judgement.forward_driver == ForwardDriver.parse(chosen or "")
    assert bool(judgement.errors) == (not chosen and cuda != "12.8" and driver != "580")


@pytest.mark.parametrize(
    "axes",
    [
        {"platform": Platform.ARM64},
        {"allow": frozenset([Cause.DRIVER_TOO_OLD])},
        {"base": "nvidia/cuda:13.0.2-base-ubuntu24.04"},
    ],
)
def test_some_cells_never_get_it(judged, axes):
    assert judged("none", "13.0", "3.12", "H800", "550", **axes).forward_driver is None


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("branch", ["535", "550", "560", "575", "580"])
def test_check_run_and_the_catalogue_agree(card, branch, tmp_path):
    works = branch == "580" or (card == "H800" and branch != "560")
    machine = host(card, f"{branch}.104.05")
    (tmp_path / "host.json").write_text(json.dumps(machine.as_profile()))
    checked = imagebuild.check("torch==2.9.1", cuda="13.0", host=tmp_path / "host.json").answer
    verdicts = HardwareVerdicts()
    table, lists = verdicts.table(AIDED.stack), verdicts.as_json()
    [row] = [gpu["row"] for gpu in lists["gpus"] if gpu["name"] == card]

    assert (not checked.errors) == works
    assert (not errors_among(findings_on(machine, from_labels(to_labels(AIDED)).stack))) == works
    assert lists["outcomes"][table[row][lists["drivers"].index(branch) + 1]]["works"] == works


def test_what_needs_no_such_help_is_preferred(cell):
    answer = advise(cell("torch 2.9.1", OPEN, "3.12", "H800", "535")).answer
    assert (answer.forward_driver, answer.errors) == (None, ())

    report = Report("id", (Check("import", Status.PASSED, ""),))
    aided, older = (FoundImage(each.id, each, True, report=report) for each in (AIDED, MIDDLE))
    assert choose_image("torch", [aided, older], host("H800", "550.54.15")).image == older
    assert choose_image("torch", [aided, older], host("H800", "580.65.06")).image == aided
    assert choose_image("torch", [aided], host("H800", "550.54.15")).image == aided


def test_a_damaged_label_is_refused():
    with pytest.raises(InputError):
        from_labels(to_labels(AIDED) | {"imagebuild.gpu.forward-driver": "590.48.01 for all"})


@pytest.mark.parametrize(
    ("module", "setting", "is_on"),
    [
        ("x86_64 Kernel Module  535.104.05  Sat Aug 19 01:15:15 UTC 2023", "", True),
        ("Open Kernel Module for x86_64  570.26  Release Build  (dvs@host)  Tue Feb 4", "", True),
        ("x86_64 Kernel Module  580.65.06  Sun Jul 27 07:14:19 UTC 2025", "", False),
        ("x86_64 Kernel Module  560.35.03  Fri Aug 16 21:39:15 UTC 2024", "", False),
        ("x86_64 Kernel Module  535.104.05  Sat Aug 19 01:15:15 UTC 2023", "no", False),
        (None, "", False),
        (None, "yes", True),
    ],
)
def test_the_entry_point_turns_it_on_only_where_the_host_needs_it(tmp_path, module, setting, is_on):
    plan = load_plan(ROOT / "matrix.yaml")
    [recipe] = recipes_for(plan, current_lock(plan), "torch2.14.1-cuda13.0-py3.13")
    locked = replace(recipe.locked, stack=replace(recipe.locked.stack, forward_driver=FORWARD))
    script = make_recipe(locked, recipe.cell, ROOT).context["scripts/entrypoint.sh"].data.decode()
    if module:
        text = f"NVRM version: NVIDIA UNIX {module}\nGCC version:  gcc version 11.4.0 (Ubuntu)\n"
        (tmp_path / "version").write_text(text)
    script = script.replace("/proc/driver/nvidia", str(tmp_path))
    env = {"PATH": "/usr/bin:/bin", "LD_LIBRARY_PATH": "/.singularity.d/libs"}
    env |= {"IMAGEBUILD_LAUNCHED": "1", "IMAGEBUILD_FORWARD_DRIVER": setting}

    path = subprocess.check_output(
        ["sh", "-c", script, "-", "printenv", "LD_LIBRARY_PATH"], env=env, text=True
    )

    assert path == "/opt/forward-driver/cuda-compat:" * is_on + "/.singularity.d/libs\n"
    subprocess.run(["shellcheck", "-"], input=script, text=True, check=True)
