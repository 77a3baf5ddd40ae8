"""Reads what a source package needs from its files, without running its `setup.py`.

That script often imports the framework, which the host lacks, and may be for another platform.
"""

import ast
import configparser
import os
import posixpath
import re
import tarfile
import tomllib
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path, PurePosixPath
from typing import Any

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from imagebuild.fetch.names import version_of
from imagebuild.model.sizes import MIB
from imagebuild.projects.packages.requirements import logical_lines
from imagebuild.projects.packages.tables import table_at
from imagebuild.util.files import HOW_TO_CONVERT, UNDECODED, decode

_LARGEST = 2 * MIB
_IN_A_FOLDER = (
    "pyproject.toml",
    "setup.py",
    "setup.cfg",
    "requirements*.txt",
    "requirements/*.txt",
)
_METADATA = (
    r"pyproject\.toml|setup\.(py|cfg)|PKG-INFO|CMakeLists\.txt|requirements(/?[^/]*)\.txt"
    r"|([^/]+/)?[^/]+\.egg-info/requires\.txt"
)
_IN_AN_ARCHIVE = re.compile(f"(^|/)({_METADATA})$")
_BUILD_FILES = ("pyproject.toml", "setup.py")
_CUDA_CODE = re.compile(r"CUDAExtension|\bnvcc\b|(?i:LANGUAGES[^)]*CUDA|enable_language\(CUDA)")
_BUILD_PROGRAM = re.compile(r"""["'](cmake|make|pkg-config|swig)(?:["']| -| \.)""")
_STUB_BUILDERS = re.compile(r"(wheel|nvidia)[-_]stub")
_FORCE_BUILD = re.compile(r"""["'](\w+_FORCE_BUILD)["']""")  # flash-attn's way, much copied
_WITH_PKG_RESOURCES = "setuptools<81"
UNKNOWN_VERSION = "0"
_SETUPTOOLS = ("setuptools", "wheel")


@dataclass(frozen=True)
class SourceMetadata:
    """A source package's version and requirements."""

    version: str
    requires: tuple[str, ...] | None  # None when only running its code would tell
    build_requires: tuple[str, ...]
    name: str = ""  # empty when only running its code would tell
    references: tuple[str, ...] = ()  # requirements by address
    has_cuda_code: bool = False
    build_programs: tuple[str, ...] = ()  # what its setup.py runs, and does not require
    is_stub: bool = False  # its build downloads the real package
    force_build: str = ""  # the variable that keeps its build from downloading a ready wheel
    extras: tuple[str, ...] | None = None  # None when only running its code would tell

    def may_have(self, extra: str) -> bool:
        """Return False if the package surely has no extra of this normalised name."""
        return self.extras is None or extra in self.extras


def read_source_metadata(files: Mapping[str, str]) -> SourceMetadata:
    """Read a package's metadata from the text of its files, by path. Raises ValueError."""
    if not files.keys() & {*_BUILD_FILES}:
        raise ValueError("it has neither a pyproject.toml nor a setup.py")
    try:
        return _read(files)
    except (AttributeError, KeyError, TypeError, RecursionError, configparser.Error) as error:
        raise ValueError(f"its metadata has an unexpected shape ({error})") from error


def folder_files(folder: Path) -> dict[str, str]:
    """Return the text of a folder's metadata files, less its egg-info, which may be out of date."""
    paths: list[Path] = []
    for pattern in _IN_A_FOLDER:
        paths += folder.glob(pattern)
    paths.sort()
    texts = {}
    for path in paths:
        if path.is_file() and path.stat().st_size <= _LARGEST:
            texts[path.relative_to(folder).as_posix()] = _text(path.read_bytes())
    return texts


def archive_files(archive: Path, subdirectory: str = "") -> dict[str, str]:
    """Return the text of the metadata files in a tar or zip archive. Raises ValueError."""
    try:
        files = _zip_files(archive) if zipfile.is_zipfile(archive) else _tar_files(archive)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{archive.name} cannot be unpacked ({error})") from error
    # Most archives have one folder at their top, and some have none.
    is_bare = files.keys() & {posixpath.join(subdirectory, name) for name in _BUILD_FILES}
    home = "" if is_bare else "[^/]+/"
    if subdirectory:
        home += re.escape(f"{subdirectory}/")
    matches = {path: re.fullmatch(f"{home}({_METADATA})", path) for path in files}
    return {match[1]: files[path] for path, match in matches.items() if match}


def _tar_files(archive: Path) -> dict[str, str]:
    files = {}
    with tarfile.open(archive, "r|*", bufsize=MIB // 16) as members:
        for member in members:
            wanted = _IN_AN_ARCHIVE.search(member.name) and member.size <= _LARGEST
            if wanted and member.isfile():
                stream = members.extractfile(member)
                if stream:
                    files[member.name.removeprefix("./")] = _text(stream.read())
    return files


def _zip_files(archive: Path) -> dict[str, str]:
    with zipfile.ZipFile(archive) as members:
        texts = {}
        for member in members.infolist():
            if _IN_AN_ARCHIVE.search(member.filename) and member.file_size <= _LARGEST:
                texts[member.filename] = _text(members.read(member))
        return texts


def _text(data: bytes) -> str:
    try:
        return decode(data)
    except ValueError:  # it matters only if the file is read
        return UNDECODED


def _first_version(texts: Iterable[Any]) -> str:
    """Return the first of the texts that is a valid version, in its normal form."""
    for text in texts:
        if version := version_of(text):
            return str(version)
    return str(UNKNOWN_VERSION)


def _read(files: Mapping[str, str]) -> SourceMetadata:
    pyproject = tomllib.loads(files.get("pyproject.toml", ""))
    project = pyproject.get("project", {})
    built = _BuiltMetadata(files)
    config = configparser.ConfigParser(interpolation=None, strict=False)
    config.read_string(files.get("setup.cfg", ""))
    script = files.get("setup.py", "")
    setup = _setup_arguments(script)

    poetry = pyproject.get("tool", {}).get("poetry", {})
    requires, extras = _declared(pyproject, config, setup, files)
    named_extras: Iterable[str] | None = extras
    if "PKG-INFO" in files:  # it has the extras among the rest, under markers
        # It was written by running the script, so its silence counts.
        requires = built.requires or requires or []
        extras = {}
        named_extras = built.metadata.get_all("Provides-Extra")
    build_requires = [
        *pyproject.get("build-system", {}).get("requires", _SETUPTOOLS),
        *_split(config.get("options", "setup_requires", fallback="")),
        *_split(setup.get("setup_requires") or []),
    ]
    if re.search(r"(?m)^(import|from) pkg_resources", script):
        build_requires.append(_WITH_PKG_RESOURCES)
    optional = []
    for extra, lines in (extras or {}).items():
        for line in _split(lines or ()):
            optional.append(_under_extra(line, extra))
    needed = list(map(Requirement, _split(requires or ()))) + list(filter(None, optional))
    names = [
        built.name if "PKG-INFO" in files else None,
        project.get("name"),
        poetry.get("name"),
        config.get("metadata", "name", fallback=None),
        setup.get("name"),
    ]
    versions = [
        built.version if "PKG-INFO" in files else None,
        project.get("version"),
        poetry.get("version"),
        config.get("metadata", "version", fallback=None),
        setup.get("version"),
    ]
    force_build = ""
    if "urllib" in script:
        force_build = next(iter(_FORCE_BUILD.findall(script)), "")
    has_stub_builder = any(map(_STUB_BUILDERS.match, build_requires))
    only_points_elsewhere = "--extra-index-url" in script and "PKG-INFO" in files and not needed
    return SourceMetadata(
        version=_first_version(versions),
        requires=None if requires is None else _lines(r for r in needed if not r.url),
        build_requires=_lines(r for r in map(Requirement, build_requires) if not r.url),
        name=canonicalize_name(next(filter(None, names), "")),
        references=_lines(r for r in needed if r.url),
        extras=tuple(map(canonicalize_name, named_extras)) if named_extras is not None else None,
        has_cuda_code=bool(_CUDA_CODE.search(script + files.get("CMakeLists.txt", ""))),
        build_programs=_build_programs(script, build_requires),
        force_build=force_build,
        is_stub=has_stub_builder or only_points_elsewhere,
    )


def _build_programs(script: str, build_requires: Iterable[str]) -> tuple[str, ...]:
    programs = set(_BUILD_PROGRAM.findall(script))
    if "cmake" in programs:  # it writes Makefiles
        programs.add("make")
    for line in build_requires:
        programs.discard(canonicalize_name(Requirement(line).name))
    return tuple(sorted(programs))


class _BuiltMetadata(Distribution):
    """PKG-INFO, and the `requires.txt` that older setuptools wrote in its place."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def read_text(self, filename: str) -> str | None:
        if filename == "requires.txt":
            found = [path for path in self._files if path.endswith(".egg-info/requires.txt")]
            if not found:
                return None
            return self._files[min(found, key=len)]
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return PurePosixPath(path)


def _declared(
    pyproject: Mapping[str, Any],
    config: configparser.ConfigParser,
    setup: Mapping[str, Any],
    files: Mapping[str, str],
) -> tuple[Any, dict[str, Any] | None]:
    """Return a package's requirements and each extra's, with None for what a build computes."""
    project = pyproject.get("project", {})
    tools = pyproject.get("tool", {})
    backend = pyproject.get("build-system", {}).get("build-backend", "setuptools")
    requires = None
    extras = None
    if backend.startswith("setuptools"):
        requires, extras = _from_setuptools(tools, config, setup, files)
    elif "poetry" in backend and tools.get("poetry", {}).get("dependencies"):
        return _from_poetry(pyproject)
    elif hook := table_at(tools, "hatch.metadata.hooks.requirements_txt"):
        requires = _listed_in(hook.get("files") or hook.get("filename", "requirements.txt"), files)
        named = hook.get("optional-dependencies", {})
        extras = {name: _listed_in(paths, files) for name, paths in named.items()}
    elif flit := table_at(tools, "flit.metadata"):
        requires, extras = flit.get("requires", []), flit.get("requires-extra", {})
    if project and "dependencies" not in project.get("dynamic", ()):
        requires = project.get("dependencies", [])
    if project and "optional-dependencies" not in project.get("dynamic", ()):
        extras = project.get("optional-dependencies", {})
    return requires, extras


def _from_setuptools(
    tools: Mapping[str, Any],
    config: configparser.ConfigParser,
    setup: Mapping[str, Any],
    files: Mapping[str, str],
) -> tuple[Any, dict[str, Any] | None]:
    def configured(value: str) -> str | None:
        if value.strip().startswith("file:"):
            return _listed_in(value.strip().removeprefix("file:").split(","), files)
        return value

    dynamic = table_at(tools, "setuptools.dynamic")
    requires: Any = []
    if "dependencies" in dynamic:
        requires = _listed_in(dynamic["dependencies"]["file"], files)
    elif config.has_option("options", "install_requires"):
        requires = configured(config["options"]["install_requires"])
    elif setup.get("install_requires") is not None:
        requires = setup["install_requires"]
    elif "install_requires" in setup or "pbr" in setup:
        # Most scripts compute their list from a requirements file that they name.
        script = "requirements.txt" if "pbr" in setup else files["setup.py"]
        usual = ("requirements.txt", "requirements/requirements.txt")
        requires = _listed_in([p for p in usual if p in files and p in script][:1], files)

    extras = setup.get("extras_require", None if setup.get("install_requires", ()) is None else {})
    if "optional-dependencies" in dynamic:
        named = dynamic["optional-dependencies"]
        extras = {name: _listed_in(each["file"], files) for name, each in named.items()}
    elif config.has_section("options.extras_require"):
        extras = {name: configured(each) for name, each in config["options.extras_require"].items()}
    return requires, extras


def _from_poetry(pyproject: Mapping[str, Any]) -> tuple[list[str], dict[str, list[str]]]:
    from imagebuild.projects.packages.poetry import MAIN_GROUP, PoetryProject

    project = PoetryProject(pyproject, Path(os.devnull))

    def lines(*extras: str) -> list[str]:
        return [each.with_place for each in project.requirements(MAIN_GROUP, extras)]

    always = lines()
    by_extra = {}
    for extra in project.extras:
        by_extra[extra] = [line for line in lines(extra) if line not in always]
    return always, by_extra


def _listed_in(paths: str | Iterable[str], files: Mapping[str, str]) -> str | None:
    """Return the text of requirements files and those that they name, or None if one is lacking."""
    waiting = [paths] if isinstance(paths, str) else list(paths)
    texts: dict[str, str] = {}
    for path in waiting:  # which grows
        path = posixpath.normpath(path.strip())
        if path not in files:
            return None
        if path not in texts:
            texts[path] = "\n".join(line for _, line in logical_lines(files[path]))
            named = re.findall(r"(?m)^\s*(?:-r|--requirement)[\s=]*(\S+)", texts[path])
            waiting += [posixpath.join(posixpath.dirname(path), each) for each in named]
    if not texts:
        return None
    return "\n".join(texts.values())


def _setup_arguments(script: str) -> dict[str, Any]:
    """Return the keywords of the `setup(...)` call, with None for those that are computed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(script)))
    except (SyntaxError, MemoryError):  # it may be written for a newer Python than ours
        return {"install_requires": None}
    mentions = [node.id for node in nodes if isinstance(node, ast.Name)]
    # A name that is set once and used once cannot have changed in between.
    constants = {}
    for node in nodes:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                if isinstance(target, ast.Name) and mentions.count(target.id) == 2:
                    constants[target.id] = node.value
    arguments: dict[str, Any] = {}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if getattr(call.func, "id", getattr(call.func, "attr", None)) == "setup":
            for keyword in call.keywords:
                value = constants.get(getattr(keyword.value, "id", ""), keyword.value)
                if keyword.arg:
                    arguments[keyword.arg] = _literal(value)
                else:  # `**options` may hold anything
                    arguments.setdefault("install_requires", None)
    return arguments


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def _split(value: str | Iterable[str]) -> list[str]:
    lines = value.splitlines() if isinstance(value, str) else value
    found = []
    for line in lines:
        line = re.sub(r"(^|\s)(#|--hash).*", "", line).strip()
        if UNDECODED in line:
            raise ValueError(f"{line!r} has bytes that are not UTF-8. {HOW_TO_CONVERT.rstrip('.')}")
        if line and not line.startswith("-"):
            found.append(line)
    return found


def _under_extra(line: str, extra: str) -> Requirement | None:
    """Return a requirement that holds only with an extra, or None if either is malformed."""
    try:
        requirement = Requirement(line)
        own = f"({requirement.marker}) and " if requirement.marker else ""
        requirement.marker = Marker(f"{own}extra == {canonicalize_name(extra, validate=True)!r}")
    except ValueError:
        return None
    return requirement


def _lines(requirements: Iterable[Requirement]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(str, requirements)))
