"""Image references, read as Docker reads them."""

import ipaddress
import re
from dataclasses import dataclass, replace
from typing import Final

DOCKER_HUB: Final = "docker.io"
TAG: Final = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
DIGEST: Final = re.compile(r"sha256:[0-9a-f]{64}")

_LONGEST_NAME = 255
_LABEL = r"[a-z0-9]+(?:-+[a-z0-9]+)*"
_HOST = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9a-f:]+\])(?::(?P<port>[0-9]{{1,5}}))?")
_PATH_PART = re.compile(r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*")


@dataclass(frozen=True)
class Reference:
    """The name of an image: a registry, a repository, and perhaps a tag and a digest."""

    registry: str  # a host, with its port if it has one: docker.io, 127.0.0.1:5000
    repository: str  # library/debian
    tag: str | None = None
    digest: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Reference":
        """Parse a reference. Raise ValueError, naming the part that is wrong."""
        try:
            return _parse(text)
        except ValueError as error:
            raise ValueError(f"{text[:300]!r} is not an image reference: {error}") from None

    @property
    def name(self) -> str:
        """The registry and the repository, with no tag."""
        return f"{self.registry}/{self.repository}"

    @property
    def version(self) -> str:
        """The digest or tag to ask the registry for."""
        return self.digest or self.tag or "latest"

    def through(self, mirror: str | None) -> "Reference":
        """Return this image's name at a mirror of Docker Hub, or itself if it is not on the Hub."""
        if not mirror or self.registry != DOCKER_HUB:
            return self
        host, _, prefix = mirror.partition("/")
        return replace(self, registry=host, repository=f"{prefix}/{self.repository}".lstrip("/"))

    def __str__(self) -> str:
        tag = f":{self.tag}" if self.tag else ""
        return self.name + tag + (f"@{self.digest}" if self.digest else "")


def is_loopback(host: str) -> bool:
    """Return True if the host, which may have a port, is this machine's loopback."""
    name = re.sub(r":[0-9]+$", "", host).strip("[]")
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def _parse(text: str) -> Reference:
    name, has_digest, digest = text.partition("@")
    if has_digest and not DIGEST.fullmatch(digest):
        raise ValueError("a digest is sha256: and 64 hexadecimal digits")
    tag = None
    if ":" in name.rpartition("/")[2]:
        name, _, tag = name.rpartition(":")
        if not TAG.fullmatch(tag):
            raise ValueError("a tag has at most 128 letters, digits, dots, dashes and underscores")
    if len(name) > _LONGEST_NAME:
        raise ValueError(f"its name is longer than {_LONGEST_NAME} characters")
    registry, parts = _split_registry(name)
    if not all(_PATH_PART.fullmatch(part) for part in parts):
        raise ValueError("a repository has lower-case letters and digits, joined by . _ - or /")
    if registry == DOCKER_HUB and len(parts) == 1:
        parts.insert(0, "library")
    return Reference(registry, "/".join(parts), tag, digest or None)


def _split_registry(name: str) -> tuple[str, list[str]]:
    first, *rest = name.split("/")
    if not rest or not (first == "localhost" or "." in first or ":" in first):
        return DOCKER_HUB, [first, *rest]
    host = _HOST.fullmatch(first.lower()) if first.isascii() else None
    if host is None or not 0 < int(host["port"] or 443) < 2**16:
        raise ValueError("it must start with a host, such as ghcr.io/ or localhost:5000/")
    return DOCKER_HUB if host[0] == f"index.{DOCKER_HUB}" else host[0], rest
