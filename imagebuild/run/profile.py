"""Reads a host profile: what `doctor --json` wrote, for `--host` on another machine."""

import json
import re
from collections import Counter
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError, with_config
from pydantic_core import ErrorDetails

from imagebuild.model.errors import InputError
from imagebuild.model.needs import UNLIMITED
from imagebuild.run.host import PROFILE_FORMAT, Host, HostEngine, HostGpu
from imagebuild.util.files import check_decoded, read_text

_CONCLUSIONS = ("findings", "images")  # what `doctor` adds; the reader draws its own
_Size = Annotated[int, Field(ge=0, lt=2**63)]
_Limit = Annotated[int, Field(ge=UNLIMITED, lt=2**63)]


def read_profile(path: Path) -> Host:
    """Return the host that a profile describes. Raise InputError if the file is not one."""
    text = read_text(path)
    check_decoded(text, path)
    try:
        return parse_profile(text)
    except ValueError as error:
        raise InputError(
            f"{path} is not a host profile: {error}.",
            "On that host, write one with: imagebuild doctor --json > host.json",
        ) from error


def _parse_document(text: str) -> dict[str, Any]:
    try:
        # A driver of 550.90 is not 550.9.
        document = json.loads(text, parse_float=str, object_pairs_hook=_refuse_repeated_keys)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not JSON ({error.msg.lower()})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict) or "format" not in document:
        raise ValueError("it has no `format`")
    found = document.pop("format")
    if found not in (PROFILE_FORMAT, str(PROFILE_FORMAT), f"{PROFILE_FORMAT}.0"):
        raise ValueError(
            f"its format is {str(found)[:20]}, and this imagebuild reads {PROFILE_FORMAT}"
        )
    return {key: value for key, value in document.items() if key not in _CONCLUSIONS}


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key[:40]!r} is given twice")
    return dict(pairs)


def _matching(pattern: str, expected: str) -> AfterValidator:
    """Return a check against a pattern. Its message gives an example and not the pattern."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text[:40]!r} is not {expected}")
        return text

    return AfterValidator(check)


_Capability = Annotated[str, _matching(r"[0-9]{1,2}\.[0-9]", "a number such as 9.0")]
_Device = Annotated[str, _matching(r"/dev/infiniband/\w+", "an InfiniBand device")]
_Driver = Annotated[
    str,
    Field(coerce_numbers_to_str=True),
    _matching(r"[0-9]{3,4}(\.[0-9]{1,4}){0,2}", "a version such as 535.104.05"),
]


@dataclass(frozen=True)
class _Gpu(HostGpu):
    capability: _Capability | None = None


@dataclass(frozen=True)
class _Engine(HostEngine):
    nofile: _Size | None = None
    memlock: _Limit | None = None


# A misspelt `driver` would otherwise switch the driver's check off. The nested classes inherit it.
@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class _Host(Host):
    gpus: tuple[Annotated[_Gpu, AfterValidator(lambda gpu: HostGpu(**vars(gpu)))], ...]
    driver: _Driver | None = None
    memory: _Size | None = None
    shm_size: _Size | None = None
    memlock: _Limit | None = None
    infiniband: tuple[_Device, ...] = ()  # each becomes a --device
    disk_free: _Size | None = None
    engine: Annotated[_Engine, AfterValidator(lambda own: HostEngine(**vars(own)))] | None = None


def parse_profile(text: str) -> Host:
    """Return the host that JSON describes. Raise ValueError with each key that is wrong."""
    document = _parse_document(text)
    try:
        return Host(**vars(TypeAdapter(_Host).validate_python(document)))
    except ValidationError as error:
        raise ValueError("; ".join(map(_message, error.errors()[:5]))) from None


def _message(error: ErrorDetails) -> str:
    path = [str(step)[:40] for step in error["loc"]]
    if error["type"] == "unexpected_keyword_argument":
        owner: type[Host | HostGpu | HostEngine]
        if len(path) == 1:
            owner = Host
        elif path[0] == "gpus":
            owner = HostGpu
        else:
            owner = HostEngine
        close = get_close_matches(path[-1].lower(), [field.name for field in fields(owner)], n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        return f"it has an unknown key {path[-1]!r}{hint}"
    cause = error["ctx"]["error"] if error["type"] == "value_error" else error["msg"].lower()
    return f"{'.'.join(path)}: {cause}"
