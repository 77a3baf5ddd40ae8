"""Install hash-pinned conda packages as a plain tree of files.

    python conda_install.py LIST DESTINATION PREFIX

LIST has a `sha256  subdir/filename` line for each package. The files land in DESTINATION, ready
to be moved to PREFIX. CONDA_CHANNEL names a mirror of conda-forge, or a folder laid out like one.
With KEEP_LICENSES set, the packages' licences go in DESTINATION/licenses.

This script needs only py-rattler, so that a Dockerfile and imagebuild can both run it.
"""

import asyncio
import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from rattler import Channel, Client, RepoDataRecord, Subdir, install
from rattler.package_streaming import download_to_path

TIMEOUT = 600
# These record when and where the installation ran.
BOOKKEEPING = ("conda-meta", "CACHEDIR.TAG", ".guard")


async def checked_record(client: Client, sha256: str, name: str, work: Path) -> RepoDataRecord:
    channel = os.environ.get("CONDA_CHANNEL") or Channel("conda-forge").base_url
    if "://" in channel:
        archive = work / Path(name).name
        await download_to_path(client, f"{channel.rstrip('/')}/{name}", archive)
    else:
        archive = Path(channel, name)
    digest = hashlib.sha256()
    with archive.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    if digest.hexdigest() != sha256:
        raise ValueError(f"{name} has the hash {digest.hexdigest()}, not the locked {sha256}")
    return await RepoDataRecord.from_package_archive(archive)


def copy_licenses(unpacked: Path, destination: Path) -> None:
    folders = list(unpacked.glob("*/info/licenses"))
    if not folders:
        raise ValueError("the packages have no licence to pass on")
    for folder in folders:
        shutil.copytree(folder, destination, dirs_exist_ok=True)


async def install_listed(listing: Path, destination: Path, prefix: str) -> None:
    pins = [line.split() for line in listing.read_text().splitlines() if line.strip()[:1].isalnum()]
    subdirs = {name.partition("/")[0] for _, name in pins} - {"noarch"}
    client = Client.default_client(timeout=TIMEOUT)
    destination.mkdir(parents=True, exist_ok=True)
    # Files are hard links into this folder, so that once it is gone they are the only copies.
    with tempfile.TemporaryDirectory(dir=destination.parent) as work:
        records = [checked_record(client, sha256, name, Path(work)) for sha256, name in pins]
        await install(
            list(await asyncio.gather(*records)),
            destination,
            cache_dir=Path(work, "unpacked"),
            platform=Subdir(subdirs.pop()) if subdirs else None,
            execute_link_scripts=False,
            show_progress=False,
            alternative_target_prefix=prefix,
        )
        if os.environ.get("KEEP_LICENSES"):
            copy_licenses(Path(work, "unpacked"), destination / "licenses")
    for path in [*(destination / name for name in BOOKKEEPING), *destination.rglob("__pycache__")]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def main(listing: str, destination: str, prefix: str) -> int:
    os.umask(0o022)
    try:
        asyncio.run(install_listed(Path(listing), Path(destination).absolute(), prefix))
    except Exception as error:  # rattler's errors have no other common base
        print(error, file=sys.stderr, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(main(*sys.argv[1:]))
