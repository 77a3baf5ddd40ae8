"""Verifies with no container engine: this environment, a SIF file, or facts gathered elsewhere.

All three run the same script, which needs only Python and prints the facts of both tiers.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from imagebuild.engine.apptainer import exec_in_sif
from imagebuild.engine.interface import host_architecture
from imagebuild.model.claims import from_labels, to_labels
from imagebuild.model.errors import FailedError, InputError, OutsideError
from imagebuild.model.layout import ENTRYPOINT, LAUNCHED_VARIABLE
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.report import Report
from imagebuild.probe import standalone
from imagebuild.probe.driver import has_device
from imagebuild.probe.facts import FACTS_PREFIX
from imagebuild.site.settings import Site
from imagebuild.util.files import scratch_folder
from imagebuild.util.programs import run_program
from imagebuild.verification.container import (
    GPU_SETTINGS,
    NO_GPU,
    driver_folder,
    probe_arguments,
    probe_environment,
    read_facts,
)
from imagebuild.verification.demands import Demands
from imagebuild.verification.evidence import Evidence, ProbeResult

_WHATEVER_IS_GIVEN = RuntimeNeeds(shm_size=0, memlock=0)


def probe_script(demands: Demands, timeout: float, gpu_ids: Sequence[str] | None = ()) -> str:
    """Return a Python script that gathers the facts. `gpu_ids` is None to leave the GPUs alone."""
    request = demands.request(timeout)
    chosen = {"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids)} if gpu_ids else {}
    tiers = [(request, NO_GPU), (replace(request, gpu=True), GPU_SETTINGS | chosen)]
    # The facts carry these, so that the machine that judges them need not be told again.
    asked = {
        "labels": to_labels(demands.claims) if demands.claims else {},
        "gpus": list(demands.gpus),
        "imports": list(demands.imports),
        "turned_off": list(demands.skip),
    }
    runs = []
    if gpu_ids is None:
        tiers = tiers[:1]
    for tier, variables in tiers:
        runs.append(
            {
                "arguments": probe_arguments(),
                "variables": variables | probe_environment(tier),
                "seconds": timeout,
                "request": asked | asdict(tier),
            }
        )
    text = Path(standalone.__file__).read_text(encoding="utf-8")
    return text.replace('RUNS_JSON = "[]"', f"RUNS_JSON = {json.dumps(runs)!a}")


def run_here(script: str) -> str:
    """Run the script in this environment, and return what it printed."""
    done = run_program([sys.executable, "-"], os.environ, stdin=script)
    return done.stdout + done.stderr


def run_in_sif(
    script: str, sif: Path, apptainer: Path, ours: bool, site: Site, notify: Callable[[str], None]
) -> str:
    """Run the script in a SIF file, and return what it printed. `ours` has our entry point."""
    with scratch_folder() as scratch:
        driver = None if has_device() else _lent_driver(scratch / "driver", site, notify)
        command = [ENTRYPOINT, "python3", "-"] if ours else ["python3", "-"]
        return exec_in_sif(
            apptainer, sif, command, script, scratch, driver, {LAUNCHED_VARIABLE: "1"}
        )


def _lent_driver(folder: Path, site: Site, notify: Callable[[str], None]) -> Path | None:
    try:
        return shutil.copytree(driver_folder(host_architecture(), site), folder, symlinks=True)
    except (FailedError, OutsideError) as error:
        notify(f"Verifying without NVIDIA's driver library. {error.message}")
        return None


def judge_output(output: str, name: str, demands: Demands) -> Report:
    """Return the report on what the script printed. `name` says what was tested."""
    prefix = standalone.RUN_PREFIX
    lines = [line.partition(prefix)[2] for line in output.split("\n") if prefix in line]
    try:
        runs = [json.loads(line) for line in lines]
        results = {run["request"]["gpu"]: _result(run["output"], run["timed_out"]) for run in runs}
        static = results[False]
        asked = runs[0]["request"]
        demands = replace(
            demands,
            claims=from_labels(asked["labels"]),
            gpus=(*asked["gpus"], *demands.gpus),
            imports=(*asked["imports"], *demands.imports),
            skip=(*asked.get("turned_off", ()), *demands.skip),
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        said = " ".join(output.split())[-200:] if not lines else "it is cut short or damaged"
        raise InputError(
            f"There are no whole facts about {name}: {said or 'it is empty'}.",
            "They are all that the script from `imagebuild verify --write-probe FILE` prints.",
        ) from error
    evidence = Evidence(static, granted=_WHATEVER_IS_GIVEN, is_sandboxed=False)
    return demands.report(name, evidence, results.get(True, "the GPU tier was left out"))


def _result(output: str, timed_out: bool) -> ProbeResult:
    other = [line for line in output.splitlines() if line and not line.startswith(FACTS_PREFIX)]
    return ProbeResult(read_facts(output), "\n".join(other), bool(timed_out))
