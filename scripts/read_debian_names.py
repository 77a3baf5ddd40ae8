"""Refresh imagebuild/scaffold/debian_names.txt: the packages that the default base can install.

    apt-get update && python scripts/read_debian_names.py

Run it on the default base's release of Debian. `init` holds a Dockerfile's packages to this list.
"""

import platform
import re
import subprocess
import sys
import textwrap
from collections import Counter
from email.parser import HeaderParser
from pathlib import Path

from imagebuild.model.defaults import DEFAULT_BASE
from imagebuild.scaffold import system_packages
from imagebuild.util.files import write_atomically

# No image of a Python program installs these, and they are half of the archive.
OTHER_SECTIONS = {
    *("doc", "debug", "games", "gnu-r", "golang", "haskell", "javascript", "kde", "kernel", "lisp"),
    *("localization", "mail", "ocaml", "perl", "php", "ruby", "rust", "hamradio", "cli-mono"),
}
OTHER_NAMES = re.compile(r"(golang|node|librust|libghc)-.*|lib.*-java|.*-(cross|doc|dbg|examples)")


def main() -> None:
    release = platform.freedesktop_os_release()
    if not DEFAULT_BASE.startswith(f"{release['ID']}:{release['VERSION_ID']}-"):
        sys.exit(f"Run this on {DEFAULT_BASE}.")
    listing = subprocess.check_output(["apt-cache", "dumpavail"], text=True)
    names = set()
    providers: Counter[str] = Counter()
    for stanza in listing.strip().split("\n\n"):
        package = HeaderParser().parsestr(stanza)
        if package.get("Filename", "").startswith(("pool/main/", "pool/updates/main/")):
            providers.update(re.findall(r"(?:^|, )([^\s,]+)", package.get("Provides", "")))
            if package["Section"] not in OTHER_SECTIONS or package["Priority"] != "optional":
                names.add(package["Package"])
    # apt installs a virtual package that only one other provides, such as libz-dev.
    names.update(name for name, count in providers.items() if count == 1 and name.endswith("-dev"))
    kept = []
    for name in sorted(names):
        if not OTHER_NAMES.fullmatch(name) and not system_packages.is_supplied(name):
            kept.append(name)
    lines = textwrap.wrap(" ".join(kept), 100, break_on_hyphens=False, break_long_words=False)
    head = f"# Packages of {DEFAULT_BASE}, written by scripts/read_debian_names.py"
    target = Path(system_packages.__file__).with_name("debian_names.txt")
    write_atomically(target, "\n".join([head, *lines, ""]))


if __name__ == "__main__":
    main()
