"""Refresh imagebuild/compat/data/debian.json: the package of each of Debian's shared libraries.

    python scripts/read_debian.py

It reads the archive that this host's apt uses. A library that few programs of Debian link to is
left out, since wheels do not link to those either.
"""

import gzip
import json
import lzma
import re
import subprocess
from collections import defaultdict
from email.parser import HeaderParser

import requests

from imagebuild.compat.datafiles import DATA_FOLDER, FORMAT
from imagebuild.render.stages import SHARED_PACKAGES
from imagebuild.util.files import write_atomically

SUITES = {"11": "bullseye", "12": "bookworm", "13": "trixie"}
FEWEST_USERS = 3  # source packages
LIBRARY = re.compile(
    r"(?m)^(?:usr/)?lib/(?:x86_64-linux-gnu/)?([^/\s]+\.so\.\d+(?:\.\d+)?) +(\S+)$"
)
Packages = dict[str, dict[str, str]]


def archive_file(path: str) -> bytes:
    """Download a file of the archive."""
    command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    addresses = subprocess.check_output(command, text=True).split()
    response = requests.get(next(a for a in addresses if a.endswith("/debian/")) + path, timeout=99)
    response.raise_for_status()
    return response.content


def dependencies(package: dict[str, str]) -> list[str]:
    """Return the first choice of each of a package's dependencies."""
    clauses = f"{package.get('Pre-Depends', '')},{package.get('Depends', '')}".split(",")
    return [re.split(r"[ :]", clause.strip())[0] for clause in clauses if clause.strip()]


def always_installed(packages: Packages) -> set[str]:
    """Return the packages of the smallest base and of our system image, with what they need."""
    names = [name for name, each in packages.items() if each.get("Priority") == "required"]
    names += SHARED_PACKAGES["apt"]
    for name in names:  # which grows
        names += [each for each in dependencies(packages.get(name, {})) if each not in names]
    return set(names)


def read_suite(suite: str) -> dict[str, str]:
    """Map each soname to its package, or to "" if every image has it already."""
    listing = lzma.decompress(archive_file(f"dists/{suite}/main/binary-amd64/Packages.xz")).decode()
    stanzas = (dict(HeaderParser().parsestr(each)) for each in listing.strip().split("\n\n"))
    packages = {each["Package"]: each for each in stanzas}
    users: dict[str, set[str]] = defaultdict(set)
    for name, package in packages.items():
        for needed in dependencies(package):
            users[needed].add(package.get("Source", name).split()[0])
    present, found = always_installed(packages), {}
    contents = gzip.decompress(archive_file(f"dists/{suite}/main/Contents-amd64.gz"))
    for soname, owners in LIBRARY.findall(contents.decode(errors="replace")):
        names = [owner.rpartition("/")[2] for owner in owners.split(",")]
        name = max(names, key=lambda name: (name in present, len(users[name])))
        if name in present or len(users[name]) >= FEWEST_USERS:
            found[soname] = "" if name in present else name
    # libz.so.1.2 is the file behind the soname libz.so.1.
    return {name: found[name] for name in found if name.rpartition(".")[0] not in found}


def main() -> None:
    rows: dict[tuple[str, str], list[str]] = defaultdict(list)
    for release, suite in SUITES.items():
        for soname, package in read_suite(suite).items():
            rows[soname, package].append(release)
    lines = ",\n".join(json.dumps([*key, " ".join(rows[key])]) for key in sorted(rows))
    head = f'"format": {FORMAT}, "source": "written by scripts/read_debian.py"'
    write_atomically(DATA_FOLDER / "debian.json", f'{{{head}, "libraries": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()
