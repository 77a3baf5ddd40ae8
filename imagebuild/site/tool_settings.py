"""The settings that people have already given to uv, pip, conda and Docker.

A file of theirs that cannot be read is passed over: its own tool reports it better.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from imagebuild.model.errors import InputError
from imagebuild.util.files import read_text, user_folder

CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT")
_CHANNEL = "conda-forge"


@dataclass(frozen=True, repr=False)
class SettingsSource:
    """The settings that one variable or file gives, not yet validated."""

    origin: str  # for messages
    repository: str | None = None
    python_index: str | None = None
    upload_times: str | None = None
    vendor_indexes: Mapping[str, str] = field(default_factory=dict)
    conda_channel: str | None = None
    apt_mirror: str | None = None
    system_mirrors: Mapping[str, str] = field(default_factory=dict)
    download_mirrors: Mapping[str, str] = field(default_factory=dict)
    registry_mirror: str | None = None
    git_mirrors: Mapping[str, str] = field(default_factory=dict)
    http_proxy: str | None = None
    https_proxy: str | None = None
    no_proxy: str | None = None
    authorities: tuple[Path, ...] = ()
    netrc: Path | None = None
    cache_limit: str | None = None


def home_netrc() -> Path | None:
    """Return the path of `~/.netrc`, or None if there is none."""
    return next(iter(_existing("~/.netrc")), None)


def tool_sources() -> Iterator[SettingsSource]:
    """Yield the other tools' settings, the strongest first: their variables, then their files."""
    for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"):
        yield SettingsSource(name, python_index=_without_index_name(_variable(name)))
    yield SettingsSource(
        "CONDA_CHANNEL_ALIAS", conda_channel=_channel_under(_variable("CONDA_CHANNEL_ALIAS"))
    )
    yield SettingsSource(
        "the proxy variables",
        http_proxy=_variable("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY", "PIP_PROXY"),
        https_proxy=_variable("https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY", "PIP_PROXY"),
        no_proxy=_variable("no_proxy", "NO_PROXY"),
    )
    yield SettingsSource(
        "the environment",
        authorities=_existing(*map(_variable, CA_VARIABLES)),
        netrc=next(iter(_existing(_variable("NETRC"))), None),
    )
    for reader, path in _config_files():
        try:
            yield reader(str(path), read_text(path))
        except (InputError, ValueError, TypeError, AttributeError, LookupError):
            continue


def _config_files() -> Iterator[tuple[Callable[[str, str], SettingsSource], Path]]:
    config = user_folder("config")
    uv = [_variable("UV_CONFIG_FILE")]
    if not uv[0] and not _variable("UV_NO_CONFIG"):
        uv = [f"{config}/uv/uv.toml", "/etc/uv/uv.toml"]
    pip = [_variable("PIP_CONFIG_FILE")]
    if pip != [os.devnull]:
        pip += [f"{sys.prefix}/pip.conf", f"{config}/pip/pip.conf", "~/.pip/pip.conf"]
        pip += ["~/Library/Application Support/pip/pip.conf", "/etc/pip.conf"]
        pip += ["/etc/xdg/pip/pip.conf"]
    conda = [_variable("CONDARC"), "~/.mambarc", "~/.condarc", "~/.conda/.condarc"]
    conda += [f"{config}/conda/.condarc", "/etc/conda/.condarc"]
    docker: list[str | None] = [f"{_variable('DOCKER_CONFIG') or '~/.docker'}/config.json"]
    readers = {_read_uv: uv, _read_pip: pip, _read_conda: conda, _read_docker: docker}
    for reader, names in readers.items():
        yield from ((reader, path) for path in _existing(*names))


def _read_uv(origin: str, text: str) -> SettingsSource:
    import tomllib

    settings = tomllib.loads(text)
    defaults = [index["url"] for index in settings.get("index", ()) if index.get("default")]
    older = settings.get("pip", {}).get("index-url") or settings.get("index-url")
    return SettingsSource(origin, python_index=_text(defaults[0] if defaults else older))


def _read_pip(origin: str, text: str) -> SettingsSource:
    import configparser

    parser = configparser.RawConfigParser()
    try:
        parser.read_string(text)
    except configparser.Error as error:
        raise ValueError from error
    settings = {}
    for section in ("global", "install"):
        if parser.has_section(section):
            for key, value in parser.items(section):
                settings[key.replace("_", "-")] = value or None
    return SettingsSource(
        origin,
        python_index=settings.get("index-url"),
        http_proxy=settings.get("proxy"),
        https_proxy=settings.get("proxy"),
        authorities=_existing(settings.get("cert")),
    )


def _read_conda(origin: str, text: str) -> SettingsSource:
    from imagebuild.util.yaml_tree import parse_yaml

    settings: Any = parse_yaml(text).root
    mirrors = (settings.get("mirrored_channels") or {}).get(_CHANNEL)
    if not mirrors:
        mirrors = []
        for channel in settings.get("channels") or ():
            if "://" in channel and channel.rstrip("/").endswith(f"/{_CHANNEL}"):
                mirrors.append(channel)
    parent = (settings.get("custom_channels") or {}).get(_CHANNEL) or settings.get("channel_alias")
    proxies = settings.get("proxy_servers") or {}
    return SettingsSource(
        origin,
        conda_channel=_text(mirrors[0]) if mirrors else _channel_under(parent),
        http_proxy=_text(proxies.get("http")),
        https_proxy=_text(proxies.get("https")),
        authorities=_existing(settings.get("ssl_verify")),
    )


def _read_docker(origin: str, text: str) -> SettingsSource:
    proxies = json.loads(text)["proxies"]["default"]
    return SettingsSource(
        origin,
        http_proxy=_text(proxies.get("httpProxy")),
        https_proxy=_text(proxies.get("httpsProxy")),
        no_proxy=_text(proxies.get("noProxy")),
    )


def _variable(*names: str) -> str | None:
    for name in names:
        if value := os.environ.get(name, "").strip():
            return value
    return None


def _text(value: object) -> str | None:
    if isinstance(value, str):
        return value.strip() or None
    return None


def _existing(*names: str | None) -> tuple[Path, ...]:
    # Unlike pathlib's, these calls do not raise for an unknown user or a closed folder.
    paths = (os.path.expanduser(name) for name in names if name)  # noqa: PTH111
    return tuple(Path(path) for path in paths if os.path.isfile(path))  # noqa: PTH113


def _without_index_name(index: str | None) -> str | None:
    """Return the address of an index that uv lets be written `name=address`."""
    name, _, address = (index or "").partition("=")
    if address and "://" not in name:
        return address
    return index


def _channel_under(parent: str | None) -> str | None:
    if not parent:
        return None
    return f"{parent.rstrip('/')}/{_CHANNEL}"
