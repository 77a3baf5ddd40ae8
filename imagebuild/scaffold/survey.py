"""Reads a whole repository, and decides what its first matrix has."""

import posixpath
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.cell import Targets
from imagebuild.model.errors import InputError
from imagebuild.model.progress import Reporter
from imagebuild.projects.packages.listing import Listing
from imagebuild.projects.packages.pyproject import is_package
from imagebuild.projects.shell import split_commands
from imagebuild.resolve.request import name_of
from imagebuild.scaffold import package_files
from imagebuild.scaffold.additions import Addition, Selection, package_additions
from imagebuild.scaffold.axes import Axes, AxesFinder
from imagebuild.scaffold.dockerfile import Dockerfile, choose_dockerfile
from imagebuild.scaffold.hints import Hints, framework_of
from imagebuild.scaffold.imports import console_scripts, read_imports
from imagebuild.scaffold.installs import ALL_EXTRAS, Installs, read_documents
from imagebuild.scaffold.package_files import Chosen, FileReader, PackageFile
from imagebuild.scaffold.purposes import is_for_gpu, other_use
from imagebuild.scaffold.repository import Repository
from imagebuild.scaffold.service import Service, carry_over, command_of
from imagebuild.scaffold.starter import Draft, ProjectEntry
from imagebuild.scaffold.system_packages import debian_packages, listed_names
from imagebuild.scaffold.trials import Trials
from imagebuild.scaffold.workspaces import members_of

_LONGEST_WRITTEN_ENVIRONMENT = 30  # a longer one was exported, and repeats the other files
_LONGEST_PROBLEM = 400
_SYSTEM_LISTS = ("apt.txt", "packages.txt")  # as Binder and Hugging Face Spaces read them
_GPU_WORDS = re.compile(r"\b(cuda|cudnn|nvidia|gpus?|vram)\b", re.IGNORECASE)
_COMPILES = re.compile(r"cpp_extension(\.| import (\w+, )*)load")
# setuptools finds no package in a folder of one of these names.
_NO_PACKAGE = re.compile(
    r"_.*|ci|bin|docs?|tests?|examples?|scripts|tools|utils?|python|build|dist|v?env|benchmarks?"
    r"|requirements|tasks"
)


@dataclass
class Survey:
    """One run of `init` over a project."""

    repository: Repository
    trials: Trials
    targets: Targets
    reporter: Reporter
    unread: dict[str, str] = field(default_factory=dict)  # why, by file

    def draft(self) -> Draft | None:
        """Return the project's matrix, or None if nothing in the folder tells of any package."""
        dockerfile = self._dockerfile
        command = command_of(dockerfile) if dockerfile else ""
        words = next(iter(split_commands(command)), None)
        imports = read_imports(self.repository, words.words if words else ())
        finder = AxesFinder(self.trials, self.targets, self._hints, self.repository.last_change)
        chosen, axes = self._agreeing(self._main_parts(), finder)
        selection = Selection(self._reader, finder, imports, chosen, axes, self._stated)
        wished = list(self._wished(chosen))
        offers = [*wished, *self._offered(chosen)]
        if not chosen:  # the commands are then the project's only list
            selection.add(wished)
        selection.supply_framework(offers)
        selection.supply_imports(offers)
        selection.add(wished)
        if not selection.chosen and not dockerfile:
            return None
        self._note_unread(selection.chosen)
        self._warn_of_none(selection.axes)
        self._warn_of_compiles()
        if not selection.axes.resolved and not self.trials.is_offline:
            problem = textwrap.shorten(selection.axes.resolved.problem, _LONGEST_PROBLEM)
            self.reporter.warning(
                f"PyPI alone cannot resolve these packages, so `lock` may fail. {problem}"
            )
        return self._draft_of(selection)

    @cached_property
    def _reader(self) -> FileReader:
        return FileReader(self.repository.folder)

    @cached_property
    def _lists(self) -> list[str]:
        return package_files.package_lists(self.repository)

    @cached_property
    def _manifest(self) -> PackageFile | None:
        return package_files.find_manifest(self.repository, self._reader, self.reporter.warning)

    @cached_property
    def _dockerfile(self) -> Dockerfile | None:
        dockerfile, unread = choose_dockerfile(self.repository)
        self.unread |= unread
        return dockerfile

    @cached_property
    def _documents(self) -> list[Installs]:
        return read_documents(self.repository)

    @cached_property
    def _instructions(self) -> list[Installs]:
        """How the project says to install it: its README's first such block, and its Dockerfile."""
        blocks = []
        for block in self._documents:
            if block.installs_project or block.syncs or not all(map(other_use, block.files)):
                blocks.append(block)
        if not blocks and not self._manifest and not package_files.general_lists(self._lists):
            blocks = [each for each in self._documents if each.packages]
        if self._dockerfile:
            return [*blocks[:1], self._dockerfile.installs]
        return blocks[:1]

    @cached_property
    def _hints(self) -> Hints:
        hints = Hints()
        for installs in (*reversed(self._instructions), *self._documents):
            if not installs.is_inline or installs in self._instructions:
                hints |= installs.hints
        return hints

    @cached_property
    def _stated(self) -> Listing:
        found = re.findall(r"(?m)^[^#\d]*(3\.\d+)", self.repository.text(".python-version"))
        return Listing(python=tuple(f"=={python}.*" for python in found[:1]))

    def _main_parts(self) -> list[Chosen]:
        """Return the files that are for the whole program. Where they clash, the first wins."""
        manifest = self._manifest
        listing = self._reader.read(manifest) if manifest else Listing()
        parts = [Chosen((manifest,))] if manifest else []
        members = members_of(self.repository.folder)
        if members and not package_files.lists_packages(listing):
            for_the_program = [each for each in members if not other_use(each)]
            return [self._projects_in(for_the_program or members)]
        named = [path for each in self._instructions for path in each.files if not other_use(path)]
        general = package_files.general_lists(self._lists)
        paths = [path for path in dict.fromkeys(named) if path in general] or named[:1]
        if listing.dependencies.kept:
            self.unread |= dict.fromkeys(general, f"{manifest and manifest.path} is more exact")
            return parts
        if not general and manifest and package_files.lists_packages(listing):
            return parts
        if any(map(is_for_gpu, paths)):
            general = [path for path in general if not is_for_gpu(path)]
        for path in dict.fromkeys((*paths, *general)):
            if self._is_worth_reading(path, is_spare=bool(parts) and path not in paths):
                parts.append(Chosen((PackageFile(path),)))
        if not any(package_files.lists_packages(self._reader.listing(each)) for each in parts):
            parts += self._last_resort()
        return parts

    def _is_worth_reading(self, path: str, *, is_spare: bool = False) -> bool:
        try:
            listing = self._reader.read(PackageFile(path))
        except ValueError as error:
            self.reporter.warning(f"{path} is passed over: {error}.")
            self.unread[path] = "it cannot be read"
            return False
        if is_spare and len(listing.dependencies.environment) > _LONGEST_WRITTEN_ENVIRONMENT:
            self.unread[path] = "an exported environment, beside a shorter list"
            return False
        return True

    def _last_resort(self) -> list[Chosen]:
        """Return a list with a special name, or else those of the one folder that has some."""
        for path in self._lists:
            is_here = posixpath.dirname(path) in ("", "requirements")
            if not is_here or other_use(path) or path in self.unread:
                continue
            file = PackageFile(path)
            if self._is_worth_reading(path) and package_files.lists_packages(
                self._reader.read(file)
            ):
                return [Chosen((file,))]
        homes = package_files.other_projects(self.repository)
        has_code = any(re.fullmatch(r"[^/]*\.py", path) for path in self.repository.files)
        if len(homes) > 1 and not has_code and not self._instructions and not self._manifest:
            raise InputError(
                f"This folder holds several projects: {', '.join(homes)}.",
                f"Name the one that you mean, as in `imagebuild init -f {homes[0]}/matrix.yaml`.",
            )
        if len(homes) == 1 and (chosen := self._projects_in(homes)):
            return [chosen]
        return []

    def _projects_in(self, homes: Sequence[str]) -> Chosen:
        """Return the packages of the projects in some folders, and those projects themselves."""
        chosen = Chosen()
        for home in homes:
            warn = self.reporter.warning
            if manifest := package_files.find_manifest(self.repository, self._reader, warn, home):
                chosen += Chosen((manifest,))
            else:
                paths = filter(
                    self._is_worth_reading, package_files.general_lists(self._lists, home)
                )
                chosen += Chosen(tuple(map(PackageFile, paths)))
            with suppress(ValueError):
                if is_package(self.repository.folder / home):
                    chosen += Chosen(pip=(f"./{home}",))
        return chosen

    def _agreeing(self, parts: Sequence[Chosen], finder: AxesFinder) -> tuple[Chosen, Axes]:
        """Return all the parts if they resolve together, or else those that do."""

        def axes_of(chosen: Chosen) -> Axes:
            return finder.find(self._reader.listing(chosen) + self._stated)

        whole = sum(parts, Chosen())
        axes = axes_of(whole)
        if axes.resolved or self.trials.is_offline:
            return whole, axes
        kept = Chosen()
        for part in parts:
            if axes_of(kept + part).resolved:
                kept += part
            elif part is parts[0] and (self._manifest or len(parts) == 1):
                break  # it cannot be done without, so `lock` must explain
        kept = kept or parts[0]
        for file in whole.files:
            if file not in kept.files:
                self.unread[file.path] = "it cannot be resolved with the rest"
        return kept, axes_of(kept)

    def _wished(self, chosen: Chosen) -> Iterator[Addition]:
        """Yield what the project's own instructions install."""
        has_lock = bool(self._reader.listing(chosen).dependencies.kept)
        for installs in self._instructions:
            reason = f"{installs.source} installs it"
            for path in installs.files:
                if not other_use(path) and path not in self.unread and not has_lock:
                    yield Addition(path, Chosen((PackageFile(path),)), reason)
            for name, addition in self._extras(reason).items():
                if name in installs.extras or ALL_EXTRAS in installs.extras:
                    yield addition
            for name in installs.groups:
                if self._manifest and not other_use(name) and not is_for_gpu(name):
                    file = PackageFile(self._manifest.path, groups=(name,))
                    yield Addition(f"the group {name}", Chosen((file,)), reason)
            yield from package_additions(installs.packages, reason)

    def _offered(self, chosen: Chosen) -> Iterator[Addition]:
        """Yield all else that the project names, to be taken only for an import."""
        for installs in (*self._instructions, *self._documents):
            reason = f"{installs.source} installs it"
            yield from package_additions([*installs.packages, *installs.doubtful], reason)
        yield from self._extras("it has a framework").values()
        for path in self._lists:
            is_open = path not in self.unread and PackageFile(path) not in chosen.files
            if is_open and not other_use(path) and posixpath.dirname(path) in ("", "requirements"):
                yield Addition(path, Chosen((PackageFile(path),)), "it has a framework")

    def _extras(self, reason: str) -> dict[str, Addition]:
        found = {}
        if manifest := self._manifest:
            for name in self._reader.extras(manifest.path):
                is_rival = manifest.extras and is_for_gpu(name)
                if not other_use(name) and not is_rival:
                    file = PackageFile(manifest.path, (name,))
                    found[name] = Addition(f"the extra {name}", Chosen((file,)), reason)
        return found

    def _note_unread(self, chosen: Chosen) -> None:
        listing = self._reader.listing(chosen)
        read = {
            *(file.path for file in chosen.files),
            *listing.dependencies.files,
            *listing.included,
        }
        homes = {posixpath.dirname(path) for path in read}
        homes.update(each.location for each in listing.dependencies.references)
        for path in self._lists:
            self.unread.setdefault(path, other_use(path) or "not needed to start the program")
        for home in package_files.other_projects(self.repository):
            path = f"{home}/pyproject.toml"
            if home not in homes and self.repository.has(path):
                self.unread[path] = "another project"
        for path in read:
            self.unread.pop(path, None)

    def _warn_of_none(self, axes: Axes) -> None:
        if FRAMEWORKS[axes.cell.framework].project or axes.names_cuda:
            return
        signs = [path for path in self.repository.files if path.endswith(".cu")]
        for path in (*self.repository.files, *(each.source for each in self._instructions)):
            is_telling = path.lower().startswith("readme") or (
                self._dockerfile and path == self._dockerfile.path
            )
            if is_telling and _GPU_WORDS.search(self.repository.text(path)):
                signs.append(path)
        signs += sorted({"transformers", "keras", "diffusers"} & axes.resolved.versions.keys())
        if signs:
            self.reporter.warning(
                f"The framework is `none`, though {signs[0]} suggests a project for GPUs. If it"
                " needs one, name it on the `framework` axis."
            )

    def _warn_of_compiles(self) -> None:
        files = [path for path in self.repository.files if not other_use(path)]
        if not any(path.endswith(".cu") for path in files):
            return
        for path in files:
            if path.endswith(".py") and _COMPILES.search(self.repository.text(path)):
                self.reporter.warning(
                    f"{path} compiles CUDA code as it runs. For that, add `addons: [devel]`."
                )
                return

    def _draft_of(self, selection: Selection) -> Draft:
        axes = selection.axes
        framework = FRAMEWORKS[axes.cell.framework]
        pip = [
            line for line in selection.chosen.pip if framework_of(name_of(line)) is not framework
        ]
        system = []
        for path in _SYSTEM_LISTS:
            system += listed_names(self.repository.text(path))
        for installs in (*self._documents, *self._instructions):
            if not installs.is_inline:
                system += installs.system
        apt, lacking = debian_packages(system)
        left_out = selection.left_out | dict.fromkeys(lacking, "the base has no such package")
        service = Service()
        if self._dockerfile:
            names = {
                *axes.resolved.versions,
                *map(name_of, self._reader.listing(selection.chosen).requirements),
            }
            programs = {
                *console_scripts(self.repository),
                *apt,
                *names,
                *(n.partition("-")[0] for n in names),
            }
            service = carry_over(self._dockerfile, programs)
        project = ProjectEntry(install=self._install(), env=service.build_env)
        extras = [
            name
            for name in self._extras("")
            if not any(name in f.extras for f in selection.chosen.files)
        ]
        return Draft(
            axes,
            Chosen(selection.chosen.files, tuple(pip)),
            project,
            tuple(apt),
            service,
            self._dockerfile.path if self._dockerfile else "",
            {each.title: each.reason for each in selection.taken},
            left_out,
            {path: why for path, why in self.unread.items() if path not in left_out},
            tuple(name for name in extras if f"the extra {name}" not in left_out),
        )

    def _install(self) -> bool | None:
        """Return whether to install the project, where that differs from the default."""
        repository = self.repository
        if repository.has("setup.py") or not repository.setting("project.name"):
            return None
        is_wanted = console_scripts(repository) or any(
            e.installs_project for e in self._instructions
        )
        backend = str(repository.setting("build-system.build-backend") or "setuptools")
        is_told = repository.has("setup.cfg") or repository.has_folder("src")
        for key in ("packages", "py-modules", "package-dir"):
            is_told |= repository.setting(f"tool.setuptools.{key}") is not None
        folders = {path.partition("/")[0] for path in repository.files if "/" in path}
        packages = [n for n in folders if n.isidentifier() and not _NO_PACKAGE.fullmatch(n)]
        has_build_system = repository.setting("build-system") is not None
        if backend.startswith("setuptools") and not is_told and len(packages) > 1:
            return False if has_build_system else None  # setuptools refuses to guess among them
        is_stated = repository.setting("tool.uv.package") is not None
        if is_wanted and not has_build_system and not is_stated:
            return True
        return None
