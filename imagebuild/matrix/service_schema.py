"""The schema of the keys that put a project in an image, and that say how the image starts."""

import re
import shlex
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo, WithJsonSchema

from imagebuild.addons.schema import Switch, Variables, as_variables, local_path, variable_value
from imagebuild.launchers.launch import parse_mount
from imagebuild.model.cell import ProjectCode
from imagebuild.model.claims import PREFIX
from imagebuild.model.errors import InputError
from imagebuild.model.service import PORT, HealthCheck
from imagebuild.projects import values
from imagebuild.projects.packages.pyproject import is_package
from imagebuild.util.forms import Many, Section, optional, read_with, read_words, text_of

_SECONDS = {"h": 3600, "m": 60, "s": 1, "": 1}
_LAST_PORT = 65535
_NEEDS_A_SHELL = re.compile(r"[$|&;<>*?`()~\n]|^\w+=")


def _read_command(given: object) -> tuple[str, ...]:
    """Return a command's words. A list is taken as it is, and a text as a shell would take it."""
    if isinstance(given, list):
        words = []
        for word in given:
            words.append(word if isinstance(word, str) else text_of(word))
        return tuple(words)
    text = values.parse_command(text_of(given)).replace("\xa0", " ")  # as pasted from a web page
    if _NEEDS_A_SHELL.search(text):
        return ("sh", "-c", text)
    return tuple(shlex.split(text))


def _read_entrypoint(given: object) -> tuple[str, ...]:
    """Return an entry point's words. One that needs a shell still gets the command's."""
    words = _read_command(given)
    if isinstance(given, list) or not _NEEDS_A_SHELL.search(text_of(given)):
        return words
    *shell, text = words
    if not re.search(r"\$\{?[@*1-9]", text):
        text += ' "$@"'
    return (*shell, text, "sh")


def _read_test(given: object) -> tuple[str, ...]:
    """Return a health check's command. Compose starts its lists with CMD or CMD-SHELL."""
    first, *rest = words = _read_command(given)
    if first in ("CMD", "CMD-SHELL") and not rest:
        raise ValueError("the command is empty")
    return {"CMD": tuple(rest), "CMD-SHELL": ("sh", "-c", " ".join(rest))}.get(first, words)


def _parse_duration(text: str) -> int:
    if not re.fullmatch(r"(\d{1,6}\s*[hms]\s*)+|\d{1,6}", text.lower(), re.ASCII):
        raise ValueError(f"{text!r} is not a time, such as 30s or 1m30s")
    return sum(int(n) * _SECONDS[unit] for n, unit in re.findall(r"(\d+)\s*([hms]?)", text.lower()))


def _parse_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,4}", text):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def _parse_port(text: str) -> str:
    port = text.lower().removesuffix("/tcp")
    if not re.fullmatch(PORT, port) or int(port.partition("/")[0]) > _LAST_PORT:
        raise ValueError(f"{text!r} is not a port in the container, such as 8000 or 53/udp")
    return port


def _parse_label(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][\w.-]*", text, re.ASCII):
        raise ValueError(f"{text!r} is not a label's name; use letters and digits, with . _ or -")
    if text.startswith(PREFIX):
        raise ValueError(f"labels that start with {PREFIX} are imagebuild's own")
    return text


_WORDS = WithJsonSchema({"type": ["string", "array"]})
_Duration = Annotated[int, read_with(_parse_duration)]
CommandLine = Annotated[tuple[str, ...], PlainValidator(_read_command), _WORDS]
Entrypoint = Annotated[tuple[str, ...], PlainValidator(_read_entrypoint), _WORDS]
ImageFolder = Annotated[
    str, read_with(lambda text: values.parse_image_path(text).rstrip("/") or "/")
]
Labels = Annotated[
    dict[Annotated[str, read_with(_parse_label)], Annotated[str, PlainValidator(variable_value)]],
    BeforeValidator(as_variables),
    WithJsonSchema({"type": ["object", "array", "string"]}),
]
Ports = Annotated[tuple[str, ...], read_words(_parse_port)]


class Health(Section):
    """A command that tells whether the service is well."""

    test: Annotated[tuple[str, ...], PlainValidator(_read_test), _WORDS] = Field(
        description="The command. It exits with 0 if the service is well."
    )
    interval: _Duration = optional("The time between checks. Default: 30s.", 0)
    timeout: _Duration = optional("The time that one check may take. Default: 30s.", 0)
    start_period: _Duration = optional("The time to start in, when no failure counts.", 0)
    retries: Annotated[int, read_with(_parse_count)] = optional("Default: 3.", 0)


class Project(Section):
    """Your own code, which goes in the image's top layers."""

    path: Annotated[str, local_path("folder")] = optional("Relative to this file.", ".")
    destination: ImageFolder = optional("Its place in the image. Default: /app.", "/app")
    install: Switch | None = optional("Default: true if it is a Python package.", None)
    env: Variables = optional("Variables set only while it is built.", {})


def _check_volume(text: str) -> str:
    try:
        parse_mount(values.one_line(text), None)
    except InputError as error:
        raise ValueError(f"{error.message} {error.remedy}".rstrip(".")) from None
    return text


def _check_published_port(text: str) -> str:
    ports = r"[0-9]{1,5}(-[0-9]{1,5})?"
    if not re.fullmatch(
        rf"((([\d.]+|\[[\da-f:]+\]):)?{ports}:)?{ports}(/(tcp|udp))?", text, re.ASCII
    ):
        raise ValueError(f"{text!r} is not a port to publish, such as 8888 or 8080:80")
    return text


def _read_environment(given: object) -> tuple[str, ...]:
    """Return variables as Compose reads them: a name with no value passes the caller's."""
    if isinstance(given, dict):
        entries = []
        for key, setting in given.items():
            entries.append(key if setting is None else f"{key}={variable_value(setting)}")
    else:
        items = given if isinstance(given, list) else [given]
        entries = [text_of(item) for item in items]
    for entry in entries:
        if not re.fullmatch(r"[A-Za-z_]\w*(=.*)?", entry, re.ASCII):
            raise ValueError(f"{entry.partition('=')[0]!r} is not the name of a variable")
    return tuple(entries)


class Run(Section):
    """What `run` and the launchers give the image. It is no part of the image."""

    volumes: Many[Annotated[str, read_with(_check_volume)]] = optional(
        "Such as ./data:/data:ro, ~/models:/models, or a named volume: cache:/cache."
    )
    ports: Annotated[tuple[str, ...], read_words(_check_published_port)] = optional(
        "Such as 8888, which is published on loopback, or 8080:80."
    )
    environment: Annotated[
        tuple[str, ...],
        PlainValidator(_read_environment),
        WithJsonSchema({"type": ["object", "array", "string"]}),
    ] = optional("NAME=VALUE, or NAME to pass the caller's.")


def _read_health(given: object) -> HealthCheck:
    return HealthCheck(
        **dict(Health.model_validate(given if isinstance(given, dict) else {"test": given}))
    )


def _read_project(given: object, info: ValidationInfo) -> ProjectCode:
    assert isinstance(info.context, Path)
    entries = given if isinstance(given, dict) else {"path": given}
    project = Project.model_validate(entries, context=info.context)
    if project.install is None:
        install = is_package(info.context / project.path)
    else:
        install = project.install
    return ProjectCode(
        project.path, project.destination, install, tuple(sorted(project.env.items()))
    )


HealthEntry = Annotated[
    HealthCheck, PlainValidator(_read_health, json_schema_input_type=Health | str | list[str])
]
ProjectEntry = Annotated[
    ProjectCode, PlainValidator(_read_project, json_schema_input_type=Project | str)
]
