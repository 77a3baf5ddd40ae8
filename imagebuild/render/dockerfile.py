"""Writes a recipe's steps as a Dockerfile. The template adds the stages that download."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final, assert_never

from imagebuild.addons import content_of
from imagebuild.model import layout
from imagebuild.model.cell import Cell
from imagebuild.model.locked import LockedImage
from imagebuild.model.service import HealthCheck
from imagebuild.model.steps import (
    OUTPUT_FOLDER,
    SCRIPT_FOLDER,
    SOURCE_FOLDER,
    AddDownload,
    AddFiles,
    CheckOut,
    CompilePackage,
    Configure,
    CopyFiles,
    CopyFromImage,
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
from imagebuild.render import stages
from imagebuild.render.accounts import has_other_user
from imagebuild.render.calls import SHELL, compile_command
from imagebuild.render.downloads import image_argument
from imagebuild.render.steps import Parts
from imagebuild.render.templating import (
    exec_form,
    instruction,
    quote_shell,
    quote_word,
    render_dockerfile,
)

# The stages that download use these, whatever the steps are.
DOWNLOAD_SCRIPTS: Final = frozenset(
    f"scripts/{name}" for name in ("online.sh", "fetch.sh", "install-apt.sh", "conda_install.py")
)
_SECRETS: Final = (
    "--mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc"
    " --mount=type=secret,id=mirrors,mode=0444"
)
_COPY_SCRIPT: Final = "files/copy.sh"


def dockerfile(
    parts: Parts, cell: Cell, locked: LockedImage, folder: Path, values: dict[str, object]
) -> str:
    """Return the Dockerfile, with the user's templates in `folder` applied.

    `values` has its `title`, `base` and `labels`, and the path `here` from the context to it.
    """
    packages = [step for step in parts.in_order() if isinstance(step, CompilePackage)]
    values = {
        **values,
        "cell": cell,
        "locked": locked,
        "parts": parts,
        "packages": packages,
        "downloads": [step for step in parts.downloads if isinstance(step, AddDownload)],
        "other_images": [step for step in parts.downloads if isinstance(step, CopyFromImage)],
        "image_argument": image_argument,
        "layers": stages.plan_layers(locked),
        "vendors": stages.vendor_indexes(locked),
        "is_local": stages.is_local,
        "fetch_base": stages.fetch_base(cell),
        "secrets": _SECRETS,
        "write": _Writer(str(values["here"])),
        "compile_command": compile_command,
        "has_other_user": has_other_user(cell),
        "users_secrets": content_of(cell).secrets,
        "git_tags": [each for step in packages for each in step.setup if _is_git_tags(each)],
        "is_check_out": lambda step: isinstance(step, CheckOut),
        "is_tools": _is_tools,
    }
    return render_dockerfile(values, folder, content_of(cell).templates)


def _is_tools(step: Step) -> bool:
    return isinstance(step, InstallLayer) and step.layer.kind is LayerKind.TOOLS


def _is_git_tags(step: Step) -> bool:
    return isinstance(step, GiveGitTags)


def copy_scripts(steps: Iterable[Step], files: Iterable[str]) -> dict[str, str]:
    """Return the script, by its path, that copies in one layer what a `COPY` of each would."""
    lines, plain_files = [], set(files)
    for step in steps:
        if not (isinstance(step, CopyFiles) and len(step.copies) > 1):
            continue
        for path, destination in step.copies:
            source, target = f"{SCRIPT_FOLDER}/{path}", shlex.quote(destination)
            if path in plain_files:
                lines.append(f'mkdir -p "$(dirname {target})"; cp -p {source} {target}\n')
            else:
                contents = f"{source} -mindepth 1 -maxdepth 1"
                lines.append(f"mkdir -p {target}; find {contents} -exec cp -a -t {target} {{}} +\n")
    return {_COPY_SCRIPT: "".join(lines)} if lines else {}


@dataclass(frozen=True)
class _Writer:
    """Turns steps into instructions."""

    here: str  # the path from the build context to the Dockerfile's folder

    def __call__(self, steps: Sequence[Step]) -> str:
        lines = []
        for step in steps:
            lines += [f"# {line}" for line in getattr(step, "remark", "").splitlines()]
            lines += self._instructions(step)
        return "".join(f"{line}\n" for line in lines)

    def script(self, name: str) -> str:
        """Return the flag that gives a `RUN` one of our scripts."""
        return self._mount(f"scripts/{name}", name)

    def mounts(self, step: RunCommand) -> list[str]:
        """Return the flags that give a `RUN` a command's scripts and the user's secrets."""
        flags = [self.script(name) for name in step.scripts]
        for name in step.secrets:
            flags.append(f"--mount=type=secret,id={name},required=true,mode=0444")
        return flags

    def _mount(self, path: str, name: str) -> str:
        return f"--mount=source={self.here}{path},target={SCRIPT_FOLDER}/{name}"

    def _instructions(self, step: Step) -> list[str]:  # noqa: C901 (a case for each step)
        match step:
            case InstallStack():
                return _install_stack(step)
            case InstallLayer():
                return [_copy_layer(step.layer)]
            case InstallSystemPackages():
                call = " ".join(
                    map(quote_shell, [f"{SCRIPT_FOLDER}/{step.installer}", *step.names])
                )
                return ["ARG APT_MIRROR", _run(_SECRETS, self.script(step.installer), call)]
            case AddFiles():
                return [self._add_files(step)]
            case CopyFiles():
                return [self._copy_files(step)]
            case AddDownload():
                return [_copy_download(step)]
            case CopyFromImage():
                return [_copy_from(step.stage, step.source, step.destination)]
            case CopyProject():
                return [
                    f"COPY --from=project {exec_form(['/project', quote_word(step.destination)])}"
                ]
            case CheckOut():
                stage = f"source-{stages.stage_name(step.package)}"
                return [f"COPY --from={stage} {SOURCE_FOLDER} {SOURCE_FOLDER}"]
            case RunCommand():
                return self._run_command(step)
            case GiveGitTags():
                return [f"ARG {step.variable}"]
            case CompilePackage():
                return [f"COPY --from=compile-{stages.stage_name(step.package)} {OUTPUT_FOLDER}/ /"]
            case LinkBuiltFiles():
                return [self._link_built_files(step)]
            case SetVariables():
                if step.only_for_build:
                    return [f"ARG {name}={quote_word(value)}" for name, value in step.variables]
                return [instruction("ENV", dict(step.variables))]
            case ExtendPath():
                return [_extend_path(step)]
            case SetWorkingFolder():
                return [f"WORKDIR {quote_word(step.folder)}"]
            case Configure():
                return _configure(step)
            case _:
                assert_never(step)

    def _add_files(self, step: AddFiles) -> str:
        # A `COPY` would take its mode from the umask of whoever checked the folder out.
        mounts, calls = [], []
        for file in step.added:
            name = Path(file.source).name
            mounts.append(self._mount(file.source, name))
            target = quote_shell(file.destination)
            calls.append(f"install -D -m {file.mode:o} {SCRIPT_FOLDER}/{name} {target}")
        return _run(*mounts, " \\\n    && ".join(calls))

    def _copy_files(self, step: CopyFiles) -> str:
        if len(step.copies) > 1:
            return _run(self._mount("files", "files"), f"sh -e {SCRIPT_FOLDER}/{_COPY_SCRIPT}")
        [(path, destination)] = step.copies
        return f"COPY {exec_form([self.here + path, quote_word(destination)])}"

    def _run_command(self, step: RunCommand) -> list[str]:
        mounts = self.mounts(step)
        if not step.is_users:
            line = step.arguments[len(SHELL)]
            return [_run(*mounts, line.replace(" && ", " \\\n    && "))]
        call = exec_form(list(step.arguments))
        if not step.user:
            return ["ARG PYTHON_INDEX", _run(_SECRETS, *mounts, call)]
        readable = _SECRETS.replace("id=netrc", "id=netrc,mode=0444")
        return ["ARG PYTHON_INDEX", f"USER {step.user}", _run(readable, *mounts, call), "USER root"]

    def _link_built_files(self, step: LinkBuiltFiles) -> str:
        stage, script = f"compile-{stages.stage_name(step.package)}", "link-built-files.sh"
        return _run(
            f"--mount=from={stage},source={OUTPUT_FOLDER},target={OUTPUT_FOLDER}",
            self.script(script),
            f"{SCRIPT_FOLDER}/{script} {step.site_packages} {quote_shell(step.destination)}",
        )


def _run(*lines: str) -> str:
    return "RUN " + " \\\n    ".join(lines)


def _extend_path(step: ExtendPath) -> str:
    before = ":".join(map(quote_word, step.before))
    after = ":".join(map(quote_word, step.after))
    if not step.variable:
        return "ENV PATH=" + ":".join(filter(None, [before, "$PATH", after]))
    name = step.variable  # it may be unset, and an empty part would stand for the working folder
    if not before:
        return f"ENV {name}=${{{name}:+${name}:}}{after}"
    return f"ENV {name}=" + ":".join(filter(None, [f"{before}${{{name}:+:${name}}}", after]))


def _install_stack(step: InstallStack) -> list[str]:
    lines = [_copy_layer(layer) for layer in step.layers]
    if any(layer.kind is LayerKind.PYTHON for layer in step.layers):
        lines += _compile_bytecode()  # else each layer brings its own, and the base's stays
    return lines


def _copy_layer(layer: Layer) -> str:
    if layer.kind is LayerKind.TOOLS:
        source = OUTPUT_FOLDER + layout.PYTHON_PREFIX
        return f"COPY --from={layer.name} {source} {layout.TOOLS_PREFIX}"
    return f"COPY --from={layer.name} {OUTPUT_FOLDER}/ /"


def _copy_download(step: AddDownload) -> str:
    if step.name:
        return _copy_from(step.stage, f"{OUTPUT_FOLDER}/*", step.destination)
    return _copy_from(step.stage, f"{OUTPUT_FOLDER}/", step.destination.rstrip("/") + "/")


def _copy_from(stage: str, source: str, destination: str) -> str:
    return f"COPY --from={stage} {exec_form([quote_word(source), quote_word(destination)])}"


def _compile_bytecode() -> list[str]:
    return [
        "# Some wheels hold files that are not valid Python, so compileall's status says nothing.",
        _run(
            f"{layout.PYTHON} -I -B -W ignore -m compileall -qq -f -j0 -x '/tests?/'",
            f"--invalidation-mode checked-hash {layout.PYTHON_PREFIX}/lib || true",
        ),
    ]


def _configure(step: Configure) -> list[str]:
    lines = []
    if step.user:
        lines.append(f"USER {step.user}")
    if step.entrypoint:
        lines.append(f"ENTRYPOINT {exec_form(list(step.entrypoint))}")
    if step.ports:
        lines.append(f"EXPOSE {' '.join(step.ports)}")
    if step.healthcheck:
        lines.append(_health_check(step.healthcheck))
    if step.command:
        lines.append(f"CMD {exec_form(list(step.command))}")
    for name, value in step.for_later_builds:
        lines.append(f"ONBUILD ARG {name}={quote_word(value)}")
    return lines


def _health_check(check: HealthCheck) -> str:
    words = ["HEALTHCHECK"]
    times = {
        "interval": check.interval,
        "timeout": check.timeout,
        "start-period": check.start_period,
    }
    for flag, seconds in times.items():
        if seconds:
            words.append(f"--{flag}={seconds}s")
    if check.retries:
        words.append(f"--retries={check.retries}")
    return " ".join([*words, "CMD", exec_form(list(check.test))])
