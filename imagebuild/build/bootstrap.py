"""Makes a slim Debian from its archive, for a host that reaches no registry."""

import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from imagebuild.engine.bubblewrap.namespaces import SandboxError, as_root, recording_owners
from imagebuild.model.errors import NetworkError, OutsideError
from imagebuild.site.network import child_environment
from imagebuild.site.settings import Site
from imagebuild.util.disks import full_disk_error, is_full_disk
from imagebuild.util.files import cache_folder, cache_path, scratch_folder
from imagebuild.util.intact import keep_intact
from imagebuild.util.programs import capture

_EPOCH = "1700000000"  # with fixed times, jobs that bootstrap on the same day get the same layer
_KEYRING = "usr/share/keyrings/debian-archive-keyring.gpg"
# Removes what mmdebstrap copied from the host, this run's options, and what slim images lack.
_SLIM_DOWN = """
cd "$1"
rm -f etc/apt/apt.conf.d/99mmdebstrap etc/hostname etc/resolv.conf
find var/lib/apt/lists -mindepth 1 -delete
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


def bootstrap_debian(
    suite: str,
    archive: Path,
    site: Site,
    notify: Callable[[str], None],
    bubblewrap: Callable[[], Path],
) -> None:
    """Write the root file system of a slim Debian to `archive`.

    An ordinary user is made root by the program that `bubblewrap` returns. If that raises
    SandboxError, mmdebstrap tries its own ways, which need a range of uids.
    """
    tools = _fetch_tools(site, notify)
    program = None
    if os.geteuid() != 0:
        with suppress(SandboxError):
            program = bubblewrap()
    is_root = os.geteuid() == 0 or program is not None
    command = [
        *("perl", str(tools / "usr/bin/mmdebstrap"), "--variant=minbase"),
        f"--keyring={tools / _KEYRING}",
        *(f"--aptopt={option}" for option in _apt_options(site, archive.parent, is_root)),
        f"--customize-hook={_SLIM_DOWN}",
        "--skip=cleanup/apt/lists",  # it would run apt once our options are gone
        *(suite, str(archive)),
        *([site.apt_mirror] if site.apt_mirror else []),
    ]
    if program is None:
        _run_tool(command, site)
        return
    with scratch_folder(tools.parent) as scratch:  # /tmp may not hold the owners' attributes
        command = recording_owners(scratch / "link-owners", command)
        options = [*as_root(real_root=False), "--setenv", "TMPDIR", str(scratch)]
        options += ["--cap-drop", "CAP_SYS_ADMIN"]  # or it tries mounts that need the real root
        _run_tool([str(program), *options, *command], site)


def _apt_options(site: Site, scratch: Path, is_root: bool) -> list[str]:
    options = ['Acquire::Languages "none"', 'Acquire::Retries "3"']
    if site.ca_bundle:
        options.append(f'Acquire::https::CaInfo "{site.ca_bundle}"')
    if site.apt_mirror and site.netrc:
        # apt gives a login to a plain-HTTP mirror only if the entry names that scheme.
        scheme = site.apt_mirror.partition(":")[0]
        netrc = scratch / "netrc"
        netrc.write_text(site.netrc.read_text().replace("machine ", f"machine {scheme}://"))
        options.append(f'Dir::Etc::netrc "{netrc}"')
    if is_root:  # apt's own user may not read our files
        options.append('APT::Sandbox::User "root"')
    return options


def _fetch_tools(site: Site, notify: Callable[[str], None]) -> Path:
    tools = cache_folder("tools") / "mmdebstrap"
    return keep_intact(tools, lambda: _download_tools(tools, site, notify))


def _download_tools(tools: Path, site: Site, notify: Callable[[str], None]) -> None:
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


def _run_tool(
    command: Sequence[str], site: Site, *, folder: Path | None = None, check: bool = True
) -> None:
    environment = {**child_environment(site), "LC_ALL": "C", "SOURCE_DATE_EPOCH": _EPOCH}
    done = capture(command, cwd=folder, env=environment, stderr=subprocess.STDOUT)
    if is_full_disk(done.stdout):
        raise full_disk_error(cache_path())
    if check and done.returncode:
        lines = done.stdout.splitlines() or [f"{command[0]} said nothing"]
        reason = next((line for line in lines if line.startswith("E: ")), lines[-1])
        raise OutsideError(
            f"No registry answers, and the base could not be bootstrapped: {reason}",
            "Check the network, or name an apt or registry mirror in the site settings."
            " Bootstrapping needs root, or user namespaces.",
        )
