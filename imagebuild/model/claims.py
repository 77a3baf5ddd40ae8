"""Writes and reads an image's labels. Those of a pulled image are untrusted, and are checked."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Final, TypeVar, get_args

from imagebuild.model.errors import InputError
from imagebuild.model.needs import UNLIMITED, DeviceNeed, Ipc, RuntimeNeeds
from imagebuild.model.service import PORT, HealthCheck, Service
from imagebuild.model.sizes import flag_size, parse_size
from imagebuild.model.stack import ForwardDriver, GpuCode, Stack

FORMAT: Final = 1
PREFIX: Final = "imagebuild."
FORMAT_LABEL: Final = f"{PREFIX}format"
ID_LABEL: Final = f"{PREFIX}id"
RECIPE_LABEL: Final = f"{PREFIX}recipe"
# Set by `build`, not by the Dockerfile: they depend on the host.
BASE_ORIGIN_LABEL: Final = f"{PREFIX}base.origin"  # PULLED, UNCHECKED or BOOTSTRAPPED
PROJECT_LABEL: Final = f"{PREFIX}project"  # tells whose image it is
MADE_LABEL: Final = f"{PREFIX}made"  # on all that imagebuild makes, so that `clean` can find it
PULLED: Final = "pulled"
UNCHECKED: Final = "unchecked"  # a local image with the name of a pin that could not be pulled
BOOTSTRAPPED: Final = "bootstrapped"
STAND_IN_BASES: Final = (UNCHECKED, BOOTSTRAPPED)  # they serve until the real one can be had

_WORDS = re.compile(r"[A-Za-z0-9_.=+ -]*")
_HEALTH_NUMBERS = ("interval", "timeout", "start_period", "retries")
_Choice = TypeVar("_Choice")


@dataclass(frozen=True)
class Claims:
    """What an image's labels say that it holds and needs. Verification checks them."""

    id: str
    stack: Stack
    needs: RuntimeNeeds = RuntimeNeeds()
    recipe: str = ""  # the recipe's hash
    inputs: Mapping[str, str] = field(default_factory=dict)  # a short hash for each part of it
    libraries: Mapping[str, str] = field(default_factory=dict)  # NVIDIA's wheels, name to version
    overrides: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()  # causes that the matrix overruled
    target_gpus: tuple[str, ...] = ()
    addons: tuple[str, ...] = ()
    compiled: Mapping[str, list[str]] = field(default_factory=dict)  # source packages, to `imports`
    tests: tuple[str, ...] = ()
    addon_checks: Mapping[str, str] = field(default_factory=dict)  # of user-defined add-ons only
    packages: tuple[str, ...] = ()  # those that the matrix names, which must import
    modules: tuple[str, ...] = ()  # likewise
    excused: tuple[str, ...] = ()  # packages that are not tested
    left_out: tuple[str, ...] = ()  # packages that are required, and missing on purpose
    service: Service = Service()  # for launchers, which may not have the image's own settings
    listed: tuple[str, ...] = ()  # those of `packages` that only a project's files name
    code_folder: str = ""  # where the project's code is, if the image has any
    code_packages: tuple[str, ...] = ()  # the packages that were built from that code
    skipped_checks: tuple[str, ...] = ()  # names or globs


def to_labels(claims: Claims) -> dict[str, str]:
    """Return the labels that state the claims, leaving out the empty ones."""
    stack = claims.stack
    needs = claims.needs
    values = {
        "format": str(FORMAT),
        "id": claims.id,
        "framework": stack.framework,
        "framework.version": stack.version,
        "framework.cuda": stack.variant,
        "cuda": stack.cuda,
        "cudnn": stack.cudnn,
        "nccl": stack.nccl,
        "python": stack.python,
        "linked-in": " ".join(stack.linked_in),
        "gpu.architectures": str(stack.gpu_code),
        "gpu.lowest-driver": stack.lowest_driver,
        "gpu.forward-driver": str(stack.forward_driver or ""),
        "gpu.targets": _json(claims.target_gpus),
        "runtime.shm-size": flag_size(needs.shm_size),
        "runtime.memlock": "unlimited" if needs.memlock == UNLIMITED else flag_size(needs.memlock),
        "runtime.stack": flag_size(needs.stack),
        "runtime.ipc": needs.ipc,
        "runtime.gpus": needs.gpus,
        "runtime.infiniband": needs.infiniband,
        "libraries": _pairs(claims.libraries),
        "overrides": " ".join(claims.overrides),
        "allowed": " ".join(claims.allowed),
        "addons": " ".join(claims.addons),
        "addons.checks": _json(claims.addon_checks),
        "compiled": _json(claims.compiled),
        "tests": _json(claims.tests),
        "packages": " ".join(claims.packages),
        "packages.modules": " ".join(claims.modules),
        "packages.excused": " ".join(claims.excused),
        "packages.left-out": " ".join(claims.left_out),
        "packages.listed": " ".join(claims.listed),
        "code.folder": claims.code_folder,
        "code.packages": " ".join(claims.code_packages),
        "checks.skipped": _json(claims.skipped_checks),
        "service": _json({key: value for key, value in asdict(claims.service).items() if value}),
        "recipe": claims.recipe,
        "recipe.inputs": _pairs(claims.inputs),
    }
    return {PREFIX + key: value for key, value in values.items() if value}


def from_labels(labels: Mapping[str, str]) -> Claims | None:
    """Return the claims in an image's labels, or None for a third-party image."""
    if FORMAT_LABEL not in labels:
        return None
    if labels[FORMAT_LABEL] != str(FORMAT):
        raise InputError(
            f"This image's labels have format {labels[FORMAT_LABEL]!r}, not {FORMAT}.",
            "Upgrade imagebuild.",
        )
    try:
        return _Reader(labels).claims()
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"This image's labels are damaged: {error}.", "Build or pull the image again."
        ) from error


def readable_claims(labels: Mapping[str, str]) -> Claims | None:
    """Return what `from_labels` does, but None for damaged labels too."""
    try:
        return from_labels(labels)
    except InputError:
        return None


def _json(value: tuple[str, ...] | Mapping[str, object]) -> str:
    if not value:
        return ""
    return json.dumps(value, ensure_ascii=False)


def _pairs(values: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


@dataclass(frozen=True)
class _Reader:
    """Reads typed values from labels, and raises ValueError for a damaged one."""

    labels: Mapping[str, str]

    def claims(self) -> Claims:
        return Claims(
            id=self.word("id"),
            stack=self.stack(),
            needs=self.needs(),
            recipe=self.word("recipe"),
            inputs=self.pairs("recipe.inputs"),
            libraries=self.pairs("libraries"),
            overrides=self.words("overrides"),
            allowed=self.words("allowed"),
            target_gpus=_texts(self.json("gpu.targets", "[]")),
            addons=self.words("addons"),
            compiled={name: list(_texts(each)) for name, each in self.mapping("compiled").items()},
            tests=_texts(self.json("tests", "[]")),
            addon_checks=self.addon_checks(),
            packages=self.words("packages"),
            modules=self.words("packages.modules"),
            excused=self.words("packages.excused"),
            left_out=self.words("packages.left-out"),
            service=self.service(),
            listed=self.words("packages.listed"),
            code_folder=self.labels.get(f"{PREFIX}code.folder", ""),
            code_packages=self.words("code.packages"),
            skipped_checks=_texts(self.json("checks.skipped", "[]")),
        )

    def service(self) -> Service:
        given: dict[str, Any] = self.mapping("service")
        user, folder = _texts([given.get("user", ""), given.get("working_dir", "")])
        ports = _texts(given.get("ports", []))
        check = given.get("healthcheck", {})
        if not isinstance(check, dict) or not all(re.fullmatch(PORT, port) for port in ports):
            raise ValueError(f"{PREFIX}service holds a wrong port or health check")
        times = {key: int(str(check[key])) for key in _HEALTH_NUMBERS if key in check}
        health = HealthCheck(_texts(check.get("test")), **times) if check else None
        command, entrypoint = (_texts(given.get(key, [])) for key in ("command", "entrypoint"))
        return Service(command, user, folder, ports, health, entrypoint=entrypoint)

    def stack(self) -> Stack:
        return Stack(
            framework=self.word("framework"),
            version=self.word("framework.version"),
            variant=self.word("framework.cuda"),
            cuda=self.word("cuda"),
            cudnn=self.word("cudnn"),
            nccl=self.word("nccl") or None,
            python=self.word("python"),
            linked_in=self.words("linked-in"),
            gpu_code=GpuCode.parse(" ".join(self.words("gpu.architectures"))),
            lowest_driver=self.word("gpu.lowest-driver"),
            forward_driver=ForwardDriver.parse(" ".join(self.words("gpu.forward-driver"))),
        )

    def needs(self) -> RuntimeNeeds:
        default = RuntimeNeeds()
        unlimited = self.word("runtime.memlock") == "unlimited"
        return RuntimeNeeds(
            shm_size=self.size("runtime.shm-size", default.shm_size),
            memlock=UNLIMITED if unlimited else self.size("runtime.memlock", default.memlock),
            stack=self.size("runtime.stack", default.stack),
            ipc=self.choice("runtime.ipc", get_args(Ipc)),
            gpus=self.choice("runtime.gpus", get_args(DeviceNeed)),
            infiniband=self.choice("runtime.infiniband", get_args(DeviceNeed)),
        )

    def addon_checks(self) -> dict[str, str]:
        checks = self.mapping("addons.checks")
        return dict(zip(checks, _texts(list(checks.values())), strict=True))

    def mapping(self, key: str) -> dict[str, object]:
        value = self.json(key, "{}")
        if not isinstance(value, dict):
            raise ValueError(f"{PREFIX}{key} is not a mapping")
        return value

    def words(self, key: str) -> tuple[str, ...]:
        text = self.labels.get(PREFIX + key, "")
        if not _WORDS.fullmatch(text):
            raise ValueError(f"{PREFIX}{key} holds {text[:80]!r}")
        return tuple(text.split())

    def word(self, key: str) -> str:
        words = self.words(key)
        if len(words) > 1:
            raise ValueError(f"{PREFIX}{key} holds several words")
        return "".join(words)

    def pairs(self, key: str) -> dict[str, str]:
        pairs = {}
        for word in self.words(key):
            name, _, value = word.partition("=")
            pairs[name] = value
        return pairs

    def size(self, key: str, default: int) -> int:
        text = self.word(key)
        if text:
            return parse_size(text)
        return default

    def choice(self, key: str, choices: tuple[_Choice, ...]) -> _Choice:
        """Return the choice that the label names, or the first if the label is absent."""
        text = self.word(key)
        for choice in choices:
            if text in ("", choice):
                return choice
        raise ValueError(f"{PREFIX}{key} holds {text[:80]!r}")

    def json(self, key: str, default: str) -> object:
        return json.loads(self.labels.get(PREFIX + key, default))


def _texts(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError(f"{str(value)[:80]!r} is not a list of texts")
    return tuple(value)
