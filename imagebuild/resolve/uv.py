"""Asks uv one question. It sees only the request and never runs a package's code."""

import re
import sys
import tomllib
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import tomli_w
from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

from imagebuild.fetch.downloads import fetch_file, fetch_unpinned, remote_size
from imagebuild.fetch.index import project_links
from imagebuild.fetch.names import index_url, is_flat, served_file, version_of
from imagebuild.model.errors import NetworkError, OutsideError
from imagebuild.model.locked import LockedFile
from imagebuild.model.origins import DIRECT, PYPI
from imagebuild.resolve.request import Answer, ResolveRequest, UnsolvableError, name_of
from imagebuild.site.network import HOW_TO_LOG_IN, child_environment, hide_mirror_paths
from imagebuild.site.settings import Site
from imagebuild.util.files import cache_folder, scratch_folder
from imagebuild.util.programs import run_program
from imagebuild.util.tasks import run_all

_PROJECT = "this-image"  # uv's explanations read "Because this-image depends on ..."
# The rest of uv's variables would make the lock depend on the host.
_KEPT_VARIABLES = re.compile(r"UV_(HTTP_|CONCURRENT_|INSECURE_HOST|NATIVE_TLS|SYSTEM_CERTS)")
_NO_SOLUTION = "No solution found when resolving dependencies"
_NOT_ANSWERED = re.compile(r"could not be queried|returned a 40[13]")
_WITHOUT_WHEELS = re.compile(r"Wheels are required for `([\w.-]+)`")
_NOT_FOUND = re.compile(
    r"([\w.-]+) was not found in the package registry|there (?:is|are) no versions? of ([\w.-]+)"
    r"|only ([\w.-]+)[<>=]"
)
_NO_SUCH_EXTRA = re.compile(r"package `([\w.-]+)[^`]*` does not have an extra named `([^`]+)`")
_UNDATED = re.compile(r"is missing an upload date|has no publish time")
_MOST_CHECKED = 3
_TRACE = "uv_resolver::candidate_selector=trace"
_CHOICE = re.compile(
    r"^TRACE (?:Found candidate for package (\S+) with .* steps: (\S+) version"
    r"|Using preference (\S+) (\S+))$",
    re.MULTILINE,
)


class UndatedFilesError(Exception):
    """uv passed over files because the index does not say when they were uploaded."""


def resolve(request: ResolveRequest, site: Site, stand_in: str = "") -> Answer:
    """Return one file for each package that the request needs. Raises UnsolvableError.

    `stand_in` is an index on loopback that takes the place of the site's.
    """
    listing, said, first_choices = _compile(request, site, stand_in, "pylock.toml")
    packages = tomllib.loads(listing).get("packages", [])
    if not first_choices and any(each["name"] not in request.direct for each in packages):
        raise _not_understood("which releases it tried")
    chosen = dict(run_all(lambda package: _chosen_file(package, request, site), packages, 8))
    urls = {file: url for file, url in chosen.items() if not url.startswith("file:")}
    return Answer(
        {file.name: file for file in chosen},
        first_choices,
        urls,
        tuple(_NO_SUCH_EXTRA.findall(said)),
    )


def origins(request: ResolveRequest, site: Site, stand_in: str = "") -> dict[str, list[str]]:
    """Return, for each package that is needed, the shortest chain from one that was asked for."""
    listing, _, _ = _compile(request, site, stand_in, "requirements.txt", "--annotation-style=line")
    needs: dict[str, list[str]] = {}
    for name, via in re.findall(r"^([\w.-]+)(?:==| @).*# via (.*)$", listing, re.MULTILINE):
        for parent in via.split(", "):
            needs.setdefault(parent.split()[0], []).append(name)
    asked = {*map(name_of, request.requirements), *request.direct}
    chains = {name: [name] for name in needs.get(_PROJECT, ()) if name in asked}
    if "==" in listing and not needs:
        raise _not_understood("which package needs which")
    waiting = list(chains)
    for parent in waiting:  # which grows
        for name in needs.get(parent, ()):
            if name not in chains:
                chains[name] = [*chains[parent], name]
                waiting.append(name)
    return chains


def not_found(explanation: str) -> set[str]:
    """Return the packages of which uv says that their index lacks a release."""
    return {name_of("".join(groups)) for groups in _NOT_FOUND.findall(explanation)}


def _compile(
    request: ResolveRequest, site: Site, stand_in: str, output: str, *options: str
) -> tuple[str, str, dict[str, Version]]:
    environment = {}
    for variable, value in child_environment(site).items():
        if not variable.startswith("UV_") or _KEPT_VARIABLES.match(variable):
            environment[variable] = value
    index = stand_in or index_url(PYPI, site)
    if stand_in:
        exempt = environment.get("no_proxy") or environment.get("NO_PROXY") or "127.0.0.1"
        environment["no_proxy"] = environment["NO_PROXY"] = f"{exempt},127.0.0.1"
    with scratch_folder() as folder:
        # uv's cache goes by the index's address, and a stand-in's is never the same again.
        cache = Path(folder, "cache") if stand_in else cache_folder("uv")
        for name, text in _input_files(request, site).items():
            Path(folder, name).write_text(text, encoding="utf-8")
        command = [find_uv_bin(), *_arguments(request, index, cache), "--output-file", output]
        command += options
        result = run_program(
            command, environment | {"RUST_LOG": _TRACE, "UV_NO_WRAP": "1"}, folder=Path(folder)
        )
    if _UNDATED.search(result.stderr):
        raise UndatedFilesError
    first_choices = {}
    for found, newest, kept, preferred in reversed(_CHOICE.findall(result.stderr)):
        if version := version_of(newest or preferred):
            first_choices[found or kept] = version
    if result.returncode:
        said = re.sub(r"(?m)^TRACE .*\n?", "", result.stderr)
        # uv takes a refusal or a login page for an index that has nothing. This raises for those.
        for name in sorted(not_found(said))[:_MOST_CHECKED]:
            source, address = request.source_of(name)
            project_links(name, source, site, address)
        raise _failure(hide_mirror_paths(said, site), first_choices)
    return result.stdout, result.stderr, first_choices


def _arguments(request: ResolveRequest, index: str, cache: Path) -> list[str]:
    options = {
        "--config-file": "uv.toml",
        "--constraints": "constraints.txt",
        "--overrides": "overrides.txt",
        "--excludes": "excludes.txt",
        "--default-index": index,
        "--python": sys.executable,
        "--python-version": request.system.python,
        "--python-platform": request.system.uv_platform,
        "--only-binary": ":all:",
        "--cache-dir": str(cache),
        "--color": "never",
    }
    arguments = ["pip", "compile", "pyproject.toml", "--no-python-downloads", "--no-header"]
    for option, value in options.items():
        arguments.append(f"{option}={value}")
    for name in request.archives:
        arguments.append(f"--no-binary={name}")
    if request.exclude_newer:
        arguments.append(f"--exclude-newer={request.exclude_newer}")
        # Other indexes seldom say when a file came.
        for name in (*request.exempt_from_cutoff, *request.elsewhere):
            arguments.append(f"--exclude-newer-package={name}=false")
    return arguments


def _input_files(request: ResolveRequest, site: Site) -> dict[str, str]:
    direct = [
        f"{name} @ {fetch_file(file, site).as_uri()}" for name, file in request.direct.items()
    ]
    dependencies = [*request.requirements, *request.reached, *direct]
    project = {"name": _PROJECT, "version": "0", "dependencies": dependencies}
    preferred = [{"name": name, "version": version} for name, version in request.preferred]
    indexes = {}
    sources = {}
    for name in request.elsewhere:
        source, address = request.source_of(name)
        url = index_url(source, site, address)
        shape = "flat" if is_flat(source, url) else "simple"
        indexes[source] = {"name": source, "url": url, "explicit": True, "format": shape}
        sources[name] = {"index": source}
        preferred += [pin | {"index": url} for pin in preferred if pin["name"] == name]
    settings = {"index": list(indexes.values()), "sources": sources}
    known: list[dict[str, Any]] = [{"name": name} for name in request.archives]
    for name, versions in request.archives.items():
        for version, requirements in versions.items():
            known.append({"name": name, "version": version, "requires-dist": requirements})
    return {
        "pyproject.toml": tomli_w.dumps({"project": project, "tool": {"uv": settings}}),
        "uv.toml": tomli_w.dumps({"dependency-metadata": known}),
        "constraints.txt": "\n".join(request.constraints),
        "overrides.txt": "\n".join(request.overrides),
        "excludes.txt": "\n".join(request.excluded),
        # uv prefers the versions that its output file already holds.
        "pylock.toml": tomli_w.dumps(
            {"lock-version": "1.0", "created-by": "uv", "packages": preferred}
        ),
        "requirements.txt": "\n".join(f"{name}=={version}" for name, version in request.preferred),
    }


def _failure(stderr: str, first_choices: Mapping[str, Version]) -> Exception:
    said = stderr[max(stderr.find("error: "), 0) :].removeprefix("error: ")
    lines = [line.strip().removeprefix("cause: ") for line in said.splitlines() if line.strip()]
    if _NO_SOLUTION in said and not _NOT_ANSWERED.search(said):
        explanation = " ".join(line for line in lines[1:] if "--no-build" not in line)
        names = map(canonicalize_name, _WITHOUT_WHEELS.findall(said))
        return UnsolvableError(
            explanation.replace(_PROJECT, "the image"), tuple(names), first_choices
        )
    if _NO_SOLUTION in said:
        lines = [line.removeprefix("hint: ") for line in lines if _NOT_ANSWERED.search(line)]
    elif len(lines) > 2:
        lines = [next((line for line in lines if "Failed to" in line), lines[0]), lines[-1]]
    remedy = "Check the network. Mirrors, credentials, proxies and a CA go in the site settings."
    if re.search(r"\b40[13] [A-Z]", said):
        remedy = HOW_TO_LOG_IN
    return NetworkError(f"A package index could not be read: {': '.join(lines)}", remedy)


def _not_understood(what: str) -> OutsideError:
    return OutsideError(
        f"uv {metadata.version('uv')} does not say {what} in the way that imagebuild reads.",
        "Upgrade imagebuild, or install the lowest uv that it allows.",
    )


def _chosen_file(
    package: dict[str, Any], request: ResolveRequest, site: Site
) -> tuple[LockedFile, str]:
    name = package["name"]
    if name in request.direct:
        return request.direct[name], request.direct[name].address
    offered = [package["sdist"]] if name in request.archives else package.get("wheels", [])
    by_filename = {unquote(urlsplit(_url(file)).path.rpartition("/")[2]): file for file in offered}
    if allowed := request.hashes.get(name):
        listed = {key: file for key, file in by_filename.items() if _sha256(file) in allowed}
        by_filename = listed or by_filename
    filename: str | None
    if name in request.archives:
        filename = min(by_filename)
    else:
        filename = request.system.best_wheel(by_filename)
    if not filename or "version" not in package:
        raise UnsolvableError(f"{name} has no wheel on an index for this image.", (name,))
    file = by_filename[filename]
    sha256 = _sha256(file)
    size = file.get("size")
    url = _url(file)
    if sha256 and size is None:
        size = remote_size(url, filename, site)
    if not sha256 or size is None:
        sha256, size = fetch_unpinned(url, filename, site)
    source, address = request.source_of(name)
    if address.startswith("file:"):  # a folder beside the matrix
        source = DIRECT
        address = f"{address}/{quote(filename)}"
    chosen = served_file(
        name=name,
        version=package["version"],
        filename=filename,
        sha256=sha256,
        size=size,
        source=source,
        address=address,
    )
    return chosen, url


def _url(file: dict[str, Any]) -> str:
    return str(file.get("url") or Path(file.get("path", "")).absolute().as_uri())


def _sha256(file: dict[str, Any]) -> str:
    return str(file.get("hashes", {}).get("sha256", "")).lower()
