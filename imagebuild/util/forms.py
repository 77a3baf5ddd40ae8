"""Checks a YAML file against a schema, and reports every problem with its line."""

import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar
from unicodedata import normalize

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    GetPydanticSchema,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, core_schema

from imagebuild.util.files import read_text
from imagebuild.util.yaml_tree import (
    Problem,
    YamlList,
    YamlMapping,
    YamlSyntaxError,
    YamlValue,
    file_error,
    parse_yaml,
    suggestion,
    typo_in,
)

T = TypeVar("T")
S = TypeVar("S", bound="Section")
OWN_KEY_PREFIX = "x_"  # `x-common: &common ...` holds anchors, as in Compose
_COMMA = re.compile("[,\u3001]")  # with NFKC, this reads the full-width forms of Chinese keyboards
KeyPath = Sequence[str | int]  # keys and list positions, from the top of the file


@dataclass(frozen=True)
class Form(Generic[S]):
    """A YAML file's validated content, with the tree that knows its line numbers."""

    content: S
    root: YamlValue

    def line(self, place: KeyPath) -> int:
        """Return the line of the deepest part of `place` that the file has."""
        return _line_of(self.root, place)


def read_form(path: Path, schema: type[S], remedy: str = "") -> Form[S]:
    """Read and validate a YAML file. Raise InputError with every problem and its line."""
    try:
        tree = parse_yaml(read_text(path))
    except YamlSyntaxError as error:
        raise file_error(path, [error.problem]) from None
    if tree.root is None:
        raise file_error(path, [Problem(1, "the file is empty")], remedy)
    problems = list(tree.problems)
    try:
        content = schema.model_validate(tree.root, context=path.absolute().parent)
    except ValidationError as error:
        problems += [_problem_of(details, tree.root) for details in error.errors(include_url=False)]
        raise file_error(path, problems, remedy) from None
    if problems:
        raise file_error(path, problems, remedy)
    return Form(content, tree.root)


def normalize_key(key: str) -> str:
    """Return a key in its one spelling: `Shm-Size` and `shm size` become `shm_size`."""
    return re.sub(r"[\s_-]+", "_", key.strip().lower())


class _UnknownKey:
    """Stands for the value of a wrong key, so that it is reported beside every other fault."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def refuse(self) -> None:
        raise PydanticCustomError("stray_key", "{reason}", {"reason": self._reason})


_Refused = Annotated[object, PlainValidator(_UnknownKey.refuse)]


class Section(BaseModel):
    """A mapping with fixed keys, in any letter case. An empty value is the same as none."""

    model_config = ConfigDict(extra="allow", frozen=True)
    __pydantic_extra__: dict[str, _Refused] = Field(init=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        entries: dict[str, object] = {}
        for key, value in given.items():
            name = normalize_key(key)
            if name.startswith(OWN_KEY_PREFIX):
                continue
            if name in entries:
                entries[key if key != name else f"{key} "] = _UnknownKey("is set twice; keep one")
            elif name not in cls.model_fields:
                entries[key] = _UnknownKey(f"is not a key here; {cls.hint_for(name)}")
            elif value:
                entries[name] = value
        return entries

    @classmethod
    def hint_for(cls, unknown_key: str) -> str:
        """Return the advice that ends the message about an unknown key."""
        return suggestion(unknown_key, cls.model_fields)

    @classmethod
    def __get_pydantic_json_schema__(
        cls, source: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        reference = handler(source)
        schema = handler.resolve_ref_schema(reference)
        schema.update(additionalProperties=False, patternProperties={"^x-": {}})
        return reference


def optional(description: str, default: object = ()) -> Any:
    """Return a key of a section that may be left out, with its description for editors."""
    return Field(default=default, description=description)


def text_of(value: object) -> str:
    """Return a YAML scalar's text, stripped. Raise ValueError for any other value."""
    if isinstance(value, dict):
        raise ValueError("expected text, found a mapping; quote text that holds `: `")
    if not isinstance(value, str):
        raise ValueError("expected one value, found " + ("none" if value is None else "a list"))
    return value.strip()


def read_with(reader: Callable[[str], object]) -> PlainValidator:
    """Return a validator that passes a field's text to `reader`, which may raise ValueError."""
    return PlainValidator(lambda value: reader(text_of(value)), json_schema_input_type=str | float)


def read_words(reader: Callable[[str], Hashable], *, pairs: bool = False) -> GetPydanticSchema:
    """Return a validator for a set of short values: one, a list, or several with commas.

    Order and repeats do not count. With `pairs`, `torch: 2.8` may stand for `torch 2.8`, though
    YAML makes a mapping of it.
    """

    def read_item(item: object) -> list[Hashable]:
        texts = _pairs_as_words(item) if pairs and isinstance(item, dict) else _texts_of(item)
        words = []
        for text in texts:
            words += [word.strip() for word in _COMMA.split(normalize("NFKC", text))]
        return [reader(word) for word in words if word]

    def as_set(groups: list[list[Hashable]]) -> tuple[Hashable, ...]:
        if not any(groups):
            raise ValueError("expected a value")
        values = set()
        for group in groups:
            for value in group:
                values.add(value)
        return tuple(sorted(values, key=str))

    items = core_schema.list_schema(core_schema.no_info_plain_validator_function(read_item))
    schema = core_schema.no_info_before_validator_function(
        _as_list, core_schema.no_info_after_validator_function(as_set, items)
    )
    word = {"type": ["string", "number", "object"] if pairs else ["string", "number"]}
    return GetPydanticSchema(
        lambda *_: schema, lambda *_: {"anyOf": [{"type": "array", "items": word}, word]}
    )


def one_of(choices: Collection[str], kind: str) -> Callable[[str], str]:
    """Return a reader of one of `choices`, in any letter case. `kind` is a noun: "an add-on"."""
    by_key = {normalize_key(choice): choice for choice in choices}

    def read(text: str) -> str:
        if normalize_key(text) not in by_key:
            raise ValueError(f"{text!r} is not {kind}; {suggestion(text.lower(), choices)}")
        return by_key[normalize_key(text)]

    return read


def _texts_of(item: object) -> list[str]:
    """Return an item's texts. It may be a list itself, from an alias: `[*common, 3.13]`."""
    return [text_of(each) for each in _as_list(item)]


def _pairs_as_words(pairs: Mapping[str, object]) -> list[str]:
    words = []
    for key, value in pairs.items():
        for text in _texts_of(value or ""):
            words.append(f"{key} {text}")
    return words


def _as_list(value: object) -> list[object]:
    if isinstance(value, list):
        return value
    return [value]


class _OneOrMany:
    """Tells editors that one value may stand in place of the list."""

    def __get_pydantic_json_schema__(
        self, source: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        schema = handler(source)
        return {"anyOf": [schema, schema["items"]]}


def _format_version(text: str) -> int:
    if text.lower().removeprefix("v") not in ("1", "1.0"):
        raise ValueError(f"this imagebuild reads version 1, not {text!r}; upgrade imagebuild")
    return 1


Many = Annotated[tuple[T, ...], BeforeValidator(_as_list), _OneOrMany()]
FormatVersion = Annotated[int, read_with(_format_version), WithJsonSchema({"const": 1})]


def _problem_of(details: ErrorDetails, root: YamlValue) -> Problem:
    line = _line_of(root, details["loc"])
    keys = [step.strip() for step in details["loc"] if isinstance(step, str) and step != "[key]"]
    if details["type"] == "stray_key":
        typo = typo_in(keys[-1])
        message = f"{keys.pop()!r} " + (f"is not a key: {typo}" if typo else details["msg"])
    elif details["type"] == "missing":
        message = f"{keys.pop()!r} is missing or empty"
    elif details["type"] in ("model_type", "dict_type"):
        typo = typo_in(details["input"][:200]) if isinstance(details["input"], str) else None
        message = "expected `key: value` entries" + (f"; {typo}" if typo else "")
    else:
        message = details["msg"].removeprefix("Value error, ")
    return Problem(line, f"{'.'.join(keys)}: {message}" if keys else message)


def _line_of(value: YamlValue, place: KeyPath) -> int:
    line = 1
    for step in place:
        if isinstance(value, YamlList) and isinstance(step, int) and step < len(value):
            line = value.lines[step]
            value = value[step]
        elif isinstance(value, YamlMapping) and isinstance(step, str):
            key = step if step in value else _key_as_written(value, step)
            if key is None:
                break
            line = value.lines[key]
            value = value[key]
    return line


def _key_as_written(entries: YamlMapping, name: str) -> str | None:
    return next(
        (key for key in reversed(entries) if normalize_key(key) == normalize_key(name)), None
    )
