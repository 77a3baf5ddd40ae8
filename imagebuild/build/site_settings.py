"""How the site's mirrors, proxies, CA and logins reach the commands of a build, and no layer."""

import shutil
from pathlib import Path

from imagebuild.fetch import hub
from imagebuild.model.defaults import DEFAULT_BASE
from imagebuild.model.downloads import OriginKind
from imagebuild.model.recipe import Recipe
from imagebuild.model.steps import CopyFromImage
from imagebuild.oci.reference import Reference, is_loopback
from imagebuild.render.downloads import image_argument
from imagebuild.render.stages import index_argument
from imagebuild.site.addresses import host_of
from imagebuild.site.network import child_environment
from imagebuild.site.settings import Site


def write_secrets(site: Site, folder: Path) -> dict[str, Path]:
    """Write the files that our scripts read in /run/secrets, and return them by name."""
    folder.mkdir()
    mirrors = private_mirrors(site)
    mirrors["SYSTEM_MIRRORS"] = " ".join(map(" ".join, site.system_mirrors.items()))
    mirrors["HF_ENDPOINT"] = hub.endpoint(site)
    mirrors["DOWNLOAD_MIRRORS"] = " ".join(map(" ".join, hub.mirror_prefixes(site)))
    (folder / "mirrors").write_text("".join(f"{name}={value}\n" for name, value in mirrors.items()))
    (folder / "mirrors").chmod(0o444)
    if site.ca_bundle:
        shutil.copyfile(site.ca_bundle, folder / "ca").chmod(0o444)
    if site.netrc:
        shutil.copyfile(site.netrc, folder / "netrc").chmod(0o400)
    return {path.name: path for path in folder.iterdir()}


def private_mirrors(site: Site) -> dict[str, str]:
    """Return the mirrors that go as a secret, since the last stage of a Dockerfile uses them.

    An image's history keeps the build arguments of that stage.
    """
    mirrors = {"APT_MIRROR": site.apt_mirror, "PYTHON_INDEX": site.python_index}
    return {name: address for name, address in mirrors.items() if address}


def proxy_variables(site: Site) -> dict[str, str]:
    """Return the variables that name the site's proxies, with their logins."""
    environment = child_environment(site)
    variables = {}
    for name in site.proxies:
        variables[name] = variables[name.upper()] = environment[name]
    return variables


def build_arguments(site: Site) -> dict[str, str | None]:
    """Return the site's other mirrors, and its proxies, as a Dockerfile's build arguments."""
    mirrors = {
        "CONDA_CHANNEL": site.conda_channel,
        "GIT_MIRRORS": " ".join(f"{old} {new}" for old, new in site.git_mirrors.items()),
    }
    if site.registry_mirror:
        mirrors["FETCH_BASE"] = str(Reference.parse(DEFAULT_BASE).through(site.registry_mirror))
    for source, address in site.vendor_indexes.items():
        mirrors[index_argument(source)] = address
    # The engine keeps these out of the history and the cache's keys.
    proxies = dict.fromkeys(site.proxies)
    return {name: value for name, value in mirrors.items() if value} | proxies


def image_arguments(recipe: Recipe, site: Site) -> dict[str, str]:
    """Return the names at this site of the images that files come from, as build arguments."""
    arguments = {}
    for step in recipe.steps:
        if isinstance(step, CopyFromImage):
            reference = Reference.parse(step.image).through(site.registry_mirror)
            arguments[image_argument(step)] = str(reference)
    return arguments


def write_hub_token(recipe: Recipe, site: Site, folder: Path) -> dict[str, Path]:
    """Write the user's token for a Dockerfile that downloads from the hub. Return it by name."""
    if not any(each.origin.kind is OriginKind.HUB for each in recipe.locked.downloads):
        return {}
    scheme, _, token = hub.login_headers(site).get("Authorization", "").partition(" ")
    if scheme != "Bearer":
        return {}
    (folder / "hub-token").write_text(token)
    return {"HF_TOKEN": folder / "hub-token"}


def names_loopback(recipe: Recipe, site: Site) -> bool:
    """Return True if one of a recipe's downloads comes from loopback."""
    addresses = [wheel.address for wheel in recipe.locked.wheels]
    for source in recipe.locked.sources:
        addresses.append(source.archive.address if source.archive else source.package.git or "")
    for download in recipe.locked.downloads:
        is_on_hub = download.origin.kind is OriginKind.HUB
        addresses.append(hub.endpoint(site) if is_on_hub else download.origin.address)
    return any(is_loopback(host_of(each)) for each in addresses if each.startswith(("http", "git")))
