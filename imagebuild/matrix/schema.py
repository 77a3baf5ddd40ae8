"""The schema of the matrix file."""

import re
from collections.abc import Callable, Collection
from contextvars import ContextVar
from functools import lru_cache
from typing import Annotated, Any, Final, Self, get_args

import semver
from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticCustomError

from imagebuild.addons import ADDONS
from imagebuild.addons.schema import (
    AddonDefinition,
    Packages,
    Switch,
    User,
    UserContent,
    Verification,
    local_path,
)
from imagebuild.compat import spellings
from imagebuild.compat.gpus import find_gpu
from imagebuild.compat.spellings import parse_driver, parse_framework, split_variant
from imagebuild.launchers import RUNTIMES
from imagebuild.matrix.service_schema import (
    CommandLine,
    Entrypoint,
    HealthEntry,
    ImageFolder,
    Labels,
    Ports,
    ProjectEntry,
    Run,
)
from imagebuild.matrix.tags import parse_tag
from imagebuild.model.cell import AUTO
from imagebuild.model.defaults import DEFAULT_REPOSITORY, Compression
from imagebuild.model.errors import InputError
from imagebuild.model.finding import Cause
from imagebuild.model.needs import UNLIMITED, DeviceNeed, Ipc
from imagebuild.model.scan import Rating, Scanner
from imagebuild.model.sizes import KIB, MIB, human_size, parse_size
from imagebuild.model.stack import Platform
from imagebuild.model.versions import starts_with
from imagebuild.oci.reference import Reference
from imagebuild.util.forms import (
    FormatVersion,
    Many,
    Section,
    normalize_key,
    one_of,
    optional,
    read_with,
    read_words,
)

SELECTOR_LIMIT: Final = 1000  # of `exclude` entries, and of `overrides`
_CAUSES = tuple(cause.value for cause in Cause)
_NAME = re.compile(r"[a-z0-9]+([._-]+[a-z0-9]+)*")
_LONGEST_RELEASE = 31
_NO_LIMIT = ("unlimited", "-1", "-1:-1", "infinity", "inf")
_SWITCHES = {"true": "required", "yes": "required", "false": "none", "no": "none", "off": "none"}
# The names under `define_addons`, set only while a file is being validated. Pydantic gives a nested
# section no view of its parent, and a wrong name must be reported with the file's other faults.
_DEFINED_ADDONS: ContextVar[tuple[str, ...]] = ContextVar("defined_addons", default=())
_NAMES_BASE: ContextVar[bool] = ContextVar("names_base", default=False)  # likewise
NEEDED_AXES: Final = ("framework", "cuda", "python")
_read_need = one_of(get_args(DeviceNeed), "a choice here")


def _parse_framework_release(text: str) -> tuple[str, str, str | None]:
    """Return the name, the version, and the CUDA of a wheel's tag such as `+cu128`."""
    plain, cuda = split_variant(text)
    name, version = parse_framework(plain)
    if version is None:
        raise ValueError(
            f"{text!r} needs a version, as in {name}==1.2.3; "
            f"`imagebuild check --framework {name}` suggests one"
        )
    return name, version, cuda


def _parse_gpu(text: str) -> str:
    try:
        return find_gpu(text).name
    except InputError as error:
        raise ValueError(f"{error.message} {error.remedy}".strip()) from None


def _parse_image_name(text: str) -> str:
    if not _NAME.fullmatch(text.lower()):
        raise ValueError(f"{text!r} cannot be part of a tag; use letters and digits, with . _ or -")
    return text.lower()


def _parse_new_addon_name(text: str) -> str:
    name = _parse_image_name(text)
    if name in ADDONS:
        raise ValueError(f"{text!r} is a built-in add-on; choose another name")
    if [normalize_key(each) for each in _DEFINED_ADDONS.get()].count(normalize_key(name)) > 1:
        raise ValueError(f"{text!r} is defined twice; keep one")
    return name


def _parse_addon(text: str) -> str:
    return _addon_reader(_DEFINED_ADDONS.get())(text)


@lru_cache(maxsize=1)
def _addon_reader(defined: tuple[str, ...]) -> Callable[[str], str]:
    return one_of((*ADDONS, *defined), "an add-on")


def _parse_framework_name(text: str) -> str:
    name, version = parse_framework(text)
    if version:
        raise ValueError(f"an add-on is for every release of a framework; write only {name}")
    return name


def _parse_repository(text: str) -> str:
    """Return the name in lower case, which registries require and GitHub's owners do not use."""
    name = text.lower().rstrip("/")
    if "://" in name or "@" in name:
        raise ValueError("write only the name, as in ghcr.io/acme/ml: no scheme, login or digest")
    if Reference.parse(name).tag:
        raise ValueError(f"{text!r} has a tag; leave it out, since each image gets its own")
    return name


def _parse_base(text: str) -> str:
    reference = re.sub(r"\{\s*cuda\s*\}", "{cuda}", text, flags=re.IGNORECASE)
    name, tag = re.split(r"(?=:[^/]*$|$)", reference, maxsplit=1)
    reference = name.lower() + tag  # only the tag's letter case means anything
    filled = reference.replace("{cuda}", "12.8.1")
    if "{" in filled:
        raise ValueError(f"{text!r} has an unknown placeholder; the only one is {{cuda}}")
    Reference.parse(filled)
    return reference


def _parse_release(text: str) -> str:
    try:
        version = semver.Version.parse(text.lstrip("vV"), optional_minor_and_patch=True)
    except ValueError:
        raise ValueError(f"{text!r} is not a semantic version, such as 1.4.0") from None
    if version.build or len(str(version)) > _LONGEST_RELEASE or not text.isascii():
        raise ValueError(f"{text!r} must fit in a tag: no +, {_LONGEST_RELEASE} characters at most")
    return str(version)


def _size(least: int, if_unlimited: str) -> Callable[[str], int]:
    def read(text: str) -> int:
        if text.lower() in _NO_LIMIT:
            raise ValueError(if_unlimited)
        size = parse_size(text)
        if size < least:  # most often a number that was meant as KiB or GiB
            raise ValueError(
                f"{text!r} is only {human_size(size)}, and the least is {human_size(least)}; "
                "give a unit, as in 64m or 8g"
            )
        return size

    return read


def _memlock(text: str) -> int:
    if text.lower() in _NO_LIMIT:
        return UNLIMITED
    return _size(64 * KIB, "")(text)


def _choices(choices: Collection[str]) -> WithJsonSchema:
    one = {"enum": list(choices)}
    return WithJsonSchema({"anyOf": [{"type": "array", "items": one}, one]})


Need = Annotated[
    DeviceNeed,
    read_with(lambda text: _read_need(_SWITCHES.get(text.lower(), text))),
    WithJsonSchema({"enum": [*get_args(DeviceNeed), True, False]}),
]
IpcChoice = Annotated[
    Ipc, read_with(one_of(get_args(Ipc), "an IPC mode")), WithJsonSchema({"enum": [*get_args(Ipc)]})
]
CompressionChoice = Annotated[
    Compression,
    read_with(one_of(get_args(Compression), "a compression")),
    WithJsonSchema({"enum": [*get_args(Compression)]}),
]
ScannerChoice = Annotated[
    Scanner,
    read_with(one_of(get_args(Scanner), "a scanner")),
    WithJsonSchema({"enum": [*get_args(Scanner)]}),
]
RatingChoice = Annotated[
    Rating,
    read_with(one_of(get_args(Rating), "a severity")),
    WithJsonSchema({"enum": [*get_args(Rating)]}),
]
Cuda = Annotated[tuple[str, ...], read_words(spellings.parse_cuda)]
Cudnn = Annotated[tuple[str, ...], read_words(spellings.parse_cudnn)]
Nccl = Annotated[tuple[str, ...], read_words(spellings.parse_nccl)]
Python = Annotated[tuple[str, ...], read_words(spellings.parse_python)]
Platforms = Annotated[tuple[Platform, ...], read_words(spellings.parse_platform)]
Frameworks = Annotated[
    tuple[tuple[str, str | None], ...], read_words(spellings.parse_framework, pairs=True)
]
Releases = Annotated[tuple[tuple[str, str], ...], read_words(_parse_framework_release, pairs=True)]
Addons = Annotated[tuple[str, ...], read_words(_parse_addon)]
Causes = Annotated[tuple[str, ...], read_words(one_of(_CAUSES, "a cause")), _choices(_CAUSES)]
Runtimes = Annotated[tuple[str, ...], read_words(one_of(RUNTIMES, "a runtime")), _choices(RUNTIMES)]
_shm_size = _size(MIB, "shared memory needs a size, such as 8g; `ipc: host` uses the host's")
_stack = _size(
    MIB, "an unlimited stack leaves each thread only 2 MiB, which can crash NCCL; write 64m"
)


class Runtime(Section):
    """What the image needs from whatever starts it."""

    shm_size: Annotated[int, read_with(_shm_size)] | None = optional(
        "The size of /dev/shm. Default: 8g.", None
    )
    memlock: Annotated[int, read_with(_memlock)] | None = optional(
        "A size, or unlimited (the default).", None
    )
    stack: Annotated[int, read_with(_stack)] | None = optional("Default: 64m.", None)
    ipc: IpcChoice | None = optional("Default: private. host makes shm_size void.", None)
    gpus: Need | None = optional("Default: auto, which goes on without one.", None)
    infiniband: Need | None = optional("Default: auto, which goes on without it.", None)


class Hardware(Section):
    """The hardware that the image must serve."""

    gpus: Annotated[tuple[str, ...], read_words(_parse_gpu)] = optional(
        "Names such as H800, RTX 4090 or sm_90."
    )
    driver: Annotated[str, read_with(parse_driver)] | None = optional(
        "The oldest driver among the hosts, such as 535.104.05.", None
    )


def _needed_axis(description: str) -> Any:
    return Field(default=(), validate_default=True, description=description)


class Axes(Section):
    """Every combination of these values is a cell."""

    cuda: Cuda = _needed_axis("The release of the CUDA libraries, such as 12.8 or 12.8.1.")
    framework: Releases = _needed_axis("Releases such as torch==2.8.0, or none.")
    python: Python = _needed_axis("Such as 3.12. It is read as typed: 3.10 is never 3.1.")
    cudnn: Cudnn = optional("auto, or a version that replaces the framework's.", (AUTO,))
    nccl: Nccl = optional("auto, or a version that replaces the framework's.", (AUTO,))
    platform: Platforms = optional("linux/amd64 or linux/arm64.", (Platform.AMD64,))

    @field_validator("framework")
    @classmethod
    def _without_wheel_tags(
        cls, releases: tuple[tuple[str, str, str | None], ...], info: ValidationInfo
    ) -> tuple[tuple[str, str], ...]:
        """Drop tags such as `+cu128`, which may repeat what `cuda` says but not contradict it."""
        for name, version, tagged in releases:
            if tagged and not all(starts_with(cuda, tagged) for cuda in info.data.get("cuda", ())):
                raise ValueError(
                    f"{name} {version} is tagged for CUDA {tagged}, but `cuda` names another; "
                    "leave the tag out, since `cuda` chooses the build"
                )
        return tuple(dict.fromkeys(release[:2] for release in releases))

    @field_validator(*NEEDED_AXES, mode="wrap")
    @classmethod
    def _given_or_of_base(cls, given: object, validate: ValidatorFunctionWrapHandler) -> object:
        if given != ():
            return validate(given)
        if not _NAMES_BASE.get():
            raise PydanticCustomError("missing", "missing")
        return ()

    @classmethod
    def hint_for(cls, unknown_key: str) -> str:
        if unknown_key in MatrixFile.model_fields:
            return "it belongs at the top of the file, not indented"
        return super().hint_for(unknown_key)


class Selector(Section):
    """The cells that match every key. A list matches any of its values."""

    framework: Frameworks = optional("A name, or a release such as torch==2.8.0.")
    cuda: Cuda = ()
    python: Python = ()
    cudnn: Cudnn = ()
    nccl: Nccl = ()
    platform: Platforms = ()
    id: Annotated[tuple[str, ...], read_words(str.lower)] = optional("A glob.")

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("an empty selector would match every cell; name an axis or an id")
        return self


SelectorEntry = Annotated[
    Selector,
    BeforeValidator(
        lambda given: {"id": given} if isinstance(given, str) else given,
        json_schema_input_type=Selector | str,
    ),
]


class Options(UserContent):
    """What may be said of all cells, of some, or of one."""

    base: Annotated[str, read_with(_parse_base)] | None = optional(
        "Default: debian:12-slim. {cuda} stands for the cell's CUDA release. On an image that"
        " imagebuild has published, the axes may be left out.",
        None,
    )
    slim: Switch | None = optional("Leave out the compiler and the RDMA libraries.", None)
    addons: Addons = ()
    targets: Hardware = Hardware()
    runtime: Runtime = Runtime()
    allow: Causes = optional("Causes of refusal to overrule. The labels say so.")
    project: ProjectEntry | None = optional("The folder of your own code.", None)
    entrypoint: Entrypoint = optional("What the image always runs. It is given the command.")
    command: CommandLine = optional("What the image runs when it is given no command.")
    user: User = optional("Who runs it: a name, which is created, or a uid.", "")
    working_dir: ImageFolder = optional("Where it runs. Default: the project's folder.", "")
    ports: Ports = optional("The ports that it listens on.")
    healthcheck: HealthEntry | None = optional("A command that tells whether it is well.", None)
    labels: Labels = optional("Labels of your own.", {})
    tags: Annotated[tuple[str, ...], read_words(parse_tag)] = optional(
        "Tags of your own, such as latest or {release}-cuda{cuda}."
    )
    run: Run = Run()

    @classmethod
    def hint_for(cls, unknown_key: str) -> str:
        sections: dict[str, type[Section]]
        sections = {"packages": Packages, "targets": Hardware, "runtime": Runtime}
        sections["verify"] = Verification
        homes = [name for name, section in sections.items() if unknown_key in section.model_fields]
        if unknown_key in ("volumes", "mounts"):
            return "mounts belong under `run`, as `volumes`"
        if unknown_key in Axes.model_fields:
            homes = ["matrix" if "matrix" in cls.model_fields else "select"]
        if homes:
            return "it belongs under " + " or ".join(f"`{name}`" for name in homes)
        return super().hint_for(unknown_key)


class Include(Options, Axes):
    """An image named outright: it is an error if it cannot work."""

    name: Annotated[str, read_with(_parse_image_name)] | None = optional(
        "A suffix for the id.", None
    )


class Override(Options):
    """Options for the cells that a selector matches."""

    select: Many[SelectorEntry] = Field(
        description="A selector, a glob over ids, or a list of them."
    )


class UserAddon(AddonDefinition):
    """An add-on of your own. Name it under `addons`, like a built-in one."""

    frameworks: Annotated[tuple[str, ...], read_words(_parse_framework_name)] = optional(
        "The frameworks that it works with. Default: all."
    )


class Scan(Section):
    """A vulnerability scan that each image must pass before its tags move."""

    scanner: ScannerChoice = optional("Default: grype.", "grype")
    fail_on: RatingChoice = optional(
        "The least severity that fails. Default: critical.", "critical"
    )
    only_fixed: Switch = optional("Pass over what has no fix. Default: false.", False)
    exceptions: Annotated[str, local_path("file")] | None = optional(
        "A file with the id of an accepted vulnerability on each line.", None
    )


class MatrixFile(Options):
    """A matrix of GPU container images, for imagebuild."""

    version: FormatVersion = optional("The version of this file's format.", 1)
    repository: Annotated[str, read_with(_parse_repository)] = optional(
        "Where the images are tagged, such as ghcr.io/acme/ml.", DEFAULT_REPOSITORY
    )
    release: Annotated[str, read_with(_parse_release)] | None = optional(
        "The semantic version of this set of images.", None
    )
    name: Annotated[str, read_with(_parse_image_name)] | None = optional(
        "A suffix for every id, for matrices that share a repository.", None
    )
    matrix: Axes | None = None
    exclude: Many[SelectorEntry] = optional("Cells of `matrix` to leave out.")
    include: Many[Include] = optional("Further images, each named outright.")
    overrides: Many[Override] = optional("Options for some cells. Later ones win.")
    launchers: Runtimes = optional("The launchers that `render` writes.", ("docker",))
    compression: CompressionChoice = optional("Of published layers. Default: gzip.", "gzip")
    scan: Scan | None = optional("A vulnerability scan before tags move.", None)
    define_addons: dict[Annotated[str, read_with(_parse_new_addon_name)], UserAddon] = optional(
        "Add-ons of your own, by name.", {}
    )

    @model_validator(mode="wrap")
    @classmethod
    def _with_defined_addons(cls, given: object, validate: ModelWrapValidatorHandler[Self]) -> Self:
        names = []
        if isinstance(given, dict):
            for key, definitions in given.items():
                if normalize_key(key) == "define_addons" and isinstance(definitions, dict):
                    names += [name.strip().lower() for name in definitions]
        token = _DEFINED_ADDONS.set(tuple(names))
        of_base = _NAMES_BASE.set(_names_base(given))
        try:
            return validate(given)
        finally:
            _NAMES_BASE.reset(of_base)
            _DEFINED_ADDONS.reset(token)


def _names_base(given: object) -> bool:
    """Return True if a file has the key `base`, at its top or in an `include` entry."""
    if isinstance(given, list):
        return any(map(_names_base, given))
    if not isinstance(given, dict):
        return False
    entries = {normalize_key(key): value for key, value in given.items()}
    return bool(entries.get("base")) or _names_base(entries.get("include"))


class _EditorSchema(GenerateJsonSchema):
    """Leaves out defaults, which are parsed values, and lets any key be empty."""

    def default_schema(self, schema: Any) -> dict[str, Any]:
        inner = self.generate_inner(schema["schema"])
        return self.get_union_of_schemas([inner, {"type": "null"}])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    """Return the JSON Schema of the matrix file, for editors."""
    schema = MatrixFile.model_json_schema(schema_generator=_EditorSchema)
    # In a file that defines no add-on, an editor can complete and check the names.
    builtin = {"addons": {"anyOf": [_choices(ADDONS).json_schema, {"type": "null"}]}}
    entries = {"properties": builtin, "items": {"properties": builtin}}
    schema["if"] = {"required": ["define_addons"]}
    schema["else"] = {"properties": {**builtin, "include": entries, "overrides": entries}}
    # Only a base can stand in for the axes.
    needed = {"required": list(NEEDED_AXES)}
    entry = {"anyOf": [needed, {"required": ["base"]}]}
    axes = {"properties": {"matrix": needed, "include": {**entry, "items": entry}}}
    schema["allOf"] = [{"if": {"required": ["base"]}, "else": axes}]
    return {"$schema": _EditorSchema.schema_dialect, **schema, "title": "imagebuild matrix"}
