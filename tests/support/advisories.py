"""Small databases for the real scanners, with one made-up advisory for each package."""

import json
import os
import sqlite3
import struct
from contextlib import closing
from functools import reduce
from typing import NamedTuple

from tests.support.processes import output_of
from tests.support.tools import conda_program


class Advisory(NamedTuple):
    kind: str  # deb, pypi or conda
    package: str  # for deb, the source package, as Debian's advisories have it
    id: str
    rating: str = "high"
    fixed_in: str = "9999"


def grype_with(advisories, folder):
    """The variables for a grype that knows only these. Importing a database makes its tables."""
    env = {
        "PATH": f"{conda_program('grype') / 'bin'}:{os.environ['PATH']}",
        "GRYPE_DB_CACHE_DIR": str(folder / "grype"),
        "GRYPE_MATCH_UPSTREAM_KERNEL_HEADERS": "true",  # which it passes over by default
        "GRYPE_DB_AUTO_UPDATE": "false",
        "GRYPE_CHECK_FOR_APP_UPDATE": "false",
        "GRYPE_DB_VALIDATE_BY_HASH_ON_START": "false",
    }
    with closing(sqlite3.connect(folder / "vulnerability.db")) as empty, empty:
        empty.execute(
            "create table db_metadata(build_timestamp datetime, model, revision, addition)"
        )
        empty.execute("insert into db_metadata values(datetime('now'), 6, 1, 0)")
    output_of("grype", "db", "import", folder / "vulnerability.db", env=os.environ | env)
    with closing(sqlite3.connect(folder / "grype/6/vulnerability.db")) as database, database:
        _fill(database, advisories)
    return env


def _fill(database, advisories):
    def add(table, **row):
        marks = ", ".join("?" * len(row))
        statement = f"insert into {table}({', '.join(row)}) values({marks})"
        return database.execute(statement, [*row.values()]).lastrowid

    providers = {"deb": "debian", "pypi": "github", "conda": "nvd"}
    for name in providers.values():
        add("providers", id=name, date_captured="2026-01-01 00:00:00")
    blank = dict.fromkeys(["minor_version", "label_version", "channel"], "")
    debian = add(
        "operating_systems", name="debian", release_id="debian", major_version="12", **blank
    )
    for each in advisories:
        text = {"id": each.id, "severities": [{"scheme": "CHMLN", "value": each.rating, "rank": 1}]}
        found = add(
            "vulnerability_handles",
            name=each.id,
            status="active",
            provider_id=providers[each.kind],
            blob_id=add("blobs", value=json.dumps(text)),
        )
        kind = {"deb": "deb", "pypi": "python", "conda": ""}[each.kind]
        version = {"type": kind, "constraint": "< 999:0" if kind == "deb" else "< 99999999"}
        fix = {"version": each.fixed_in, "state": "fixed" if each.fixed_in else "not-fixed"}
        ranges = json.dumps({"ranges": [{"version": version, "fix": fix}]})
        link = {"vulnerability_id": found, "blob_id": add("blobs", value=ranges)}
        if kind:
            package = add("packages", ecosystem=kind, name=each.package)
            system = debian if kind == "deb" else None
            add("affected_package_handles", package_id=package, operating_system_id=system, **link)
        else:
            cpe = add("cpes", part="a", vendor="its-makers", product=each.package)
            add("affected_cpe_handles", cpe_id=cpe, **link)


def trivy_with(advisories, folder):
    """The variables for a trivy that knows only these, and asks nobody for anything."""
    buckets = {"debian 12": {}, "pip::made up": {}, "vulnerability": {}}
    for each in advisories:
        level = ["low", "medium", "high", "critical"].index(each.rating) + 1
        if each.kind == "deb":
            name, affected = "debian 12", {"FixedVersion": each.fixed_in and f"999:{each.fixed_in}"}
        else:
            ranges = {"VulnerableVersions": ["<9999"], "PatchedVersions": [each.fixed_in]}
            name, affected = "pip::made up", ranges
        buckets[name].setdefault(each.package, {})[each.id] = json.dumps(affected)
        rated = {"Severity": each.rating.upper(), "VendorSeverity": {"nvd": level}}
        buckets["vulnerability"][each.id] = json.dumps(rated)
    (folder / "trivy/db").mkdir(parents=True)
    (folder / "trivy/db/trivy.db").write_bytes(_bolt_file(buckets))
    (folder / "trivy/db/metadata.json").write_text('{"Version": 2}')
    off = ("SKIP_DB_UPDATE", "SKIP_VERSION_CHECK", "DISABLE_TELEMETRY", "OFFLINE_SCAN")
    return {
        "PATH": f"{conda_program('trivy') / 'bin'}:{os.environ['PATH']}",
        "TRIVY_CACHE_DIR": str(folder / "trivy"),
        **{f"TRIVY_{name}": "true" for name in off},
    }


def _bolt_file(buckets, page=4096):
    """A BoltDB: two meta pages, an empty list of free pages, and one leaf that holds all else."""
    root = _bolt_leaf(buckets, number=3)
    pages = len(root) // page + 1
    root = root[:12] + struct.pack("<I", pages - 1) + root[16:]
    meta = struct.pack("<4I5Q", 0xED0CDAED, 2, page, 0, 3, 0, 2, 3 + pages, 1)
    fnv = reduce(lambda sum, byte: (sum ^ byte) * 0x100000001B3 % 2**64, meta, 0xCBF29CE484222325)
    heads = [struct.pack("<QHHI", n, 4, 0, 0) + meta + struct.pack("<Q", fnv) for n in (0, 1)]
    heads.append(struct.pack("<QHHI", 2, 16, 0, 0))
    return b"".join(each.ljust(page, b"\0") for each in heads) + root.ljust(pages * page, b"\0")


def _bolt_leaf(bucket, number=0):
    elements, data = b"", b""
    for index, (key, value) in enumerate(sorted(bucket.items())):
        is_bucket = isinstance(value, dict)
        content = bytes(16) + _bolt_leaf(value) if is_bucket else value.encode()
        offset = 16 * (len(bucket) - index) + len(data)
        elements += struct.pack("<4I", is_bucket, offset, len(key), len(content))
        data += key.encode() + content
    return struct.pack("<QHHI", number, 2, len(bucket), 0) + elements + data
