"""Solve conda specs, as a child process: rattler's threads can crash an interpreter that exits.

It reads a JSON request on standard input and prints the packages as JSON.
"""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Any

from rattler import (
    BuildString,
    Channel,
    Client,
    Gateway,
    GenericVirtualPackage,
    PackageName,
    Subdir,
    Version,
    VirtualPackage,
    solve,
)
from rattler.exceptions import SolverError

TIMEOUT = 120


async def solved(
    specs: list[str],
    constraints: list[str],
    subdir: str | None,
    glibc: str | None,
    channel: str | None,
    cache: str,
) -> list[dict[str, Any]]:
    """Return the packages that satisfy the specs. With no subdir and glibc, solve for this host."""
    if glibc is None:
        system = [package.into_generic() for package in VirtualPackage.detect()]
    else:
        system = [
            GenericVirtualPackage(PackageName(name), Version(version), BuildString("0"))
            for name, version in {"__unix": "0", "__linux": "4.18", "__glibc": glibc}.items()
        ]
    records = await solve(
        [Channel(channel or "conda-forge")],
        specs,
        constraints=constraints,
        gateway=gateway(cache),
        platforms=[Subdir(subdir) if subdir else Subdir.current(), Subdir("noarch")],
        virtual_packages=system,
    )
    return [
        {
            "name": record.name.normalized,
            "version": str(record.version),
            "filename": f"{record.subdir}/{record.file_name}",
            "sha256": (record.sha256 or b"").hex(),
            "size": record.size,
        }
        for record in records
    ]


async def needs_python(
    names: list[str], subdir: str, channel: str | None, cache: str
) -> dict[str, bool]:
    """Return whether the newest build of each package that the channel has depends on Python."""
    places = [Channel(channel or "conda-forge")], [Subdir(subdir), Subdir("noarch")]
    found = await gateway(cache).query(*places, names, recursive=False)
    records = []
    for group in found:
        records += group
    records.sort(key=lambda record: record.version)
    needs = {}
    for record in records:
        needs[record.name.normalized] = any(spec.split()[0] == "python" for spec in record.depends)
    return needs


def gateway(cache: str) -> Gateway:
    """Return a reader of channels that keeps their lists in the folder `cache`."""
    return Gateway(cache_dir=Path(cache), client=Client.default_client(timeout=TIMEOUT))


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """Return the packages for a request, or the solver's reason why there are none."""
    if "names" in request:
        return asyncio.run(needs_python(**request))
    try:
        return {"packages": asyncio.run(solved(**request))}
    except SolverError as error:
        return {"unsolvable": str(error)}


if __name__ == "__main__":
    try:
        print(json.dumps(answer(json.load(sys.stdin))), flush=True)
    except Exception as error:  # rattler's errors have no other common base
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)
