"""Record what this checkout makes and offers: `python -m tests.release.record NAME`.

tests/release/NAME must hold the inputs: `project/` with a matrix, and `site/` with settings.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from unittest.mock import patch

from imagebuild.engine.connecting import connect_engine
from tests.support import release as reading
from tests.support.cli import imagebuild
from tests.support.engines import running_engine
from tests.support.fake_torch import write_stack
from tests.support.index import serve_index
from tests.support.release import attributes, key_paths, leaves, parameters, public
from tests.support.workspace import TORCH_ID, Workspace

FUNCTIONS = (
    *(f":{name}" for name in ("check", "clean", "container", "diff", "doctor", "explain")),
    *(f":{name}" for name in ("export", "launcher", "run_command", "size", "verify")),
    *(f":{name}" for name in ("write_probe", "NeedOverrides", "RunOptions")),
    *(f":Project.{name}" for name in ("load", "init", "plan", "changes", "jobs", "lock")),
    *(f":Project.{name}" for name in ("render", "build", "push", "images", "why", "login")),
    *(f":Project.{name}" for name in ("prune", "catalog")),
    "cli.app:main",
    "compat.judge:judge",
    "lock.locking:current_lock",
    "lock.locking:update_lock",
    "matrix.plan:load_plan",
    "render.recipes:recipes_for",
    "site.settings:load_site",
)
VALUES = (
    "model.cell:Cell",
    "model.claims:Claims",
    "model.finding:Finding",
    "model.locked:LockedImage",
    "model.locked:Stack",
    "model.needs:RuntimeNeeds",
    "model.recipe:Recipe",
)
ERRORS = ("Imagebuild", "Failed", "Input", "Outside", "Engine", "Network", "Disk")
IMAGE = {
    "targets": {"gpus": ["H800"]},
    "runtime": {"shm_size": "2g", "memlock": "64k", "stack": "32m", "infiniband": "none"},
    "tests": ["python -c 'import torch'"],
}


def record(release, scratch, index):
    workspace = Workspace(scratch / "built", {"IMAGEBUILD_PYTHON_INDEX": index.url}, "example")
    workspace.folder.mkdir()
    workspace.write(**IMAGE).build()
    engine, image = connect_engine(), f"example:{TORCH_ID}"
    report = public(":verify")(image)
    labels = engine.image(image).labels
    write_json(release / "labels.json", labels)
    (release / "report.json").write_text(workspace.run("verify", image, "--json").stdout)
    with_engine = reading.engine_outputs(workspace, scratch, engine)
    shutil.copy(scratch / "catalog/catalog.json", release)
    write_json(release / "host.json", with_engine["doctor"])

    project = record_project(release, scratch)
    offline = reading.offline_outputs(project, release / "host.json")
    returned = reading.returned_values(project)
    surface = {
        "commands": {
            name: reading.usage(reading.command(*name.split()))
            for name in ["", *reading.command().commands]
        },
        "json": {name: sorted(key_paths(value)) for name, value in offline.items()},
        "json_with_engine": {name: sorted(key_paths(value)) for name, value in with_engine.items()},
        "labels": sorted(reading.dockerfile_labels(project)),
        "blocks": blocks(project),
        "signatures": {path: parameters(public(path)) for path in FUNCTIONS + VALUES},
        "values": {path: attributes(public(path)) for path in VALUES},
        "errors": dict(map(error, ERRORS)),
        "returned": {name: attributes(type(value)) for name, value in returned.items()},
        "report": attributes(type(report)),
        "cells": {each.cell.id: read(each.cell) for each in returned["load_plan"].images},
        "site": site(release),
    }
    write_json(release / "surface.json", surface)


def record_project(release, scratch):
    """Of the rendered folders, one listing is kept."""
    imagebuild("lock", cwd=release / "project")
    project = reading.copy_project(release, scratch)
    imagebuild("render", cwd=project)
    listing = Path("dockerfiles", TORCH_ID, ".rendered.json")
    (release / "project" / listing.parent).mkdir(parents=True, exist_ok=True)
    shutil.copy(project / listing, release / "project" / listing)
    return project


def blocks(project):
    """The refusal of an unknown block lists them."""
    (project / "blocks.j2").write_text("{% block unknown %}{% endblock %}")
    refusal = imagebuild("render", cwd=project, status=2).stderr
    return re.findall(r"\w+", refusal.partition("The blocks are")[2])


def error(name):
    kind = public(path := f"model.errors:{name}Error")
    bases = [base.__name__ for base in kind.__mro__[1:]]
    return path, {"exit_status": kind.exit_status, "bases": bases}


def site(release):
    variables = {"IMAGEBUILD_SETTINGS": str(release / "site/settings.yaml"), "MIRROR_TOKEN": "x"}
    with patch.dict(os.environ, variables, IMAGEBUILD_REGISTRY_MIRROR=""):
        values = read(public("site.settings:load_site")())
    return {name: value for name, value in values.items() if name not in ("ca_bundle", "netrc")}


def read(value):
    return {field.name: sorted(leaves(getattr(value, field.name))) for field in fields(value)}


def write_json(path, value):
    """What fits on a line stays on one."""

    def text(value, indent):
        line = json.dumps(value)
        if len(line) <= 160 or not isinstance(value, dict | list):
            return line
        inner = indent + " "
        if isinstance(value, list):
            items = [text(item, inner) for item in value]
        else:
            items = [f"{json.dumps(key)}: {text(item, inner)}" for key, item in value.items()]
        return f"{line[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{line[-1]}"

    path.write_text(text(value, "") + "\n")


def main(name):
    with ExitStack() as scope:
        scratch = Path(scope.enter_context(tempfile.TemporaryDirectory()))
        (scratch / "wheels").mkdir()
        write_stack(scratch / "wheels")
        index = scope.enter_context(serve_index(scratch / "wheels"))
        os.environ["IMAGEBUILD_REGISTRY_MIRROR"] = index.root.removeprefix("http://")
        os.environ["IMAGEBUILD_SETTINGS"] = os.devnull
        os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
        os.environ |= scope.enter_context(running_engine("20")).env
        record(reading.FOLDER / name, scratch, index)


if __name__ == "__main__":
    main(*sys.argv[1:])
