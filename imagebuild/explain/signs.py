"""The messages that point to each cause, read from the files in `data/`."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

from imagebuild.explain.pattern import Pattern
from imagebuild.model.finding import Cause

_FRAGMENT = re.compile(r"(?<!\?P)<([a-z_]+)>")


class Strength(IntEnum):
    """How surely a message points to its cause."""

    NOTICE = 1  # programs often carry on after it
    POSSIBLE = 2  # a symptom that other causes share
    LIKELY = 3
    CERTAIN = 4  # the message names the cause


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """A cause with its explanation and remedy, and the conditions under which it applies."""

    cause: Cause
    summary: str
    remedy: str
    unless: Pattern | None  # on the same line, this means that the message is about something else
    needs: tuple[Pattern, ...]  # one of these must be somewhere in the log
    refuted_by: tuple[Pattern, ...]  # and none of these
    library: Pattern | None  # it applies if one of these libraries is missing


@dataclass(frozen=True, eq=False)
class Sign:
    """A log message that points to a diagnosis."""

    pattern: Pattern
    strength: Strength
    diagnosis: Diagnosis | None  # None if it depends on the library that the pattern captures


@dataclass(frozen=True)
class SignTable:
    """Every sign and diagnosis, and the patterns that weaken or excuse a match."""

    diagnoses: tuple[Diagnosis, ...]
    signs: tuple[Sign, ...]
    harmless_line: Pattern
    excusing_line: Pattern
    notice_line: Pattern
    warning_line: Pattern
    optional_library: Pattern
    other_failures: tuple[Pattern, ...]  # they show that the program outlived a mere notice

    @cached_property
    def circumstances(self) -> frozenset[Pattern]:
        """The patterns that are searched for only to support or refute a diagnosis."""
        own = (
            each for diagnosis in self.diagnoses for each in diagnosis.needs + diagnosis.refuted_by
        )
        return frozenset((*own, *self.other_failures))

    def diagnosis_for(self, library: bytes) -> Diagnosis | None:
        """Return the diagnosis for a missing library, or None if it is optional or unknown."""
        if self.optional_library.regex.match(library):
            return None
        fitting = (
            each for each in self.diagnoses if each.library and each.library.regex.match(library)
        )
        return next(fitting, None)


@cache
def load_signs() -> SignTable:
    """Return the table of signs, read once from the data files."""
    common = _read_data("common")
    fragments: dict[str, str] = common["fragments"]

    def pattern(text: str) -> Pattern:
        while _FRAGMENT.search(text):
            text = _FRAGMENT.sub(lambda name: fragments[name[1]], text)
        return Pattern(text)

    def any_of(texts: list[str] | None) -> Pattern | None:
        return pattern("|".join(texts)) if texts else None

    def signs_in(table: Mapping[str, Any], diagnosis: Diagnosis | None) -> Iterator[Sign]:
        for strength in Strength:
            for text in table.get(strength.name.lower(), ()):
                yield Sign(pattern(text), strength, diagnosis)

    diagnoses, signs = [], list(signs_in(common["missing_library"], None))
    for table in (table for name in common["files"] for table in _read_data(name)["diagnosis"]):
        diagnosis = Diagnosis(
            cause=Cause(table["cause"]),
            summary=table["summary"],
            remedy=" ".join(table["remedy"].split()),
            unless=any_of(table.get("unless")),
            needs=tuple(map(pattern, table.get("needs", ()))),
            refuted_by=tuple(map(pattern, table.get("refuted_by", ()))),
            library=any_of(table.get("libraries")),
        )
        diagnoses.append(diagnosis)
        signs += signs_in(table, diagnosis)
    return SignTable(
        diagnoses=tuple(diagnoses),
        signs=tuple(signs),
        harmless_line=pattern("|".join(common["harmless_lines"])),
        excusing_line=pattern("|".join(common["excusing_lines"])),
        notice_line=pattern("|".join(common["notice_lines"])),
        warning_line=pattern("|".join(common["warning_lines"])),
        optional_library=pattern("<optional_library>"),
        other_failures=tuple(map(pattern, common["other_failures"])),
    )


def _read_data(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("data", f"{name}.toml").read_text("utf-8"))
