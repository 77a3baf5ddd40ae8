"""Understands the commands of pip, uv, Poetry, conda and apt in a README or a Dockerfile."""

import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name

from imagebuild.model.dependencies import PackageIndex
from imagebuild.probe.nvidia import library_of
from imagebuild.projects import values
from imagebuild.projects.packages.conda import is_for_the_axes, listing_of, parse_spec
from imagebuild.projects.packages.listing import package_name, parse_package, without_login
from imagebuild.projects.readme import read_blocks
from imagebuild.projects.shell import split_commands, without_runner
from imagebuild.resolve import reconcile
from imagebuild.scaffold.hints import CUDA_LABEL, Hint, Hints, framework_of
from imagebuild.scaffold.layout import Layout
from imagebuild.scaffold.purposes import is_for_other_hardware
from imagebuild.scaffold.repository import Repository

ALL_EXTRAS = "*"
_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--index")
_PIP_VALUES = (
    *_INDEX_OPTIONS,
    *("-r", "--requirement", "-c", "--constraint", "-t", "--target", "--prefix", "--root", "-C"),
    *("--python", "-p", "--trusted-host", "--timeout", "--default-timeout", "--retries", "--proxy"),
    *("--cache-dir", "--no-binary", "--only-binary", "--config-settings", "--global-option", "-w"),
    *("--upgrade-strategy", "--index-strategy", "--torch-backend", "--progress-bar", "--wheel-dir"),
    *("--root-user-action", "--use-feature", "--use-deprecated", "--extra", "--group", "--src"),
)
_SYNC_VALUES = ("--extra", "--extras", "-E", "--group", "--with", "--no-extra", "--python", "-p")
_CONDA_VALUES = ("-n", "--name", "-c", "--channel", "-p", "--prefix", "-f", "--file", "--solver")
_CLONE_VALUES = ("-b", "--branch", "--depth", "-c", "-j")
# They install other packages, which the image does in its own way.
_INSTALLERS = re.compile(
    r"pip|pipx|pip-tools|uv|poetry.*|pdm|pipenv|virtualenv|wheel|setuptools|build|hatchling|editables"
)
_PUBLIC_MIRRORS = re.compile(
    r".*\.(edu\.cn|aliyun\.com|douban(io)?\.com|tencent\.com|huaweicloud\.com|baidu\.com)"
)
_PYTHON = re.compile(r"python(3\.\d+)?[\d.]*")


@dataclass
class Installs:
    """What a block of a README, or a Dockerfile, installs."""

    source: str  # the file that says so
    files: list[str] = field(default_factory=list)
    packages: list[str] = field(default_factory=list)  # as `packages.pip` takes them
    # PyPI may have these too, but they came from conda, or without their own requirements.
    doubtful: list[str] = field(default_factory=list)
    system: list[str] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    installs_project: bool = False
    syncs: bool = False  # as `uv sync` does, which installs only a project that is a package
    hints: Hints = field(default_factory=Hints)
    is_inline: bool = False

    def prefer(self, **axes: str) -> None:
        """Record values of `Hints`, unless it has them already."""
        given = {axis: Hint(value, self.source) for axis, value in axes.items() if value}
        self.hints |= Hints(**given)


def read_documents(repository: Repository) -> list[Installs]:
    """Return what each block of the README installs, apart from those for other hardware."""
    blocks = read_blocks(repository.folder)
    cloned: list[str] = []
    for block in blocks:
        for command in block.commands:
            if command.words[:2] == ("git", "clone"):
                cloned += map(
                    repository_name, _Arguments(command.words[2:], _CLONE_VALUES).plain[:1]
                )
    # A README's first clone is of its own repository, whatever this folder is called.
    own_name = "" if any(map(repository.is_called, cloned)) else next(iter(cloned), "")
    found = []
    for block in blocks:
        if is_for_other_hardware(block.heading):
            continue
        installs = Installs(block.file, is_inline=block.is_inline)
        layout = Layout(repository, "/clone", {"/clone": "."})
        reader = InstallReader(installs, layout, own_name=own_name)
        for command in block.commands:
            reader.read(command.words)
            if layout.find(".") is None and not reader.is_in_another_clone:
                layout.enter("/clone")  # as after `cd path/to/the/project`
        found.append(installs)
    return sorted(found, key=lambda each: each.is_inline)


def repository_name(address: str) -> str:
    """Return the last part of a Git address."""
    last = posixpath.basename(re.split(r"#|\.git\b(?!\w)", address)[0].rstrip("/"))
    return last.partition("@")[0]


def is_public_index(address: str) -> bool:
    """Return True for PyPI, its public mirrors and the frameworks' own indexes."""
    try:
        host = urlsplit(address).hostname or ""
    except ValueError:
        return False
    is_pypi = bool(host) and reconcile.is_pypi(PackageIndex("", address))
    return bool(is_pypi or reconcile.vendor_of(address) or _PUBLIC_MIRRORS.fullmatch(host))


def _extras_in(text: str) -> list[str]:
    return list(map(canonicalize_name, re.findall(r"[\w.-]+", text)))


class _Arguments:
    """A command's options, and its other words."""

    def __init__(self, words: Sequence[str], with_value: Collection[str]) -> None:
        self.plain: list[str] = []
        self._options: list[tuple[str, str]] = []
        rest = iter(words)
        for word in rest:
            if not word.startswith("-"):
                self.plain.append(word)
            elif word in with_value:
                self._options.append((word, next(rest, "")))
            elif re.fullmatch(r"-[qU]+r", word):
                self._options.append(("-r", next(rest, "")))
            else:
                option, _, value = word.partition("=")
                self._options.append((option, value))

    def of(self, *names: str) -> list[str]:
        """Return the values of these options. One that takes none gives an empty text."""
        return [value for option, value in self._options if option in names]


@dataclass
class InstallReader:
    """Adds what each command installs to `installs`."""

    installs: Installs
    layout: Layout
    own_name: str = ""  # of the project's repository, if its folder has another
    has_private_index: bool = False  # so a name may mean another package than PyPI's
    is_in_script: bool = False

    @property
    def is_in_another_clone(self) -> bool:
        """Whether the present folder is a clone of some other repository."""
        return self.layout.places.get(self.layout.folder, ".") is None

    def read(self, words: Sequence[str]) -> bool:
        """Read one command. Return False unless all of it was understood."""
        program, *rest = without_runner(words) or ("true",)
        program = posixpath.basename(program)
        if python := _PYTHON.fullmatch(program):
            self.installs.prefer(python=python[1])
            if rest[:1] != ["-m"] or len(rest) < 2:
                return rest[:1] == ["setup.py"] and self._package(".")
            _, program, *rest = rest
        if program == "uv" and rest[:1] == ["pip"]:
            program, *rest = rest
        if re.fullmatch(r"pip[\d.]*", program):
            return self._pip(_Arguments(rest, _PIP_VALUES))
        if program in ("uv", "poetry", "pdm", "pixi"):
            return self._sync(_Arguments(rest, _SYNC_VALUES))
        if program in ("conda", "mamba", "micromamba"):
            return self._conda(_Arguments(rest, _CONDA_VALUES))
        if program in ("apt", "apt-get", "dnf", "microdnf", "yum"):
            return self._system(_Arguments(rest, ("-o", "-t")))
        if program == "git" and rest[:1] == ["clone"]:
            return self._clone(_Arguments(rest[1:], _CLONE_VALUES))
        return self._shell(program, rest, words)

    def _shell(self, program: str, rest: Sequence[str], words: Sequence[str]) -> bool:
        scripts = [word for word in words[:3] if word.endswith(".sh")]
        if scripts and program in ("sh", "bash", "source", ".", posixpath.basename(scripts[0])):
            return self._script(scripts[0])
        if program in ("cd", "pushd") and rest:
            self.layout.enter(rest[0])
        return program in ("cd", "pushd", "popd", "true", "venv", "virtualenv", "ensurepip")

    def _script(self, path: str) -> bool:
        """Read what one of the repository's own scripts installs in any case."""
        found = self.layout.find(path)
        if not found or self.is_in_script or not re.search("install|setup|env", found):
            return False
        inner = replace(self, layout=self.layout.copy(), is_in_script=True)
        understood = []
        for command in split_commands(self.layout.repository.text(found)):
            is_read = not command.is_conditional and inner.read(command.words)
            understood.append(is_read or command.words[0] in ("set", "echo"))
        return all(understood)

    def _pip(self, arguments: _Arguments) -> bool:
        action, *names = arguments.plain or [""]
        if action == "config":
            addresses = [each for each in names if "://" in each]
            self.has_private_index |= not all(map(is_public_index, addresses))
        if action not in ("install", "wheel"):
            return action in ("", "cache", "config", "list", "freeze", "check")
        indexes = arguments.of(*_INDEX_OPTIONS)
        builds = [each.rpartition("+")[2] for each in names if re.search(r"\d\+\w", each)]
        if any(is_for_other_hardware(each) or "nightly" in each for each in (*indexes, *builds)):
            return False
        for text in (*indexes, *names):
            if label := CUDA_LABEL.search(text):
                self.installs.prefer(cuda=f"{label[1]}.{label[2]}")
        is_bare = bool(arguments.of("--no-deps"))
        understood = [self._file(path, is_bare) for path in arguments.of("-r", "--requirement")]
        is_private = self.has_private_index or not all(map(is_public_index, indexes))
        for name in names:
            understood.append(self._package(name, is_bare=is_bare, is_private=is_private))
        return all(understood) and not is_private and not arguments.of("-c", "--constraint")

    def _file(self, path: str, is_bare: bool = False) -> bool:
        found = self.layout.find(path)
        if not found or not self.layout.repository.has(found):
            return False
        if is_bare and found != "requirements.txt":
            return False
        self.installs.files.append(found)
        return True

    def _package(self, text: str, *, is_bare: bool = False, is_private: bool = False) -> bool:
        repository = self.layout.repository
        place, _, extras = text.removesuffix("]").partition("[")
        is_address = "://" in text
        if "$" in text or without_login(text) != text:
            return False
        if is_address and self._is_own(repository_name(text)):
            return self._project("")
        if not is_address and (place.startswith(".") or "/" in place):
            found = self.layout.find(place)
            if found == ".":
                return self._project(extras)
            if not found or "[" in text:
                return False
            text = f"./{found}"
        try:
            wanted = parse_package(text, repository.folder)
        except ValueError:
            return False
        if isinstance(wanted, str):
            return self._requirement(wanted, is_bare, is_private)
        if framework_of(wanted.name):  # the axes choose its build
            return True
        self.installs.packages.append(text)
        return True

    def _requirement(self, line: str, is_doubtful: bool, is_private: bool = False) -> bool:
        requirement = values.parse_requirement(reconcile.LOCAL.sub("", line))
        name = requirement.name
        if name == self.layout.repository.package_name:
            return self._project(",".join(sorted(requirement.extras)))
        if framework := framework_of(name):
            if requirement.specifier:
                self.installs.prefer(release=f"{framework.project}{requirement.specifier}")
            self.installs.doubtful.append(name)
            return True
        if library_of(name) or name == "jaxlib":  # the axes choose these
            return True
        holds_setuptools_back = name == "setuptools" and re.search("<|==", line)
        if _INSTALLERS.fullmatch(name) and not holds_setuptools_back:
            return True
        if is_private:
            return False
        if is_doubtful:
            self.installs.doubtful.append(str(requirement))
        else:
            self.installs.packages.append(str(requirement))
        return not is_doubtful

    def _project(self, extras: str) -> bool:
        self.installs.installs_project = True
        self.installs.extras += _extras_in(extras)
        return True

    def _sync(self, arguments: _Arguments) -> bool:
        for text in (*arguments.of("--python", "-p"), *arguments.plain[1:]):
            self.installs.prefer(python=next(iter(re.findall(r"3\.\d+", text)), ""))
        action = next(iter(arguments.plain), "")
        if action not in ("sync", "install"):
            return action in ("venv", "python", "config", "cache", "lock", "self", "env", "")
        if self.layout.find(".") != ".":
            return False
        extras = arguments.of("--extra", "--extras", "-E")
        if arguments.of("--all-extras"):
            self.installs.extras.append(ALL_EXTRAS)
        for groups in arguments.of("--group", "--with"):
            self.installs.groups += groups.split(",")
        self.installs.syncs = True
        self.installs.extras += _extras_in(",".join(extras))
        return not any("$" in each for each in extras)

    def _conda(self, arguments: _Arguments) -> bool:
        action, *specs = arguments.plain or [""]
        understood = [self._file(path) for path in arguments.of("-f", "--file") if "." in path]
        if action not in ("install", "create"):
            return all(understood) and action not in ("remove", "uninstall")
        if "cpuonly" in specs:
            return False
        for text in specs:
            try:
                spec = parse_spec(text)
                listing = listing_of(spec)
            except ValueError:
                understood.append(text.startswith(("cuda", "python=")))
                continue
            self.installs.prefer(cuda=next(iter(listing.cuda), ""))
            if spec.name == "python":
                self.installs.prefer(
                    python=next(iter(re.findall(r"==(3\.\d+)", spec.specifier)), "")
                )
            elif spec.name == "ffmpeg":  # PyPI's package of that name is not the program
                self.installs.system.append(spec.name)
            elif not is_for_the_axes(spec.name):
                is_taken = self._requirement(spec.requirement, is_doubtful=True)
                understood.append(is_taken or package_name(spec.requirement).startswith("torch"))
        return all(understood)

    def _system(self, arguments: _Arguments) -> bool:
        action, *names = arguments.plain or [""]
        if action != "install":
            return action != "build-dep"
        is_understood = True
        for name in names:
            if python := re.match(r"python(3\.\d+)", name):
                self.installs.prefer(python=python[1])
            elif "$" in name or "/" in name:
                is_understood &= name.startswith(("cuda", "libcu", "libnccl", "python"))
            else:
                self.installs.system.append(name)
        return is_understood

    def _clone(self, arguments: _Arguments) -> bool:
        if not arguments.plain:
            return False
        name = repository_name(arguments.plain[0])
        is_own = self._is_own(name)
        self.layout.put(next(iter(arguments.plain[1:]), name), "." if is_own else None)
        return is_own

    def _is_own(self, name: str) -> bool:
        return name == self.own_name or self.layout.repository.is_called(name)
