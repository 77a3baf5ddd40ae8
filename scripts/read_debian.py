"""Refresh what imagebuild knows from Debian's archive.

    python scripts/read_debian.py

compat/data/debian.json        the package of each shared library
compat/data/debian_needs.json  the programs and libraries that pure Python packages depend on
diagnosis/data/providers.json  the package of each program, header and pkg-config module

It reads the archive that this host's apt uses. What few packages of Debian use is left out, since
wheels and their builds do not use that either.
"""

import gzip
import json
import lzma
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from email.parser import HeaderParser
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name

from imagebuild.compat.datafiles import DATA_FOLDER, FORMAT, load_data
from imagebuild.diagnosis.providers import DATA_FILE
from imagebuild.render.stages import SHARED_PACKAGES
from imagebuild.util.files import write_atomically

SUITES = {"11": "bullseye", "12": "bookworm", "13": "trixie"}
DEFAULT_RELEASE = "12"
FEWEST_USERS = 3  # source packages
FEWEST_BUILDS = 5  # that use a package's programs or headers
MOST_FILES = 60  # of one kind in one package, beyond which they are of no general use
LIBRARY = r"(?:usr/)?lib/(?:x86_64-linux-gnu/)?([^/\s]+\.so\.\d+(?:\.\d+)?)"
PYTHON_PROJECT = r"usr/lib/python3/dist-packages/([\w.]+)(?:-[^/\s]+)?\.(?:dist|egg)-info\S*"
PROVIDED = {
    "programs": r"(?:usr/)?s?bin/([^/\s]+)",
    "headers": r"usr/include/(?:x86_64-linux-gnu/)?(\S+)",
    "modules": r"usr/(?:lib|lib/x86_64-linux-gnu|share)/pkgconfig/([^/\s]+)\.pc",
    "links": r"usr/lib/(?:x86_64-linux-gnu/)?lib([^/\s]+)\.so",
}
HEAD = f'"format": {FORMAT}, "source": "written by scripts/read_debian.py"'
Stanza = dict[str, str]


def archive_file(path: str) -> bytes:
    """Download a file of the archive, with apt's own settings."""
    command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    addresses = subprocess.check_output(command, text=True).split()
    address = next(a for a in addresses if a.endswith("/debian/")) + path
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "download")
        subprocess.run(["/usr/lib/apt/apt-helper", "download-file", address, file], check=True)
        return file.read_bytes()


def read_stanzas(path: str) -> list[Stanza]:
    """Return the entries of a list of packages."""
    listing = lzma.decompress(archive_file(path)).decode()
    return [dict(HeaderParser().parsestr(each)) for each in listing.strip().split("\n\n")]


def dependencies(
    package: Stanza, fields: Collection[str] = ("Pre-Depends", "Depends")
) -> list[str]:
    """Return the first choice of each of a package's dependencies."""
    clauses = ",".join(package.get(field, "") for field in fields).split(",")
    return [re.split(r"[ :]", clause.strip())[0] for clause in clauses if clause.strip()]


def named_in_table(key: str) -> set[str]:
    """Return all that the rows of needs.toml list under a key."""
    table = load_data("needs.toml")
    names = set()
    for row in (*table["needs"], *table["builds"]):
        names.update(row.get(key, ()))
    return names


class Suite:
    """One release of Debian."""

    def __init__(self, codename: str) -> None:
        self._folder = f"dists/{codename}/main"
        stanzas = read_stanzas(f"{self._folder}/binary-amd64/Packages.xz")
        self.packages = {each["Package"]: each for each in stanzas}
        self.users: dict[str, set[str]] = defaultdict(set)
        for name, package in self.packages.items():
            for needed in dependencies(package):
                self.users[needed].add(package.get("Source", name).split()[0])

    @cached_property
    def always_installed(self) -> set[str]:
        """The packages of the smallest base and of our system image, with what they need."""
        packages = self.packages
        names = [name for name, each in packages.items() if each.get("Priority") == "required"]
        names += SHARED_PACKAGES["apt"]
        for name in names:  # which grows
            names += [each for each in dependencies(packages.get(name, {})) if each not in names]
        return set(names)

    def files(self, pattern: str, *, with_portable: bool = True) -> Iterator[tuple[str, list[str]]]:
        """Yield what a pattern captures of each path that it matches, and the path's packages."""
        texts = [self._native_contents]
        if with_portable:
            texts.append(self._portable_contents)
        for text in texts:
            for name, owners in re.findall(rf"(?m)^{pattern} +(\S+)$", text):
                yield name, [owner.rpartition("/")[2] for owner in owners.split(",")]

    @cached_property
    def _native_contents(self) -> str:
        return self._read_contents("amd64")

    @cached_property
    def _portable_contents(self) -> str:
        return self._read_contents("all")

    def _read_contents(self, architecture: str) -> str:
        packed = archive_file(f"{self._folder}/Contents-{architecture}.gz")
        return gzip.decompress(packed).decode(errors="replace")

    @cached_property
    def libraries(self) -> dict[str, str]:
        """The package of every soname."""
        found = {}
        for soname, names in self.files(LIBRARY, with_portable=False):
            found[soname] = max(
                names, key=lambda n: (n in self.always_installed, len(self.users[n]))
            )
        # libz.so.1.2 is the file behind the soname libz.so.1.
        return {name: found[name] for name in found if name.rpartition(".")[0] not in found}

    def usual_libraries(self, needed: Collection[str]) -> dict[str, str]:
        """Map each soname in common use to its package, or to "" if every image has it already."""
        found = {}
        for soname, name in self.libraries.items():
            if name in self.always_installed:
                found[soname] = ""
            elif len(self.users[name]) >= FEWEST_USERS or soname in needed:
                found[soname] = name
        return found

    def python_needs(self) -> dict[str, dict[str, list[str]]]:
        """Return what each pure Python package depends on, of libraries and of well-known programs.

        Such a package links to nothing, so it opens those libraries by their names.
        """
        programs: dict[str, str] = {}
        known = named_in_table("programs")
        for program, owners in self.files(PROVIDED["programs"]):
            if program in known:
                programs.update(dict.fromkeys(owners, program))
        sonames: dict[str, str] = {}
        for soname, owner in sorted(self.libraries.items(), key=lambda each: -len(each[0])):
            if owner.startswith("lib") and not owner.endswith("-dev"):
                sonames[owner] = soname  # the shortest name is the package's main library
        found = {}
        for project, (owner, *_) in self.files(PYTHON_PROJECT):
            package = self.packages.get(owner, {})
            if package.get("Architecture") != "all" or not owner.startswith("python3-"):
                continue
            needed = sorted(set(dependencies(package)) - self.always_installed)
            row = {
                "programs": [programs[name] for name in needed if name in programs],
                "libraries": [sonames[name] for name in needed if name in sonames],
            }
            if any(row.values()):
                found[str(canonicalize_name(project))] = {k: v for k, v in row.items() if v}
        return found

    def providers(self) -> dict[str, dict[str, str]]:
        """Return the programs, headers, modules and link names of each package in common use."""
        uses = {name: set(users) for name, users in self.users.items()}
        for source in read_stanzas(f"{self._folder}/source/Sources.xz"):
            for needed in dependencies(source, ("Build-Depends", "Build-Depends-Arch")):
                uses.setdefault(needed, set()).add(source["Package"])
        named = named_in_table("programs") | named_in_table("to_build")
        found = {}
        for kind, pattern in PROVIDED.items():
            owner_of = {}
            for name, owners in self.files(pattern):
                owner = max(owners, key=lambda each: len(uses.get(each, ())))
                is_usual = len(uses.get(owner, ())) >= FEWEST_BUILDS or name in named
                if is_usual and (kind == "programs" or owner not in self.always_installed):
                    owner_of[name] = owner
            if kind == "headers":
                owner_of = by_folder(owner_of, uses)
            names: dict[str, list[str]] = defaultdict(list)
            for name, owner in sorted(owner_of.items()):
                names[owner].append(name)
            found[kind] = {
                owner: " ".join(own) for owner, own in names.items() if len(own) <= MOST_FILES
            }
        return found


def by_folder(headers: Mapping[str, str], uses: Mapping[str, set[str]]) -> dict[str, str]:
    """Put each folder of headers in the place of its files, under its most used package."""
    found: dict[str, str] = {}
    for path, owner in sorted(headers.items(), key=lambda each: len(uses.get(each[1], ()))):
        folder, slash, _ = path.partition("/")
        found[folder + slash] = owner
    return found


def one_per_line(entries: Mapping[str, object]) -> str:
    """Return a JSON object with a line for each key, so that its changes are easy to read."""
    lines = [f"{json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries)]
    return "{\n" + ",\n".join(lines) + "\n}"


def main() -> None:
    needs: dict[str, dict[str, list[str]]] = {}
    wanted = named_in_table("libraries")
    rows: dict[tuple[str, str], list[str]] = defaultdict(list)
    # The default release comes first, since it names the libraries to look for in the others.
    for release in sorted(SUITES, key=lambda each: each != DEFAULT_RELEASE):
        suite = Suite(SUITES[release])
        if release == DEFAULT_RELEASE:
            needs = suite.python_needs()
            for row in needs.values():
                wanted.update(row.get("libraries", ()))
            parts = [f'"{kind}": {one_per_line(own)}' for kind, own in suite.providers().items()]
            write_atomically(DATA_FILE, "{" + ",\n".join([HEAD, *parts]) + "}\n")
        for soname, package in suite.usual_libraries(wanted).items():
            rows[soname, package].append(release)
    lines = ",\n".join(json.dumps([*key, " ".join(sorted(rows[key]))]) for key in sorted(rows))
    write_atomically(DATA_FOLDER / "debian.json", f'{{{HEAD}, "libraries": [\n{lines}\n]}}\n')
    write_atomically(
        DATA_FOLDER / "debian_needs.json", f'{{{HEAD}, "needs": {one_per_line(needs)}}}\n'
    )


if __name__ == "__main__":
    main()
