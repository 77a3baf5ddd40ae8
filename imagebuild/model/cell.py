"""A cell of the matrix: its versions, and what the user and the add-ons put beside them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Final

from imagebuild.model.defaults import DEFAULT_BASE
from imagebuild.model.dependencies import Dependencies, DirectReference
from imagebuild.model.downloads import Download
from imagebuild.model.finding import Cause
from imagebuild.model.needs import RunDefaults, RuntimeNeeds
from imagebuild.model.own_base import OwnBase
from imagebuild.model.service import Service
from imagebuild.model.stack import NO_FRAMEWORK, Platform
from imagebuild.model.variables import merged_variables

Pairs = tuple[tuple[str, str], ...]
AUTO: Final = "auto"


@dataclass(frozen=True)
class SourcePackage:
    """A package compiled in a builder stage. It comes from `git`, from `path`, or from an index."""

    name: str
    specifier: str = ""  # "==1.2", for an index
    git: str | None = None
    commit: str | None = None  # all 40 digits
    path: str | None = None  # a folder, relative to the matrix file
    cuda: bool = True  # whether its builder stage needs nvcc
    env: Pairs = ()  # set while it compiles
    imports: tuple[str, ...] = ()  # modules that verification imports; default: its extensions
    revision: str = ""  # what the user wrote, where `lock` found the commit
    subdirectory: str = ""

    @property
    def remote_git(self) -> bool:
        """Whether it comes from a Git repository on another machine."""
        return self.git is not None and not self.git.startswith("file:")


@dataclass(frozen=True)
class FileCopy:
    """A file or a folder to copy into the image."""

    source: str  # a file or a folder, relative to the matrix file
    destination: str  # absolute, in the image


@dataclass(frozen=True)
class ProjectCode:
    """The user's own code, which goes in the image's top layers."""

    path: str  # a folder, relative to the matrix file
    destination: str = "/app"
    install: bool = False  # whether it is a package, and is installed too
    env: Pairs = ()  # set while its packages are built


@dataclass(frozen=True)
class ShellStep:
    """One of the user's shell commands, with who runs it and when."""

    run: str
    user: str = ""  # empty for root
    before_project: bool = False

    def __str__(self) -> str:
        return self.run


@dataclass(frozen=True)
class Content:
    """Packages, variables, files and commands to add to an image."""

    apt: tuple[str, ...] = ()  # system packages, whatever the base's package manager is
    pip: tuple[str, ...] = ()  # requirements by name, those of a requirements file included
    sources: tuple[SourcePackage, ...] = ()
    env: Pairs = ()
    files: tuple[FileCopy, ...] = ()
    steps: tuple[str | ShellStep, ...] = ()  # a text stands for a step with the defaults
    templates: tuple[str, ...] = ()  # Jinja files that override blocks, relative to the matrix file
    tests: tuple[str, ...] = ()  # shell commands that verification runs
    imports: tuple[str, ...] = ()  # modules that verification imports, beside the named packages
    excused: tuple[str, ...] = ()  # packages that neither `lock` nor verification judges
    dependencies: Dependencies = Dependencies()
    from_files: tuple[str, ...] = ()  # those of `pip` that only a project's files name
    stated_references: tuple[DirectReference, ...] = ()  # those that the matrix itself names
    notes: tuple[str, ...] = ()  # on what those files say, and an image has no use for
    skipped_checks: tuple[str, ...] = ()  # names or globs of the checks that are turned off
    secrets: tuple[str, ...] = ()  # the caller's variables that steps and package builds get
    downloads: tuple[Download, ...] = ()  # the entries of `files` that are not beside the matrix

    @property
    def shell_steps(self) -> tuple[ShellStep, ...]:
        """The steps, in the order written."""
        return tuple(ShellStep(each) if isinstance(each, str) else each for each in self.steps)

    def __add__(self, later: "Content") -> "Content":
        """Join both in order, without repeats. A variable that both set takes the later value."""
        merged: dict[str, Any] = {
            each.name: tuple(dict.fromkeys(getattr(self, each.name) + getattr(later, each.name)))
            for each in fields(self)
            if each.name != "dependencies"
        }
        merged["dependencies"] = self.dependencies + later.dependencies
        merged["env"] = merged_variables(self.env + later.env)
        merged["steps"] = self.steps + later.steps  # running a step twice may be meant
        return Content(**merged)


@dataclass(frozen=True)
class Addon:
    """A named set of content, with what it requires and a command that proves that it works."""

    name: str
    check: str  # a shell command, run as an arbitrary user with only /tmp to write in
    content: Content = Content()
    # By package manager: apt or dnf.
    system_packages: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    frameworks: tuple[str, ...] = ()  # empty: any
    keeps_nvcc: bool = False  # nvcc is in the final image, not only in a builder stage
    exact_cuda: bool = False  # nvcc's minor must be the one that compiled the framework
    scripts: Pairs = ()  # the name and the text of each program for `layout.SCRIPTS`
    entrypoint: str = ""  # shell text that the entry point runs before the command


@dataclass(frozen=True)
class Targets:
    """The hardware that an image must serve."""

    gpus: tuple[str, ...] = ()
    driver: str | None = None


@dataclass(frozen=True)
class Cell:
    """One point of the matrix: the versions and options that describe one image."""

    framework: str  # torch, tensorflow, paddle, jax, onnxruntime or none
    version: str  # at least three parts: 2.8.0. Empty with no framework
    cuda: str  # 12.8, or the patch release 12.8.1
    python: str  # 3.12, or the patch release 3.12.7
    cudnn: str = AUTO  # or the leading parts of a version: 9.12
    nccl: str = AUTO
    platform: Platform = Platform.AMD64
    base: str = DEFAULT_BASE
    name: str | None = None
    shared_addons: tuple[str, ...] = ()  # from the top of the matrix: not in the id
    own_addons: tuple[str, ...] = ()
    allow: frozenset[Cause] = frozenset()
    targets: Targets = Targets()
    needs: RuntimeNeeds = RuntimeNeeds()
    content: Content = Content()  # the user's own; `addons.content_of` adds the add-ons'
    required: bool = False  # named under `include`: a refusal is an error
    defined_addons: tuple[Addon, ...] = ()  # those of `addons` that the matrix itself defines
    project: ProjectCode | None = None
    service: Service = Service()
    compiles_cuda: bool = False  # `lock` found CUDA code in a package that it must compile
    run: RunDefaults = RunDefaults()
    tags: tuple[str, ...] = ()  # the user's own. In a plan, their placeholders are filled
    slim: bool = False  # it has no compiler and no RDMA libraries
    own_base: OwnBase | None = None  # what is known of `base`, if imagebuild made that

    @cached_property
    def id(self) -> str:
        """The image's id, such as `torch2.8.0-cuda12.8-py3.12`."""
        parts = [] if self.framework == NO_FRAMEWORK else [f"{self.framework}{self.version}"]
        parts.append(f"cuda{self.cuda}")
        if self.cudnn != AUTO:
            parts.append(f"cudnn{self.cudnn}")
        if self.nccl != AUTO:
            parts.append(f"nccl{self.nccl}")
        parts += [f"py{self.python}", *sorted(self.own_addons)]
        if self.platform is not Platform.AMD64:
            parts.append(self.platform.architecture)
        if self.name:
            parts.append(self.name)
        return "-".join(parts)

    @property
    def system_base(self) -> str:
        """The name of the plain base at the bottom, which tells the distribution."""
        return self.own_base.system if self.own_base else self.base

    @property
    def start(self) -> Service:
        """How the image starts. One with a project starts in that, unless it is told otherwise."""
        home = self.project.destination if self.project else ""
        return replace(self.service, working_dir=self.service.working_dir or home)

    @property
    def addons(self) -> tuple[str, ...]:
        """The names of all the cell's add-ons, sorted."""
        return tuple(sorted({*self.shared_addons, *self.own_addons}))
