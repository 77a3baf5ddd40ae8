"""Turns a locked cell into a recipe: its steps, its build context, its labels and their hashes."""

import os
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
from imagebuild.model.dependencies import DirectReference
from imagebuild.model.locked import Lock, LockedImage
from imagebuild.model.origins import DIRECT
from imagebuild.model.recipe import PROJECT_IGNORE_FILE, ContextFile, CopiedFile, Recipe, home_of
from imagebuild.model.stack import Stack
from imagebuild.model.steps import CompilePackage, Step
from imagebuild.probe.nvidia import library_of
from imagebuild.projects.local_files import LocalFiles, path_inside
from imagebuild.render import context, slim, stages
from imagebuild.render.accounts import has_other_user
from imagebuild.render.dockerfile import DOWNLOAD_SCRIPTS, copy_scripts, dockerfile
from imagebuild.render.downloads import download_pins
from imagebuild.render.folders import RenderedFolders
from imagebuild.render.own_bases import kept_entrypoint, labels_over, with_claims_of
from imagebuild.render.secrets import refuse_secrets
from imagebuild.render.steps import PROJECT_PATH_FILE, UserFiles, files_needed, plan_steps
from imagebuild.render.templating import render_template
from imagebuild.render.versions import git_tags_for
from imagebuild.util.files import read_text

OCI = "org.opencontainers.image."
_SHORT = 12
_ENTRYPOINT = "scripts/entrypoint.sh"


def recipes_for(plan: Plan, lock: Lock, *patterns: str | None) -> tuple[Recipe, ...]:
    """Return the recipes of the images that match any pattern, or of all if there is none."""
    cells = {
        judgement.cell.id: judgement.cell
        for pattern in patterns or [None]
        for judgement in plan.select(pattern)
        if judgement.cell.id in lock.images  # `lock` may refuse a release that the data lacks
    }
    local = LocalFiles(plan.folder, (plan.file.name, plan.file.with_suffix(".lock").name))
    folders = RenderedFolders(plan.file)
    recipes = tuple(
        make_recipe(lock.images[id_], cells[id_], plan.folder, local, folders.name_for(id_))
        for id_ in sorted(cells)
    )
    refuse_secrets(recipes, plan.file)
    return recipes


def make_recipe(
    locked: LockedImage,
    cell: Cell,
    folder: Path,
    local: LocalFiles | None = None,
    rendered_as: str = "",
) -> Recipe:
    """Return the recipe of one locked cell. The user's paths are relative to `folder`."""
    local = local or LocalFiles(folder)
    cell = replace(cell, compiles_cuda=any(source.package.cuda for source in locked.sources))
    slim.refuse_run_time_compilers(cell, locked)
    pin_base = locked.base_digest is not None and "@" not in cell.base
    base = f"{cell.base}@{locked.base_digest}" if pin_base else cell.base
    copied = context.user_files(local, cell, locked)
    project = _project_files(cell, local)
    git_tags = {}
    for source in locked.sources:
        if (tags := git_tags_for(source, folder)) is not None:
            git_tags[source.package.name] = tags
    script_paths, scripts = _addon_scripts(cell)
    copies = tuple(context.copies_of(folder, content_of(cell).files))
    parts = plan_steps(locked, cell, UserFiles(copies, script_paths, tuple(project), git_tags))
    steps, layers = parts.in_order(), stages.plan_layers(locked)
    templates = [read_text(path_inside(folder, name)) for name in content_of(cell).templates]

    system = context.digest(cell.platform, base, parts.system, _code_of(parts.system))[:_SHORT]
    pins = {**stages.pin_files(locked, layers), **download_pins(steps)}
    generated = {**scripts, _ENTRYPOINT: _entrypoint(cell, locked)}
    if cell.project and PROJECT_PATH_FILE in files_needed(steps):
        line = f"import sys; sys.path.append({cell.project.destination!a})\n"
        generated[PROJECT_PATH_FILE] = ContextFile(line.encode())
    claims = _unhashed_claims(locked, cell)
    if cell.own_base:
        claims = with_claims_of(cell.own_base, claims)
    recipe_hash = context.digest(
        [cell.platform, base, _without_project_files(steps), labels_of(claims, cell), templates],
        [_code_of(steps), _code_of_generated(generated, cell), pins, copied],
    )
    inputs = context.part_hashes(cell, base, system, layers, copied, locked.downloads)
    claims = replace(claims, recipe=recipe_hash, inputs=inputs)

    files: dict[str, ContextFile | CopiedFile] = {**pins, **copied, **generated}
    for path in (files_needed(steps) | DOWNLOAD_SCRIPTS) - files.keys():
        files[path] = context.our_script(path.removeprefix("scripts/"))
    for path, text in copy_scripts(steps, copied).items():
        files[path] = ContextFile(text.encode())
    values: dict[str, object] = {
        "title": _title(locked.stack),
        "base": base,
        "labels": labels_of(claims, cell),
        "here": home_of(cell, rendered_as),
    }
    files["Dockerfile"] = ContextFile(dockerfile(parts, cell, locked, folder, values).encode())
    recipe = Recipe(
        cell,
        locked,
        base,
        layers,
        claims,
        files,
        system,
        project,
        notes=local.notes_on(context.local_paths(cell, locked)),
        template_arguments=tuple(re.findall(r"(?i:ARG)\s+(\w+)", "\n".join(templates))),
        steps=steps,
        rendered_as=rendered_as,
        git_tags={stages.git_tags_argument(name): " ".join(t) for name, t in git_tags.items()},
    )
    return _with_project(recipe, local)


def _project_files(cell: Cell, local: LocalFiles) -> dict[str, CopiedFile]:
    """Return the project's files. They belong to root, so another user needs leave to read them."""
    if cell.project is None:
        return {}
    files = local.project(cell.project.path)
    if not has_other_user(cell):
        return files
    readable = {}
    for name, file in files.items():
        readable[name] = replace(file, mode=file.mode | (0o555 if file.mode & 0o111 else 0o444))
    return readable


def _with_project(recipe: Recipe, local: LocalFiles) -> Recipe:
    """Count the project's files and Git's tags in the hashes, but not in the Dockerfile's.

    So an edit of the code makes the image stale, and leaves `dockerfiles/` as it is.
    """
    if project := recipe.cell.project:
        ignore = ContextFile(os.fsencode(local.dockerignore(project.path, recipe.home)))
        files = {**recipe.context, PROJECT_IGNORE_FILE: ignore}
        recipe = replace(recipe, context=files, empty_folders=local.empty_folders(project.path))
    elif not recipe.git_tags:
        return recipe
    claims = recipe.claims
    code = context.digest(
        {**recipe.project, **dict.fromkeys(recipe.empty_folders), **recipe.git_tags}
    )
    inputs = {**claims.inputs, "project": code[:8]}
    return replace(
        recipe,
        claims=replace(claims, recipe=context.digest(claims.recipe, code), inputs=inputs),
    )


def _addon_scripts(cell: Cell) -> tuple[dict[str, str], dict[str, ContextFile]]:
    """Return the paths of the add-ons' scripts by their names, and the scripts by those paths."""
    paths, scripts = {}, {}
    for addon in addons_of(cell):
        for name, text in addon.scripts:
            # A user's script has a folder of its own, so that no name can replace one of ours.
            paths[name] = f"addons/{name}" if addon in cell.defined_addons else f"scripts/{name}.sh"
            scripts[paths[name]] = ContextFile(text.encode(), executable=True)
    return paths, scripts


def _entrypoint(cell: Cell, locked: LockedImage) -> ContextFile:
    values = {
        "cell": cell,
        "needs": cell.needs,
        "forward": locked.stack.forward_driver,
        "base_entrypoint": kept_entrypoint(cell.own_base),
        "compiler": stages.compiler_settings(cell, locked),
        "entrypoint_texts": [addon.entrypoint for addon in addons_of(cell) if addon.entrypoint],
    }
    return ContextFile(render_template("entrypoint.sh.j2", values).encode(), executable=True)


def _code_of(steps: tuple[Step, ...]) -> dict[str, str]:
    """Return the code of the scripts that come with imagebuild and that the steps use."""
    code = {}
    for path in files_needed(steps):
        name = path.removeprefix("scripts/")
        if name in context.our_script_names():
            code[name] = context.script_code(name)
    return code


def _code_of_generated(scripts: Mapping[str, ContextFile], cell: Cell) -> list[object]:
    """Return the scripts as they count in a hash: without our comments, but with the user's."""
    code = {path: context.shell_code(script.data.decode()) for path, script in scripts.items()}
    return [code, [(addon.entrypoint, addon.scripts) for addon in cell.defined_addons]]


def _without_project_files(steps: tuple[Step, ...]) -> list[Step]:
    """Return the steps without what follows from the project's files, which has its own hash."""
    kept: list[Step] = []
    for step in steps:
        if isinstance(step, CompilePackage):
            kept.append(replace(step, prepared=(), sees=None if step.is_in_project else step.sees))
        else:
            kept.append(step)
    return kept


def _named_packages(locked: LockedImage, cell: Cell) -> tuple[str, ...]:
    """Return the installed packages that the user asked for, apart from the stack's own."""
    content, twins, declared = cell.content, dict(locked.left_out), content_of(cell).sources
    names: set[str] = {canonicalize_name(Requirement(line).name) for line in content.pip}
    names |= {wheel.name for wheel in locked.wheels if wheel.source == DIRECT}
    names |= {s.package.name for s in locked.sources if s.package.git and s.package not in declared}
    names |= {spec.split()[0].rpartition("::")[2] for spec in content.dependencies.environment}
    named = {twins.get(name, name) for name in (*names, *(each.name for each in content.sources))}
    installed = {wheel.name for wheel in locked.wheels if not library_of(wheel.name)}
    installed |= {name for name in locked.base_packages if not library_of(name)}
    installed |= {source.package.name for source in locked.sources}
    return tuple(sorted(named & installed - {FRAMEWORKS[cell.framework].project}))


def _listed_packages(locked: LockedImage, cell: Cell) -> tuple[str, ...]:
    """Return the named packages that only the project's files ask for."""
    content, twins = cell.content, dict(locked.left_out)
    stated = {*_code_packages(locked, cell), *(each.name for each in content.sources)}
    for line in set(content.pip) - set(content.from_files):
        stated.add(canonicalize_name(Requirement(line).name))
    for reference in content.stated_references:
        stated.update(_packages_at(reference, locked))
    stated = {twins.get(name, name) for name in stated}
    return tuple(name for name in _named_packages(locked, cell) if name not in stated)


def _packages_at(reference: DirectReference, locked: LockedImage) -> list[str]:
    """Return the packages that a reference stands for. Only one to a repository may lack a name."""
    names = [reference.name]
    for source in locked.sources:
        if source.package.git == reference.location:
            names.append(source.package.name)
    return names


def _code_packages(locked: LockedImage, cell: Cell) -> tuple[str, ...]:
    names = []
    for source in locked.sources:
        if context.path_in_project(source.package, cell) is not None:
            names.append(source.package.name)
    return tuple(sorted(names))


def _unhashed_claims(locked: LockedImage, cell: Cell) -> Claims:
    content = content_of(cell)
    skipped_checks = content.skipped_checks
    if cell.slim:
        skipped_checks += slim.SKIPPED_CHECKS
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
        listed=_listed_packages(locked, cell),
        code_folder=cell.project.destination if cell.project else "",
        code_packages=_code_packages(locked, cell),
        skipped_checks=skipped_checks,
        excused=tuple(sorted({*content.excused, *locked.excused})),
        left_out=tuple(name for name, _ in locked.left_out),
        service=replace(cell.start, labels=()),
    )


def labels_of(claims: Claims, cell: Cell) -> Mapping[str, str]:
    """Return the labels of an image, apart from those that depend on the run that builds it."""
    return {
        f"{OCI}title": claims.id,
        f"{OCI}description": _title(claims.stack),
        f"{OCI}version": claims.id,
        f"{OCI}base.name": cell.base,
        **dict(cell.service.labels),
        **(labels_over(cell.own_base) if cell.own_base else {}),
        **to_labels(claims),
    }


def _title(stack: Stack) -> str:
    nccl = f", NCCL {stack.nccl}" if stack.nccl else ""
    framework = ""
    if stack.version:
        framework = f"{FRAMEWORKS[stack.framework].title} {stack.version} with "
    return f"{framework}CUDA {stack.cuda}, cuDNN {stack.cudnn}{nccl} and Python {stack.python}"
