"""A host as a file: `doctor --json` writes it, and `--host` reads it on another machine."""

import json
import re
from collections import Counter
from dataclasses import asdict, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Final

from imagebuild.model.errors import InputError
from imagebuild.model.needs import UNLIMITED
from imagebuild.run.host import Host, HostEngine, HostGpu
from imagebuild.site.files import read_text

FORMAT: Final = 1

_CONCLUSIONS = ("findings", "images")  # what `doctor` adds; the reader draws its own


def as_profile(host: Host) -> dict[str, Any]:
    return {"format": FORMAT, **asdict(host)}


def read_profile(path: Path) -> Host:
    try:
        return parse_profile(read_text(path))
    except ValueError as error:
        raise InputError(
            f"{path} is not a host profile: {error}.",
            "On that host, write one with: imagebuild doctor --json > host.json",
        ) from error


def parse_profile(text: str) -> Host:
    """Raises ValueError."""
    from pydantic import TypeAdapter, ValidationError

    document = _document(text)
    try:
        host = TypeAdapter(Host).validate_python(document)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg'].lower()}" for e in error.errors()[:5])
        raise ValueError("; ".join(faults)) from None
    _refuse_unknown_keys(document, Host)
    _refuse_unknown_keys(document.get("engine") or {}, HostEngine)
    for gpu in document["gpus"]:
        _refuse_unknown_keys(gpu, HostGpu)
    _check_values(host)
    return host


def _document(text: str) -> dict[str, Any]:
    try:
        # A driver of 550.90 is not 550.9.
        document = json.loads(text, parse_float=str, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not JSON ({error.msg.lower()})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict) or "format" not in document:
        raise ValueError("it has no `format`")
    if (found := document.pop("format")) not in (FORMAT, str(FORMAT), f"{FORMAT}.0"):
        raise ValueError(f"its format is {str(found)[:20]}, and this imagebuild reads {FORMAT}")
    if isinstance(document.get("driver"), int):
        document["driver"] = str(document["driver"])
    return {key: value for key, value in document.items() if key not in _CONCLUSIONS}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key[:40]!r} is given twice")
    return dict(pairs)


def _refuse_unknown_keys(given: dict[str, Any], shape: type) -> None:
    """A misspelt `driver` would otherwise switch the driver's check off."""
    known = [field.name for field in fields(shape)]
    for key in given:
        if key not in known:
            close = get_close_matches(key[:40].lower(), known, n=1)
            hint = f" (did you mean {close[0]!r}?)" if close else ""
            raise ValueError(f"it has an unknown key {key[:40]!r}{hint}")


def _check_values(host: Host) -> None:
    if host.driver is not None and not re.fullmatch(r"[0-9]{3,4}(\.[0-9]{1,4}){0,2}", host.driver):
        raise ValueError(f"driver: {host.driver[:40]!r} is not a version such as 535.104.05")
    for gpu in host.gpus:
        if gpu.capability is not None and not re.fullmatch(r"[0-9]{1,2}\.[0-9]", gpu.capability):
            raise ValueError(f"capability: {gpu.capability[:40]!r} is not a number such as 9.0")
    for device in host.infiniband:  # each becomes a --device
        if not re.fullmatch(r"/dev/infiniband/\w+", device):
            raise ValueError(f"infiniband: {device[:40]!r} is not an InfiniBand device")
    limits = (host.memlock, host.engine and host.engine.memlock)
    sizes = (host.memory, host.shm_size, host.disk_free, *(n for n in limits if n != UNLIMITED))
    if any(size and not 0 < size < 2**63 for size in sizes):
        raise ValueError("a size must be a count of bytes")
