"""What images are built on: the base, pulled or bootstrapped, and the system image above it.

A system image is made once and reused, since no two runs of apt give the same layer.
"""

import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Final, TypeVar

from imagebuild.build.order import base_depth
from imagebuild.build.session import BuildLog, BuildSession
from imagebuild.compat.bases import describe_base
from imagebuild.engine.client import Engine, PullError
from imagebuild.engine.interface import is_full_disk
from imagebuild.engine.ledger import record
from imagebuild.layers.pipeline import Foundation
from imagebuild.layers.transfer import (
    CachedImage,
    CannotSpliceError,
    cached_image,
    fetched_image,
    load_image,
)
from imagebuild.model.claims import BASE_ORIGIN_LABEL, BOOTSTRAPPED, MADE_LABEL, PULLED, UNCHECKED
from imagebuild.model.errors import DiskError, ImagebuildError, NetworkError, OutsideError
from imagebuild.model.recipe import Recipe
from imagebuild.model.stack import Platform
from imagebuild.publish.changes import can_pull
from imagebuild.registry.reference import Reference
from imagebuild.registry.repository import Registry
from imagebuild.site.files import cache_folder, scratch_folder
from imagebuild.site.locks import named_lock
from imagebuild.site.network import child_environment
from imagebuild.site.programs import capture
from imagebuild.site.settings import Site
from imagebuild.site.tasks import TaskGroup

SYSTEM_REPOSITORY: Final = "imagebuild-system"
_Made = TypeVar("_Made")
BOOTSTRAP_REPOSITORY: Final = "imagebuild-bootstrap"
_IMPORT_SETTINGS = [
    "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    f"LABEL {MADE_LABEL}=base",
    'CMD ["bash"]',
]
_EPOCH = "1700000000"  # with fixed times, jobs that bootstrap on the same day get the same layer
_KEYRING = "usr/share/keyrings/debian-archive-keyring.gpg"
# Removes what mmdebstrap copied from the host, this run's options, and what slim images lack.
_SLIM_DOWN = """
cd "$1"
rm -f etc/apt/apt.conf.d/99mmdebstrap etc/hostname etc/resolv.conf
for folder in doc info locale man; do
    find "usr/share/$folder" -type f ! -name copyright -delete
    echo "path-exclude=/usr/share/$folder/*"
done > etc/dpkg/dpkg.cfg.d/slim
echo 'path-include=/usr/share/doc/*/copyright' >> etc/dpkg/dpkg.cfg.d/slim
echo force-unsafe-io >> etc/dpkg/dpkg.cfg.d/slim
"""
# The host's hooks would act on the system's own lists and caches.
_PRIVATE_APT = """
Dir::State::Lists "{folder}/lists"; Dir::Cache "{folder}"; Acquire::Languages "none";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""


@dataclass(frozen=True)
class BaseImage:
    """A base image that the engine has."""

    reference: str  # the engine has it under this name
    id: str
    origin: str


class SystemImages:
    """The bases and system images of one run. Each is tried once, whichever thread asks."""

    def __init__(self, session: BuildSession) -> None:
        self._session = session
        self._bases: dict[str, BaseImage | ImagebuildError] = {}
        self._references: dict[str, str | ImagebuildError] = {}
        self._found: dict[str, str | ImagebuildError | None] = {}
        self._published: set[str] = set()

    def base(self, recipe: Recipe, log: BuildLog) -> BaseImage:
        """Return the recipe's base image, pulling or bootstrapping it if need be."""
        engine, site, options = self._session.engine, self._session.site, self._session.options
        obtain = partial(obtain_base, recipe.base, recipe.cell.platform, engine, site)
        obtain = partial(obtain, refresh=options.refresh, notify=log.message)
        return _make_once(self._bases, f"base-{recipe.system_hash}", obtain)

    def reference(self, recipe: Recipe, log: BuildLog) -> str:
        """Return the local name of the recipe's system image, fetching or building it first."""
        return _make_once(
            self._references,
            _public_tag(recipe),
            lambda: self._existing(recipe, log) or self._build(recipe, log),
        )

    def foundation(self, recipe: Recipe, log: BuildLog, background: TaskGroup) -> Foundation:
        """Return what the recipe's stack rests on. A new system image is built meanwhile."""
        engine = self._session.engine

        def system() -> CachedImage:
            return cached_image(engine, self.reference(recipe, log))

        if recipe.has_own_system:
            return Foundation.of(system())
        if self._existing(recipe, log):
            return Foundation.of(image := system(), base_depth(image.config))
        building = background.start(system)
        return Foundation(cached_image(engine, self.base(recipe, log).id), building)

    def publish(self, recipe: Recipe) -> None:
        """Push the recipe's system image for other machines, once an image on it has passed."""
        session, tag = self._session, _public_tag(recipe)
        if session.publisher is None or tag in self._published:
            return
        self._published.add(tag)
        made = self._references.get(tag)
        if isinstance(made, str):
            session.publisher.publish_system(session.engine.image(made).id, tag)
        elif session.publisher.registry.digest(tag) is None:  # an earlier run may have been cut off
            prefix = f"{SYSTEM_REPOSITORY}:{recipe.system_hash}-"
            for image in session.engine.images_labelled(f"{MADE_LABEL}=system"):
                if any(name.startswith(prefix) for name in image.tags):
                    session.publisher.publish_system(image.id, tag)
                break

    def _existing(self, recipe: Recipe, log: BuildLog) -> str | None:
        """Return the local name of a system image that need not be built."""
        if self._session.options.refresh:
            return None

        def find() -> str | None:
            if fetched := self._fetch(recipe, log):
                return fetched
            name = _name_on(self.base(recipe, log), recipe)
            return name if self._session.engine.find_image(name) else None

        return _make_once(self._found, f"found-{recipe.system_hash}", find)

    def _fetch(self, recipe: Recipe, log: BuildLog) -> str | None:
        """Take the published system image. An engine that pulled it might not keep its blobs."""
        session, tag = self._session, _public_tag(recipe)
        if session.publisher is None:
            return None
        registry = session.publisher.registry
        with suppress(NetworkError, CannotSpliceError):
            remote = registry.read_image(tag, recipe.cell.platform)
            if remote and session.freshness.has_right_base(remote.labels, recipe):
                name = _local_name(recipe, remote.config_digest)
                if not session.engine.find_image(name):
                    image = load_image(
                        session.engine, fetched_image(registry, remote), session.site
                    )
                    record(image.id)
                    session.engine.tag(image.id, name)
                log.line(f"Reusing {session.publisher.repository}:{tag}")
                self._published.add(tag)
                return name
        return None

    def _build(self, recipe: Recipe, log: BuildLog) -> str:
        session = self._session
        base = self.base(recipe, log)
        name = _name_on(base, recipe)
        if not session.options.refresh and session.engine.find_image(name):
            return name  # another process has just built it
        log.step("system")
        image = session.build_stage(
            recipe,
            "system",
            log,
            start=base.id,
            arguments={"BASE": base.reference},
            labels={BASE_ORIGIN_LABEL: base.origin},
            no_cache=session.options.refresh,
        )
        session.engine.tag(image.id, name)
        return name


def _public_tag(recipe: Recipe) -> str:
    return f"system-{recipe.system_hash}"


def _local_name(recipe: Recipe, origin_id: str) -> str:
    return f"{SYSTEM_REPOSITORY}:{recipe.system_hash}-{origin_id.removeprefix('sha256:')[:8]}"


def _name_on(base: BaseImage, recipe: Recipe) -> str:
    """Name the system image on a base. An unchecked one may later prove to be the pin itself."""
    name = _local_name(recipe, base.id)
    return f"{name}-{UNCHECKED}" if base.origin == UNCHECKED else name


def _make_once(
    known: dict[str, _Made | ImagebuildError], key: str, make: Callable[[], _Made]
) -> _Made:
    """Return what `make` gave for this key the first time, or raise its error again."""
    with named_lock(key):
        if key not in known:
            try:
                known[key] = make()
            except ImagebuildError as error:
                known[key] = error
    outcome = known[key]
    if isinstance(outcome, ImagebuildError):
        raise outcome
    return outcome


def obtain_base(
    base: str,
    platform: Platform,
    engine: Engine,
    site: Site,
    *,
    refresh: bool = False,
    notify: Callable[[str], None],
) -> BaseImage:
    """Return the base from the engine or its registry or, failing both, bootstrap Debian."""
    mirrored = str(Reference.parse(base).through(site.registry_mirror))
    local = _find_local(engine, [base, mirrored], platform)
    if local is None and engine.find_image(mirrored):
        # The classic store keeps one platform under a name, so this one goes by its own digest.
        mirrored = _platform_reference(mirrored, platform, site)
        local = _find_local(engine, [mirrored], platform)
    if local and not refresh:
        return local
    try:
        return BaseImage(mirrored, engine.pull(mirrored, platform).id, PULLED)
    except PullError as error:
        if local:
            notify(f"{base} could not be pulled again, so the local copy serves.")
            return local
        if can_pull(base, site):
            raise PullError(error.message, "Check the engine's own proxy, CA and login.") from error
        # `docker load` keeps no digest.
        if loaded := _find_local(engine, [base.partition("@")[0]], platform):
            notify(f"{base} cannot be pulled, so {loaded.reference} serves, its digest unchecked.")
            return replace(loaded, origin=UNCHECKED)
        suite = describe_base(base).debian_suite
        if suite is None or engine.architecture != platform.architecture:
            raise PullError(
                error.message,
                "Check the base's name and the network, or name a registry mirror in the site"
                " settings. Only Debian for this machine's processor can be bootstrapped.",
            ) from error
    reference = f"{BOOTSTRAP_REPOSITORY}:debian-{suite}"
    notify(
        f"No registry gives {base}. The base is {reference}, bootstrapped from Debian's archive."
    )
    with named_lock("bootstrap"):
        if refresh or engine.find_image(reference) is None:
            with scratch_folder() as scratch:
                archive = Path(scratch, "base.tar")
                _bootstrap_debian(suite, archive, site, notify)
                record(engine.import_root(archive, reference, _IMPORT_SETTINGS).id)
    return BaseImage(reference, engine.image(reference).id, BOOTSTRAPPED)


def _platform_reference(name: str, platform: Platform, site: Site) -> str:
    reference = Reference.parse(name)
    with suppress(NetworkError):
        registry = Registry(reference, site)
        if manifest := registry.for_platform(registry.manifest(reference.version), platform):
            return f"{reference.name}@{manifest.digest}"
    return name


def _find_local(engine: Engine, references: list[str], platform: Platform) -> BaseImage | None:
    for reference in references:
        image = engine.find_image(reference)
        if image and image.architecture == platform.architecture:
            return BaseImage(reference, image.id, PULLED)
    return None


def _bootstrap_debian(suite: str, archive: Path, site: Site, notify: Callable[[str], None]) -> None:
    """Write the root file system of a slim Debian to `archive`."""
    tools = _fetch_tools(site, notify)
    _run_tool(
        [
            *("perl", str(tools / "usr/bin/mmdebstrap"), "--variant=minbase"),
            f"--keyring={tools / _KEYRING}",
            *(f"--aptopt={option}" for option in _apt_options(site, archive.parent)),
            f"--customize-hook={_SLIM_DOWN}",
            *(suite, str(archive)),
            *([site.apt_mirror] if site.apt_mirror else []),
        ],
        site,
    )


def _apt_options(site: Site, scratch: Path) -> list[str]:
    options = ['Acquire::Languages "none"', 'Acquire::Retries "3"']
    if site.ca_bundle:
        options.append(f'Acquire::https::CaInfo "{site.ca_bundle}"')
    if site.apt_mirror and site.netrc:
        # apt gives a login to a plain-HTTP mirror only if the entry names that scheme.
        scheme = site.apt_mirror.partition(":")[0]
        netrc = scratch / "netrc"
        netrc.write_text(site.netrc.read_text().replace("machine ", f"machine {scheme}://"))
        options.append(f'Dir::Etc::netrc "{netrc}"')
    if os.geteuid() == 0:  # apt's own user may not read our files
        options.append('APT::Sandbox::User "root"')
    return options


def _fetch_tools(site: Site, notify: Callable[[str], None]) -> Path:
    tools = cache_folder("tools") / "mmdebstrap"
    if tools.is_dir():
        return tools
    if not all(map(shutil.which, ("apt-get", "dpkg-deb", "perl"))):
        raise NetworkError(
            "No registry answers, and only a Debian or Ubuntu host can bootstrap the base.",
            "Name a registry mirror in the site settings, or `docker load` the base image.",
        )
    notify(f"Fetching mmdebstrap into {tools}. apt checks it against the archive's signature.")
    with scratch_folder(tools.parent) as scratch:
        folder = Path(scratch)
        (folder / "lists/partial").mkdir(parents=True)
        (folder / "apt.conf").write_text(_PRIVATE_APT.format(folder=folder))
        apt = ["apt-get", "-q", "-c", str(folder / "apt.conf")]
        _run_tool([*apt, "update"], site, check=False)  # one dead source need not matter
        _run_tool([*apt, "download", "mmdebstrap", "debian-archive-keyring"], site, folder=folder)
        for package in folder.glob("*.deb"):
            _run_tool(["dpkg-deb", "--extract", str(package), str(folder / "root")], site)
        (folder / "root").rename(tools)
    return tools


def _run_tool(
    command: Sequence[str], site: Site, *, folder: Path | None = None, check: bool = True
) -> None:
    environment = {**child_environment(site), "LC_ALL": "C", "SOURCE_DATE_EPOCH": _EPOCH}
    done = capture(command, cwd=folder, env=environment, stderr=subprocess.STDOUT)
    if is_full_disk(done.stdout):
        raise DiskError("The disk is full: the base could not be bootstrapped.", "Free some space.")
    if check and done.returncode:
        lines = done.stdout.splitlines() or [f"{command[0]} said nothing"]
        reason = next((line for line in lines if line.startswith("E: ")), lines[-1])
        raise OutsideError(
            f"No registry answers, and the base could not be bootstrapped: {reason}",
            "Check the network, or name an apt or registry mirror in the site settings."
            " Bootstrapping needs root, or user namespaces with a subuid range.",
        )
