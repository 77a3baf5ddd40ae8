"""From a locked cell to all that its build needs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from imagebuild.addons import content_of
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.lock.lock import Lock
from imagebuild.matrix.plan import Plan
from imagebuild.model.cell import Cell
from imagebuild.model.claims import Claims
from imagebuild.model.layout import site_packages
from imagebuild.model.locked import LockedImage
from imagebuild.model.recipe import ContextFile, Layer, Recipe
from imagebuild.model.versions import numbers
from imagebuild.render import hashing
from imagebuild.render.compiler import compiler_settings
from imagebuild.render.context import copies_of, scripts_used_by, user_files
from imagebuild.render.labels import claims_of, labels_of, title_of
from imagebuild.render.layers import plan_layers
from imagebuild.render.pins import pin_files
from imagebuild.render.system import system_packages
from imagebuild.render.templating import render_dockerfile, render_template
from imagebuild.render.vendors import vendor_indexes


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
    system = hashing.system_hash(cell, base, unhashed)
    claims = replace(
        claims,
        recipe=hashing.recipe_hash(cell, context),
        inputs=hashing.part_hashes(cell, base, system, layers, own),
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
