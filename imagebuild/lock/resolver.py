"""Resolves requests with uv, which sees only the request and never runs a package's code."""

import re
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import tomli_w
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

from imagebuild.lock.request import Resolution, ResolveRequest, UnsolvableError
from imagebuild.lock.source_metadata import SourceMetadata, archive_files, read_source_metadata
from imagebuild.model.errors import NetworkError
from imagebuild.model.locked import PYPI, LockedFile
from imagebuild.model.sizes import human_size
from imagebuild.probe.nvidia import library_of
from imagebuild.site.files import cache_folder
from imagebuild.site.network import child_environment
from imagebuild.site.programs import run_program
from imagebuild.site.settings import Site
from imagebuild.sources.downloads import fetch_file, fetch_unpinned, remote_size
from imagebuild.sources.index import file_url, project_links
from imagebuild.sources.names import index_url, is_flat, served_file, version_of

_MOST_ROUNDS = 25
_PROJECT = "this-image"  # uv's explanations read "Because this-image depends on ..."
# The rest of uv's variables would make the lock depend on the host.
_KEPT_VARIABLES = re.compile(r"UV_(HTTP_|CONCURRENT_|INSECURE_HOST|NATIVE_TLS|SYSTEM_CERTS)")
_NO_SOLUTION = "No solution found when resolving dependencies"
_NOT_ANSWERED = re.compile(r"could not be queried|returned a 40[13]")
_WITHOUT_WHEELS = re.compile(r"Wheels are required for `([\w.-]+)`")


@dataclass(frozen=True)
class Resolver:
    """Asks uv, and reads the metadata of the source archives that it chooses."""

    site: Site
    notify: Callable[[str], None]
    _metadata: dict[LockedFile, SourceMetadata] = field(default_factory=dict)
    _urls: dict[LockedFile, str] = field(default_factory=dict)

    def settle(self, request: ResolveRequest) -> tuple[ResolveRequest, Resolution]:
        """Resolve until the request needs no additions, and return it with its answer.

        Raises UnsolvableError.
        """
        for _ in range(_MOST_ROUNDS):
            try:
                resolution = resolve(request, self.site, self._urls)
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

    def url_of(self, file: LockedFile) -> str:
        """Return a file's address, without asking its index again if uv has told it."""
        return self._urls.get(file) or file_url(file, self.site)

    def metadata(self, archive: LockedFile) -> SourceMetadata:
        """Return a source archive's metadata. The archive is downloaded and read once."""
        if archive not in self._metadata:
            self.notify(f"Reading {archive.filename} ({human_size(archive.size)})")
            try:
                files = archive_files(fetch_file(archive, self.site, url=self.url_of(archive)))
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

    def release_dates(self, name: str) -> dict[Version, datetime]:
        """Return when each release of a project came out, as far as the index tells."""
        dates: dict[Version, datetime] = {}
        for link in project_links(name, PYPI, self.site).values():
            if link.upload_time and (version := version_of(link.version)):
                dates[version] = min(link.upload_time, dates.get(version, link.upload_time))
        return dates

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
    wheels = (*request.only_wheels, *request.never_compiled)
    return [name for name in names if not library_of(name) and name not in wheels]


def resolve(
    request: ResolveRequest, site: Site, urls: dict[LockedFile, str] | None = None
) -> Resolution:
    """Return one file for each package that the request needs, and add its address to `urls`.

    Raises UnsolvableError.
    """
    packages = tomllib.loads(_compile(request, site, "pylock.toml")).get("packages", [])
    chosen = dict(_chosen_file(package, request, site) for package in packages)
    if urls is not None:
        urls |= {file: url for file, url in chosen.items() if not url.startswith("file:")}
    return {file.name: file for file in chosen}


def origin(name: str, request: ResolveRequest, site: Site) -> list[str]:
    """Return the shortest chain of packages from one that was asked for to `name`."""
    listing = _compile(request, site, "requirements.txt", "--annotation-style", "line")
    needed_by = {
        package: [part.split()[0] for part in via.split(", ")]
        for package, via in re.findall(r"^([\w.-]+)==.*# via (.*)$", listing, re.MULTILINE)
    }
    chains = [[name]]
    for chain in chains:  # which grows
        parents = needed_by.pop(chain[0], [])
        if _PROJECT in parents:
            return chain
        chains += [[parent, *chain] for parent in parents]
    return [name]


def _compile(request: ResolveRequest, site: Site, output: str, *options: str) -> str:
    environment = {
        name: value
        for name, value in child_environment(site).items()
        if not name.startswith("UV_") or _KEPT_VARIABLES.match(name)
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, text in _input_files(request, site).items():
            Path(folder, name).write_text(text, encoding="utf-8")
        command = [find_uv_bin(), *_arguments(request, site), "--output-file", output, *options]
        result = run_program(command, environment, folder=Path(folder))
    if result.returncode:
        raise _failure(result.stderr)
    return result.stdout


def _arguments(request: ResolveRequest, site: Site) -> list[str]:
    options = {
        "--config-file": "uv.toml",
        "--constraints": "constraints.txt",
        "--overrides": "overrides.txt",
        "--excludes": "excludes.txt",
        "--default-index": index_url(PYPI, site),
        "--python": sys.executable,
        "--python-version": request.system.python,
        "--python-platform": request.system.uv_platform,
        "--only-binary": ":all:",
        "--cache-dir": str(cache_folder("uv")),
        "--color": "never",
    }
    return [
        *("pip", "compile", "pyproject.toml", "--no-python-downloads", "--no-header"),
        *(f"{option}={value}" for option, value in options.items()),
        *(f"--no-binary={name}" for name in request.archives),
    ]


def _input_files(request: ResolveRequest, site: Site) -> dict[str, str]:
    project = {"name": _PROJECT, "version": "0", "dependencies": request.requirements}
    preferred = [{"name": name, "version": version} for name, version in request.preferred]
    settings: dict[str, Any] = {}
    if request.vendor != PYPI:
        url = index_url(request.vendor, site)
        shape = "flat" if is_flat(url) else "simple"
        settings["index"] = [{"name": "vendor", "url": url, "explicit": True, "format": shape}]
        settings["sources"] = {name: {"index": "vendor"} for name in request.from_vendor}
        preferred += [
            pin | {"index": url} for pin in preferred if pin["name"] in request.from_vendor
        ]
    metadata: list[dict[str, Any]] = [{"name": name} for name in request.archives] + [
        {"name": name, "version": version, "requires-dist": requirements}
        for name, versions in request.archives.items()
        for version, requirements in versions.items()
    ]
    return {
        "pyproject.toml": tomli_w.dumps({"project": project, "tool": {"uv": settings}}),
        "uv.toml": tomli_w.dumps({"dependency-metadata": metadata}),
        "constraints.txt": "\n".join(request.constraints),
        "overrides.txt": "\n".join(request.overrides),
        "excludes.txt": "\n".join(request.excluded),
        # uv prefers the versions that its output file already holds.
        "pylock.toml": tomli_w.dumps(
            {"lock-version": "1.0", "created-by": "uv", "packages": preferred}
        ),
        "requirements.txt": "\n".join(f"{name}=={version}" for name, version in request.preferred),
    }


def _failure(stderr: str) -> Exception:
    said = stderr[max(stderr.find("error: "), 0) :].removeprefix("error: ")
    lines = [line.strip().removeprefix("cause: ") for line in said.splitlines() if line.strip()]
    if _NO_SOLUTION in said and not _NOT_ANSWERED.search(said):
        explanation = " ".join(line for line in lines[1:] if "--no-build" not in line)
        names = map(canonicalize_name, _WITHOUT_WHEELS.findall(said))
        return UnsolvableError(explanation.replace(_PROJECT, "the image"), tuple(names))
    if _NO_SOLUTION in said:
        lines = [line.removeprefix("hint: ") for line in lines if _NOT_ANSWERED.search(line)]
    elif len(lines) > 2:
        lines = [next((line for line in lines if "Failed to" in line), lines[0]), lines[-1]]
    return NetworkError(
        f"A package index could not be read: {': '.join(lines)}",
        "Check the network. Mirrors, credentials, proxies and a CA go in the site settings.",
    )


def _chosen_file(
    package: dict[str, Any], request: ResolveRequest, site: Site
) -> tuple[LockedFile, str]:
    name = package["name"]
    offered = [package["sdist"]] if name in request.archives else package.get("wheels", [])
    by_filename = {
        unquote(urlsplit(file.get("url", "")).path.rpartition("/")[2]): file for file in offered
    }
    filename = (
        min(by_filename) if name in request.archives else request.system.best_wheel(by_filename)
    )
    if not filename or "version" not in package:
        raise UnsolvableError(f"{name} has no wheel on an index for this image.", (name,))
    file = by_filename[filename]
    sha256, size = file.get("hashes", {}).get("sha256"), file.get("size")
    if sha256 and size is None:
        size = remote_size(file["url"], filename, site)
    if not sha256 or size is None:
        sha256, size = fetch_unpinned(file["url"], filename, site)
    chosen = served_file(
        name=name,
        version=package["version"],
        filename=filename,
        sha256=sha256.lower(),
        size=size,
        source=request.source_of(name),
    )
    return chosen, file["url"]
