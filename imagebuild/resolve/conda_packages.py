"""Decides which of a cell's conda packages come from conda-forge, and which from PyPI.

A Python package comes as a wheel where PyPI has one, so that one resolver sees them all. Programs
and libraries come from conda-forge, into the prefix of the image's Python.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from packaging.requirements import Requirement

from imagebuild.addons import content_of
from imagebuild.compat.bases import describe_base
from imagebuild.fetch import conda
from imagebuild.model.cell import Cell
from imagebuild.model.errors import FailedError
from imagebuild.model.locked import LockedFile
from imagebuild.model.origins import CONDA_FORGE
from imagebuild.model.versions import minor_of
from imagebuild.projects.packages.conda import PYPI_NAMES, CondaSpec, is_for_the_axes, parse_spec
from imagebuild.resolve.checksums import python_specs
from imagebuild.resolve.request import TargetSystem, name_of
from imagebuild.resolve.resolver import Resolver
from imagebuild.util.tasks import run_all

_AT_ONCE = 8


@dataclass(frozen=True)
class Environment:
    """The packages of conda environment files, by where they come from."""

    requirements: tuple[str, ...] = ()  # from PyPI
    specs: tuple[CondaSpec, ...] = ()  # from conda-forge
    lacking: tuple[str, ...] = ()  # from neither
    provided: tuple[str, ...] = ()  # the Python packages among `specs`


def sort_environment(cell: Cell, resolver: Resolver) -> Environment:
    """Find a source for each package of the cell's environment files."""
    dependencies = content_of(cell).dependencies
    specs = [
        s for s in map(parse_spec, dependencies.environment) if s.name not in dependencies.excluded
    ]
    if not specs:
        return Environment()
    for_python = conda.needs_python([spec.name for spec in specs], cell.platform, resolver.site)

    system = TargetSystem.of(cell, cell.python)

    def is_on_pypi(spec: CondaSpec) -> bool:
        # Another channel's program may share its name with some project on PyPI.
        if not for_python.get(spec.name, spec.channel not in ("bioconda", "nvidia")):
            return False
        releases = resolver.releases(name_of(spec.requirement))
        files = []
        for version in Requirement(spec.requirement).specifier.filter(releases):
            for file in releases[version]:
                files.append(file.filename)
        # conda-forge's build spares the compiling of a source archive.
        return bool(system.best_wheel(files) if spec.name in for_python else files)

    on_pypi = dict(zip(specs, run_all(is_on_pypi, specs, _AT_ONCE), strict=True))
    rest = [spec for spec in specs if not on_pypi[spec]]
    from_pypi = tuple(spec.requirement for spec in specs if on_pypi[spec])
    from_conda = tuple(replace(spec, channel="") for spec in rest if spec.name in for_python)
    lacking = tuple(spec.name for spec in rest if spec.name not in for_python)
    python_packages = tuple(name_of(spec.name) for spec in rest if for_python.get(spec.name))
    return Environment(from_pypi, from_conda, lacking, python_packages)


def solve_prefix(
    cell: Cell, python: Iterable[LockedFile], environment: Environment, resolver: Resolver
) -> tuple[LockedFile, ...]:
    """Return Python's packages together with the cell's own. Raises FailedError."""
    named = list(map(parse_spec, content_of(cell).dependencies.conda))
    if other := next((spec for spec in named if spec.channel not in ("", CONDA_FORGE)), None):
        raise FailedError(
            f"{other} is from another channel, and only conda-forge is read.",
            "Install it under `packages.apt`, or in a step.",
        )
    # An exported environment pins Python's own libraries, as another channel had built them.
    ours = {file.name for file in python}
    listed = [spec for spec in environment.specs if spec.name not in ours]

    def solve(specs: Iterable[CondaSpec]) -> tuple[LockedFile, ...]:
        wanted = (*python_specs(cell), *(str(replace(spec, channel="")) for spec in specs))
        cuda = [f"cuda-version {minor_of(cell.cuda)}.*"]
        glibc = describe_base(cell.system_base).glibc
        return conda.solve(wanted, cell.platform, glibc, resolver.site, constraints=cuda)

    try:
        return solve([*named, *listed])
    except FailedError:
        pinned = [spec.name for spec in listed if spec.specifier]
        if not pinned:
            raise
    files = solve([*named, *(replace(spec, specifier="") for spec in listed)])
    resolver.notify(
        f"warning: {cell.id}: conda-forge cannot give the environment's versions of"
        f" {', '.join(pinned)} together, so it gives its newest."
    )
    return files


def without_shadows(files: Iterable[LockedFile], wheels: Collection[str]) -> tuple[LockedFile, ...]:
    """Leave out the conda packages that would hide a wheel, or the image's own CUDA."""
    kept = []
    for file in files:
        hides_wheel = name_of(PYPI_NAMES.get(file.name, file.name)) in wheels
        is_marker = file.name.startswith(("_", "python_abi"))
        if not hides_wheel and (is_marker or not is_for_the_axes(file.name)):
            kept.append(file)
    return tuple(kept)
