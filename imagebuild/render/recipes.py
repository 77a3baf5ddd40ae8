"""Turns a locked cell into a recipe: its build context, its labels and their hashes."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from imagebuild.addons import content_of
from imagebuild.compat.toolkits import is_nvidia_library
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.matrix.plan import Plan
from imagebuild.model.cell import Cell
from imagebuild.model.claims import Claims, to_labels
from imagebuild.model.layout import site_packages
from imagebuild.model.locked import Lock, LockedImage, Stack
from imagebuild.model.recipe import ContextFile, Layer, LayerKind, Recipe
from imagebuild.model.versions import numbers
from imagebuild.render.context import copies_of, scripts_used_by, user_files
from imagebuild.render.stack import pin_files, plan_layers, vendor_indexes
from imagebuild.render.templating import render_dockerfile, render_template
from imagebuild.render.toolchain import compiler_settings, system_packages

OCI = "org.opencontainers.image."
_SHORT = 12
_SYSTEM_STAGE = re.compile(r"^FROM \S+ AS system$.*?(?=^FROM )", re.MULTILINE | re.DOTALL)


def recipes_for(plan: Plan, lock: Lock, *patterns: str | None) -> tuple[Recipe, ...]:
    """The recipes that match any of the patterns, or all of them."""
    cells = {
        judgement.cell.id: judgement.cell
        for pattern in patterns or [None]
        for judgement in plan.select(pattern)
        if judgement.cell.id in lock.images  # `lock` may refuse a release that the data lacks
    }
    return tuple(make_recipe(lock.images[name], cells[name], plan.folder) for name in sorted(cells))


def make_recipe(locked: LockedImage, cell: Cell, folder: Path) -> Recipe:
    base = f"{cell.base}@{locked.base_digest}" if _needs_digest(cell, locked) else cell.base
    layers = plan_layers(locked)
    content = content_of(cell)
    values = _template_values(locked, cell, folder, base, layers)

    def dockerfile(claims: Claims) -> str:
        labelled = {**values, "labels": labels_of(claims, cell.base)}
        return render_dockerfile(labelled, folder, content.templates)

    # The hashes are labels too, so they cover the Dockerfile as it is without them.
    claims = claims_of(locked, cell)
    unhashed = dockerfile(claims)
    own = user_files(folder, content.files, locked.sources)
    entrypoint = render_template("entrypoint.sh.j2", {**values, "needs": cell.needs})
    context = {
        "Dockerfile": ContextFile(unhashed.encode()),
        "scripts/entrypoint.sh": ContextFile(entrypoint.encode(), executable=True),
        **scripts_used_by(unhashed),
        **pin_files(locked, layers),
        **own,
    }
    system = system_hash(cell, base, unhashed)
    claims = replace(
        claims,
        recipe=recipe_hash(cell, context),
        inputs=part_hashes(cell, base, system, layers, own),
    )
    context["Dockerfile"] = ContextFile(dockerfile(claims).encode())
    return Recipe(cell, locked, base, layers, claims, context, system)


def _needs_digest(cell: Cell, locked: LockedImage) -> bool:
    return locked.base_digest is not None and "@" not in cell.base


def _template_values(
    locked: LockedImage, cell: Cell, folder: Path, base: str, layers: tuple[Layer, ...]
) -> Mapping[str, object]:
    content = content_of(cell)
    compiler = compiler_settings(cell, locked)
    return {
        "cell": cell,
        "locked": locked,
        "title": title_of(locked.stack),
        "base": base,
        "layers": layers,
        "vendors": vendor_indexes(locked.wheels),
        "system": system_packages(cell, compiler.system_packages),
        "compiler": compiler,
        "content": content,
        "copies": copies_of(folder, content.files),
        "site_packages": site_packages(locked.stack.python),
        "native_folder": FRAMEWORKS[cell.framework].native_folder,
        "nccl_needs_numa": (2, 24) <= numbers(locked.stack.nccl or "") < (2, 26, 5),
    }


def claims_of(locked: LockedImage, cell: Cell) -> Claims:
    """All but the hashes, which cover the rest."""
    return Claims(
        id=cell.id,
        stack=locked.stack,
        needs=cell.needs,
        libraries={
            wheel.name: wheel.version
            for wheel in sorted(locked.wheels, key=lambda wheel: wheel.name)
            if is_nvidia_library(wheel.name)
        },
        overrides=locked.overrides,
        allowed=tuple(sorted(cause.value for cause in cell.allow)),
        target_gpus=cell.targets.gpus,
        addons=cell.addons,
        compiled={source.package.name: list(source.package.imports) for source in locked.sources},
        tests=content_of(cell).tests,
    )


def labels_of(claims: Claims, base: str) -> Mapping[str, str]:
    return {
        f"{OCI}title": claims.id,
        f"{OCI}description": title_of(claims.stack),
        f"{OCI}version": claims.id,
        f"{OCI}base.name": base,
        **to_labels(claims),
    }


def title_of(stack: Stack) -> str:
    nccl = f", NCCL {stack.nccl}" if stack.nccl else ""
    return (
        f"{FRAMEWORKS[stack.framework].title} {stack.version} with CUDA {stack.cuda},"
        f" cuDNN {stack.cudnn}{nccl} and Python {stack.python}"
    )


def recipe_hash(cell: Cell, context: Mapping[str, ContextFile]) -> str:
    return _digest([cell.platform, _describe(context)])


def system_hash(cell: Cell, base: str, dockerfile: str) -> str:
    [stage] = _SYSTEM_STAGE.findall(dockerfile)[:1]
    return _digest([cell.platform, base, stage, _describe(scripts_used_by(stage))])[:_SHORT]


def part_hashes(
    cell: Cell, base: str, system: str, layers: Iterable[Layer], own: Mapping[str, ContextFile]
) -> dict[str, str]:
    """`own` is the user's files."""
    by_kind: dict[LayerKind, list[str]] = {kind: [] for kind in LayerKind}
    for layer in layers:
        by_kind[layer.kind] += [file.sha256 for file in layer.files]
    # A local repository's address depends on the host.
    sources = [repr(replace(source, git=None)) for source in cell.content.sources]
    parts = {
        "base": base,
        "system": system,
        **{kind.value: sorted(hashes) for kind, hashes in by_kind.items()},
        "content": [repr(replace(cell.content, sources=())), sources, cell.addons, _describe(own)],
        "runtime": repr(cell.needs),
        "targets": cell.targets.gpus,
    }
    return {name: _digest(value)[:8] for name, value in parts.items()}


def _describe(files: Mapping[str, ContextFile]) -> object:
    return {
        path: [hashlib.sha256(file.data).hexdigest(), file.executable]
        for path, file in files.items()
    }


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
