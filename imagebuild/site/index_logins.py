"""The logins of the indexes that a project names, from where pip, uv and Poetry keep them."""

import os
import re
from collections.abc import Collection
from dataclasses import replace

from imagebuild.model.dependencies import PackageIndex
from imagebuild.site.addresses import Login, host_of, read_netrc, write_netrc
from imagebuild.site.settings import Site
from imagebuild.site.tool_settings import home_netrc

_PREFIXES = ("UV_INDEX", "POETRY_HTTP_BASIC")


def with_index_logins(site: Site, indexes: Collection[PackageIndex]) -> Site:
    """Return the site with these indexes' logins. A build's steps never get them."""
    remote = [index for index in indexes if index.url.startswith("http")]
    logins = {}
    if remote and (own := home_netrc()):
        logins = read_netrc(own, {host_of(index.url) for index in remote})
    for index in remote:
        if login := _from_variables(index.name):
            logins[host_of(index.url)] = login
    if not logins:
        return site
    if site.netrc:
        logins |= read_netrc(site.netrc)
    return replace(site, host_netrc=write_netrc(logins, "indexes.netrc"))


def _from_variables(index: str) -> Login | None:
    name = re.sub(r"[^A-Z0-9]", "_", index.upper())
    for prefix in _PREFIXES:
        user = os.environ.get(f"{prefix}_{name}_USERNAME", "")
        password = os.environ.get(f"{prefix}_{name}_PASSWORD", "")
        if user or password:
            return Login(user, password)
    return None
