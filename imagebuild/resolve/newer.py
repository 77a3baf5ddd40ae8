"""Reads releases of a framework or of CUDA that are newer than the data from their wheels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from email.parser import BytesHeaderParser
from fnmatch import fnmatchcase

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from imagebuild.compat.builds import TOOLKIT, exact_pin, lower_bound
from imagebuild.compat.cuda import cuda_pins, find_toolkit, toolkit_for
from imagebuild.compat.judge import Judgement, judge
from imagebuild.compat.wheels import read_builds
from imagebuild.fetch.downloads import remote_wheel
from imagebuild.fetch.index import project_links
from imagebuild.fetch.names import version_of
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import Build
from imagebuild.model.cell import Cell
from imagebuild.model.errors import FailedError, NetworkError
from imagebuild.model.origins import PYPI
from imagebuild.model.sizes import MIB
from imagebuild.model.versions import minor_of, numbers, starts_with
from imagebuild.site.settings import Site


def judge_from_wheels(unknown: Judgement, site: Site, notify: Callable[[str], None]) -> Judgement:
    """Judge a cell from its release's wheels, since the data lacks the release.

    The vendor's index is asked only if the default one has no build for the cell's CUDA.
    """
    cell = unknown.cell
    framework = FRAMEWORKS[unknown.cell.framework]
    notify(f"Judging {cell.id} from its wheels")
    builds = _builds(cell, _RemoteIndex(PYPI, site))
    variants = [framework.vendor_source(build.cuda) for build in builds]
    if framework.vendor and framework.vendor_source(minor_of(cell.cuda)) not in variants:
        try:
            builds += _vendor_builds(cell, site)
        except NetworkError as error:
            if not builds:
                raise
            notify(f"warning: {cell.id} is judged without its vendor's builds. {error.message}")
    judgement = judge(cell, builds=builds)
    if not judgement.errors:
        for finding in judgement.warnings:
            notify(f"warning: {cell.id}: {finding.message}")
    return replace(judgement, cell=cell)  # the lock knows it by the id that the plan gave it


def cuda_libraries(cell: Cell, build: Build, site: Site) -> tuple[str, dict[str, str]]:
    """Return the cell's CUDA release and its wheels' versions, from the data or from the index."""
    declared = ".".join(map(str, numbers(exact_pin(build.declared.get(TOOLKIT, "")) or "")[:3]))
    wanted = declared if starts_with(declared, cell.cuda) else cell.cuda
    if find_toolkit(wanted, cell.platform):
        return toolkit_for(cell, build).release, cuda_pins(cell, build)

    offered = {}
    for filename, link in project_links(TOOLKIT, PYPI, site).items():
        if not filename.endswith(".whl"):
            continue
        version = version_of(link.version)
        if version and starts_with(str(version), wanted) and not version.is_prerelease:
            offered[version] = filename
    if not offered:
        raise FailedError(f"NVIDIA has no wheels of a CUDA {wanted}.", "Choose another CUDA.")
    newest = max(offered)
    requirements = map(Requirement, _RemoteIndex(PYPI, site).requirements(TOOLKIT, offered[newest]))
    pins = {}
    for requirement in requirements:
        if lowest := lower_bound(str(requirement.specifier)):
            pins[str(canonicalize_name(requirement.name))] = lowest
    return ".".join(map(str, (*newest.release, 0)[:3])), pins


def _vendor_builds(cell: Cell, site: Site) -> tuple[Build, ...]:
    framework = FRAMEWORKS[cell.framework]
    cuda = minor_of(cell.cuda)
    source = framework.vendor_source(cuda)
    version = framework.vendor_version(cell.version, cuda)
    builds = _builds(cell, _RemoteIndex(source, site, version))
    return tuple(replace(build, source=source, wheel_version=version) for build in builds)


def _builds(cell: Cell, index: "_RemoteIndex") -> tuple[Build, ...]:
    try:
        return read_builds(cell.framework, cell.version, cell.platform, index)
    except ValueError as error:
        raise NetworkError(
            f"The index {index.source} has a wheel of {cell.framework} {cell.version} whose"
            f" metadata cannot be read: {error}",
            "Upgrade imagebuild, or choose another release.",
        ) from error


@dataclass(frozen=True)
class _RemoteIndex:
    source: str
    site: Site
    spelling: str | None = None  # of the version, where a vendor adds the variant to it

    def filenames(self, project: str, version: str) -> Sequence[str]:
        links = project_links(project, self.source, self.site)
        wanted = Version(self.spelling or version)
        return [name for name, link in links.items() if version_of(link.version) == wanted]

    def requirements(self, project: str, filename: str) -> Sequence[str]:
        url = project_links(project, self.source, self.site)[filename].url
        with remote_wheel(url, filename, self.site) as wheel:
            for name in wheel.namelist():
                if fnmatchcase(name, "*.dist-info/METADATA") and name.count("/") == 1:
                    with wheel.open(name) as stream:
                        headers = BytesHeaderParser().parsebytes(stream.read(4 * MIB))
                    return [str(line) for line in headers.get_all("Requires-Dist", [])]
        raise NetworkError(f"{filename} has no METADATA.", "Check the mirror in the site settings.")
