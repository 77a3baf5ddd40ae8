"""Finds the files in which a project lists its packages, and the extras that are for a GPU."""

import posixpath
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from imagebuild.compat.builds import releases
from imagebuild.frameworks import FRAMEWORKS, find_framework
from imagebuild.model.origins import PYPI
from imagebuild.projects.packages import read_project_file
from imagebuild.projects.packages.listing import Listing, joined, parse_package
from imagebuild.projects.packages.pixi import environments_of, manifest_of
from imagebuild.projects.packages.pyproject import extras_of
from imagebuild.projects.packages.tables import read_toml, table_at, well_formed
from imagebuild.resolve import reconcile
from imagebuild.resolve.source_metadata import folder_files, read_source_metadata
from imagebuild.scaffold.purposes import is_for_gpu, other_use, words_of
from imagebuild.scaffold.repository import Repository

# A project's own description, with the most exact first.
_MANIFESTS = (
    *("uv.lock", "poetry.lock", "pixi.lock", "pylock.toml", "pixi.toml", "pyproject.toml"),
    *("setup.py", "setup.cfg"),
)
_LIST = re.compile(
    r"(.*/)?([^/]*req(uirement)?s?([-_.][^/]*)?\.(txt|in)|requirements/[^/]*\.(txt|in)"
    r"|(env|conda)[^/]*\.ya?ml|[^/]*[-_]env(ironment)?\.ya?ml|pylock\.[^/]*\.toml)",
    re.IGNORECASE,
)
# A list whose name has no other word is for the whole program.
_GENERAL = re.compile(
    r"req(uirement)?s?|txt|in|env(ironment)?|conda|ya?ml|pip|pylock|toml|versions?|base|main|core"
    r"|common|default|prod(uction)?|pinned|frozen|lock(ed)?|runtime|linux|\d+"
)
_GPU_EXTRA = re.compile(r"(torch-|with-|and-)?(gpu|nvidia|cuda|cu(da)?-?1[\d-]+)")


@dataclass(frozen=True)
class PackageFile:
    """An entry of `packages.requirements`."""

    path: str
    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = []
        for kind, names in (("extra", self.extras), ("group", self.groups)):
            if names:
                plural = "s" if len(names) > 1 else ""
                parts.append(f"its {kind}{plural} {', '.join(names)}")
        if parts:
            return f"{self.path}, with {' and '.join(parts)}"
        return self.path


@dataclass(frozen=True)
class Chosen:
    """The packages of a matrix."""

    files: tuple[PackageFile, ...] = ()
    pip: tuple[str, ...] = ()

    def __add__(self, more: "Chosen") -> "Chosen":
        """Join both, with one entry for each file."""
        files: dict[str, PackageFile] = {}
        for file in (*self.files, *more.files):
            known = files.get(file.path, file)
            extras = tuple(dict.fromkeys((*known.extras, *file.extras)))
            groups = tuple(dict.fromkeys((*known.groups, *file.groups)))
            files[file.path] = PackageFile(file.path, extras, groups)
        return Chosen(tuple(files.values()), tuple(dict.fromkeys((*self.pip, *more.pip))))

    def __bool__(self) -> bool:
        return bool(self.files or self.pip)


@dataclass(frozen=True)
class FileReader:
    """Reads each of a folder's files once. Its methods raise ValueError."""

    folder: Path
    _listings: dict[PackageFile, Listing] = field(default_factory=dict)

    def read(self, file: PackageFile) -> Listing:
        """Return what a file asks for."""
        if file not in self._listings:
            self._listings[file] = read_project_file(
                file.path, self.folder, file.extras, file.groups
            )
        return self._listings[file]

    def listing(self, chosen: Chosen) -> Listing:
        """Return what some files and packages ask for together."""
        named = [Listing.of(parse_package(each, self.folder)) for each in chosen.pip]
        return joined([*map(self.read, chosen.files), *named])

    def extras(self, path: str) -> list[str]:
        """Return the names of the extras that may be asked of a file."""
        home, name = posixpath.split(path)
        if name in ("setup.py", "setup.cfg"):
            return list(read_source_metadata(folder_files(self.folder / home)).extras or ())
        if pyproject := self._pyproject(path):
            return extras_of(pyproject, self.folder)
        return []

    def for_gpu(self, path: str) -> PackageFile:
        """Return a file's entry, with the extra or the group that is meant for a GPU."""
        plain = PackageFile(path, groups=self._default_groups(path))
        extras = self.extras(path)
        variants = [replace(plain, extras=(n,)) for n in extras if _GPU_EXTRA.fullmatch(n)]
        if not variants and not plain.groups:
            names = filter(_GPU_EXTRA.fullmatch, self._groups(path))
            variants = [PackageFile(path, groups=(name,)) for name in names]
        if variants:
            return max(variants, key=self._rank)
        self.read(plain)
        return replace(plain, extras=tuple(filter(find_framework, extras))[:1])

    def _rank(self, file: PackageFile) -> tuple[bool, bool, str]:
        """Rank first a build that PyPI has, then CUDA 12, which serves the most drivers."""
        name = "".join((*file.extras, *file.groups))
        listing = self.read(file)
        pins = reconcile.exact_pins([*listing.requirements, *listing.dependencies.kept_lines])
        is_on_pypi = False
        for framework in FRAMEWORKS.values():
            version = pins.get(framework.project, "").partition("+")[0]
            for build in releases(framework.name).get(version, ()) if version else ():
                is_on_pypi |= build.source == PYPI and build.cuda.replace(".", "") in name
        return is_on_pypi, "12" in name, name

    def _pyproject(self, path: str) -> str:
        home, name = posixpath.split(path)
        if name == "pixi.lock":
            name = posixpath.basename(manifest_of(path, self.folder) or "")
        pyproject = posixpath.join(home, "pyproject.toml")
        if (
            name in ("pyproject.toml", "uv.lock", "poetry.lock")
            and (self.folder / pyproject).is_file()
        ):
            return pyproject
        return ""

    def _groups(self, path: str) -> list[str]:
        if manifest := manifest_of(path, self.folder):
            return environments_of(manifest, self.folder)
        if pyproject := self._pyproject(path):
            document = read_toml(pyproject, self.folder)
            with well_formed(pyproject):
                names = [
                    *document.get("dependency-groups", ()),
                    *table_at(document, "tool.poetry.group"),
                ]
                return list(map(canonicalize_name, names))
        return []

    def _default_groups(self, path: str) -> tuple[str, ...]:
        """Return the groups that `uv sync` installs, apart from those for development."""
        if pyproject := self._pyproject(path):
            with well_formed(pyproject):
                names = table_at(read_toml(pyproject, self.folder), "tool.uv").get("default-groups")
                if isinstance(names, list):
                    return tuple(name for name in names if not other_use(name))
        return ()


def find_manifest(
    repository: Repository, reader: FileReader, warn: Callable[[str], None], home: str = ""
) -> PackageFile | None:
    """Return the most exact description of the project in a folder, if it lists any package."""
    for name in _MANIFESTS:
        path = posixpath.join(home, name)
        if not repository.has(path):
            continue
        try:
            if name.startswith("setup."):
                with suppress(ValueError):
                    metadata = read_source_metadata(folder_files(repository.folder / home))
                    if metadata.requires or metadata.extras:
                        return reader.for_gpu(path)
                continue
            file = reader.for_gpu(path)
            if lists_packages(reader.read(file)) or reader.extras(path):
                return file
        except ValueError as error:
            if "no [project] table" not in str(error):
                warn(f"{path} is passed over: {error}.")
    return None


def lists_packages(listing: Listing) -> bool:
    """Return True if a listing asks for anything."""
    steering = listing.dependencies
    return bool(listing.requirements or steering.references or steering.environment)


def package_lists(repository: Repository) -> list[str]:
    """Return every requirements file and conda environment, with the most usual first."""
    found = []
    for path in filter(_LIST.fullmatch, repository.files):
        if is_environment(path):
            if re.search(r"(?m)^dependencies:", repository.text(path)):
                found.append(path)
        elif "requirements" in path.lower() or {"req", "reqs"} & {*words_of(path)}:
            found.append(path)
    return sorted(
        found,
        key=lambda path: (
            is_environment(path),
            path.count("/"),
            len(words_of(path)),
            path.endswith(".in"),
        ),
    )


def general_lists(paths: Sequence[str], home: str = "") -> list[str]:
    """Return the lists that are for the whole program in a folder, with one of those for a GPU."""
    plain: list[str] = []
    for_gpu: list[str] = []
    for path in paths:
        relative = posixpath.relpath(path, home or ".")
        is_here = posixpath.dirname(relative) in ("", "requirements")
        is_compiled = path.endswith(".in") and f"{path[:-3]}.txt" in paths
        words = [word for word in words_of(relative) if not _GENERAL.fullmatch(word)]
        if is_here and not is_compiled and all(map(is_for_gpu, words)):
            (for_gpu if words else plain).append(path)
    return [*sorted(for_gpu, key=lambda path: ("12" in path, path))[-1:], *plain]


def other_projects(repository: Repository) -> list[str]:
    """Return the folders below the top that list packages of their own."""
    homes = []
    for path in (*package_lists(repository), *repository.files):
        home, name = posixpath.split(path)
        is_listed = name in ("pyproject.toml", "pixi.toml", "setup.py", "requirements.txt")
        if home and is_listed and home != "requirements" and not other_use(home):
            homes.append(home)
    return sorted(set(homes))


def is_environment(path: str) -> bool:
    """Return True for a conda environment's file."""
    return path.endswith((".yml", ".yaml"))
