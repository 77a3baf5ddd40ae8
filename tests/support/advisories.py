"""Small databases for the real scanners, with one made-up advisory for each package."""

import json
import os
import sqlite3
from contextlib import closing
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
