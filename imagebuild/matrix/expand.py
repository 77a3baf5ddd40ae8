"""Reads a matrix file, and expands its lists into cells.

Each axis value is compared with the selectors once, and remembered as a set of their positions, so
that a cell costs one intersection however many selectors there are.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, reduce
from itertools import product
from pathlib import Path
from typing import Any, Final, TypeVar

from imagebuild.compat.bases import CUDA_PLACEHOLDER, base_for
from imagebuild.matrix.own_bases import KnownBases
from imagebuild.matrix.schema import (
    NEEDED_AXES,
    SELECTOR_LIMIT,
    Axes,
    Include,
    MatrixFile,
    Options,
    Selector,
)
from imagebuild.model.cell import AUTO, Cell, Content, ProjectCode, Targets
from imagebuild.model.defaults import DEFAULT_BASE, Compression
from imagebuild.model.errors import InputError
from imagebuild.model.finding import Cause
from imagebuild.model.needs import RunDefaults, RuntimeNeeds
from imagebuild.model.own_base import OwnBase
from imagebuild.model.scan import ScanPolicy
from imagebuild.model.service import Service
from imagebuild.model.versions import starts_with
from imagebuild.util.forms import KeyPath, Section, read_form
from imagebuild.util.yaml_tree import Problem, file_error

_Settings = TypeVar("_Settings", Targets, RuntimeNeeds, ScanPolicy)
CELL_LIMIT: Final = 200_000  # before `exclude`
ID_LIMIT: Final = 96  # a tag has 128 characters, and `push` adds a release or exact versions
_LONGEST_LINE = 65_400  # in bytes, less what the instruction itself takes
_MOST_STEPS = 100
_Message = tuple[KeyPath, str]


@dataclass(frozen=True)
class Matrix:
    """A matrix file, read and expanded into cells."""

    file: Path
    repository: str
    release: str | None
    launchers: tuple[str, ...]
    cells: tuple[Cell, ...]  # sorted by id, and not yet judged
    warnings: tuple[str, ...] = ()  # about the file, not about a cell
    compression: Compression = "gzip"
    scan: ScanPolicy | None = None

    @property
    def folder(self) -> Path:
        """The folder that the matrix's paths are relative to."""
        return self.file.absolute().parent


def load_matrix(file: Path, own_bases: Mapping[str, OwnBase] | None = None) -> Matrix:
    """Read and expand a matrix file. Raise InputError, listing every problem, if it is wrong.

    `own_bases` replace those of its lock. If it leaves its axes to a base that is not among them,
    that base's registry is asked.
    """
    if not file.exists():
        other = file.with_suffix(".yml")
        remedy = f"Did you mean `-f {other}`?" if other.exists() else None
        raise InputError(
            f"There is no matrix file {file}.",
            remedy or "Write one with `imagebuild init`, or name another with `-f FILE`.",
        )
    form = read_form(file, MatrixFile)
    expansion = _expand(form.content, KnownBases(file, own_bases))
    if expansion.faults:
        raise file_error(file, (Problem(form.line(at), text) for at, text in expansion.faults))
    return Matrix(
        file=file,
        repository=form.content.repository,
        release=form.content.release,
        launchers=form.content.launchers,
        cells=expansion.cells,
        compression=form.content.compression,
        scan=_updated(ScanPolicy(), form.content.scan) if form.content.scan else None,
        warnings=tuple(f"{file}:{form.line(at)}: {text}" for at, text in expansion.warnings),
    )


@dataclass(frozen=True)
class _CellOptions:
    """The options that a cell collects from the top level, `overrides` and `include`."""

    base: str = DEFAULT_BASE
    addons: frozenset[str] = frozenset()
    allow: frozenset[Cause] = frozenset()
    targets: Targets = Targets()
    needs: RuntimeNeeds = RuntimeNeeds()
    content: Content = Content()
    project: ProjectCode | None = None
    service: Service = Service()
    run: RunDefaults = RunDefaults()
    tags: tuple[str, ...] = ()
    slim: bool = False

    @classmethod
    def of_base(cls, base: OwnBase | None) -> "_CellOptions":
        """Return the options that a cell starts with: the defaults, or those of its base."""
        if base is None:
            return cls()
        claims = base.claims
        return cls(
            allow=frozenset(cause for cause in Cause if cause.value in claims.allowed),
            targets=Targets(claims.target_gpus),
            needs=claims.needs,
            slim=base.is_slim,
        )

    def updated_by(self, options: Options) -> "_CellOptions":
        """Apply later options: lists add up, and for any other key the later value wins."""
        return _CellOptions(
            base=options.base or self.base,
            addons=self.addons.union(options.addons),
            allow=self.allow.union(map(Cause, options.allow)),
            targets=_updated(self.targets, options.targets),
            needs=_updated(self.needs, options.runtime),
            content=_joined(self.content, options.as_content()),
            project=options.project or self.project,
            service=_service_with(self.service, options),
            slim=self.slim if options.slim is None else options.slim,
            tags=tuple(sorted({*self.tags, *options.tags})),
            run=RunDefaults(
                **{
                    key: tuple(dict.fromkeys((*earlier, *getattr(options.run, key))))
                    for key, earlier in vars(self.run).items()
                }
            ),
        )


def _service_with(earlier: Service, options: Options) -> Service:
    return Service(
        command=options.command or earlier.command,
        entrypoint=options.entrypoint or earlier.entrypoint,
        user=options.user or earlier.user,
        working_dir=options.working_dir or earlier.working_dir,
        ports=tuple(dict.fromkeys((*earlier.ports, *options.ports))),
        healthcheck=options.healthcheck or earlier.healthcheck,
        labels=tuple(sorted({**dict(earlier.labels), **options.labels}.items())),
    )


def _service_on(base: Service, own: Service, has_project: bool) -> Service:
    """Return how an image starts. It inherits what it does not say, as in a Dockerfile."""
    return replace(
        own,
        command=own.command or (() if own.entrypoint else base.command),
        entrypoint=own.entrypoint or base.entrypoint,
        user=own.user or base.user,
        working_dir=own.working_dir or ("" if has_project else base.working_dir),
        ports=tuple(dict.fromkeys((*base.ports, *own.ports))),
        healthcheck=own.healthcheck or base.healthcheck,
    )


def _joined(earlier: Content, later: Content) -> Content:
    """Join two contents. A source package that is named again replaces the earlier one."""
    if later == Content():
        return earlier  # shared, not copied, by thousands of `include` entries
    content = earlier + later
    return replace(content, sources=tuple({each.name: each for each in content.sources}.values()))


def _updated(settings: _Settings, section: Section) -> _Settings:
    return replace(settings, **{key: getattr(section, key) for key in section.model_fields_set})


def _same_framework(release: tuple[str, str], wanted: tuple[str, str | None]) -> bool:
    return wanted in (release, (release[0], None))


def _same_release(version: str, wanted: str) -> bool:
    """Return True if `wanted` selects the version: 12.8 also selects 12.8.1."""
    return version == wanted or (wanted != AUTO and starts_with(version, wanted))


class _Selectors:
    """Matches cells against a list of selectors, and remembers which have matched."""

    def __init__(self, selectors: Sequence[Selector]) -> None:
        self._selectors = selectors
        self._framework = self._axis("framework", _same_framework)
        self._cuda = self._axis("cuda", _same_release)
        self._python = self._axis("python", _same_release)
        self._cudnn = self._axis("cudnn", _same_release)
        self._nccl = self._axis("nccl", _same_release)
        self._platform = self._axis("platform", lambda platform, wanted: platform == wanted)
        self._used: set[int] = set()

    def matching(self, cell: Cell) -> tuple[int, ...]:
        """Return the positions of the selectors that match the cell, in order."""
        if not self._selectors:
            return ()
        possible = self._framework((cell.framework, cell.version)).intersection(
            self._cuda(cell.cuda),
            self._python(cell.python),
            self._cudnn(cell.cudnn),
            self._nccl(cell.nccl),
            self._platform(cell.platform),
        )
        found = sorted(position for position in possible if self._id_matches(position, cell))
        self._used.update(found)
        return tuple(found)

    def unused(self) -> list[int]:
        """Return the positions of the selectors that have matched no cell so far."""
        return [position for position in range(len(self._selectors)) if position not in self._used]

    def _id_matches(self, position: int, cell: Cell) -> bool:
        globs = self._selectors[position].id
        return not globs or any(fnmatchcase(cell.id, glob) for glob in globs)

    def _axis(self, name: str, same: Callable[[Any, Any], bool]) -> Callable[[Any], frozenset[int]]:
        choices = [getattr(selector, name) for selector in self._selectors]

        @cache
        def accepting(value: Any) -> frozenset[int]:
            positions = []
            for position, wanted in enumerate(choices):
                if not wanted or any(same(value, each) for each in wanted):
                    positions.append(position)
            return frozenset(positions)

        return accepting


@dataclass(frozen=True)
class _Expansion:
    cells: tuple[Cell, ...] = ()  # sorted by id
    faults: tuple[_Message, ...] = ()
    warnings: tuple[_Message, ...] = ()


def _expand(file: MatrixFile, bases: KnownBases) -> _Expansion:
    if file.base and not (file.matrix or file.include):
        file = file.model_copy(update={"matrix": Axes.model_construct()})
    if faults := tuple(_size_faults(file)):
        return _Expansion(faults=faults)
    expander = _Expander(file, bases)
    cells = {cell.id: cell for cell in expander.product()}
    found: list[_Message] = []
    for position, entry in enumerate(file.include):
        for cell in expander.included(entry, position):
            earlier = cells.get(cell.id, cell)
            if fault := _id_fault(cell, earlier):
                found.append((("include", position), fault))
            cells[cell.id] = replace(cell, allow=cell.allow | earlier.allow)
    for content in {id(cell.content): cell.content for cell in cells.values()}.values():
        found += (fault for fault in _content_faults(content) if fault not in found)
    found += dict.fromkeys(expander.faults)
    ordered = tuple(cells[name] for name in sorted(cells))
    return _Expansion(ordered, tuple(found), tuple(expander.unused_entries()))


def _size_faults(file: MatrixFile) -> Iterator[_Message]:
    """Yield a fault if the file has no cells, or too many cells or selectors."""
    sections = [axes for axes in (file.matrix, *file.include) if axes]
    count = 0
    for axes in sections:
        count += math.prod(len(getattr(axes, axis)) or 1 for axis in Axes.model_fields)
    if not sections:
        yield (), "the file names no image; add `matrix` with framework, cuda and python"
    if count > CELL_LIMIT:
        message = f"{count:,} cells are more than the limit of {CELL_LIMIT:,}; split the file"
        yield ("matrix" if file.matrix else "include",), message
    selectors = {
        "exclude": len(file.exclude),
        "overrides": sum(len(override.select) for override in file.overrides),
    }
    for key, count in selectors.items():
        if count > SELECTOR_LIMIT:
            yield (key,), f"{count:,} selectors are more than the limit of {SELECTOR_LIMIT:,}"


def _content_faults(content: Content) -> Iterator[_Message]:
    """Yield a fault for content that is more than a Dockerfile or an image can hold."""
    script = "put long commands in a script, and copy that with `files`"
    # The tests go in one label, as JSON in quotes.
    if (
        len(json.dumps(json.dumps(content.tests, ensure_ascii=False), ensure_ascii=False).encode())
        > _LONGEST_LINE
    ):
        yield ("tests",), f"the tests are longer than a Dockerfile's line of 64 KiB; {script}"
    lines = (json.dumps(step.run, ensure_ascii=False) for step in content.shell_steps)
    if any(len(line.encode()) > _LONGEST_LINE for line in lines):
        yield ("steps",), f"a step is longer than a Dockerfile's line of 64 KiB; {script}"
    if len(content.steps) > _MOST_STEPS:
        yield ("steps",), f"each step is a layer, and an image holds only {_MOST_STEPS}; join some"


def _id_fault(cell: Cell, earlier: Cell) -> str | None:
    """Return what is wrong with the cell's id, if anything. A repeat may only add an `allow`."""
    if len(cell.id) > ID_LIMIT:
        return f"the id {cell.id} is longer than the limit of {ID_LIMIT}; shorten `name`"
    if replace(earlier, allow=cell.allow, required=cell.required) != cell:
        return (
            f"another, different image already has the id {cell.id}; "
            "give this one a `name`, or change that one with `overrides`"
        )
    return None


class _Expander:
    def __init__(self, file: MatrixFile, bases: KnownBases) -> None:
        self.faults: list[_Message] = []
        self._bases = bases
        self._own_base = cache(bases.find)
        self._file = file
        self._excludes = _Selectors(file.exclude)
        patterns = []
        self._places = []
        for owner, entry in enumerate(file.overrides):
            for position, pattern in enumerate(entry.select):
                patterns.append(pattern)
                self._places.append((owner, position))
        self._selects = _Selectors(patterns)
        self._top = cache(lambda base: _CellOptions.of_base(base).updated_by(file))
        self._overridden = cache(self._apply_overrides)
        self._base_for = cache(base_for)
        self._defined = {name: each.as_addon(name) for name, each in file.define_addons.items()}
        self._used_addons: set[str] = set()

    def product(self) -> Iterator[Cell]:
        if self._file.matrix:
            for point in self._points(self._file.matrix, self._file.base, ("matrix",)):
                if self._file.name:
                    point = replace(point, name=self._file.name)
                if not self._excludes.matching(point):
                    yield self._cell_at(point)

    def included(self, entry: Include, position: int) -> Iterator[Cell]:
        own = entry.model_copy(update={"addons": ()})  # they are in the id, unlike shared ones
        name = "-".join(filter(None, (entry.name, self._file.name))) or None
        for bare in self._points(entry, entry.base or self._file.base, ("include", position)):
            point = replace(bare, name=name, own_addons=entry.addons, required=True)
            yield self._cell_at(point, own)

    def unused_entries(self) -> Iterator[_Message]:
        for position in self._excludes.unused():
            yield ("exclude", position), "this `exclude` entry matches no cell of `matrix`"
        for owner, position in (self._places[each] for each in self._selects.unused()):
            yield ("overrides", owner, "select", position), "this selector matches no cell"
        for name in self._defined:
            if name not in self._used_addons:
                yield (
                    ("define_addons", name),
                    f"no cell has the add-on {name}; name it under `addons`",
                )

    def _points(self, axes: Axes, base: str | None, place: KeyPath) -> Iterator[Cell]:
        """Yield a cell with default options for each combination. A base fills in missing axes."""
        missing = [axis for axis in NEEDED_AXES if not getattr(axes, axis)]
        for point in _combinations(axes):
            if not missing:
                yield point
                continue
            own_base = None
            if base and (point.cuda or CUDA_PLACEHOLDER not in base):
                name = self._base_for(base, point.cuda, point.platform)
                own_base = self._bases.require(name, point.platform)
            if own_base:
                yield _with_axes_of(own_base, point)
                continue
            for axis in missing:
                fault = f"{place[0]}: {axis!r} is missing or empty"
                self.faults.append((place, f"{fault}; only an imagebuild image as `base` gives it"))

    def _cell_at(self, point: Cell, entry: Options | None = None) -> Cell:
        selectors = self._selects.matching(point)

        def options_on(base: OwnBase | None) -> _CellOptions:
            options = self._overridden(selectors, base)
            return options.updated_by(entry) if entry else options

        options = options_on(None)
        name = self._base_for(options.base, point.cuda, point.platform)
        base = self._own_base(name, point.platform)
        if base is None:
            return self._with_options(point, options)
        options = options_on(base)
        service = _service_on(base.claims.service, options.service, bool(options.project))
        return self._with_options(replace(point, own_base=base), replace(options, service=service))

    def _apply_overrides(self, selectors: tuple[int, ...], base: OwnBase | None) -> _CellOptions:
        owners = dict.fromkeys(self._places[each][0] for each in selectors)
        return reduce(
            _CellOptions.updated_by,
            (self._file.overrides[owner] for owner in owners),
            self._top(base),
        )

    def _with_options(self, point: Cell, options: _CellOptions) -> Cell:
        defined = options.addons.union(point.own_addons).intersection(self._defined)
        self._used_addons |= defined
        return replace(
            point,
            base=self._base_for(options.base, point.cuda, point.platform),
            shared_addons=tuple(sorted(options.addons)),
            allow=options.allow,
            targets=options.targets,
            needs=options.needs,
            content=options.content,
            project=options.project,
            service=options.service,
            run=options.run,
            tags=options.tags,
            slim=options.slim,
            defined_addons=tuple(self._defined[name] for name in sorted(defined)),
        )


def _with_axes_of(base: OwnBase, point: Cell) -> Cell:
    stack = base.claims.stack
    if not point.framework:
        point = replace(point, framework=stack.framework, version=stack.version)
    axes: dict[str, Any] = {}
    for axis, value in base.axes.items():
        if getattr(point, axis) in ("", AUTO):
            axes[axis] = value
    return replace(point, **axes)


def _combinations(axes: Axes) -> Iterator[Cell]:
    """Yield a cell with default options for each combination of the axes."""
    needed = (axes.framework or [("", "")], axes.cuda or [""], axes.python or [""])
    values = product(*needed, axes.cudnn, axes.nccl, axes.platform)
    for (framework, version), cuda, python, cudnn, nccl, platform in values:
        yield Cell(framework, version, cuda, python, cudnn, nccl, platform)
