"""Plans a locked cell's steps: all that makes its image, in order."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import PurePosixPath

from imagebuild.addons import content_of
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model import layout
from imagebuild.model.cell import Cell, FileCopy, Pairs
from imagebuild.model.locked import LockedImage, LockedSource, NeedKind
from imagebuild.model.steps import (
    SCRIPT_FOLDER,
    SOURCE_FOLDER,
    AddDownload,
    AddedFile,
    AddFiles,
    CheckOut,
    CompilePackage,
    Configure,
    CopyFiles,
    CopyProject,
    ExtendPath,
    GiveGitTags,
    InstallLayer,
    InstallStack,
    InstallSystemPackages,
    Layer,
    LayerKind,
    LinkBuiltFiles,
    RunCommand,
    SetVariables,
    SetWorkingFolder,
    Step,
)
from imagebuild.model.variables import extension_of
from imagebuild.model.versions import numbers
from imagebuild.render import stages
from imagebuild.render.accounts import account_command, first_to_need
from imagebuild.render.calls import SHELL, compile_command, users_command
from imagebuild.render.context import path_in_project
from imagebuild.render.downloads import download_steps, hub_variables
from imagebuild.render.own_bases import kept_entrypoint

PROJECT_PATH_FILE = "scripts/project.pth"
_MOST_COPIES = 20  # each is a layer, and Docker stops at 125
_PLAIN, _EXECUTABLE = 0o644, 0o755
_NATIVE_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".pyx", ".rs", ".f90", ".go")


@dataclass(frozen=True)
class Parts:
    """An image's steps in order, in the parts that a Dockerfile's blocks and stages hold."""

    system: tuple[Step, ...]
    stack: tuple[Step, ...]
    environment: tuple[Step, ...]
    links: tuple[Step, ...]
    packages: tuple[Step, ...]
    libraries: tuple[Step, ...]  # packages are compiled against all up to here
    compiled: tuple[Step, ...]
    downloads: tuple[Step, ...]
    files: tuple[Step, ...]
    early_steps: tuple[Step, ...]  # if there are any, the project is compiled on all up to here
    project: tuple[Step, ...]
    steps: tuple[Step, ...]
    scripts: tuple[Step, ...]
    entrypoint: tuple[Step, ...]
    service: tuple[Step, ...]

    def in_order(self) -> tuple[Step, ...]:
        """Return all the steps."""
        steps: list[Step] = []
        for part in fields(self):
            steps += getattr(self, part.name)
        return tuple(steps)


@dataclass(frozen=True)
class UserFiles:
    """What planning needs to know of the user's files."""

    copies: Pairs  # each source in the build context, and its destination
    addon_scripts: Mapping[str, str]  # by name, their paths in the build context
    project: tuple[str, ...] = ()  # the names of its files
    # For each package that takes its version from Git.
    git_tags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


def plan_steps(locked: LockedImage, cell: Cell, user_files: UserFiles) -> Parts:
    """Return the steps that make a locked cell's image."""
    content = content_of(cell)
    compiler = stages.compiler_settings(cell, locked)
    system = stages.system_packages(cell, locked, compiler.system_packages)
    prepared = {
        "system": _system_steps(cell, system),
        "stack": (_stack_step(locked),),
        "environment": () if cell.own_base else _environment_steps(locked),
        "links": _link_steps(locked, cell),
        "packages": _package_steps(system),
        "libraries": _library_steps(locked, system, compiler),
    }
    below: tuple[Step, ...] = sum(prepared.values(), ())
    planner = _CompilePlanner(locked, cell, compiler, system, user_files)
    own = [each for each in locked.sources if path_in_project(each.package, cell) is not None]
    compiled: list[Step] = [planner.step(each, below) for each in locked.sources if each not in own]

    if kept := kept_entrypoint(cell.own_base):
        copy = f"cp {layout.ENTRYPOINT} {kept}"
        compiled.append(RunCommand("keeping the base's entry point", (*SHELL, copy)))
    early, late, accounts = _users_steps(cell)
    # The user's own commands may create the account. Otherwise it comes before what is edited.
    has_late_commands = bool(late or content.templates)
    if not has_late_commands:
        (early or compiled).extend(accounts)
    if compiler.kept and compiler.torch_targets:
        compiled.append(SetVariables(_cuda_variables(compiler), only_for_build=True))
    variables = _variable_steps(_variables(locked, cell))
    compiled += variables
    downloads = download_steps(locked, cell)
    files = _copy_steps(user_files.copies, content.files)

    # The project is built with the image's variables, and with what the early steps have done.
    of_project = []
    for source in own:
        if early:
            step = planner.step(source, (*below, *compiled, *downloads, *files, *early))
            of_project.append(replace(step, sees=None))
        else:
            of_project.append(planner.step(source, below, variables))
    project = _project_steps(locked, cell, of_project)
    service = accounts if has_late_commands else []
    if not has_late_commands and not own:  # nothing uses the code, so an edit changes one layer
        service, project = project, []
    if cell.start.working_dir:
        project.append(SetWorkingFolder(cell.start.working_dir))
    return Parts(
        **prepared,
        compiled=tuple(compiled),
        downloads=downloads,
        files=files,
        early_steps=tuple(early),
        project=tuple(project),
        steps=tuple(late),
        scripts=_script_steps(user_files.addon_scripts),
        entrypoint=_entrypoint_steps(cell),
        service=(*service, _service_step(cell, compiler)),
    )


def _users_steps(cell: Cell) -> tuple[list[Step], list[Step], list[Step]]:
    """Return the steps before the project, those after it, and any that then makes the user."""
    content = content_of(cell)
    written = sorted(content.shell_steps, key=lambda step: not step.before_project)
    users = dict.fromkeys([cell.start.user, *(step.user for step in written)])
    accounts: dict[int, list[Step]] = {}
    if cell.own_base:
        users.pop(cell.own_base.claims.service.user, None)
    for user in users:
        if line := account_command(user):
            creation = RunCommand(f"creating the user {user}", (*SHELL, line))
            accounts.setdefault(first_to_need(user, written), []).append(creation)
    early: list[Step] = []
    late: list[Step] = []
    for position, step in enumerate(written):
        steps = early if step.before_project else late
        steps += [*accounts.get(position, ()), users_command(step, content.secrets)]
    if early and cell.start.working_dir:
        early.insert(0, SetWorkingFolder(cell.start.working_dir))
    return early, late, accounts.get(len(written), [])


def _entrypoint_steps(cell: Cell) -> tuple[Step, ...]:
    script = AddFiles((AddedFile("scripts/entrypoint.sh", layout.ENTRYPOINT, _EXECUTABLE),))
    if cell.start.entrypoint:
        return script, Configure(entrypoint=(layout.ENTRYPOINT, *cell.start.entrypoint))
    return script, Configure(entrypoint=(layout.ENTRYPOINT,), command=("bash",))


def _system_steps(cell: Cell, system: stages.SystemPackages) -> tuple[Step, ...]:
    steps: list[Step] = []
    if system.may_have_user:
        steps.append(Configure(user="root"))
    if cell.own_base is None:
        steps.append(SetWorkingFolder("/workspace"))
    remark = (
        "A compiler for kernels that frameworks generate at run time, and the RDMA libraries for"
        " NCCL."
    )
    if system.for_compiling:
        remark = "A slim image has no compiler and no RDMA libraries."
    if system.shared:
        steps.append(InstallSystemPackages(system.installer, system.shared, remark=remark))
    return tuple(steps)


def _stack_step(locked: LockedImage) -> InstallStack:
    needs = [need for need in locked.needs if need.kind is NeedKind.PYTHON and need.package]
    return InstallStack(stages.plan_layers(locked), "\n".join(need.sentence for need in needs))


def _environment_steps(locked: LockedImage) -> tuple[Step, ...]:
    steps: list[Step] = [
        ExtendPath(
            before=(f"{layout.PYTHON_PREFIX}/bin", "/usr/local/nvidia/bin"),
            after=(f"{layout.USER_PACKAGES}/bin",),
            remark="Some Kubernetes services mount the driver in /usr/local/nvidia.",
        ),
        SetVariables(
            (
                ("LD_LIBRARY_PATH", "/usr/local/nvidia/lib:/usr/local/nvidia/lib64"),
                ("NVIDIA_VISIBLE_DEVICES", "all"),
                ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility,video"),
                ("PYTHONUSERBASE", layout.USER_PACKAGES),
                ("UV_CONSTRAINT", layout.CONSTRAINTS),
                ("LANG", "C.UTF-8"),
                ("LNAME", "user"),
            ),
            remark="A base's own library path is dropped, since it would shadow the wheels.\n"
            "PYTHONUSERBASE keeps out the packages of a mounted home.\n"
            "LNAME names a uid that has no account, for Python.",
        ),
    ]
    if (2, 24) <= numbers(locked.stack.nccl or "") < (2, 26, 5):
        remark = (
            "This NCCL fails where Docker blocks NUMA calls, unless it is told to use /dev/shm."
        )
        steps.append(SetVariables((("NCCL_CUMEM_HOST_ENABLE", "0"),), remark=remark))
    return tuple(steps)


def _link_steps(locked: LockedImage, cell: Cell) -> tuple[Step, ...]:
    site_packages = layout.site_packages(locked.stack.python)
    link = ["link-libraries.sh", site_packages, FRAMEWORKS[cell.framework].native_folder]
    left_out = [name for name, _ in locked.left_out]
    prepare = [
        "prepare-for-users.sh",
        site_packages,
        " ".join(locked.overrides),
        " ".join(left_out),
    ]
    settings = (
        AddedFile("pins/constraints.txt", layout.CONSTRAINTS, _PLAIN),
        AddedFile("scripts/pip.conf", f"{layout.PYTHON_PREFIX}/pip.conf", _PLAIN),
        AddedFile("scripts/profile", "/etc/profile.d/imagebuild.sh", _PLAIN),
        AddedFile("scripts/jupyter_server_config", "/etc/jupyter/jupyter_server_config.py", _PLAIN),
    )
    command = _our_command("linking NVIDIA's libraries", link, prepare)
    if cell.own_base is None:
        return command, AddFiles(settings)
    if not locked.wheels:
        return ()
    return command, AddFiles(settings[:1])  # the base's steps may have changed the other settings


def _our_command(title: str, *calls: list[str]) -> RunCommand:
    """Return a command that calls our scripts, each given as its name and its arguments."""
    line = " && ".join(f"{SCRIPT_FOLDER}/{shlex.join(call)}" for call in calls)
    return RunCommand(title, (*SHELL, line), scripts=tuple(call[0] for call in calls))


def _package_steps(system: stages.SystemPackages) -> tuple[Step, ...]:
    if not system.own:
        return ()
    return (InstallSystemPackages(system.installer, system.own),)


def _library_steps(
    locked: LockedImage, system: stages.SystemPackages, compiler: stages.CompilerSettings
) -> tuple[Step, ...]:
    steps: list[Step] = []
    if system.for_wheels:
        wheels, remark = system.needed_by, "\n".join(system.reasons)
        steps.append(InstallSystemPackages(system.installer, system.for_wheels, wheels, remark))
    if locked.forward_driver:
        steps.append(InstallLayer(Layer("forward-driver", LayerKind.DRIVER, locked.forward_driver)))
    if compiler.kept:
        steps += _nvcc_steps(locked, compiler)
    return tuple(steps)


def _nvcc_steps(locked: LockedImage, compiler: stages.CompilerSettings) -> list[Step]:
    steps: list[Step] = []
    if locked.compiler:
        steps.append(InstallLayer(Layer("nvcc", LayerKind.NVCC, locked.compiler)))
        steps.append(_our_command("making CUDA_HOME", ["make-cuda-home.sh"]))
    if compiler.environment:
        steps.append(SetVariables(tuple(compiler.environment.items())))
    if home := compiler.environment.get("CUDA_HOME"):
        steps.append(ExtendPath(before=(f"{home}/bin",)))
    return steps


def _cuda_variables(compiler: stages.CompilerSettings) -> Pairs:
    return (("TORCH_CUDA_ARCH_LIST", compiler.torch_targets), ("FORCE_CUDA", "1"))


@dataclass(frozen=True)
class _CompilePlanner:
    """Plans the images in which one cell's packages are compiled."""

    locked: LockedImage
    cell: Cell
    compiler: stages.CompilerSettings
    system: stages.SystemPackages
    user_files: UserFiles

    def step(
        self, source: LockedSource, prepared: tuple[Step, ...], variables: Sequence[Step] = ()
    ) -> CompilePackage:
        """Return the step that compiles a package on the `prepared` steps."""
        package, project = source.package, self.cell.project
        setup = [*self._system_packages(source), *variables, *self._tools(source)]
        setup += _variable_steps(package.env)
        in_project = path_in_project(package, self.cell)
        if project and package.path and package not in content_of(self.cell).sources:
            setup += _variable_steps(project.env)  # a workspace's members get them too
        if (tags := self.user_files.git_tags.get(package.name)) is not None:
            setup.append(GiveGitTags(stages.git_tags_argument(package.name), tags))

        subdirectory, sees = package.subdirectory, source.sees
        if in_project is not None and project:
            setup.append(CopyProject(project.path, SOURCE_FOLDER))
            subdirectory = str(PurePosixPath(in_project, subdirectory))
            # Each edit builds the project again. With nothing to compile, that is quickest in the
            # image that is there already.
            if not any(file.endswith(_NATIVE_SOURCES) for file in self.user_files.project):
                sees = None
        elif package.remote_git and package.git and package.commit:
            setup.append(CheckOut(package.name, package.git, package.commit))
        elif source.archive is None:
            folder = f"sources/{stages.stage_name(package.name)}"
            setup.append(CopyFiles(((folder, SOURCE_FOLDER),)))
        return CompilePackage(
            package.name,
            prepared,
            tuple(setup),
            source.archive,
            subdirectory,
            is_in_project=in_project is not None,
            sees=sees,
            secrets=content_of(self.cell).secrets,
        )

    def _system_packages(self, source: LockedSource) -> list[Step]:
        name = source.package.name
        steps: list[Step] = []
        if self.system.for_compiling:
            steps.append(InstallSystemPackages(self.system.installer, self.system.for_compiling))
        if needs := self.locked.build_needs(name):
            installer = self.system.installer
            names = stages.derived_names(installer, sorted({need.package for need in needs}))
            remark = "\n".join(need.sentence for need in needs)
            steps.append(InstallSystemPackages(installer, names, remark=remark))
        if name in self.user_files.git_tags and "git" not in self.system.own:
            remark = f"{name} takes its version from Git."
            steps.append(InstallSystemPackages(self.system.installer, ("git",), remark=remark))
        return steps

    def _tools(self, source: LockedSource) -> list[Step]:
        package, compiler = source.package, self.compiler
        steps: list[Step] = []
        if package.cuda and not compiler.kept:
            steps += _nvcc_steps(self.locked, compiler)
        if compiler.torch_targets:
            targets = (("TORCH_CUDA_ARCH_LIST", compiler.torch_targets),)
            steps.append(SetVariables(targets, only_for_build=True))
        if package.cuda:
            remark = (
                "Many packages leave their CUDA code out, without a word, where they see no GPU."
            )
            steps.append(SetVariables((("FORCE_CUDA", "1"),), only_for_build=True, remark=remark))
        if source.build_wheels:
            name = f"tools-{stages.stage_name(package.name)}"
            tools = layout.site_packages(self.locked.stack.python, layout.TOOLS_PREFIX)
            steps.append(InstallLayer(Layer(name, LayerKind.TOOLS, source.build_wheels)))
            steps.append(ExtendPath(before=(f"{layout.TOOLS_PREFIX}/bin",)))
            steps.append(SetVariables((("PYTHONPATH", tools),)))
        return steps


def _variable_steps(variables: Pairs) -> list[Step]:
    """Return the steps that set some variables, or extend those that name themselves."""
    plain = []
    steps: list[Step] = []
    for name, value in variables:
        extension = extension_of(name, value)
        if extension is None:
            plain.append((name, value))
        elif any(extension):
            steps.append(ExtendPath(*extension, variable="" if name == "PATH" else name))
    if plain:
        steps.insert(0, SetVariables(tuple(plain)))
    return steps


def _variables(locked: LockedImage, cell: Cell) -> Pairs:
    """Return the variables that make packages use this framework, and then the user's own."""
    installed = {wheel.name for wheel in locked.wheels}
    variables = dict(hub_variables(cell))
    for package, name, value in FRAMEWORKS[cell.framework].variables_for:
        if package in installed:
            variables[name] = value
    variables.update(content_of(cell).env)
    return tuple(variables.items())


def _copy_steps(copies: Pairs, files: tuple[FileCopy, ...]) -> tuple[Step, ...]:
    names = tuple(PurePosixPath(file.source).name for file in files)
    if len(copies) > _MOST_COPIES:
        return (CopyFiles(copies, names),)
    return tuple(CopyFiles((copy,), (name,)) for copy, name in zip(copies, names, strict=True))


def _project_steps(locked: LockedImage, cell: Cell, packages: list[CompilePackage]) -> list[Step]:
    if cell.project is None:
        return []
    destination = cell.project.destination
    steps: list[Step] = [*packages, CopyProject(cell.project.path, destination)]
    site_packages = layout.site_packages(locked.stack.python)
    for source in locked.sources:
        if path_in_project(source.package, cell) == ".":
            steps.append(LinkBuiltFiles(source.package.name, site_packages, destination))
            # As after `pip install -e .`, what the wheel leaves out is found in the folder.
            path_file = f"{site_packages}/imagebuild-project.pth"
            steps.append(AddFiles((AddedFile(PROJECT_PATH_FILE, path_file, _PLAIN),)))
    return steps


def _script_steps(scripts: Mapping[str, str]) -> tuple[Step, ...]:
    added = []
    for name, path in scripts.items():
        added.append(AddedFile(path, f"{layout.SCRIPTS}/{name}", _EXECUTABLE))
    if not added:
        return ()
    return (AddFiles(tuple(added)),)


def _service_step(cell: Cell, compiler: stages.CompilerSettings) -> Configure:
    service = cell.start
    for_later_builds: Pairs = ()
    if compiler.kept and compiler.torch_targets:
        for_later_builds = _cuda_variables(compiler)
    return Configure(
        user=service.user,
        ports=service.ports,
        healthcheck=service.healthcheck,
        command=service.command,
        for_later_builds=for_later_builds,
    )


def files_needed(steps: tuple[Step, ...]) -> set[str]:
    """Return the paths in the build context of our own files that the steps use."""
    paths = set()
    for step in steps:
        match step:
            case InstallSystemPackages():
                paths.add(f"scripts/{step.installer}")
            case RunCommand():
                paths.update(f"scripts/{name}" for name in step.scripts)
            case AddFiles():
                paths.update(file.source for file in step.added)
            case CompilePackage():
                paths |= files_needed((*step.setup, compile_command(step))) | {"scripts/online.sh"}
            case InstallStack() if all(each.kind is not LayerKind.PYTHON for each in step.layers):
                paths.add("scripts/fit-to-base.sh")
            case AddDownload():
                paths.add("scripts/download.sh")
            case CheckOut():
                paths.add("scripts/fetch-git.sh")
            case LinkBuiltFiles():
                paths.add("scripts/link-built-files.sh")
    return paths
