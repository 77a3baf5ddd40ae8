"""What a release promises, read in one way for tests/release/record.py and for the tests.

Only the command line and the public import paths are used, so this holds when modules move.
"""

import inspect
import json
import re
import shutil
import signal
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import fields, is_dataclass
from functools import cached_property, reduce
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import typer.main

from tests.support.cli import imagebuild
from tests.support.containers import docker
from tests.support.hosts import H800, with_nvidia_smi
from tests.support.registry import running_registry
from tests.support.small_image import load, small_image
from tests.support.workspace import TORCH_ID, Workspace

FOLDER = Path(__file__).parents[1] / "release"
RELEASES = sorted(path.parent for path in FOLDER.glob("*/surface.json"))
LOG = "RuntimeError: CUDA error: no kernel image is available for execution on the device\n"
# Enough of Debian for a push to list the system packages.
_NO_PACKAGES = """
mkdir -p /var/lib/dpkg; echo > /var/lib/dpkg/status; echo ID=debian > /etc/os-release
echo '#!/bin/sh' > /bin/dpkg-query; chmod +x /bin/dpkg-query
"""


# What the changelog has ended, with the upgrade step.
ENDED_PATHS = ("verify.verification:", "explain.reader:", "engine.client:")
ENDED_ATTRIBUTES = {"has_own_system", "hash_below_project"}


def read_json(path):
    return json.loads(path.read_text())


def promised(surface):
    """A release's surface, less what has been ended since."""
    signatures = {
        path: [each for each in parameters if each["name"] not in ENDED_ATTRIBUTES]
        for path, parameters in surface["signatures"].items()
        if not path.startswith(ENDED_PATHS)
    }
    values = {path: set(names) - ENDED_ATTRIBUTES for path, names in surface["values"].items()}
    returned = {name: set(names) - ENDED_ATTRIBUTES for name, names in surface["returned"].items()}
    return surface | {"signatures": signatures, "values": values, "returned": returned}


def copy_project(release, folder):
    return Path(shutil.copytree(release / "project", folder / "project"))


def public(path):
    """`matrix.plan:load_plan` is that name in that module, and `:check` is at the top."""
    module, _, name = path.partition(":")
    return reduce(getattr, name.split("."), import_module(f"imagebuild.{module}".rstrip(".")))


def parameters(function):
    """In order. A default is given only where it is a plain value."""
    return [
        {"name": each.name, "kind": each.kind.name, "optional": _is_optional(each)}
        | ({"default": each.default} if isinstance(each.default, str | int | None) else {})
        for each in inspect.signature(function).parameters.values()
    ]


def _is_optional(parameter):
    return parameter.default is not parameter.empty or parameter.kind.name.startswith("VAR_")


def attributes(kind):
    """The fields and properties of a class."""
    members = inspect.getmembers(kind, lambda each: isinstance(each, property | cached_property))
    names = [field.name for field in fields(kind)] + [name for name, _ in members]
    return sorted(name for name in names if not name.startswith("_"))


def leaves(value):
    """The plain values inside a value, however it nests them."""
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple | frozenset):
        return set().union(*map(leaves, value))
    return set() if value is None else {str(value)}


def key_paths(value, above=""):
    """Such as `images[].findings[].cause`."""
    if isinstance(value, list):
        return set().union(*(key_paths(item, f"{above}[]") for item in value))
    if not isinstance(value, dict):
        return set()
    paths = {f"{above}.{key}".lstrip("."): item for key, item in value.items()}
    return set(paths).union(*(key_paths(item, path) for path, item in paths.items()))


def command(*words):
    """What `main` would run for `imagebuild WORDS`."""
    with (
        patch.object(sys, "argv", ["imagebuild", *words]),
        patch.object(signal, "signal"),
        patch.object(typer.Typer, "__call__", autospec=True) as call,
    ):
        public("cli.app:main")()
    root = typer.main.get_command(call.call_args.args[0])
    return reduce(lambda group, word: group.commands[word], words, root)


def usage(command):
    """Its arguments in order, and each flag under its first name."""
    context = command.context_class(command, **command.context_settings)
    found = {"arguments": [], "flags": {}}
    for each in command.get_params(context):
        shape = {"required": each.required, "many": each.multiple or each.nargs == -1}
        if each.param_type_name == "argument":
            found["arguments"].append(shape)
            continue
        names = sorted(each.opts + each.secondary_opts, key=lambda name: (name[1] != "-", name))
        found["flags"][names[0]] = shape | {
            "names": names,
            "takes_value": not each.is_flag,
            "choices": list(map(str, getattr(each.type, "choices", ()))),
            "variables": [each.envvar] if isinstance(each.envvar, str) else each.envvar or [],
        }
    return found


def dockerfile_labels(project):
    texts = [path.read_text() for path in project.glob("dockerfiles/*/Dockerfile")]
    return set(re.findall(r"\b((?:imagebuild|org\.opencontainers)\.[\w.-]+)=", "".join(texts)))


def returned_values(project):
    """One result of each public function that needs no engine. The project's lock is current."""
    (project / "train.log").write_text(LOG)
    plan = public("matrix.plan:load_plan")(project / "matrix.yaml")
    site = public("site.settings:load_site")()
    lock = public("lock.locking:current_lock")(plan)
    return {
        "load_plan": plan,
        "load_site": site,
        "judge": public("compat.judge:judge")(plan.images[0].cell),
        "current_lock": lock,
        "update_lock": public("lock.locking:update_lock")(plan, site, notify=print),
        "recipes_for": public("render.recipes:recipes_for")(plan, lock)[0],
        "explain_text": public(":explain")(LOG)[0],
        "explain_file": public(":explain")(project / "train.log")[0],
    }


def offline_outputs(project, host):
    """By command. The arguments are chosen so that the lists in each are not empty."""

    def printed(line, *more, **options):
        return json.loads(imagebuild(*line.split(), *more, cwd=project, **options).stdout)

    refused = "--framework torch==1.13.1 --cuda 11.7 --python 3.10 --gpu H800"
    return {
        "plan": printed("plan --json"),
        "plan --format github": printed("plan --format github"),
        "check": printed(f"check --json {refused}", status=1),
        "explain": printed("explain --json", stdin=LOG, status=None),
        "doctor --host": printed("doctor --json --host", host, status=None),
    }


def engine_outputs(built, scratch, engine):
    """By command. `built` has its image and is left as it is, so most commands get a copy of it."""
    copy = Workspace(Path(shutil.copytree(built, scratch / "copy")), built.env)
    matrix = copy / "matrix.yaml"
    matrix.write_text(matrix.read_text().replace(built.repository, copy.repository))

    def printed(workspace, *arguments, **options):
        return json.loads(workspace.run(*arguments, "--json", **options).stdout)

    gpus = with_nvidia_smi(scratch / "bin", H800)
    with running_registry() as server, ExitStack() as scope:
        scope.callback(copy.remove_images, engine)
        remote = {"IMAGEBUILD_REPOSITORY": f"{server.host}/ml"}
        outputs = {
            "build": printed(built, "build"),
            "catalog": printed(built, "catalog", "--output", scratch / "catalog"),
            "doctor": printed(built, "doctor", env=gpus, status=None),
            "plan --changed": printed(copy, "plan", "--changed"),
            "push, failed": printed(copy, "push", env=remote, status=1),
        }
        [result] = outputs["build"]["images"]
        image = stand_in(copy, engine.image(result["image"]).labels)
        outputs["build, failed"] = printed(copy, "build", status=1)
        outputs["verify"] = printed(copy, "verify", TORCH_ID, status=1)
        keep_report({"format": 1, "checks": result["checks"]}, image, scratch)
        outputs["push"] = printed(copy, "push", env=remote | {"XDG_CACHE_HOME": str(scratch)})
    return outputs


def stand_in(workspace, labels):
    """Give the torch cell a 1 MB image with these labels. It fails verification at once."""
    plain = load(small_image(), f"{workspace.repository}:plain")
    name = workspace.repository
    flags = [f"--label={key}={value}" for key, value in labels.items()]
    docker("run", "--network=none", "--name", name, *flags, plain, "sh", "-ec", _NO_PACKAGES)
    image = docker("commit", name, f"{workspace.repository}:{TORCH_ID}").stdout.strip()
    docker("rm", name)
    return image


def keep_report(report, image, cache):
    """Where a verification of this image would have left it."""
    file = cache / "imagebuild/reports" / f"{image.removeprefix('sha256:')}.json"
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps(report | {"image": image}))
