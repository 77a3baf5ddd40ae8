"""`imagebuild check`: judge one combination, offline."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from imagebuild.cli.options import AsJson
from imagebuild.cli.output import print_json
from imagebuild.cli.runtime_options import HostFile
from imagebuild.model.cell import AUTO, DEFAULT_BASE, Cell, Targets
from imagebuild.model.errors import InputError

_Value = TypeVar("_Value")
_BEST = "Left out, the best is chosen."


def command(
    framework: Annotated[
        str, typer.Option(help="A framework, with a release or without: torch==2.8.0, torch.")
    ],
    cuda: Annotated[str | None, typer.Option(help=f"Such as 12.8, cu128 or 12. {_BEST}")] = None,
    python: Annotated[str | None, typer.Option(help=f"Such as 3.12. {_BEST}")] = None,
    cudnn: Annotated[str, typer.Option(help="Such as 9.12.")] = AUTO,
    nccl: Annotated[str, typer.Option(help="Such as 2.28.")] = AUTO,
    gpu: Annotated[
        list[str] | None, typer.Option(help="A card to serve: H800, 'RTX 4090', sm_90. Repeatable.")
    ] = None,
    driver: Annotated[str | None, typer.Option(help="The host's: 535.104.05, or 535.")] = None,
    base: Annotated[str, typer.Option(help="The base image.")] = DEFAULT_BASE,
    platform: Annotated[str, typer.Option(help="linux/amd64 or linux/arm64.")] = "linux/amd64",
    addon: Annotated[
        list[str] | None, typer.Option(help="An add-on, such as devel. Repeatable.")
    ] = None,
    host: HostFile = None,
    as_json: AsJson = False,
) -> None:
    """Say whether one combination can work, and if not, the nearest that can.

    It needs no matrix, engine or network. The exit status is 1 for a refusal.

    \b
    Examples:
      imagebuild check --framework torch==2.8.0 --cuda 12.8 --python 3.12 --gpu 'RTX 4090'
      imagebuild check --framework torch --gpu H800 --driver 535
    """
    from imagebuild.cli.judgements import show_alternatives, show_judgement
    from imagebuild.compat import spellings
    from imagebuild.compat.advice import OPEN, advise
    from imagebuild.compat.judge import Verdict

    plain, variant = _read("framework", spellings.split_variant, framework)
    name, version = _read("framework", spellings.parse_framework, plain)
    gpus = tuple(part for text in gpu or () for part in text.split(",") if part.strip())
    targets = Targets(gpus, _read("driver", spellings.parse_driver, driver) if driver else None)
    question = Cell(
        framework=name,
        version=version or OPEN,
        cuda=OPEN if cuda is None else _read("cuda", spellings.parse_cuda_or_major, cuda),
        python=OPEN if python is None else _read("python", spellings.parse_python, python),
        cudnn=_read("cudnn", spellings.parse_cudnn, cudnn),
        nccl=_read("nccl", spellings.parse_nccl, nccl),
        platform=_read("platform", spellings.parse_platform, platform),
        base=base,
        own_addons=tuple({_read("addon", _addon, text): None for text in addon or ()}),
        targets=_with_host(targets, host) if host else targets,
    )
    advice = advise(question, variant)
    answer, refused = advice.answer, advice.answer.verdict is Verdict.REFUSED
    if as_json:
        others = [other.as_json() for other in advice.others]
        nearest, newer = (others, []) if refused else ([], others)
        print_json({**answer.as_json(), "nearest": nearest, "newer": newer})
    else:
        show_judgement(answer)
        show_alternatives("Nearest that work:" if refused else "Newer:", answer.cell, advice.others)
        if refused and not advice.others:
            print("\nNo release of this framework works with what must stay as it is.")
    raise typer.Exit(int(refused))


def _read(option: str, parse: Callable[[str], _Value], text: str) -> _Value:
    try:
        return parse(text)
    except ValueError as error:
        raise InputError(f"--{option}: {error}.".replace("?.", "?")) from error


def _with_host(targets: Targets, file: Path) -> Targets:
    """The profile fills in what the options leave out."""
    from imagebuild.run.profile import read_profile
    from imagebuild.run.search import gpus_of

    host = read_profile(file)
    gpus = tuple(gpu.dotted for gpu in gpus_of(host))
    return Targets(targets.gpus or gpus, targets.driver or host.driver)


def _addon(name: str) -> str:
    from imagebuild.addons import ADDONS

    if name not in ADDONS:
        raise ValueError(f"{name[:60]!r} is not an add-on; write one of {', '.join(ADDONS)}")
    return name
