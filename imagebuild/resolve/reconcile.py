"""Reconciles what a cell asks for with its GPU stack, and says which wins.

The axes fix the stack. A requirement in the matrix that disagrees is a mistake, and is refused. One
in a project's own file gives way, since that project may feed several images.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from pypi_simple import PYPI_SIMPLE_ENDPOINT

from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import Framework
from imagebuild.model.dependencies import IndexRole, PackageIndex
from imagebuild.model.finding import Cause, Finding, error
from imagebuild.probe.nvidia import library_of
from imagebuild.resolve.request import name_of

# Extras and local versions that choose a build for some hardware, as the axes do.
HARDWARE = re.compile(r"cu\d|cuda|cudnn|gpu|cpu|tpu|rocm")
LOCAL = re.compile(r"\+[\w.]+")
_MOST_SHOWN = 6


@dataclass(frozen=True)
class StackVersions:
    """The packages whose versions the axes decide."""

    fixed: Mapping[str, str]  # the framework's and NVIDIA's wheels
    following: Collection[str]  # made for one release of the framework, or pinned by it
    companions: Collection[str] = ()  # those of `following` that are released with it

    def decides(self, name: str) -> bool:
        """Return True if a project's pin of this package gives way."""
        return name in self.fixed or name in self.following or bool(library_of(name))


def loosened(lines: Sequence[str], stack: StackVersions, cuda_names: Collection[str]) -> list[str]:
    """Return a project's requirements without what the axes decide.

    `cuda_names` are the wheels of the image's CUDA. Those of another CUDA are left out.
    """
    kept = []
    # A file that pins this very release of the framework is right about its companions' ranges.
    pins = exact_pins(lines)
    agrees = []
    for package, pinned_version in pins.items():
        if package in stack.following and package in stack.fixed and not library_of(package):
            agrees.append(_public(pinned_version) == _public(stack.fixed[package]))
    for requirement in map(Requirement, lines):
        name = name_of(requirement.name)
        if stack.decides(name):
            holds = agrees and all(agrees) and name in stack.companions and name not in pins
            requirement.specifier = requirement.specifier if holds else SpecifierSet()
            requirement.extras = {e for e in requirement.extras if not HARDWARE.search(e)}
        if not library_of(name) or name in stack.fixed or name in cuda_names:
            kept.append(str(requirement))
    return kept


def exact_pins(lines: Iterable[str]) -> dict[str, str]:
    """Return the versions that these requirements name outright, by package."""
    pins = {}
    for requirement in map(Requirement, lines):
        for clause in requirement.specifier:
            if clause.operator == "==" and "*" not in clause.version:
                pins[name_of(requirement.name)] = clause.version
    return pins


def overruled(lines: Iterable[str], versions: Mapping[str, str]) -> str:
    """Describe the packages whose version meets none of these requirements, or return nothing."""
    wanted: dict[str, list[SpecifierSet]] = {}
    for requirement in map(Requirement, lines):
        wanted.setdefault(name_of(requirement.name), []).append(requirement.specifier)
    found = []
    for name, pins in wanted.items():
        if name not in versions:
            continue
        if not any(_without_local(pin).contains(versions[name], True) for pin in pins):
            found.append(f"{name} {versions[name]} (not {pins[0]})")
    more = ""
    if len(found) > _MOST_SHOWN:
        more = f" and {len(found) - _MOST_SHOWN} more"
    return ", ".join(found[:_MOST_SHOWN]) + more


def without_variant(line: str, stack: StackVersions, variant: str) -> str:
    """Drop a label such as `+cu128` that names the image's own build, which PyPI's wheel lacks."""
    if stack.decides(name_of(line)):
        return re.sub(rf"\+cu{variant.replace('.', '')}\b", "", line, count=1)
    return line


def replacements(
    requirements: Iterable[str], compiled: Iterable[str], fixed: Mapping[str, str]
) -> Iterator[Finding]:
    """Yield an error for each package asked for that would replace one that the axes fix."""
    for name in compiled:
        if name in fixed or library_of(name):
            problem = f"{name}, compiled from source, would replace the image's own."
            yield error(Cause.PACKAGE_CONFLICT, problem, _axis_remedy(name))
    for requirement in map(Requirement, requirements):
        name = name_of(requirement.name)
        if name in fixed and not requirement.specifier.contains(fixed[name], prereleases=True):
            problem = f"{requirement} would replace the image's {name} {fixed[name]}."
            yield error(Cause.PACKAGE_CONFLICT, problem, _axis_remedy(name))


def needed_indexes(
    indexes: Iterable[PackageIndex], framework: Framework, pins: Mapping[str, str]
) -> list[PackageIndex]:
    """Return the indexes without the framework vendor's, which the image reads anyway.

    The vendor's stays for packages that only it can have, such as `xformers==0.0.22+cu118`.
    Another framework's vendor serves only that framework. PyPI stays where it ranks before others.
    """
    needed = []
    for index in indexes:
        owner = vendor_of(index.url)
        if owner and owner is not framework and index.role is not IndexRole.EXPLICIT:
            names = tuple(n for n in index.packages if n in (owner.project, *owner.companions))
            needed.append(replace(index, packages=names, role=IndexRole.EXPLICIT))
        elif owner is framework:
            names = tuple(name for name in index.packages if Version(pins.get(name, "0")).local)
            needed.append(replace(index, packages=names, role=IndexRole.EXPLICIT))
        elif not is_pypi(index):
            needed.append(index)
        elif index.role not in (IndexRole.EXTRA, IndexRole.DEFAULT):
            needed.append(replace(index, url=""))
    return needed


def is_pypi(index: PackageIndex) -> bool:
    """Return True if an index is PyPI, with or without its address."""
    return not index.url or urlsplit(index.url).hostname == urlsplit(PYPI_SIMPLE_ENDPOINT).hostname


def vendor_of(url: str) -> Framework | None:
    """Return the framework whose vendor has the index at this address."""
    return next((each for each in FRAMEWORKS.values() if _is_vendor(url, each)), None)


def _is_vendor(url: str, framework: Framework) -> bool:
    if framework.old_index and url.startswith(framework.old_index):
        return True
    host = urlsplit(url).hostname
    return bool(host) and host == urlsplit(framework.vendor_index).hostname


def _public(version: str) -> Version:
    return Version(Version(version).public)


def _without_local(specifier: SpecifierSet) -> SpecifierSet:
    return SpecifierSet(LOCAL.sub("", str(specifier)))


def _axis_remedy(name: str) -> str:
    library = library_of(name)
    if library in ("cudnn", "nccl"):
        axis = library
    elif library:
        axis = "cuda"
    else:
        axis = "framework"
    return f"Remove it from `packages`, and choose its version on the `{axis}` axis."
