"""Hugging Face's hub. Its own client gives the listings, the addresses, the token and its cache."""

import json
import os
import re
import sys
from base64 import b64encode
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final
from urllib.parse import quote

from imagebuild.model.downloads import HubRepository, Origin, PinnedFile, checked_path
from imagebuild.model.errors import FailedError, ImagebuildError, NetworkError
from imagebuild.site.addresses import host_of, read_netrc
from imagebuild.site.network import child_environment
from imagebuild.site.settings import Site
from imagebuild.util.programs import run_program

HUB: Final = "https://huggingface.co"
HOW_TO_LOG_IN_TO_HUB: Final = (
    "Check its name. If it is private or gated, get access to it, and set HF_TOKEN or run"
    " `hf auth login`."
)
_LISTING_SCRIPT = Path(__file__).with_name("hub_listing.py")


@dataclass(frozen=True)
class Listing:
    """A commit of a repository."""

    commit: str
    paths: tuple[str, ...]  # of all its files
    files: tuple[PinnedFile, ...]  # the wanted ones. The hub knows no hash of small ones
    unmatched: tuple[str, ...]  # the patterns under `include` that match no file


def mirror_prefixes(site: Site) -> list[tuple[str, str]]:
    """Return each start of an address that has a mirror, with the mirror's, the longest first."""
    mirrors = site.download_mirrors
    pairs = []
    for prefix in sorted(mirrors, key=len, reverse=True):
        pairs.append((prefix.rstrip("/") + "/", mirrors[prefix].rstrip("/") + "/"))
    return pairs


def mirrored(address: str, site: Site) -> str:
    """Return a download's address at the site's mirror of it, or itself if there is none."""
    for prefix, mirror in mirror_prefixes(site):
        if address.startswith(prefix):
            return mirror + address.removeprefix(prefix)
    return address


def endpoint(site: Site) -> str:
    """Return the address of the hub, or of its mirror."""
    address = os.environ.get("HF_ENDPOINT") or HUB
    return mirrored(f"{address.rstrip('/')}/", site).rstrip("/")


def file_path(repository: HubRepository, commit: str, path: str) -> str:
    """Return what follows the hub's address in that of a file."""
    return f"{repository.path}/resolve/{commit}/{quote(path)}"


def token() -> str | None:
    """Return the user's token: HF_TOKEN, or the one that `hf auth login` has stored."""
    from huggingface_hub import get_token

    return get_token()


def login_headers(site: Site) -> dict[str, str]:
    """Return the headers with the site's login for the hub's host, or else with the token."""
    netrc = site.host_netrc or site.netrc
    if netrc and (login := read_netrc(netrc).get(host_of(endpoint(site)))):
        encoded = b64encode(f"{login.user}:{login.password}".encode()).decode()
        return {"Authorization": f"Basic {encoded}"}
    if secret := token():
        return {"Authorization": f"Bearer {secret}"}
    return {}


def in_users_cache(repository: HubRepository, commit: str, path: str) -> Path | None:
    """Return the file if Hugging Face's libraries have downloaded it here already."""
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(
            repository.name, path, revision=commit, repo_type=repository.kind
        )
    except OSError:
        return None
    return Path(found) if isinstance(found, str) else None


def list_files(origin: Origin, revision: str, site: Site) -> Listing:
    """Ask the hub for the files of a revision. Raises FailedError or NetworkError."""
    repository = origin.repository
    question = {
        "endpoint": endpoint(site),
        "headers": login_headers(site),
        "kind": repository.kind,
        "name": repository.name,
        "revision": revision,
        "include": origin.include,
        "exclude": origin.exclude,
    }
    environment = {**child_environment(site), "HF_HUB_OFFLINE": "0"}
    command = [sys.executable, "-P", str(_LISTING_SCRIPT)]
    result = run_program(command, environment, stdin=json.dumps(question))
    if result.returncode:
        raise FailedError(
            f"Hugging Face's client did not run: {result.stderr.strip()[-300:]}",
            "Install imagebuild again.",
        )
    answer = json.loads(result.stdout)
    if "error" in answer:
        raise _refusal(answer, origin, site)
    try:
        if not re.fullmatch(r"[0-9a-f]{40}", str(answer["commit"])):
            raise ValueError("it names no commit")
        files = []
        for file in sorted(answer["files"], key=lambda file: file["path"]):
            files.append(PinnedFile(checked_path(file["path"]), file["sha256"], int(file["size"])))
    except ValueError as error:
        raise NetworkError(
            f"The list of the files of {origin.address} cannot be used: {error}.",
            "Check the hub's mirror, or leave the file out with `exclude`.",
        ) from error
    return Listing(
        answer["commit"], tuple(answer["paths"]), tuple(files), tuple(answer["unmatched"])
    )


def _refusal(answer: dict[str, Any], origin: Origin, site: Site) -> ImagebuildError:
    host, status = host_of(endpoint(site)), answer["status"]
    if answer["error"] == "RevisionNotFoundError":
        return FailedError(
            f"{host} has no such revision as {origin.address}.",
            "After the @, name a branch, a tag or a commit.",
        )
    if status in (401, 403, 404):
        return FailedError(
            f"{host} does not give {origin.address}: it answered {status}.", HOW_TO_LOG_IN_TO_HUB
        )
    reason = f"it answered {status}" if status else answer["error"]
    return NetworkError(
        f"Cannot list {origin.address} at {host}: {reason}.",
        "Check the network. Mirrors, proxies and a CA go in the site settings.",
    )
