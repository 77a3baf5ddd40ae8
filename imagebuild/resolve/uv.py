"""Asks uv one question. It sees only the request and never runs a package's code."""

import re
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import tomli_w
from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

from imagebuild.fetch.downloads import fetch_file, fetch_unpinned, remote_size
from imagebuild.fetch.names import index_url, is_flat, served_file, version_of
from imagebuild.model.errors import NetworkError
from imagebuild.model.locked import LockedFile
from imagebuild.model.origins import DIRECT, PYPI
from imagebuild.resolve.request import Answer, ResolveRequest, UnsolvableError, name_of
from imagebuild.site.network import child_environment, hide_mirror_paths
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
_NO_SUCH_EXTRA = re.compile(r"package `([\w.-]+)[^`]*` does not have an extra named `([^`]+)`")
_TRACE = "uv_resolver::candidate_selector=trace"
_CHOICE = re.compile(
    r"^TRACE (?:Found candidate for package (\S+) with .* steps: (\S+) version"
    r"|Using preference (\S+) (\S+))$",
    re.MULTILINE,
)


def resolve(request: ResolveRequest, site: Site) -> Answer:
    """Return one file for each package that the request needs. Raises UnsolvableError."""
    listing, said, first_choices = _compile(request, site, "pylock.toml")
    packages = tomllib.loads(listing).get("packages", [])
    chosen = dict(run_all(lambda package: _chosen_file(package, request, site), packages, 8))
    urls = {file: url for file, url in chosen.items() if not url.startswith("file:")}
    return Answer(
        {file.name: file for file in chosen},
        first_choices,
        urls,
        tuple(_NO_SUCH_EXTRA.findall(said)),
    )


def origins(request: ResolveRequest, site: Site) -> dict[str, list[str]]:
    """Return, for each package that is needed, the shortest chain from one that was asked for."""
    listing, _, _ = _compile(request, site, "requirements.txt", "--annotation-style", "line")
    needs: dict[str, list[str]] = {}
    for name, via in re.findall(r"^([\w.-]+)(?:==| @).*# via (.*)$", listing, re.MULTILINE):
        for parent in via.split(", "):
            needs.setdefault(parent.split()[0], []).append(name)
    asked = {*map(name_of, request.requirements), *request.direct}
    chains = {name: [name] for name in needs.get(_PROJECT, ()) if name in asked}
    waiting = list(chains)
    for parent in waiting:  # which grows
        for name in needs.get(parent, ()):
            if name not in chains:
                chains[name] = [*chains[parent], name]
                waiting.append(name)
    return chains


def _compile(
    request: ResolveRequest, site: Site, output: str, *options: str
) -> tuple[str, str, dict[str, Version]]:
    environment = {}
    for variable, value in child_environment(site).items():
        if not variable.startswith("UV_") or _KEPT_VARIABLES.match(variable):
            environment[variable] = value
    with scratch_folder() as folder:
        for name, text in _input_files(request, site).items():
            Path(folder, name).write_text(text, encoding="utf-8")
        command = [find_uv_bin(), *_arguments(request, site), "--output-file", output, *options]
        result = run_program(
            command, environment | {"RUST_LOG": _TRACE, "UV_NO_WRAP": "1"}, folder=Path(folder)
        )
    first_choices = {}
    for found, newest, kept, preferred in reversed(_CHOICE.findall(result.stderr)):
        if version := version_of(newest or preferred):
            first_choices[found or kept] = version
    if result.returncode:
        said = re.sub(r"(?m)^TRACE .*\n?", "", result.stderr)
        raise _failure(hide_mirror_paths(said, site), first_choices)
    return result.stdout, result.stderr, first_choices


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
    metadata: list[dict[str, Any]] = [{"name": name} for name in request.archives]
    for name, versions in request.archives.items():
        for version, requirements in versions.items():
            metadata.append({"name": name, "version": version, "requires-dist": requirements})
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
    return NetworkError(
        f"A package index could not be read: {': '.join(lines)}",
        "Check the network. Mirrors, credentials, proxies and a CA go in the site settings.",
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
