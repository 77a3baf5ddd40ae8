"""Turns a locked cell into a recipe: its build context, its labels and their hashes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from imagebuild.addons import addons_of, content_of
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.matrix.plan import Plan
from imagebuild.model.cell import Cell
from imagebuild.model.claims import Claims, to_labels
from imagebuild.model.layout import site_packages
from imagebuild.model.locked import Lock, LockedImage, Stack
from imagebuild.model.recipe import ContextFile, Layer, Recipe
from imagebuild.model.versions import numbers
from imagebuild.probe.nvidia import library_of
from imagebuild.render import context, stages
from imagebuild.render.templating import render_dockerfile, render_template

OCI = "org.opencontainers.image."
_SHORT = 12
_SYSTEM_STAGE = re.compile(r"^FROM \S+ AS system$.*?(?=^FROM )", re.MULTILINE | re.DOTALL)


def recipes_for(plan: Plan, lock: Lock, *patterns: str | None) -> tuple[Recipe, ...]:
    """Return the recipes of the images that match any pattern, or of all if there is none."""
    cells = {
        judgement.cell.id: judgement.cell
        for pattern in patterns or [None]
        for judgement in plan.select(pattern)
        if judgement.cell.id in lock.images  # `lock` may refuse a release that the data lacks
    }
    return tuple(make_recipe(lock.images[name], cells[name], plan.folder) for name in sorted(cells))


def make_recipe(locked: LockedImage, cell: Cell, folder: Path) -> Recipe:
    """Return the recipe of one locked cell. The user's paths are relative to `folder`."""
    pin_base = locked.base_digest is not None and "@" not in cell.base
    base = f"{cell.base}@{locked.base_digest}" if pin_base else cell.base
    layers = stages.plan_layers(locked)
    values = _template_values(locked, cell, folder, base, layers)

    # The hashes cover the files as they are without our comments, and without the hashes' labels.
    claims = _unhashed_claims(locked, cell)
    code = _generated_files(cell, claims, values, folder, comments=False)
    pins = stages.pin_files(locked, layers)
    copied = context.user_files(folder, content_of(cell).files, locked.sources)
    stage = _SYSTEM_STAGE.findall(code["Dockerfile"].data.decode())[0]
    system = context.digest(
        cell.platform, base, stage, context.scripts_used_by(stage, comments=False)
    )[:_SHORT]
    claims = replace(
        claims,
        recipe=context.digest(cell.platform, {**code, **pins, **copied}),
        inputs=context.part_hashes(cell, base, system, layers, copied),
    )
    generated = _generated_files(cell, claims, values, folder, comments=True)
    return Recipe(cell, locked, base, layers, claims, {**generated, **pins, **copied}, system)


def _generated_files(
    cell: Cell, claims: Claims, values: Mapping[str, object], folder: Path, *, comments: bool
) -> dict[str, ContextFile]:
    """Return the Dockerfile and its scripts. `comments` applies to our text, never to a user's."""
    entrypoint_texts, script_paths, scripts = [], {}, {}
    for addon in addons_of(cell):
        ours = addon not in cell.defined_addons
        as_wanted = context.shell_code if ours and not comments else str
        entrypoint_texts += [as_wanted(addon.entrypoint)] if addon.entrypoint else []
        for name, text in addon.scripts:
            # A user's script has a folder of its own, so that no name can replace one of ours.
            script_paths[name] = f"scripts/{name}.sh" if ours else f"addons/{name}"
            scripts[script_paths[name]] = ContextFile(as_wanted(text).encode(), executable=True)
    values = {
        **values,
        "comments": comments,
        "labels": _labels(claims, cell.base),
        "entrypoint_texts": entrypoint_texts,
        "addon_scripts": script_paths,
    }
    dockerfile = render_dockerfile(values, folder, content_of(cell).templates)
    entrypoint = render_template("entrypoint.sh.j2", {**values, "needs": cell.needs})
    return {
        "Dockerfile": ContextFile(dockerfile.encode()),
        "scripts/entrypoint.sh": ContextFile(entrypoint.encode(), executable=True),
        **context.scripts_used_by(dockerfile, comments=comments),
        **scripts,
    }


def _template_values(
    locked: LockedImage, cell: Cell, folder: Path, base: str, layers: tuple[Layer, ...]
) -> Mapping[str, object]:
    content = content_of(cell)
    compiler = stages.compiler_settings(cell, locked)
    return {
        "cell": cell,
        "locked": locked,
        "title": _title(locked.stack),
        "base": base,
        "layers": layers,
        "vendors": stages.vendor_indexes(locked.wheels),
        "system": stages.system_packages(cell, locked, compiler.system_packages),
        "compiler": compiler,
        "content": content,
        "variables": _variables(locked, cell),
        "copies": context.copies_of(folder, content.files),
        "site_packages": site_packages(locked.stack.python),
        "native_folder": FRAMEWORKS[cell.framework].native_folder,
        "nccl_needs_numa": (2, 24) <= numbers(locked.stack.nccl or "") < (2, 26, 5),
    }


def _variables(locked: LockedImage, cell: Cell) -> dict[str, str]:
    """Return the variables that make packages use this framework, and then the user's own."""
    installed = {wheel.name for wheel in locked.wheels}
    choices = FRAMEWORKS[cell.framework].variables_for
    ours = {name: value for package, name, value in choices if package in installed}
    return ours | dict(content_of(cell).env)


def _named_packages(locked: LockedImage, cell: Cell) -> tuple[str, ...]:
    """Return the installed packages that the user asked for, apart from the stack's own."""
    content, twins = cell.content, dict(locked.left_out)
    names = {canonicalize_name(Requirement(line).name) for line in content.pip}
    named = {twins.get(name, name) for name in (*names, *(each.name for each in content.sources))}
    installed = {wheel.name for wheel in locked.wheels if not library_of(wheel.name)}
    installed |= {source.package.name for source in locked.sources}
    return tuple(sorted(named & installed - {FRAMEWORKS[cell.framework].project}))


def _unhashed_claims(locked: LockedImage, cell: Cell) -> Claims:
    content = content_of(cell)
    return Claims(
        id=cell.id,
        stack=locked.stack,
        needs=cell.needs,
        libraries={
            wheel.name: wheel.version
            for wheel in sorted(locked.wheels, key=lambda wheel: wheel.name)
            if library_of(wheel.name)
        },
        overrides=locked.overrides,
        allowed=tuple(sorted(cause.value for cause in cell.allow)),
        target_gpus=cell.targets.gpus,
        addons=cell.addons,
        compiled={source.package.name: list(source.package.imports) for source in locked.sources},
        tests=content.tests,
        addon_checks={addon.name: addon.check for addon in cell.defined_addons},
        packages=_named_packages(locked, cell),
        modules=content.imports,
        excused=tuple(sorted({*content.excused, *locked.excused})),
        left_out=tuple(name for name, _ in locked.left_out),
    )


def _labels(claims: Claims, base: str) -> Mapping[str, str]:
    return {
        f"{OCI}title": claims.id,
        f"{OCI}description": _title(claims.stack),
        f"{OCI}version": claims.id,
        f"{OCI}base.name": base,
        **to_labels(claims),
    }


def _title(stack: Stack) -> str:
    nccl = f", NCCL {stack.nccl}" if stack.nccl else ""
    framework = f"{FRAMEWORKS[stack.framework].title} {stack.version} with " * bool(stack.version)
    return f"{framework}CUDA {stack.cuda}, cuDNN {stack.cudnn}{nccl} and Python {stack.python}"
