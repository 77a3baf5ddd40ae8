"""Answering questions: what can work, what is wrong with this host, and why a job failed."""

from collections.abc import Sequence
from dataclasses import replace
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING

from imagebuild.api.options import parse_option, parse_targets
from imagebuild.model.cell import AUTO, Cell, Targets
from imagebuild.model.defaults import DEFAULT_BASE, DEFAULT_MATRIX
from imagebuild.model.errors import ImagebuildError, InputError
from imagebuild.model.finding import Finding
from imagebuild.model.progress import SILENT

if TYPE_CHECKING:
    from imagebuild.compat.advice import Advice
    from imagebuild.run.diagnosis import HostReport
    from imagebuild.run.host import Host


def check(
    framework: str,
    *,
    cuda: str | None = None,
    python: str | None = None,
    cudnn: str = AUTO,
    nccl: str = AUTO,
    gpus: Sequence[str] = (),
    driver: str | None = None,
    base: str = DEFAULT_BASE,
    platform: str = "linux/amd64",
    addons: Sequence[str] = (),
    host: str | Path | None = None,
) -> "Advice":
    """Judge one combination offline, choosing the best release, CUDA and Python if left out.

    The result has the judgement as `answer`, and alternatives as `others`. `host` is a profile
    from `doctor`, which supplies the GPUs and the driver.
    """
    from imagebuild.compat import spellings
    from imagebuild.compat.advice import OPEN, advise

    plain, variant = parse_option("framework", spellings.split_variant, framework)
    name, version = parse_option("framework", spellings.parse_framework, plain)
    targets = parse_targets(gpus, driver)
    question = Cell(
        framework=name,
        version=version or OPEN,
        cuda=OPEN if cuda is None else parse_option("cuda", spellings.parse_cuda_or_major, cuda),
        python=OPEN if python is None else parse_option("python", spellings.parse_python, python),
        cudnn=parse_option("cudnn", spellings.parse_cudnn, cudnn),
        nccl=parse_option("nccl", spellings.parse_nccl, nccl),
        platform=parse_option("platform", spellings.parse_platform, platform),
        base=base,
        own_addons=tuple({parse_option("addon", _addon, text): None for text in addons}),
        targets=_with_host(targets, Path(host)) if host else targets,
    )
    return advise(question, variant)


def doctor(*, host: str | Path | None = None, file: str | Path = DEFAULT_MATRIX) -> "HostReport":
    """Check this host, or the one that the profile `host` describes, against the matrix if any."""
    from imagebuild.inventory.naming import has_matrix
    from imagebuild.run.diagnosis import HostReport, diagnose, judge_for_host
    from imagebuild.run.host import read_host
    from imagebuild.run.profile import read_profile

    described = read_profile(Path(host)) if host else _with_sandbox(read_host())
    if not has_matrix(Path(file)):
        return HostReport(described, diagnose(described))
    from imagebuild.api.project import Project

    images = judge_for_host(described, Project.load(file).plan())
    return HostReport(described, diagnose(described), tuple(images))


def _with_sandbox(host: "Host") -> "Host":
    """Find out whether this host can build with no engine, by trying its bubblewrap.

    One is fetched only if the host has no engine to build with.
    """
    from imagebuild.backends import Backends
    from imagebuild.engine.bubblewrap.namespaces import SandboxError
    from imagebuild.engine.bubblewrap.sandbox import find_bubblewrap
    from imagebuild.site.settings import load_site
    from imagebuild.util.programs import fetched_program

    def fetched() -> Path:
        if program := fetched_program("bubblewrap", "bwrap"):
            return program
        raise InputError("`build --engine none` has not fetched bubblewrap yet.")

    try:
        if host.engine and host.engine.name != "apptainer":
            find_bubblewrap(fetched)
        else:
            Backends(None, load_site(), SILENT.message).bubblewrap()
    except SandboxError as error:
        return replace(host, has_sandbox=False, sandbox_problem=f"{error.message} {error.remedy}")
    except ImagebuildError as error:
        return replace(host, sandbox_problem=error.message)
    except OSError as error:  # a read-only home
        return replace(host, sandbox_problem=f"the cache cannot be written: {error.strerror}")
    return replace(host, has_sandbox=True)


def explain(log: str | Path | BufferedReader) -> tuple[Finding, ...]:
    """Return the causes of a failure, likeliest first, from its log's text, file or stream."""
    from imagebuild.diagnosis.reader import explain_file, explain_stream, explain_text

    if isinstance(log, str):
        return explain_text(log)
    if isinstance(log, Path):
        return explain_file(log)
    return explain_stream(log)


def _with_host(targets: Targets, file: Path) -> Targets:
    """Fill in the GPUs and the driver from a host profile, where they are not given."""
    from imagebuild.compat.gpus import target_name
    from imagebuild.run.profile import read_profile
    from imagebuild.run.search import gpus_of

    host = read_profile(file)
    gpus = tuple(map(target_name, gpus_of(host)))
    return Targets(targets.gpus or gpus, targets.driver or host.driver)


def _addon(name: str) -> str:
    from imagebuild.addons import ADDONS

    if name not in ADDONS:
        raise ValueError(f"{name[:60]!r} is not an add-on; write one of {', '.join(ADDONS)}")
    return name
