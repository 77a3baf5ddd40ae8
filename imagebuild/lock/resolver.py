"""Resolving in rounds, since an answer can reveal source archives and a vendor's companions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from imagebuild.frameworks.nvidia import library_of
from imagebuild.lock import uv
from imagebuild.lock.request import Resolution, ResolveRequest, UnsolvableError
from imagebuild.lock.source_metadata import SourceMetadata, archive_files, read_source_metadata
from imagebuild.model.locked import PYPI, LockedFile
from imagebuild.model.sizes import human_size
from imagebuild.site.settings import Site
from imagebuild.sources.downloads import fetch_file
from imagebuild.sources.index import project_links
from imagebuild.sources.names import version_of

_MOST_ROUNDS = 25


@dataclass(frozen=True)
class Resolver:
    """Asks uv, and reads the metadata of the source archives that it chooses."""

    site: Site
    notify: Callable[[str], None]
    _metadata: dict[LockedFile, SourceMetadata] = field(default_factory=dict)

    def settle(self, request: ResolveRequest) -> tuple[ResolveRequest, Resolution]:
        """Resolve until the request needs no additions, and return it with its answer.

        Raises UnsolvableError.
        """
        for _ in range(_MOST_ROUNDS):
            try:
                resolution = uv.resolve(request, self.site)
            except UnsolvableError as error:
                completed = with_archives(request, _may_compile(error.without_wheels, request))
                if completed == request:
                    raise
            else:
                completed = self._completed(request, resolution)
                if completed == request:
                    return request, resolution
            request = completed
        raise UnsolvableError(
            f"None of the newest releases of {', '.join(request.archives)} fits the other packages."
        )

    def metadata(self, archive: LockedFile) -> SourceMetadata:
        """Return a source archive's metadata. The archive is downloaded and read once."""
        if archive not in self._metadata:
            self.notify(f"Reading {archive.filename} ({human_size(archive.size)})")
            try:
                files = archive_files(fetch_file(archive, self.site))
                self._metadata[archive] = read_source_metadata(files)
            except ValueError as error:
                raise UnsolvableError(f"{archive.filename} cannot be used: {error}.") from error
        return self._metadata[archive]

    def newest_has_no_wheels(self, name: str, specifier: SpecifierSet) -> bool:
        """Return True if the newest release within the specifier has only a source archive.

        Held to wheels, a resolver would then settle for a release that may be years old.
        """
        kinds: dict[Version, set[str | None]] = {}
        for link in project_links(name, PYPI, self.site).values():
            if not link.is_yanked and (version := version_of(link.version)):
                kinds.setdefault(version, set()).add(link.package_type)
        newest = max(specifier.filter(kinds), default=None)
        return newest is not None and "sdist" in kinds[newest] and "wheel" not in kinds[newest]

    def _completed(self, request: ResolveRequest, resolution: Resolution) -> ResolveRequest:
        # uv takes a package from a vendor's index only if it is asked for by name.
        asked = {name_of(requirement) for requirement in request.requirements}
        companions = [name for name in request.from_vendor if name in resolution.keys() - asked]
        archives = dict(request.archives)
        for name in archives.keys() & resolution.keys():
            requires = self.metadata(resolution[name]).requires or ()
            archives[name] = {**archives[name], resolution[name].version: requires}
        previews = [
            name for name, file in resolution.items() if Version(file.version).is_prerelease
        ]
        outdated = [
            name
            for name in _may_compile(previews, request)
            if name not in asked and self.newest_has_no_wheels(name, SpecifierSet())
        ]
        requirements = (*request.requirements, *companions)
        return with_archives(
            replace(request, requirements=requirements, archives=archives), outdated
        )


def name_of(requirement: str) -> str:
    """Return the normalised name of a requirement's package."""
    return canonicalize_name(Requirement(requirement).name)


def with_archives(request: ResolveRequest, names: Iterable[str]) -> ResolveRequest:
    """Return the request with these packages taken as source archives too."""
    return replace(request, archives={**{name: {} for name in names}, **request.archives})


def _may_compile(names: Iterable[str], request: ResolveRequest) -> list[str]:
    return [name for name in names if not library_of(name) and name not in request.only_wheels]
