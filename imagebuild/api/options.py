"""Reads the options that several calls share."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from imagebuild.model.cell import Targets
from imagebuild.model.errors import InputError

_Value = TypeVar("_Value")


def parse_targets(gpus: Sequence[str], driver: str | None) -> Targets:
    """Return the hardware that the options `gpus` and `driver` name."""
    from imagebuild.compat.spellings import parse_driver

    return Targets(
        split_gpus(gpus), parse_option("driver", parse_driver, driver) if driver else None
    )


def split_gpus(gpus: Sequence[str]) -> tuple[str, ...]:
    """Return the names of GPUs one by one, where a text may hold several with commas."""
    texts = [gpus] if isinstance(gpus, str) else gpus
    names = []
    for text in texts:
        for name in text.split(","):
            if name.strip():
                names.append(name)
    return tuple(names)


def parse_option(option: str, parse: Callable[[str], _Value], text: str) -> _Value:
    """Return an option's value. Raises InputError, which names the option."""
    try:
        return parse(text)
    except ValueError as error:
        raise InputError(f"--{option}: {error}.".replace("?.", "?")) from error
