"""Finds out which of a plan's bases imagebuild made, since that changes the plan itself."""

from collections.abc import Callable, Collection

from imagebuild.matrix.expand import load_matrix
from imagebuild.matrix.own_bases import ask_registry, may_be_own
from imagebuild.matrix.plan import Plan, judge_matrix
from imagebuild.model.errors import NetworkError
from imagebuild.model.own_base import OwnBase, base_key
from imagebuild.site.settings import Site


def own_bases_of(plan: Plan) -> dict[str, OwnBase]:
    """Return the bases of your own that the plan's cells have, dropped or not, by their keys."""
    bases = (judgement.cell.own_base for judgement in (*plan.images, *plan.dropped))
    return {base.key: base for base in bases if base}


def with_own_bases(
    plan: Plan, names: Collection[str], site: Site, notify: Callable[[str], None]
) -> Plan:
    """Ask the registries what these bases are now, and return the plan that follows."""
    before = own_bases_of(plan)
    cells = (judgement.cell for judgement in (*plan.images, *plan.dropped))
    asked = {(cell.base, cell.platform) for cell in cells if cell.base in names}
    after = dict(before)
    for name, platform in sorted(asked):
        key = base_key(name, platform)
        try:
            base = ask_registry(name, platform, site) if may_be_own(name) else None
        except NetworkError as error:  # of any other base, pinning its digest reports this
            if key in before:
                notify(f"The base {name} keeps its digest. {error.message}")
            continue
        after.pop(key, None)
        if base:
            after[key] = base
    if after == before:
        return plan
    return judge_matrix(load_matrix(plan.file, after))
