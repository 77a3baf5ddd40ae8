"""The catalogue as JSON. The page is made from this alone."""

import shlex
from collections.abc import Sequence
from typing import Any, Final

from imagebuild.frameworks import FRAMEWORKS
from imagebuild.matrix.plan import Plan
from imagebuild.model.layout import LAUNCHED_VARIABLE
from imagebuild.model.sizes import flag_size
from imagebuild.publish.catalog.entries import Entry
from imagebuild.publish.catalog.verdicts import Verdicts

FORMAT: Final = 1


def make_document(plan: Plan, repository: str, entries: Sequence[Entry]) -> dict[str, Any]:
    verdicts = Verdicts()
    sweep = {each.cell.id: each.sweep.value for each in plan.images}
    images = [
        _image(entry) | {"sweep": sweep[entry.cell.id], "outcomes": verdicts.table(entry.stack)}
        for entry in entries
    ]
    listed = {entry.cell.id for entry in entries}
    return {
        "format": FORMAT,
        "generator": "imagebuild",
        "repository": repository,
        "images": images,
        "missing": [each.as_json() for each in plan.images if each.cell.id not in listed],
        "dropped": [each.as_json() for each in plan.dropped],
        "hardware": verdicts.as_json(),
    }


def _image(entry: Entry) -> dict[str, Any]:
    cell, stack = entry.cell, entry.stack
    return {
        "id": cell.id,
        "reference": entry.reference,
        "digest": entry.digest,
        "platform": cell.platform.value,
        "framework": cell.framework,
        "title": FRAMEWORKS[cell.framework].title,
        "version": stack.version,
        "cuda": stack.cuda,
        "cudnn": stack.cudnn,
        "nccl": stack.nccl,
        "python": stack.python,
        "addons": cell.addons,
        "size": entry.size,
        "created": entry.created,
        "architectures": str(stack.gpu_code).split(),
        "lowest_driver": stack.lowest_driver,
        "tiers": [tier.value for tier in entry.tiers],
        "commands": _commands(entry),
    }


def _commands(entry: Entry) -> dict[str, str]:
    """The flags come from the matrix: a label must not be able to put one in a visitor's shell."""
    needs = entry.cell.needs
    host_ipc = ["--ipc", "host"] if needs.ipc == "host" else []
    flags = [
        *([] if needs.gpus == "none" else ["--gpus", "all"]),
        *(host_ipc or ["--shm-size", flag_size(needs.shm_size)]),
        *("--ulimit", f"memlock={needs.memlock}", "--ulimit", f"stack={needs.stack}"),
        *("-e", f"{LAUNCHED_VARIABLE}=1"),
    ]
    commands = {
        "pull": ["docker", "pull", entry.reference] if entry.digest else [],
        "run": ["imagebuild", "run", *host_ipc, entry.reference],
        "docker": ["docker", "run", "--rm", "-it", *flags, entry.reference],
    }
    return {name: shlex.join(words) for name, words in commands.items() if words}
