"""Says why a command of a build failed: which line of the matrix asked for it, and the cause."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

from imagebuild.engine.buildx import is_network_fault
from imagebuild.model.errors import FailedError, ImagebuildError, NetworkError
from imagebuild.model.steps import CompilePackage
from imagebuild.render.stages import stage_name
from imagebuild.util.files import read_text
from imagebuild.util.yaml_tree import YamlList, YamlMapping, YamlValue, parse_yaml

_TAIL: Final = 8
_LONGEST_LINE: Final = 400
_SAVED_SECRET: Final = re.compile(r"^error: the secret \w+ was written to ")
# Lines that may tell the cause, the surest first. Among those of one kind, the first is taken.
_CAUSES: Final = (
    _SAVED_SECRET,
    re.compile(r"^\S+[:(]\d+[:)\d]* *(fatal )?error\b|^\S*(nvcc|ld|cc1\w*) ?(fatal)? *: (?!warn)"),
    re.compile(r"^(E: |Error: |CMake Error|fatal: |error(\[E\d+\]): )"),
    re.compile(r"^(\w+\.)*(?!CalledProcess)\w+(Error|Exception): "),
    re.compile(r": (command )?not found$|: No such file or directory$|: Permission denied$"),
    re.compile(r"^(error|ERROR): (?!subprocess-exited|metadata-generation|Failed (to )?build)"),
)
# pip ends with its own report, so the last words of the package's build come before this.
_PIPS_REPORT: Final = re.compile(r"^error: subprocess-exited-with-error")
_LACKS_PACKAGE: Final = re.compile(
    r"No module named|PackageNotFound|DistributionNotFound|: (command )?not found$"
    r"|No such file or directory: '[\w-]+'$"
)


class CommandOutput:
    """Keeps as much of a command's output as can explain a failure."""

    def __init__(self) -> None:
        self.tail: deque[str] = deque(maxlen=_TAIL)
        self.last_words: tuple[str, ...] = ()  # of a package's build, before pip's own report
        self.may_lack_package = False
        self._causes: dict[int, str] = {}  # by their place in _CAUSES

    def add(self, line: str) -> None:
        """Take the next line."""
        line = line.strip()[:_LONGEST_LINE]
        if not line:
            return
        if _PIPS_REPORT.match(line) and self.tail:
            self._causes.setdefault(len(_CAUSES), self.tail[-1])
            self.last_words = self.last_words or tuple(self.tail)
        self.tail.append(line)
        if _LACKS_PACKAGE.search(line):
            self.may_lack_package = True
        for rank, pattern in enumerate(_CAUSES):
            if pattern.search(line):
                self._causes.setdefault(rank, line)

    @property
    def cause(self) -> str:
        """The line that most likely tells the cause. With no better one, it is the last."""
        if self._causes:
            return self._causes[min(self._causes)]
        return self.tail[-1] if self.tail else ""


class BuilderOutput:
    """Tells apart the steps in what BuildKit or Podman prints, to find the one that failed."""

    def __init__(self) -> None:
        self._stages: dict[str, str] = {}  # by BuildKit's number for a step. Podman's is empty
        self._outputs: dict[str, CommandOutput] = defaultdict(CommandOutput)
        self._failed = ""

    def add(self, line: str) -> None:
        """Take the next line."""
        if found := re.match(r"#(\d+) \[(?:\S+ )?(\S+) +\d+/\d+\]", line):
            self._stages[found[1]] = found[2]
        elif found := re.match(r"#(\d+) \d+\.\d+ (.*)", line):
            self._outputs[found[1]].add(found[2])
        elif found := re.match(r"#(\d+) ERROR", line):
            self._failed = self._failed or found[1]
        elif re.match(r"(\[\d+/\d+\] )?STEP \d+", line):
            self._outputs[""] = CommandOutput()
            if found := re.search(r": FROM \S+ AS (\S+)$", line):
                self._stages[""] = found[1]
        elif not line.startswith("Error: building at STEP"):
            self._outputs[""].add(line)

    @property
    def failed(self) -> CommandOutput:
        """The output of the step that failed."""
        return self._outputs[self._failed]

    def has_failed_in(self, step: CompilePackage) -> bool:
        """Return True if that step is in the stage that compiles a package."""
        return self._stages.get(self._failed) == f"compile-{stage_name(step.package)}"


class CommandError(Exception):
    """A command of a build has failed."""

    def __init__(
        self,
        title: str,
        named_as: Sequence[str],
        output: CommandOutput,
        status: int,
        compiles: CompilePackage | None = None,
    ) -> None:
        super().__init__(title)
        self.title = title
        self.named_as = named_as
        self.output = output
        self.status = status
        self.compiles = compiles


def explained(
    error: CommandError, matrix: Path, image_id: str, with_wheel: str = ""
) -> ImagebuildError:
    """Return the error to show for a failed command of one of a matrix's images.

    `with_wheel` is a release of the package that failed which would not need compiling.
    """
    output = error.output
    cause = output.cause or f"it ended with status {error.status}, and printed nothing"
    # Of several packages, the one that the cause names is meant.
    named = [name for name in error.named_as if name in cause] or error.named_as
    line = line_in_matrix(matrix, named)
    headline = error.title[:1].upper() + error.title[1:]
    if line:
        headline = f"{matrix.name}:{line}: {error.title}"
    message = f"{headline} failed: {cause}"
    shown = output.last_words or tuple(output.tail)
    if shown != (cause,):
        message += "".join(f"\n  {each}" for each in shown)
    if _SAVED_SECRET.match(cause):
        remedy = "Anyone who has the image could read it. Remove that file in the same command."
        return FailedError(message, remedy)
    if any(map(is_network_fault, (cause, *shown))):
        remedy = "Check the network, or name a mirror, a proxy or a CA in the site settings."
        return NetworkError(message, remedy)
    remedies = []
    if error.compiles and with_wheel:
        name = error.compiles.package
        remedies.append(
            f"{name} {with_wheel} has a wheel. To take it, write"
            f" `packages.override_dependencies: [{name}=={with_wheel}]`."
        )
    if error.compiles:
        remedies += _compile_remedies(error.compiles, cause)
    remedies.append(f"To look around at that point: imagebuild shell {image_id}")
    return FailedError(message, "\n".join(remedies))


def _compile_remedies(step: CompilePackage, cause: str) -> list[str]:
    """Return what may let a package compile, the likeliest first."""
    tools = f"`packages.extra_build_dependencies: {{{step.package}: [%s]}}`"
    if found := re.search(r"No module named '(\w+)'", cause):
        wanted = '"setuptools<81"' if found[1] == "pkg_resources" else found[1]
        return [f"Give its build the package that has {found[1]}, as in {tools % wanted}."]
    if re.search(r"\.p(yx|xd)\b", cause):
        older = tools % '"cython<3"'
        remedies = [f"It may be older than today's Cython. Try {older}."]
    else:
        remedies = ["If it lacks a header or a program, name its package under `packages.apt`."]
    if step.is_in_project:
        remedies.append(
            "Give the build variables under `project.env`. If the project need not be installed,"
            " write `project: {install: false}`."
        )
    elif step.archive:
        remedies.append(
            f"Another Python may have a wheel of {step.package} {step.archive.version}."
        )
    return remedies


def line_in_matrix(matrix: Path, texts: Sequence[str]) -> int | None:
    """Return the first line of the matrix that holds one of these steps or packages."""
    try:
        scalars = sorted(_scalars(parse_yaml(read_text(matrix)).root))
    except (ImagebuildError, ValueError):  # it has been changed since the build began
        return None
    for line, value in scalars:
        name = re.split(r"[=<>~!@\[;]", value)[0].strip().lower().replace("_", "-")
        if value.strip() in texts or name in texts:
            return line
    return None


def _scalars(value: YamlValue) -> Iterator[tuple[int, str]]:
    """Yield each text in a YAML document with its line."""
    children: list[tuple[int, YamlValue]] = []
    if isinstance(value, YamlMapping):
        children = [(value.lines[key], child) for key, child in value.items()]
    elif isinstance(value, YamlList):
        children = list(zip(value.lines, value, strict=True))
    for line, child in children:
        if isinstance(child, str):
            yield line, child
        else:
            yield from _scalars(child)
