"""What `docker login` stored: in Docker's configuration, or with a credential helper."""

import json
import os
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from docker.auth import INDEX_NAME, INDEX_URL, AuthConfig
from docker.errors import DockerException

from imagebuild.model.errors import InputError
from imagebuild.util.files import atomic_writer, decode, user_folder

_OF_THE_SNAP = "~/snap/docker/current/.docker/config.json"


@dataclass(frozen=True)
class Credentials:
    """A login for one registry."""

    username: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)  # an OAuth refresh token, as Azure gives


def find_credentials(registry: str) -> Credentials | None:
    """Return the login that `docker login` or `podman login` stored for a registry."""
    for path in _configuration_files():
        if os.access(path, os.R_OK):
            credentials = _read(path, registry)
            if credentials:
                return credentials
    return None


def write_logins(folder: Path, logins: Mapping[str, Credentials]) -> None:
    """Make a folder for DOCKER_CONFIG that is like the current one, and has these logins too."""
    current = _docker_folder()
    source = current / "config.json"
    try:
        if source.is_file():
            configuration = dict(json.loads(decode(source.read_bytes()).strip() or "{}"))
        else:
            configuration = {}
        for host, login in logins.items():
            key = INDEX_URL if host == INDEX_NAME else host
            pair = b64encode(f"{login.username}:{login.password}".encode()).decode()
            configuration.setdefault("auths", {})[key] = {"auth": pair}
            if "credsStore" in configuration or key in configuration.get("credHelpers", ()):
                configuration.setdefault("credHelpers", {})[key] = ""  # no helper: use this file
    except (ValueError, TypeError):
        raise InputError(f"{source} is damaged.", "Mend or remove it.") from None
    with atomic_writer(folder / "config.json", mode=0o600) as stream:
        stream.write(json.dumps(configuration, indent=2).encode())
    for entry in current.glob("*"):  # its contexts and plug-ins
        if not os.path.lexists(folder / entry.name):
            (folder / entry.name).symlink_to(entry.absolute())


def _docker_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))  # noqa: PTH111


def _configuration_files() -> list[Path]:
    """List Docker's configuration file, then its snap's and Podman's in the same format."""
    files = [_docker_folder() / "config.json"]
    if not os.environ.get("DOCKER_CONFIG"):
        files.append(Path(os.path.expanduser(_OF_THE_SNAP)))  # noqa: PTH111
    if named := os.environ.get("REGISTRY_AUTH_FILE"):
        files.append(Path(named))
    elif runtime := os.environ.get("XDG_RUNTIME_DIR"):
        files.append(Path(runtime, "containers", "auth.json"))
    else:
        files.append(Path(f"/run/containers/{os.getuid()}/auth.json"))
    return [*files, user_folder("config") / "containers/auth.json"]


def _read(path: Path, registry: str) -> Credentials | None:
    # The errors are not chained or quoted: they can hold the file's text, or a helper's output.
    try:
        configuration = json.loads(decode(path.read_bytes()).strip() or "{}")
        configuration["auths"] = AuthConfig.parse_auth(configuration.get("auths") or {})
        entry = AuthConfig(configuration).resolve_authconfig(registry)
    except DockerException:
        raise InputError(
            f"The credential helper that {path} names for {registry} is missing, or failed.",
            f"Put it on PATH, and try `docker login {registry}`.",
        ) from None
    except (ValueError, TypeError, AttributeError, KeyError):
        raise InputError(
            f"{path} is damaged.", f"Mend or remove it, and run `docker login {registry}`."
        ) from None
    found = {key.lower(): str(value or "") for key, value in (entry or {}).items()}
    credentials = Credentials(
        found.get("username", ""), found.get("password", ""), found.get("identitytoken", "")
    )
    if credentials.password or credentials.identity_token:
        return credentials
    return None
