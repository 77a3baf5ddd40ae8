"""The schema of an entry of `files`: beside the matrix, at an address, on a hub or in an image."""

import posixpath
import re
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, PlainValidator, ValidationInfo, model_validator

from imagebuild.model.cell import FileCopy
from imagebuild.model.downloads import (
    HUB_SCHEME,
    Download,
    HubRepository,
    Origin,
    OriginKind,
    checked_path,
)
from imagebuild.oci.reference import Reference
from imagebuild.projects import values
from imagebuild.projects.credentials import find_secrets
from imagebuild.util.forms import Many, Section, optional, read_with, text_of

_ADDRESS = re.compile(r"https?://[\w.\[][\w.~%+:/@=,;?&\[\]()!*-]{0,2000}", re.ASCII)
_KEYS_OF = {
    "include": OriginKind.HUB,
    "exclude": OriginKind.HUB,
    "checksum": OriginKind.ADDRESS,
    "chmod": OriginKind.ADDRESS,
}
_SOURCES = {
    OriginKind.HUB: f"a source that starts with {HUB_SCHEME}",
    OriginKind.ADDRESS: "an address",
}


def _read_source(value: object, info: ValidationInfo) -> str:
    text = text_of(value)
    if info.data.get("image", True):  # a wrong name is reported by itself
        if re.search(r"[*?\[]", text):
            raise ValueError("name one file or folder of the other image, with no pattern")
        return values.parse_image_path(text).rstrip("/") or "/"
    if text.startswith(HUB_SCHEME):
        return str(HubRepository.parse(text))
    if "://" in text:
        return _parse_address(text)
    assert isinstance(info.context, Path)
    return values.parse_local_path(text, info.context, "file or folder")


def _parse_address(text: str) -> str:
    """Return the address of a file. The error never quotes it, since it may hold a password."""
    if "@" in text.partition("://")[2].partition("/")[0] or any(find_secrets(text)):
        raise ValueError("credentials belong in the site settings' `netrc`, not in the matrix")
    if not _ADDRESS.fullmatch(text):
        raise ValueError(
            f"an address starts with https://, http:// or {HUB_SCHEME}, and has no spaces, quotes"
            " or #"
        )
    return text


def _parse_image(text: str) -> str:
    Reference.parse(text)
    return text


def _parse_checksum(text: str) -> str:
    digits = text.lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digits):
        raise ValueError("a checksum is sha256: and 64 hexadecimal digits")
    return digits


def _parse_mode(text: str) -> int:
    if not re.fullmatch(r"0?[0-7]{3}", text) or not int(text, 8):
        raise ValueError(f"{text!r} is not a mode, such as 755")
    return int(text, 8)


Patterns = Many[Annotated[str, read_with(values.one_line)]]


class File(Section):
    """A file, a folder or a model to put in the image."""

    image: Annotated[str, read_with(_parse_image)] = optional(
        "Another image, in which `source` lies.", ""
    )
    source: Annotated[str, PlainValidator(_read_source, json_schema_input_type=str)] = Field(
        description="A path relative to this file, an address, or hf://ORG/REPO@REVISION."
    )
    destination: Annotated[str, read_with(values.parse_image_path)] = optional(
        "An absolute path in the image. With none, a model goes in Hugging Face's cache.", ""
    )
    include: Patterns = optional("Patterns for the files of a model to take. Default: all.")
    exclude: Patterns = optional("Patterns for the files of a model to leave out.")
    checksum: Annotated[str, read_with(_parse_checksum)] = optional(
        "The hash that the file at an address must have, as sha256:DIGITS.", ""
    )
    chmod: Annotated[int, read_with(_parse_mode)] = optional(
        "The mode of a file from an address. Default: 644.", 0o644
    )

    @classmethod
    def hint_for(cls, unknown_key: str) -> str:
        if unknown_key == "from":
            return "name another image as `image`"
        return super().hint_for(unknown_key)

    @model_validator(mode="after")
    def _keys_suit_source(self) -> Self:
        for key, kind in _KEYS_OF.items():
            if key in self.model_fields_set and self._kind is not kind:
                raise ValueError(f"`{key}` goes only with {_SOURCES[kind]}")
        if not self.destination and self._kind is not OriginKind.HUB:
            raise ValueError("'destination' is missing or empty")
        self.as_entry()
        return self

    @property
    def _kind(self) -> OriginKind | None:
        if self.image:
            return OriginKind.IMAGE
        if self.source.startswith(HUB_SCHEME):
            return OriginKind.HUB
        if "://" in self.source:
            return OriginKind.ADDRESS
        return None

    def as_entry(self) -> FileCopy | Download:
        """Return the copy or the download that this entry describes."""
        kind = self._kind
        if kind is None:
            return FileCopy(self.source, self.destination)
        if kind is OriginKind.IMAGE:
            return Download(Origin(kind, self.image), self.destination, self.source)
        if kind is OriginKind.HUB:
            include, exclude = (tuple(sorted({*each})) for each in (self.include, self.exclude))
            return Download(Origin(kind, self.source, include, exclude), self.destination)
        name = posixpath.basename(unquote(urlsplit(self.source).path))
        if not name and self.destination.endswith("/"):
            raise ValueError("the address has no file's name at its end; add one to `destination`")
        origin = Origin(kind, self.source, sha256=self.checksum)
        return Download(origin, self.destination, checked_path(name or "download"), self.chmod)
