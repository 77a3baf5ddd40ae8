"""The schema of imagebuild's settings file, in a module of its own as pydantic imports slowly."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PlainValidator, ValidationInfo

from imagebuild.model.sizes import parse_limit
from imagebuild.site import addresses
from imagebuild.site.tool_settings import SettingsSource
from imagebuild.util.forms import FormatVersion, Many, Section, read_form, read_with, text_of


def _existing_file(value: object, info: ValidationInfo) -> Path:
    assert isinstance(info.context, Path)
    try:
        path = info.context / Path(text_of(value)).expanduser()
        if path.is_file():
            return path
    except (OSError, RuntimeError):  # a name too long, or the home of an unknown user
        pass
    raise ValueError(f"there is no file {value!r}; a relative path starts beside the settings")


File = Annotated[Path, PlainValidator(_existing_file)]
Mirror = Annotated[str, read_with(addresses.mirror)]
VendorSource = Annotated[str, read_with(addresses.vendor_source)]
GitPrefix = Annotated[str, read_with(addresses.git_prefix)]
MirroredGitPrefix = Annotated[str, read_with(addresses.mirrored_git_prefix)]
MirroredPrefix = Annotated[str, read_with(addresses.mirrored_prefix)]
Proxy = Annotated[str, read_with(addresses.proxy)]


class Mirrors(Section):
    """The `mirrors` section: where each kind of package is fetched from."""

    registry: Annotated[str, read_with(addresses.registry)] | None = None
    apt: Mirror | None = None
    system: dict[MirroredPrefix, Mirror] = Field(default_factory=dict)
    downloads: dict[MirroredPrefix, Mirror] = Field(default_factory=dict)
    python: Mirror | None = None
    upload_times: Mirror | None = None
    vendors: dict[VendorSource, Mirror] = Field(default_factory=dict)
    conda: Mirror | None = None
    git: dict[MirroredGitPrefix, GitPrefix] = Field(default_factory=dict)


class Proxies(Section):
    """The `proxies` section."""

    http: Proxy | None = None
    https: Proxy | None = None
    no_proxy: Many[Annotated[str, read_with(lambda hosts: "".join(hosts.split()))]] = ()


class SettingsFile(Section):
    """The whole settings file."""

    version: FormatVersion = 1
    repository: Annotated[str, read_with(addresses.repository)] | None = None
    mirrors: Mirrors = Mirrors()
    proxies: Proxies = Proxies()
    ca: Many[File] = ()
    netrc: File | None = None
    cache_limit: Annotated[int, read_with(parse_limit)] | None = None


def read_settings(path: Path) -> SettingsSource:
    """Read a settings file. Raise InputError with every problem and its line."""
    settings = read_form(path, SettingsFile).content
    mirrors = settings.mirrors
    proxies = settings.proxies
    return SettingsSource(
        origin=str(path),
        repository=settings.repository,
        python_index=mirrors.python,
        upload_times=mirrors.upload_times,
        vendor_indexes=mirrors.vendors,
        conda_channel=mirrors.conda,
        apt_mirror=mirrors.apt,
        system_mirrors=mirrors.system,
        download_mirrors=mirrors.downloads,
        registry_mirror=mirrors.registry,
        git_mirrors=mirrors.git,
        http_proxy=proxies.http,
        https_proxy=proxies.https,
        no_proxy=",".join(proxies.no_proxy) or None,
        authorities=settings.ca,
        netrc=settings.netrc,
        cache_limit=None if settings.cache_limit is None else str(settings.cache_limit),
    )
