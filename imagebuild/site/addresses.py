"""Addresses and the logins written in them. No error quotes one, since it may hold a password."""

import netrc
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from imagebuild.model.errors import InputError
from imagebuild.model.origins import VENDORS
from imagebuild.util.files import (
    atomic_writer,
    check_decoded,
    read_text,
    scratch_folder,
    scratch_until_exit,
)

_REGISTRY = re.compile(r"[A-Za-z0-9][\w.-]*(:\d{1,5})?(/[a-z0-9][a-z0-9._-]*)*", re.ASCII)
_WITH_LOGIN = re.compile(r"(?P<scheme>(?:\w[\w+]*://)?)(?P<login>[^/]*)@(?P<rest>.*)", re.DOTALL)
_ADDRESS = re.compile(r"[\w.~%+:/@=,\[\]-]+", re.ASCII)
# `https://ci:12/34@a.example` parses, as the host `ci` with half of the password in its path.
_HOST_IN_PATH = re.compile(r"@[\w.-]+(\.[A-Za-z]{2,}|:\d+)(/|$)")
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def mirror(text: str) -> str:
    """Return the address of a package mirror, or raise ValueError."""
    return check_address(text, ("https", "http", "file"))


def mirrored_prefix(text: str) -> str:
    """Return the start of the addresses that a mirror replaces, or raise ValueError."""
    if split_login(text)[1]:
        raise ValueError("a login belongs in the mirror's address, not in the one that it replaces")
    return check_address(text)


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
    is_named = re.fullmatch(r"(index|links)-[a-z0-9.-]+", text.lower())  # by a matrix or a project
    if not is_named and (vendor not in VENDORS or not re.fullmatch(r"[0-9]+", cuda)):
        raise ValueError(
            f"an index is named for its vendor ({', '.join(VENDORS)}) and its CUDA,"
            " as in pytorch-cu126, or is index-NAME or links-NAME"
        )
    return text.lower()


@dataclass(frozen=True)
class Login:
    """A user name and a password, neither of which is ever shown."""

    user: str = field(repr=False)  # a token often stands here
    password: str = field(repr=False)


def split_login(address: str) -> tuple[str, Login | None]:
    """Return the address without its `user:password@`, and that login with `${NAME}` filled in."""
    match = _WITH_LOGIN.fullmatch(address)
    if match is None:
        return address, None
    user, _, password = match["login"].partition(":")
    return match["scheme"] + match["rest"], Login(_expand_login(user), _expand_login(password))


def check_address(address: str, schemes: tuple[str, ...] = ("https", "http")) -> str:
    """Return the address if it is safe to hand to a tool. The ValueError never quotes it."""
    bare, _ = split_login(address)
    try:
        parts = urlsplit(bare)
        _ = parts.port
    except ValueError:
        raise ValueError(
            "this is not an address; in a password, write / as %2F, ? as %3F and # as %23"
        ) from None
    if parts.scheme not in schemes or not (parts.hostname or parts.scheme == "file"):
        raise ValueError(f"expected an address that starts with {schemes[0]}://")
    if parts.scheme != "file" and _HOST_IN_PATH.search(parts.path):
        raise ValueError("in a password, write / as %2F; in a path, write @ as %40")
    if not _ADDRESS.fullmatch(bare):
        raise ValueError("an address may hold no spaces, quotes, query or other symbols")
    return address


def host_of(address: str) -> str:
    """Return the host name in an address, which needs no scheme."""
    return urlsplit(address if "://" in address else f"//{address}").hostname or ""


def read_netrc(path: Path, hosts: Collection[str] | None = None) -> dict[str, Login]:
    """Return a netrc file's logins for these hosts, or for all.

    `default` is left out, since it would go to every source.
    """
    logins = {}
    for host, (user, _, password) in _parse_netrc(path).hosts.items():
        if host != "default" and (hosts is None or host.lower() in hosts):
            for value in (host, user, password):
                check_decoded(value, path)
            logins[host.lower()] = Login(user, password)
    return logins


def _parse_netrc(path: Path) -> netrc.netrc:
    # The parser takes only a file in UTF-8, and trips over a comment that follows an empty line.
    text = re.sub(r"(?m)^[ \t]*#.*\n?", "", read_text(path))
    with scratch_folder() as folder:
        (folder / "netrc").write_text(text, encoding="utf-8")
        try:
            return netrc.netrc(folder / "netrc")
        except netrc.NetrcParseError:
            # The parser's own message quotes the token that it met, which may be a password.
            raise InputError(
                f"Cannot read {path} as a netrc file.",
                "Each entry is `machine HOST login USER password PASSWORD`.",
            ) from None


def write_netrc(logins: Mapping[str, Login], name: str = "logins.netrc") -> Path:
    """Write a netrc file that only this user can read, and that goes when the process ends.

    It is not in the cache, which CI jobs save and share.
    """
    path = scratch_until_exit() / name
    with atomic_writer(path, mode=0o600) as stream:
        for host, login in logins.items():
            user = _quote_for_netrc(login.user)
            password = _quote_for_netrc(login.password)
            stream.write(f"machine {host} login {user} password {password}\n".encode())
    return path


def _quote_for_netrc(text: str) -> str:
    if re.fullmatch(r"[^\s\"\\#]+", text):
        return text
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _expand_login(text: str) -> str:
    match = _VARIABLE.fullmatch(text)
    if match is None:
        return unquote(text)
    if not os.environ.get(match[1]):
        raise ValueError(f"the variable {match[1]} is not set")
    return os.environ[match[1]].strip()
