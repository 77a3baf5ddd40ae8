"""Resolves a request in rounds, since uv alone may neither read a source archive nor pick an index.

Held to wheels, uv would pass over a release that has none, and settle for one that is years old.
Each round therefore looks at what uv tried first, and tells it what the archives of those require.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from imagebuild.fetch.downloads import fetch_file, remote_size
from imagebuild.fetch.index import FlatPages, file_url, project_links
from imagebuild.fetch.names import served_file, version_of
from imagebuild.fetch.upload_times import UploadTimes, dated_index
from imagebuild.model.dependencies import DEFAULT_INDEX, IndexRole, PackageIndex
from imagebuild.model.errors import NetworkError
from imagebuild.model.locked import LockedFile
from imagebuild.model.origins import PYPI
from imagebuild.model.sizes import human_size
from imagebuild.probe.nvidia import library_of
from imagebuild.resolve.request import (
    Answer,
    Ceilings,
    ResolveRequest,
    TargetSystem,
    UnsolvableError,
    name_of,
)
from imagebuild.resolve.source_metadata import SourceMetadata, archive_files, read_source_metadata
from imagebuild.resolve.uv import UndatedFilesError, not_found, origins, resolve
from imagebuild.site.settings import Site
from imagebuild.util.tasks import run_all

if TYPE_CHECKING:
    from pypi_simple import DistributionPackage

_AT_ONCE = 8
_SHORT = 500  # characters of an explanation
_FOR_LINUX = re.compile(r"-(any|[^-]*linux[^-]*)\.whl$")
_WITHOUT_ARCHIVES = re.compile(r"source distribution is required for `([\w.-]+)`")
_Result = TypeVar("_Result")
_Releases = dict[Version, list["DistributionPackage"]]


@dataclass(frozen=True)
class Resolver:
    """Asks uv and the indexes, and remembers their answers for one run."""

    site: Site
    notify: Callable[[str], None]
    ceilings: Ceilings = field(default_factory=dict)  # on an image's packages, for a trial
    _metadata: dict[LockedFile, SourceMetadata] = field(default_factory=dict)
    _urls: dict[LockedFile, str] = field(default_factory=dict)
    _pages: FlatPages = field(default_factory=dict)
    _releases: dict[tuple[str, str, str], _Releases] = field(default_factory=dict)
    _undated: set[str] = field(default_factory=set)  # projects that the mirror gave no times of
    _warned: set[str] = field(default_factory=set)

    def settle(self, request: ResolveRequest) -> tuple[ResolveRequest, Answer]:
        """Resolve until the request needs no additions, and return it with its answer.

        Raises UnsolvableError.
        """
        asked = []
        while request not in asked:
            asked.append(request)
            try:
                answer = self._ask(resolve, request)
            except UnsolvableError as error:
                completed = self._after_failure(request, error)
                if completed == request:
                    raise
            else:
                self._urls.update(answer.urls)
                completed = self._after_success(request, answer)
                if completed == request:
                    self._report_undated(request, answer)
                    return request, answer
            request = completed
        raise UnsolvableError(
            f"None of the newest releases of {', '.join(request.archives)} fits the other packages."
        )

    def settle_under(self, ceilings: Ceilings, request: ResolveRequest) -> ResolveRequest:
        """Return the request with the lowest ceilings that its other packages allow."""
        left = {name: list(versions) for name, versions in ceilings.items()}
        for name in (*request.direct, *request.excluded):
            left.pop(name, None)
        while True:
            bounds = [f"{name}<={versions[0]}" for name, versions in left.items() if versions]
            try:
                return self.settle(request.adding(constraints=bounds))[0]
            except UnsolvableError as error:
                words = {*re.findall(r"[\w-]+", error.explanation)}
                refused = [name for name in words & left.keys() if left[name]]
                if not refused:
                    raise
                for name in refused:
                    del left[name][0]

    def origins(self, request: ResolveRequest) -> dict[str, list[str]]:
        """Return, for each package, the shortest chain to it from one that was asked for."""
        return self._ask(origins, request)

    def explain(self, request: ResolveRequest, error: UnsolvableError) -> str:
        """Return why a request fails. Of a package with no release that fits, one is explained."""
        text = error.explanation
        newest = error.first_choices
        asked = dict.fromkeys(map(name_of, request.requirements))
        listed = [n for n in asked if n in newest and len(_mentions(n, text)) > 3]
        if len(text) > _SHORT and listed:
            try:
                self.settle(request.adding(constraints=(f"{n}=={newest[n]}" for n in listed)))
            except UnsolvableError as short:
                return f"No release of {' or '.join(listed)} fits. Of the newest: {short}"
        return text

    def url_of(self, file: LockedFile) -> str:
        """Return a file's address, without asking its index again if uv has told it."""
        return self._urls.get(file) or file_url(file, self.site)

    def metadata(self, archive: LockedFile, subdirectory: str = "") -> SourceMetadata:
        """Return a source archive's metadata. The archive is downloaded and read once."""
        if archive not in self._metadata:
            self.notify(f"Reading {archive.filename} ({human_size(archive.size)})")
            path = fetch_file(archive, self.site, url=self.url_of(archive))
            try:
                self._metadata[archive] = read_source_metadata(archive_files(path, subdirectory))
            except ValueError as error:
                raise UnsolvableError(f"{archive.filename} cannot be used: {error}.") from error
        return self._metadata[archive]

    def releases(self, name: str, source: str = PYPI, address: str = "") -> _Releases:
        """Return the files that an index has of a project, by version."""
        if (name, source, address) not in self._releases:
            found: _Releases = {}
            for link in project_links(name, source, self.site, address, self._pages).values():
                if version := version_of(link.version):
                    found.setdefault(version, []).append(link)
            self._releases[name, source, address] = found
        return self._releases[name, source, address]

    def release_dates(self, name: str) -> dict[Version, datetime]:
        """Return when each release of a project came out. Warn if that cannot be found out."""
        self.releases(name)  # a fault of the mirror itself is an error
        try:
            links = self._dated_links(name)
        except NetworkError as error:
            self._warn_once(f"{error.message} {error.remedy}")
            return {}
        dates: dict[Version, datetime] = {}
        for link in links:
            if link.upload_time and (version := version_of(link.version)):
                dates[version] = min(link.upload_time, dates.get(version, link.upload_time))
        return dates

    def offers(
        self, name: str, version: Version, system: TargetSystem, *, or_archive: bool = False
    ) -> bool:
        """Return True if PyPI has a wheel of a release for a system, and it is not yanked."""
        filenames = []
        for link in self.releases(name).get(version, ()):
            if not link.is_yanked and system.takes(link.requires_python):
                filenames.append(link.filename)
        has_archive = any(each.endswith((".tar.gz", ".zip")) for each in filenames)
        return (or_archive and has_archive) or system.best_wheel(filenames) is not None

    def nearest_with_wheel(self, archive: LockedFile, system: TargetSystem) -> Version | None:
        """Return the release next to a source archive's of which PyPI has a wheel for a system.

        One of the same major comes first, and then a later one.
        """
        own = Version(archive.version)
        # Where its own wheel was passed over, as under `--no-binary`, so would another be.
        if archive.source != PYPI or self.offers(archive.name, own, system):
            return None
        ready = []
        for version in sorted(self.releases(archive.name)):
            if not version.is_prerelease and self.offers(archive.name, version, system):
                ready.append(version)
        later = [version for version in ready if version > own]
        earlier = [version for version in ready if version < own]
        neighbours = [*later[:1], *earlier[-1:]]
        return min(neighbours, key=lambda version: version.major != own.major, default=None)

    def wheel_of(self, name: str, version: Version, system: TargetSystem) -> LockedFile | None:
        """Return PyPI's wheel of a release for a system, if it has one and states its hash."""
        links = {link.filename: link for link in self.releases(name).get(version, ())}
        link = links.get(system.best_wheel(links) or "")
        if not link or "sha256" not in link.digests or not system.takes(link.requires_python):
            return None
        wheel = served_file(
            name=name,
            version=str(version),
            filename=link.filename,
            sha256=link.digests["sha256"],
            size=link.size or remote_size(link.url, link.filename, self.site) or 0,
            source=PYPI,
        )
        self._urls[wheel] = link.url
        return wheel

    def index_for(
        self, name: str, indexes: Collection[PackageIndex], specifier: SpecifierSet = SpecifierSet()
    ) -> PackageIndex | None:
        """Return the index that serves a package, as their roles rank them, or None for PyPI."""

        def having(role: IndexRole) -> Iterator[tuple[PackageIndex, list[Version]]]:
            for index in indexes:
                if index.role is role:
                    found = self.releases(name, index.source, index.url)
                    if found:
                        yield index, list(specifier.filter(found))

        for index, _ in having(IndexRole.FIRST):
            return index
        newest = {index: max(fitting) for index, fitting in having(IndexRole.BEST) if fitting}
        if newest:
            return max(newest, key=lambda index: newest[index])
        extra = [index for index, fitting in having(IndexRole.EXTRA) if fitting]
        named = [index for index in extra if name in index.packages]
        default = [index for index, _ in having(IndexRole.DEFAULT)]
        # Where PyPI is no source of the project's, a release that does not fit is the answer.
        unfit = [index for index, _ in having(IndexRole.BEST)]
        return next(iter([*named, *default, *extra, *unfit]), None)

    def _ask(
        self, question: Callable[[ResolveRequest, Site, str], _Result], request: ResolveRequest
    ) -> _Result:
        """Ask uv. If it needs upload times that the mirror lacks, they are filled in for it."""
        if not (request.exclude_newer and self._undated):
            with suppress(UndatedFilesError):
                return question(request, self.site, "")
        with dated_index(self._dated_links) as index:
            return question(request, self.site, index)

    @cached_property
    def _times(self) -> UploadTimes:
        return UploadTimes(self.site)

    def _dated_links(self, name: str) -> Sequence["DistributionPackage"]:
        links = []
        for files in self.releases(name).values():
            links += files
        if not all(link.upload_time for link in links):
            self._undated.add(name)
        return self._times.filled_in(name, links)

    def _report_undated(self, request: ResolveRequest, answer: Answer) -> None:
        """Warn of the chosen files that `exclude_newer` could not be applied to."""
        if not request.exclude_newer:
            return
        names = []
        for name in sorted(answer.files.keys() & self._undated - {*request.exempt_from_cutoff}):
            file = answer.files[name]
            if file.source == PYPI and Version(file.version) not in self.release_dates(name):
                names.append(name)
        if names:
            self._warn_once(
                f"`exclude_newer` is not applied to {', '.join(names)}, since no index says when"
                " their files were uploaded."
            )

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.notify(f"warning: {text}")

    def _after_failure(self, request: ResolveRequest, error: UnsolvableError) -> ResolveRequest:
        text = error.explanation
        words = {*re.findall(r"[\w-]+", text)}
        involved = {name: version for name, version in error.first_choices.items() if name in words}
        lacking = {*not_found(text), *error.without_wheels}
        moved = self._with_other_indexes(request, {*lacking, *involved})
        if moved != request:
            return moved
        if wheels := {*_WITHOUT_ARCHIVES.findall(text)} - {*request.always_compiled}:
            return _as_wheels(request, wheels & request.archives.keys())
        # If a package's wheels conflict, its old releases from before it had any are no way out.
        names = (name for name in error.without_wheels if not _mentions(name, text))
        unbuilt = (*names, *self._without_wheels(request, involved))
        more = request.with_archives(filter(request.may_compile, unbuilt))
        if more != request:
            return more
        return self._with_next_index(request, words)

    def _after_success(self, request: ResolveRequest, answer: Answer) -> ResolveRequest:
        chosen = {name: Version(file.version) for name, file in answer.files.items()}
        moved = self._with_other_indexes(request, chosen)
        if moved != request:
            return moved
        if request.reached:  # PyPI's package of some name may have led to others
            needed = self.origins(request)
            reached = tuple(n for n in request.reached if n in needed)
            if reached != request.reached:
                return replace(request, reached=reached)
        if refused := self._in_gaps(request, chosen):
            return request.adding(constraints=refused)
        preferred = {name: Version(v) for name, v in request.preferred if name in chosen}
        wanted = {**answer.first_choices, **preferred}
        passed_over = {name: v for name, v in wanted.items() if chosen.get(name) != v}
        unbuilt = list(filter(request.may_compile, self._without_wheels(request, passed_over)))
        if {*unbuilt} - request.archives.keys():
            return request.with_archives(unbuilt)
        optional = request.archives.keys() & chosen.keys() - {*request.always_compiled}
        if wheels := {name for name in optional if self._has_wheel(request, name, chosen[name])}:
            return _as_wheels(request, wheels)
        return self._with_metadata(request, answer)

    def _with_metadata(self, request: ResolveRequest, answer: Answer) -> ResolveRequest:
        """Add to the request what the source archives that uv chose require."""
        files = [answer.files[name] for name in sorted(request.archives.keys() & answer.files)]
        for file, metadata in zip(files, run_all(self.metadata, files, _AT_ONCE), strict=True):
            known = request.archives[file.name]
            if metadata.is_stub:
                raise UnsolvableError(
                    f"{file.filename} is only a stub, which downloads unpinned files while it is"
                    f" built. Name the index that has the wheels of {file.name} under"
                    " `packages.index`."
                )
            if metadata.references:
                raise UnsolvableError(
                    f"{file.filename} needs {name_of(metadata.references[0])} from an address,"
                    " which no package on an index may."
                )
            if file.version not in known:
                known = {**known, file.version: metadata.requires or ()}
                request = replace(request, archives={**request.archives, file.name: known})
                # One that does not state its needs only seems to fit where later ones did not.
                if metadata.requires is None and Version(file.version) < max(map(Version, known)):
                    request = request.adding(constraints=[f"{file.name}!={file.version}"])
        return request

    def _with_other_indexes(self, request: ResolveRequest, names: Iterable[str]) -> ResolveRequest:
        """Ask for each of these packages from the index that serves it."""
        names = sorted(names)
        moved = {}
        if request.other_indexes:
            taken = {
                *request.placed,
                *request.exempt_from_cutoff,
                *request.direct,
                *request.excluded,
            }
            free = [name for name in names if name not in taken and not library_of(name)]
            found = run_all(lambda name: self._next_index(request, name), free, _AT_ONCE)
            moved = {name: index for name, index in zip(free, found, strict=True) if index}
        request = replace(request, placed={**request.placed, **moved})
        unasked = {*request.elsewhere} - {*map(name_of, request.requirements), *request.reached}
        reached = [name for name in names if name in unasked]
        return _without_archives(request, {*moved, *reached}).adding(reached=reached)

    def _next_index(self, request: ResolveRequest, name: str) -> PackageIndex | None:
        indexes = [i for i in request.other_indexes if (name, i.source) not in request.declined]
        return self.index_for(name, indexes)

    def _with_next_index(self, request: ResolveRequest, names: Collection[str]) -> ResolveRequest:
        """Try another index for one of these packages, if the role of its present one allows."""
        for name in sorted(request.placed.keys() & names):
            index = request.placed[name]
            if index.role not in (IndexRole.EXTRA, IndexRole.BEST):
                continue
            without = request.adding(declined=[(name, index.source)])
            other = self._next_index(without, name)
            has_pypi = index.role is IndexRole.EXTRA and (name, PYPI) not in without.declined
            if other is None and has_pypi and self.releases(name):
                other = DEFAULT_INDEX
            if other and name not in index.packages:
                without = replace(without, placed={**request.placed, name: other})
                return _without_archives(without, [name])
        return request

    def _in_gaps(self, request: ResolveRequest, chosen: Mapping[str, Version]) -> list[str]:
        """Return constraints against all the releases in each gap that holds a chosen one."""
        constraints = []
        for gap in map(Requirement, request.gaps):
            if gap.name in chosen and gap.specifier.contains(chosen[gap.name], prereleases=True):
                known = {chosen[gap.name], *self.releases(gap.name, *request.source_of(gap.name))}
                inside = sorted(gap.specifier.filter(known, prereleases=True))
                constraints += [f"{gap.name}!={version}" for version in inside]
        return constraints

    def _without_wheels(
        self, request: ResolveRequest, versions: Mapping[str, Version]
    ) -> list[str]:
        """Return the packages whose given version has a source archive, and no wheel for Linux."""
        names = [name for name in sorted(versions) if request.may_compile(name)]
        files = run_all(lambda name: self._files(request, name, versions[name]), names, _AT_ONCE)
        lacking = []
        for package, filenames in zip(names, files, strict=True):
            has_archive = any(not each.endswith((".whl", ".egg", ".exe")) for each in filenames)
            if has_archive and not any(map(_FOR_LINUX.search, filenames)):
                lacking.append(package)
        return lacking

    def _has_wheel(self, request: ResolveRequest, name: str, version: Version) -> bool:
        return request.system.best_wheel(self._files(request, name, version)) is not None

    def _files(self, request: ResolveRequest, name: str, version: Version) -> list[str]:
        links = self.releases(name, *request.source_of(name)).get(version, ())
        return [link.filename for link in links]


def _without_archives(request: ResolveRequest, names: Collection[str]) -> ResolveRequest:
    """Forget what is known of these packages' archives, since they come from another index now."""
    archives = {name: known for name, known in request.archives.items() if name not in names}
    return replace(request, archives=archives).with_archives(request.always_compiled)


def _as_wheels(request: ResolveRequest, names: Collection[str]) -> ResolveRequest:
    archives = {name: known for name, known in request.archives.items() if name not in names}
    return replace(request, archives=archives).adding(never_compiled=sorted(names))


def _mentions(name: str, explanation: str) -> list[str]:
    """Return the places where uv says which packages some releases of a package depend on."""
    versions = r"(?:\[[^\]]*\])?[<>=!~][^ ]*(?: [<>=][^ ]*)?"
    releases = rf"all versions of {re.escape(name)}|(?<![\w.-]){re.escape(name)}{versions}"
    return re.findall(rf"(?:{releases}) depend(?!s? on Python\b)", explanation)
