"""Parsers for the requirements, names, commands and paths in a user's file.

Each raises ValueError.
"""

import posixpath
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidName, canonicalize_name

from imagebuild.projects.credentials import find_secrets
from imagebuild.site.addresses import check_address

PathKind = Literal["file", "folder", "file or folder"]
_SCP_STYLE = re.compile(r"(\w[\w.-]*@[\w.-]+):/?(?!/)(.+)", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
# Debian's and RPM's names, with an architecture or a version: libaio-dev, gcc-c++, git=1:2.39.5
_SYSTEM_PACKAGE = re.compile(r"[A-Za-z0-9][\w.+-]*(?<!-)(:[a-z0-9]+)?(=[\w.+~:-]+)?", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_MODULE = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_SCRIPT_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_LONGEST = 1000
_ARCHIVE = re.compile(r"\.(whl|zip|tgz|tar(\.\w+)?)$", re.IGNORECASE)
_FROM_SOURCE = "an address or a path has no place here"
_HINTS = (
    (
        r"^(-i|-f|--(extra-)?index-url|--find-links|--trusted-host)",
        "an index goes under packages.index, and a mirror in the site settings",
    ),
    (r"^(-e|--editable|\.|/)|://", _FROM_SOURCE),
    (r"\s--hash", "leave out the hashes, since the lock records its own"),
    (r"(^|\s)-", "pip's options have no meaning here"),
    (r"^[<>=!~]", "quote a requirement that holds a comma"),
    (r"^[\w.-]+\s*=\s*\d", "write == for an exact version"),
    (r"", "write one such as numpy or numpy>=1.26"),
)


def parse_local_path(text: str, folder: Path, kind: PathKind) -> str:
    """Return a normalised path inside the matrix's folder, which is all that a build may read."""
    relative = posixpath.normpath(one_line(text).replace("\\", "/"))
    if not text or re.match(r"/|~|[A-Za-z]:/", relative):
        raise ValueError(f"{text!r} must be relative to the matrix file, and inside its folder")
    try:
        path = (folder / relative).resolve()
        if relative.split("/")[0] == ".." or not path.is_relative_to(folder.resolve()):
            raise ValueError(f"{text!r} leads outside the matrix's folder; copy it in")
        found = ("file" in kind and path.is_file()) or ("folder" in kind and path.is_dir())
    except (OSError, RuntimeError):  # a name too long, a closed folder or a loop of links
        found = False
    if not found:
        raise ValueError(f"there is no {kind} {text!r} beside the matrix file")
    return relative


def parse_image_path(text: str) -> str:
    """Return a normalised path in the image. A trailing slash, meaning "into", stays."""
    if not one_line(text).startswith("/") or ".." in text.split("/"):
        raise ValueError(f"{text!r} must be an absolute path without `..`, such as /opt/app")
    path = "/" + posixpath.normpath(text).lstrip("/")
    if text.endswith("/"):
        return path.rstrip("/") + "/"
    return path


def parse_git_address(text: str, folder: Path) -> str:
    """Return a repository's address with a scheme. A local one becomes a `file:` address."""
    if match := _SCP_STYLE.fullmatch(text):
        text = f"ssh://{match[1]}/{match[2]}"
    if "://" not in text:
        if text.startswith("/"):
            return Path(one_line(text)).as_uri()
        return (folder / parse_local_path(text, folder, "folder")).as_uri()
    address = text.removeprefix("git+")
    server = address.partition("://")[2].partition("/")[0]  # urlsplit's errors quote a password
    login = server.rpartition("@")[0]
    if login and not (address.startswith("ssh://") and re.fullmatch(r"\w[\w.-]*", login, re.ASCII)):
        raise ValueError("credentials belong in the site settings' `netrc`, not in the matrix")
    parts = urlsplit(check_address(address, ("https", "http", "ssh", "git", "file")))
    if "@" in parts.path and parts.scheme != "file":
        raise ValueError("give the revision as `commit`, not after an @")
    if (parts.hostname or "").startswith("-"):
        raise ValueError("a host's name cannot start with a dash")
    return address


def parse_commit(text: str) -> str:
    """Return a whole commit hash in lower case."""
    if not _COMMIT.fullmatch(text.lower()):
        raise ValueError(
            f"{text!r} is not a whole commit of 40 digits; a branch or a tag can move. "
            "`git ls-remote ADDRESS NAME` prints its commit"
        )
    return text.lower()


def parse_system_package(text: str) -> str:
    """Return the name of an apt or dnf package."""
    if not _SYSTEM_PACKAGE.fullmatch(text):
        raise ValueError(f"{text!r} is not a package name; list each one apart, as in [git, vim]")
    return text


def parse_package_name(text: str) -> str:
    """Return the normalised name of a Python package."""
    try:
        return canonicalize_name(text, validate=True)
    except InvalidName:
        raise ValueError(f"{text!r} is not a package's name; leave any version out") from None


def parse_variable(text: str) -> str:
    """Return the name of an environment variable."""
    if not _VARIABLE.fullmatch(text):
        raise ValueError(f"{text!r} is not a variable's name; use letters, digits and _")
    return text


def parse_secret_name(text: str) -> str:
    """Return the name of a variable that holds a secret. The error never quotes the text."""
    if not _VARIABLE.fullmatch(text) or any(find_secrets(text)):
        raise ValueError("write only a variable's name, such as HF_TOKEN, and never its value")
    if text in ("ca", "netrc", "mirrors"):
        raise ValueError(f"the site settings' own secret is called {text}; choose another name")
    return text


def parse_user(text: str) -> str:
    """Return a user's name or uid, perhaps with a group."""
    if not re.fullmatch(r"\w[\w.-]{0,31}(:\w[\w.-]{0,31})?", text, re.ASCII):
        raise ValueError(f"{text!r} is not a user; write one such as app, 1000 or 1000:1000")
    return text


def parse_check_pattern(text: str) -> str:
    """Return the name of a check of verification, or a glob over such names."""
    if not re.fullmatch(r"[\w.:/*?\[\]!-]+", text, re.ASCII):
        raise ValueError(f"{text!r} is not the name of a check, or a glob over names")
    return text.lower()


def parse_module(text: str) -> str:
    """Return the dotted name of a Python module."""
    if not _MODULE.fullmatch(text):
        raise ValueError(f"{text!r} is not the name of a Python module")
    return text


def parse_command(text: str) -> str:
    """Return shell text, which may have several lines but no other control characters."""
    if not text:
        raise ValueError("the command is empty")
    if found := _CONTROL.search(text):
        raise ValueError(f"the control character {found[0]!r} cannot go in a Dockerfile")
    return text


def parse_script_name(text: str) -> str:
    """Return the file name of an add-on's script."""
    if not _SCRIPT_NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not a script's name; use letters and digits, with . _ or -")
    return text


def parse_script(text: str) -> str:
    """Return the text of a script, which must name its interpreter."""
    if not parse_command(text).startswith("#!"):
        raise ValueError("a script starts with its interpreter, as in #!/bin/sh")
    return f"{text}\n"


def one_line(text: str) -> str:
    """Return text that has no line break, tab or other control character."""
    if found := _CONTROL.search(text) or re.search(r"[\t\n]", text):
        raise ValueError(f"this must be one plain line, but it holds {found[0]!r}")
    return text


def parse_requirement(text: str) -> Requirement:
    """Parse a PEP 508 requirement. Raise ValueError if it is malformed or has an address."""
    if len(text) > _LONGEST:
        raise ValueError(f"a requirement has at most {_LONGEST} characters")
    try:
        requirement = Requirement(one_line(text.replace("\t", " ")))
    except (InvalidRequirement, RecursionError, SyntaxError):
        hint = next(hint for pattern, hint in _HINTS if re.search(pattern, text))
        raise ValueError(f"{text!r} is not a requirement; {hint}") from None
    if requirement.url or _ARCHIVE.search(requirement.name):
        raise ValueError(f"{text!r} names a file or an address; {_FROM_SOURCE}")
    if not re.fullmatch(r"[\w.*+!<>=~,-]*", str(requirement.specifier), re.ASCII):
        raise ValueError(f"{text!r} has a version that no package can have")
    if requirement.marker and re.search(r"[#$\\`]|\s-", str(requirement.marker)):
        raise ValueError(f"{text!r} has a marker with symbols that no platform's name has")
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def normalize_requirement(text: str) -> str:
    """Return a requirement in its canonical spelling."""
    return str(parse_requirement(text))


def parse_time(text: str) -> str:
    """Return a time in UTC. A date alone stands for the end of that day."""
    try:
        moment = datetime.fromisoformat(f"{text}T23:59:59" if len(text) == 10 else text)
    except ValueError:
        raise ValueError(f"{text[:80]!r} is not a date, such as 2025-10-01") from None
    return f"{moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
