"""Compiles the bytecode of some groups of an image's packages, each into a folder of its own.

    python compile_bytecode.py FOLDER STANDARD_LIBRARY GROUPS WHEELS

WHEELS lists every wheel of the image, and GROUPS is JSON with the wheels of each wanted group. All
that no wheel installed goes by the name STANDARD_LIBRARY. This runs on the image's own Python,
which may be 3.7.
"""

from __future__ import annotations

import csv
import json
import os
import py_compile  # noqa: F401 (so that each compiler finds its bytecode)
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Python's output depends on what it has compiled before. So a new one starts for each batch, and a
# batch depends on its group alone.
BATCH = 250
# With a hash, bytecode is never used for another file of the same name, size and time.
COMPILER = """
import importlib.util, py_compile, sys
mode = py_compile.PycInvalidationMode.CHECKED_HASH
for source in sys.argv[1:]:
    target = "." + importlib.util.cache_from_source(source)
    try:
        py_compile.compile(source, target, doraise=True, invalidation_mode=mode)
    except py_compile.PyCompileError:
        pass  # some wheels hold files that are not valid Python
"""


def sources_by_package(wheels: list[str], rest: str) -> dict[str, set[Path]]:
    """Return each wheel's Python files, apart from its tests, and all others under `rest`."""
    site = Path(sysconfig.get_path("purelib"))
    sources: set[Path] = set()
    for folder, _, names in os.walk(Path(sys.prefix, "lib")):
        if not re.search("/tests?/", folder + "/"):
            sources.update(Path(folder, name) for name in names if name.endswith(".py"))
    found: dict[str, set[Path]] = {name: set() for name in wheels}
    for record in site.glob("*.dist-info/RECORD"):
        name = re.sub(r"[-_.]+", "-", record.parent.name.partition("-")[0]).lower()
        if name in found:
            rows = csv.reader(record.read_text(encoding="utf-8").splitlines())
            paths = (row[0] for row in rows if row and row[0].endswith(".py"))
            found[name] |= sources & {Path(os.path.normpath(site / path)) for path in paths}
    return {**found, rest: sources.difference(*found.values())}


def compile_batch(folder: Path, sources: list[str]) -> None:
    """Compile files in a new interpreter, to their own paths under a folder."""
    command = [sys.executable, "-s", "-S", "-W", "ignore", "-c", COMPILER, *sources]
    subprocess.run(command, cwd=folder, env={"PYTHONHASHSEED": "0", "LANG": "C.UTF-8"}, check=True)


def main(output: str, rest: str, groups: str, wheels: str) -> None:
    """Write the bytecode of each group."""
    by_package = sources_by_package(wheels.split(), rest)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        batches = []
        for group, packages in json.loads(groups).items():
            folder = Path(output, group)
            folder.mkdir(parents=True)
            paths = {str(path) for name in packages for path in by_package[name] if path.is_file()}
            sources = sorted(paths)
            for start in range(0, len(sources), BATCH):
                batches.append(pool.submit(compile_batch, folder, sources[start : start + BATCH]))
        for batch in batches:
            batch.result()


if __name__ == "__main__":
    main(*sys.argv[1:])
