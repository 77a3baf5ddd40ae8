"""Compiles the bytecode of some of an image's packages, into one zip file for each.

    python compile_bytecode.py FOLDER STANDARD_LIBRARY WANTED WHEELS

WHEELS lists every wheel of the image, and WANTED those to compile. All that no wheel installed
goes by the name STANDARD_LIBRARY. This runs on the image's own Python, which may be 3.7.
"""

from __future__ import annotations

import csv
import multiprocessing
import os
import py_compile
import re
import sys
import sysconfig
import zipfile
from pathlib import Path


def sources_by_package(wheels: list[str], rest: str) -> dict[str, set[Path]]:
    """Return each wheel's Python files, apart from its tests, and all others under `rest`."""
    site = Path(sysconfig.get_path("purelib"))
    files = Path(sys.prefix, "lib").rglob("*.py")
    sources = {path for path in files if not re.search("/tests?/", str(path))}
    found: dict[str, set[Path]] = {name: set() for name in wheels}
    for record in site.glob("*.dist-info/RECORD"):
        name = re.sub(r"[-_.]+", "-", record.parent.name.partition("-")[0]).lower()
        if name in found:
            rows = csv.reader(record.read_text(encoding="utf-8").splitlines())
            found[name] |= sources & {Path(os.path.normpath(site / row[0])) for row in rows if row}
    return {**found, rest: sources.difference(*found.values())}


def compile_file(source: Path) -> str | None:
    """Compile a file, and return the path of its bytecode. Some are not valid Python."""
    # With a hash, bytecode is never used for another file of the same name, size and time.
    mode = py_compile.PycInvalidationMode.CHECKED_HASH
    try:
        return py_compile.compile(str(source), doraise=True, invalidation_mode=mode)
    except (py_compile.PyCompileError, OSError):
        return None


def main(folder: str, rest: str, wanted: str, wheels: str) -> None:
    """Write a zip file of bytecode for each wanted package."""
    sources = sources_by_package(wheels.split(), rest)
    Path(folder).mkdir()
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        work = {name: pool.imap(compile_file, sorted(sources[name]), 8) for name in wanted.split()}
        for name, results in work.items():
            with zipfile.ZipFile(Path(folder, name), "w") as archive:
                for path in filter(None, results):
                    archive.write(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
