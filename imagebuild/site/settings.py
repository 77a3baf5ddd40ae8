"""The site's settings, gathered from our own variables and file and from those of other tools."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from imagebuild.model.errors import InputError
from imagebuild.model.sizes import GIB, parse_limit
from imagebuild.site import addresses
from imagebuild.site.addresses import Login, host_of, read_netrc, split_login, write_netrc
from imagebuild.site.certificates import kept_bundle, temporary_bundle
from imagebuild.site.tool_settings import SettingsSource, home_netrc, tool_sources
from imagebuild.util.files import check_decoded, user_folder

_SYSTEM_SETTINGS = Path("/etc/imagebuild/settings.yaml")
_VARIABLES = (
    "repository",
    "python_index",
    "upload_times",
    "conda_channel",
    "apt_mirror",
    "registry_mirror",
    "cache_limit",
)
_CACHE_LIMIT = 50 * GIB
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Site:
    """The site's settings. No address holds credentials, so any may be shown or be an argument."""

    repository: str | None = None  # where `run torch` looks
    python_index: str | None = None
    vendor_indexes: Mapping[str, str] = field(default_factory=dict)  # by source name
    conda_channel: str | None = None  # a mirror of conda-forge
    apt_mirror: str | None = None
    registry_mirror: str | None = None  # host[:port][/path], for names on Docker Hub
    git_mirrors: Mapping[str, str] = field(default_factory=dict)  # prefix to prefix
    proxies: Mapping[str, str] = field(default_factory=dict)  # http_proxy, https_proxy, no_proxy
    ca_bundle: Path | None = None  # the host's authorities and the site's
    netrc: Path | None = None  # every mirror's credentials
    # No tool reads a proxy's credentials from a netrc. Keyed like `proxies`.
    proxy_logins: Mapping[str, Login] = field(default_factory=dict, repr=False)
    system_mirrors: Mapping[str, str] = field(default_factory=dict)  # apt's and dnf's, by prefix
    cache_limit: int = _CACHE_LIMIT  # in bytes
    upload_times: str | None = None  # the index that gives those which the mirror lacks
    host_netrc: Path | None = None  # `netrc` and the project's indexes' logins, for this host alone
    download_mirrors: Mapping[str, str] = field(default_factory=dict)  # for `files`, by prefix

    @property
    def mirrors(self) -> tuple[str, ...]:
        """The addresses of the mirrors of packages and of Git repositories."""
        single = (self.apt_mirror, self.python_index, self.conda_channel, self.upload_times)
        tables = (self.vendor_indexes, self.git_mirrors, self.system_mirrors, self.download_mirrors)
        addresses = [address for address in single if address]
        for table in tables:
            addresses += table.values()
        return tuple(addresses)


def load_site() -> Site:
    """Read the site's settings. Raise InputError if one that is used is invalid."""
    sources = [*_own_sources(), *tool_sources()]
    mirrors = _Mirrors(sources)
    proxies, proxy_logins = _proxies(sources)
    cache_limit = _strongest(sources, "cache_limit", parse_limit)
    return Site(
        repository=_strongest(sources, "repository", addresses.repository),
        python_index=mirrors.address("python_index", addresses.mirror),
        upload_times=mirrors.address("upload_times", addresses.mirror),
        vendor_indexes=mirrors.address_table("vendor_indexes"),
        conda_channel=mirrors.address("conda_channel", addresses.mirror),
        apt_mirror=mirrors.address("apt_mirror", addresses.mirror),
        registry_mirror=mirrors.address("registry_mirror", addresses.registry),
        git_mirrors=mirrors.address_table("git_mirrors"),
        system_mirrors=mirrors.address_table("system_mirrors"),
        download_mirrors=mirrors.address_table("download_mirrors"),
        proxies=proxies,
        ca_bundle=temporary_bundle(_authorities(sources)),
        netrc=mirrors.netrc(),
        proxy_logins=proxy_logins,
        cache_limit=_CACHE_LIMIT if cache_limit is None else cache_limit,
    )


def _authorities(sources: Sequence[SettingsSource]) -> Iterator[Path]:
    for source in sources:
        yield from source.authorities


def site_authorities() -> Path:
    """Return the site's CA bundle alone, in a file that outlasts this process."""
    sources = (*_own_sources(), *tool_sources())
    return kept_bundle(_authorities(sources))


def settings_file() -> Path | None:
    """Return the path of imagebuild's settings file, or None if there is none."""
    if named := os.environ.get("IMAGEBUILD_SETTINGS"):
        if named == os.devnull:
            return None
        return Path(named)
    usual = (user_folder("config") / "imagebuild" / "settings.yaml", _SYSTEM_SETTINGS)
    return next((path for path in usual if os.access(path, os.F_OK)), None)


def _own_sources() -> Iterator[SettingsSource]:
    for name in _VARIABLES:
        variable = f"IMAGEBUILD_{name.upper()}"
        if value := os.environ.get(variable, "").strip():
            yield SettingsSource(variable, **{name: value})  # type: ignore[arg-type]
    if path := settings_file():
        from imagebuild.site.settings_file import read_settings

        yield read_settings(path)


def _strongest(
    sources: Sequence[SettingsSource], name: str, reader: Callable[[str], _Value]
) -> _Value | None:
    """Return the strongest source's value. Weaker ones are not used, so they are not checked."""
    for source in sources:
        if value := getattr(source, name):
            if Path(source.origin).is_absolute():  # a file, and not a variable
                check_decoded(value, Path(source.origin))
            try:
                return reader(value)
            except ValueError as error:
                raise InputError(
                    f"Cannot use the {name.replace('_', ' ')} in {source.origin}: {error}.",
                    "Correct it there, or set another in imagebuild's settings file.",
                ) from None
    return None


def _proxies(sources: Sequence[SettingsSource]) -> tuple[dict[str, str], dict[str, Login]]:
    proxies = {}
    logins = {}
    for name in ("http_proxy", "https_proxy"):
        if address := _strongest(sources, name, addresses.proxy):
            proxies[name], login = split_login(address)
            if login:
                logins[name] = login
    if proxies:
        exempt = _strongest(sources, "no_proxy", str)
        if exempt:
            proxies["no_proxy"] = exempt
    return proxies, logins


class _Mirrors:
    """Hands out the mirrors' addresses, and keeps the credentials that they held."""

    def __init__(self, sources: Sequence[SettingsSource]) -> None:
        self._sources = sources
        self._hosts: set[str] = set()
        self._logins: dict[str, Login] = {}

    def address(self, name: str, reader: Callable[[str], str]) -> str | None:
        address = _strongest(self._sources, name, reader)
        if not address:
            return None
        return self._take_login(address).rstrip("/")

    def address_table(self, name: str) -> dict[str, str]:
        given = []
        for source in self._sources:
            given += getattr(source, name).items()
        return {key: self._take_login(address) for key, address in given}

    def netrc(self) -> Path | None:
        """Write the builds' netrc. Of the user's own netrc, it gets only the mirrors' logins."""
        logins: dict[str, Login] = {}
        hosts = self._hosts - set(self._logins)
        if hosts:
            own = home_netrc()
            if own:
                logins = read_netrc(own, hosts)
        for source in reversed(self._sources):
            if source.netrc:
                logins |= read_netrc(source.netrc)
        logins |= self._logins
        if not logins:
            return None
        return write_netrc(logins)

    def _take_login(self, address: str) -> str:
        bare, login = split_login(address)
        self._hosts.add(host_of(bare))
        if login is None or address.startswith("ssh://"):  # its user name is no secret
            return address
        if self._logins.setdefault(host_of(bare), login) != login:
            raise InputError(
                f"The settings give two different logins for {host_of(bare)}.",
                "Use one login for each host: that is all that a netrc file can hold.",
            )
        return bare
