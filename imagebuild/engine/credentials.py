"""What `docker login` stored: in Docker's configuration, or with a credential helper."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from docker.auth import AuthConfig
from docker.errors import DockerException

from imagebuild.model.errors import InputError


@dataclass(frozen=True)
class Credentials:
    """A login for one registry."""

    username: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)  # an OAuth refresh token, as Azure gives


def find_credentials(registry: str) -> Credentials | None:
    """Return the login that `docker login` or `podman login` stored for a registry."""
    for path in _configuration_files():
        if path.is_file() and (credentials := _read(path, registry)):
            return credentials
    return None


def _configuration_files() -> list[Path]:
    """List Docker's configuration file, then Podman's in the same format."""
    files = [Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")]
    if named := os.environ.get("REGISTRY_AUTH_FILE"):
        files.append(Path(named))
    elif runtime := os.environ.get("XDG_RUNTIME_DIR"):
        files.append(Path(runtime, "containers", "auth.json"))
    return files


def _read(path: Path, registry: str) -> Credentials | None:
    # The errors are not chained or quoted: they can hold the file's text, or a helper's output.
    try:
        configuration = json.loads(path.read_bytes().strip() or b"{}")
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
    return credentials if credentials.password or credentials.identity_token else None
