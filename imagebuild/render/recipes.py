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
from imagebuild.model.locked import Lock, LockedImage
from imagebuild.model.origins import DIRECT
from imagebuild.model.recipe import ContextFile, Layer, Recipe
from imagebuild.model.stack import Stack
from imagebuild.model.versions import numbers
from imagebuild.probe.nvidia import library_of
from imagebuild.render import context, stages
from imagebuild.render.local_files import LocalFiles
from imagebuild.render.secrets import refuse_secrets
from imagebuild.render.templating import render_dockerfile, render_template
from imagebuild.site.files import read_text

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
    local = LocalFiles(plan.folder, (plan.file.name, plan.file.with_suffix(".lock").name))
    recipes = tuple(
        make_recipe(lock.images[id_], cells[id_], plan.folder, local) for id_ in sorted(cells)
    )
    refuse_secrets(recipes, plan.file)
    return recipes


def make_recipe(
    locked: LockedImage, cell: Cell, folder: Path, local: LocalFiles | None = None
) -> Recipe:
    """Return the recipe of one locked cell. The user's paths are relative to `folder`."""
    local = local or LocalFiles(folder)
    cell = replace(cell, compiles_cuda=any(source.package.cuda for source in locked.sources))
    pin_base = locked.base_digest is not None and "@" not in cell.base
    base = f"{cell.base}@{locked.base_digest}" if pin_base else cell.base
    layers = stages.plan_layers(locked)
    copied = context.user_files(local, cell, locked)
    values = _template_values(locked, cell, folder, base, layers)
    values = {**values, "has_copy_script": context.COPY_SCRIPT in copied, "here": ""}

    # The hashes cover the files as they are without our comments, and without the hashes' labels.
    claims = _unhashed_claims(locked, cell)
    code = _generated_files(cell, claims, values, folder, comments=False)
    pins = stages.pin_files(locked, layers)
    stage = _SYSTEM_STAGE.findall(code["Dockerfile"].data.decode())[0]
    system = context.digest(
        cell.platform, base, stage, context.scripts_used_by(stage, comments=False)
    )[:_SHORT]
    claims = replace(
        claims,
        recipe=context.digest(cell.platform, {**code, **pins, **copied}),
        inputs=context.part_hashes(cell, base, system, layers, copied),
    )
    notes = local.notes_on(context.local_paths(cell, locked))
    templates = "\n".join(read_text(folder / name) for name in content_of(cell).templates)
    recipe = Recipe(
        *(cell, locked, base, layers, claims, {}, system, {}, notes),
        template_arguments=tuple(re.findall(r"(?i:ARG)\s+(\w+)", templates)),
        has_own_system=bool(re.search(r"\bblock\s+system\b", templates)),
        hash_below_project=claims.recipe if values["project_is_last"] else "",
    )
    generated = _generated_files(
        cell, claims, {**values, "here": recipe.home}, folder, comments=True
    )
    return _with_project(replace(recipe, context={**generated, **pins, **copied}), local)


def _with_project(recipe: Recipe, local: LocalFiles) -> Recipe:
    """Add the project's files. They count in the hashes, though not in those of the Dockerfile.

    So an edit of the code makes the image stale, and leaves `dockerfiles/` as it is.
    """
    if not (project := recipe.cell.project):
        return recipe
    files, claims = local.project(project.path), recipe.claims
    ignore = ContextFile(local.dockerignore(project.path, recipe.home).encode())
    code = context.digest(files)
    inputs = {**claims.inputs, "project": code[:8]}
    return replace(
        recipe,
        claims=replace(claims, recipe=context.digest(claims.recipe, code), inputs=inputs),
        context={**recipe.context, "Dockerfile.dockerignore": ignore},
        project=files,
    )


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
        "labels": _labels(claims, cell),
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
    in_project = {s.package.name: context.path_in_project(s.package, cell) for s in locked.sources}
    is_used = content.steps or content.templates or any(p is not None for p in in_project.values())
    return {
        "cell": cell,
        "locked": locked,
        "title": _title(locked.stack),
        "base": base,
        "layers": layers,
        "vendors": stages.vendor_indexes(locked),
        "is_local": stages.is_local,
        "in_project": in_project,
        "project_is_last": cell.project and not is_used,
        "service": cell.start,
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
    content, twins, declared = cell.content, dict(locked.left_out), content_of(cell).sources
    names: set[str] = {canonicalize_name(Requirement(line).name) for line in content.pip}
    names |= {wheel.name for wheel in locked.wheels if wheel.source == DIRECT}
    names |= {s.package.name for s in locked.sources if s.package.git and s.package not in declared}
    names |= {spec.split()[0].rpartition("::")[2] for spec in content.dependencies.environment}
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
        service=replace(cell.start, labels=()),
    )


def _labels(claims: Claims, cell: Cell) -> Mapping[str, str]:
    return {
        f"{OCI}title": claims.id,
        f"{OCI}description": _title(claims.stack),
        f"{OCI}version": claims.id,
        f"{OCI}base.name": cell.base,
        **dict(cell.service.labels),
        **to_labels(claims),
    }


def _title(stack: Stack) -> str:
    nccl = f", NCCL {stack.nccl}" if stack.nccl else ""
    framework = f"{FRAMEWORKS[stack.framework].title} {stack.version} with " * bool(stack.version)
    return f"{framework}CUDA {stack.cuda}, cuDNN {stack.cudnn}{nccl} and Python {stack.python}"
