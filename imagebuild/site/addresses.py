"""Validates each kind of address. No ValueError here quotes one, since it may hold a password."""

import re

from imagebuild.model.locked import VENDORS
from imagebuild.site.logins import check_address, split_login

_REGISTRY = re.compile(r"[A-Za-z0-9][\w.-]*(:\d{1,5})?(/[a-z0-9][a-z0-9._-]*)*", re.ASCII)


def mirror(text: str) -> str:
    """Return the address of a package mirror, or raise ValueError."""
    return check_address(text, ("https", "http", "file"))


def git_prefix(text: str) -> str:
    """Return the start of a git mirror's addresses, or raise ValueError."""
    _, login = split_login(text)
    if login and login.password and text.startswith("ssh://"):
        raise ValueError("ssh takes no password from an address; use a key")
    return check_address(text, ("https", "http", "ssh", "git", "file"))


def mirrored_git_prefix(text: str) -> str:
    """Return the start of the git addresses that a mirror replaces. It may hold no login."""
    prefix = git_prefix(text)
    if split_login(prefix)[1] and not prefix.startswith("ssh://"):
        raise ValueError("a login belongs in the mirror's address, not in the one that it replaces")
    return prefix


def proxy(text: str) -> str:
    """Return a proxy's address, with `http://` if it has no scheme, or raise ValueError."""
    address = text if "://" in text else f"http://{text}"
    return check_address(address, ("http", "https", "socks5", "socks5h", "socks4", "socks"))


def registry(text: str) -> str:
    """Return `host[:port][/path]`, without the scheme that Docker's own settings give it."""
    name = re.sub(r"^https?://", "", text).rstrip("/")
    if not _REGISTRY.fullmatch(split_login(name)[0]):
        raise ValueError("expected a name such as registry.example.com/team, with no tag")
    return name


def repository(text: str) -> str:
    """Return a repository's name in lower case, or raise ValueError."""
    if "@" in text:
        raise ValueError("a repository has no credentials or digest; use `docker login`")
    return registry(text.lower())  # GitHub's owner names have capitals, and its registry takes none


def vendor_source(text: str) -> str:
    """Return the name of a vendor's index, such as `pytorch-cu126`, or raise ValueError."""
    vendor, _, cuda = text.lower().partition("-cu")
    if vendor not in VENDORS or not re.fullmatch(r"[0-9]+", cuda):
        raise ValueError(
            f"an index is named for its vendor ({', '.join(VENDORS)}) and its CUDA,"
            " as in pytorch-cu126"
        )
    return text.lower()
