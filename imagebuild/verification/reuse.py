"""Carries the static tier's facts over from an earlier image, where an edit cannot affect them.

The facts are judged anew each time. Commands, which are the user's tests and the add-ons' checks,
always run again. So does each import that reaches the user's own code, which may read any file, and
each that looked for a module that has changed. The program is always tried again, though only its
changed files are compiled.
"""

import hashlib
import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Final

from imagebuild.model import layout
from imagebuild.model.report import Check, Report, Tier
from imagebuild.probe.facts import COMPILED, IMPORTED, SCRIPT, Facts, ProbeRequest
from imagebuild.probe.system import is_library
from imagebuild.util.files import cache_folder, write_atomically
from imagebuild.verification.container import ProbeContainer, facts_from, probe_sources
from imagebuild.verification.evidence import PROBE_CHECK

# Programs read files here without being told to.
_SYSTEM_FOLDERS: Final = (
    *("/bin", "/etc", "/lib", "/lib64", "/sbin", "/usr", "/var", "/opt/nvcc"),
    *(layout.PYTHON_PREFIX, layout.NVIDIA_TARGET, layout.NATIVE_LIBRARIES, layout.CUDA_HOME),
)
_USUAL_PLACE_FOR_CODE: Final = "/usr/src"
_RUN_AT_START: Final = frozenset({"sitecustomize", "usercustomize"})
_ALWAYS_SOUGHT: Final = _RUN_AT_START | sys.stdlib_module_names
_REPEATABLE: Final = (IMPORTED, SCRIPT, COMPILED)
_MOST_LISTED: Final = 200  # paths in a request, which is one variable
_INSTALLERS_NOTES: Final = ("RECORD", "direct_url.json")


@dataclass(frozen=True)
class CarriedFacts:
    """An earlier image's facts that still hold, and the imports that must run again."""

    image: str
    facts: Facts
    repeat: tuple[str, ...]
    to_compile: list[str] | None = None  # the only files that may not compile. None: any

    def joined(self, fresh: Facts) -> Facts:
        """Return these facts, with those of the steps that ran again."""
        return replace(
            self.facts,
            outcomes={**self.facts.outcomes, **fresh.outcomes},
            sought={**self.facts.sought, **fresh.sought},
            own_modules=sorted({*self.facts.own_modules, *fresh.own_modules}),
            finished=fresh.finished,
        )

    def marked(self, report: Report, also_run: Iterable[str]) -> Report:
        """Return the report with each carried check marked as such."""
        fresh = {*self.repeat, *also_run, PROBE_CHECK}

        def mark(check: Check) -> Check:
            is_carried = check.tier is Tier.STATIC and check.name not in fresh
            if is_carried:
                return replace(check, carried_from=self.image)
            return check

        return replace(report, checks=tuple(map(mark, report.checks)))


def carry_over(
    image: str,
    facts: Facts,
    changed: Mapping[str, bool],
    environment: Mapping[str, str],
    named_modules: Iterable[str] = (),
) -> CarriedFacts | None:
    """Return what still holds of an image's facts once these paths have changed, if any does.

    `changed` says of each path whether it is a plain file or folder. `named_modules` are those of
    `verify.imports`, which count as the user's own wherever they are.
    """
    if facts.system is None or not all(changed.values()):
        return None
    named = (value for name, value in environment.items() if name != "PYTHONPATH")
    watched = list(_SYSTEM_FOLDERS)
    for value in named:
        watched += [part for part in value.split(":") if part.startswith("/")]
    modules = set()
    for path in map(PurePosixPath, changed):
        reached = _modules_at(path, facts.system.import_path, watched)
        if reached is None:
            return None
        modules |= reached
    if modules & {*_ALWAYS_SOUGHT, *facts.system.modules}:
        return None
    modules.update(facts.own_modules)
    affected = {step for step, sought in facts.sought.items() if modules.intersection(sought)}
    for step, sought in facts.sought.items():
        if step.startswith((IMPORTED, SCRIPT)) and not sought:  # it died before it could tell
            affected.add(step)
    affected.update(IMPORTED + name for name in named_modules)
    if modules & _RUN_AT_START or not all(s.startswith(_REPEATABLE) for s in affected):
        return None
    kept = {step: facts.outcomes[step] for step in facts.outcomes if step not in affected}
    carried = replace(facts, outcomes=kept)
    return CarriedFacts(image, carried, tuple(sorted(affected)), _to_compile(facts, changed))


def _to_compile(facts: Facts, changed: Iterable[str]) -> list[str] | None:
    if facts.code is None or facts.code.unreadable:
        return None
    files = sorted({*facts.code.invalid, *(path for path in changed if path.endswith(".py"))})
    return files if len(files) <= _MOST_LISTED else None


def _modules_at(
    path: PurePosixPath, import_path: Iterable[str], watched: Iterable[str]
) -> set[str] | None:
    """Return the top-level modules that a path is part of, or None if anything might read it."""
    if is_library(path.name) or path.suffix in (".pth", ".egg-link"):
        return None
    if any(part.endswith((".dist-info", ".egg-info")) for part in path.parts):
        if path.name in _INSTALLERS_NOTES:
            return set()
        return None
    roots = [root for root in import_path if path.is_relative_to(root)]
    if str(path) in roots:
        return None
    is_package = any(root.endswith("/site-packages") for root in roots)
    is_watched = any(
        path.is_relative_to(folder)
        for folder in watched
        if not (folder == "/usr" and path.is_relative_to(_USUAL_PLACE_FOR_CODE))
    )
    if is_watched and not is_package:
        return None
    inside = ([p for p in path.relative_to(root).parts if p != "__pycache__"] for root in roots)
    return {parts[0].partition(".")[0] for parts in inside if parts}


def conditions(sandbox: str, container: ProbeContainer, request: ProbeRequest) -> str:
    """Return a hash of all that the facts depend on, apart from the image's files."""
    image = container.image
    settings = [image.environment, image.entrypoint, image.user, image.working_dir]
    asked = asdict(replace(request, seconds=0, commands={}))
    host = [sandbox, container.uid, asdict(container.needs), str(container.driver), probe_sources()]
    return hashlib.sha256(json.dumps([settings, asked, host], sort_keys=True).encode()).hexdigest()


def save_facts(image_id: str, key: str, facts: Facts, commands: Iterable[str]) -> None:
    """Keep the facts of an image that passed, less the outcomes of its commands."""
    outcomes = {step: facts.outcomes[step] for step in facts.outcomes.keys() - set(commands)}
    kept = asdict(replace(facts, outcomes=outcomes))
    write_atomically(_path(image_id), json.dumps({"conditions": key, "facts": kept}))


def find_facts(image_id: str, key: str) -> Facts | None:
    """Return an image's facts, if they were gathered under these conditions."""
    try:
        saved = json.loads(_path(image_id).read_bytes())
        if saved["conditions"] == key:
            return facts_from(saved["facts"])
        return None
    except (FileNotFoundError, LookupError, ValueError):
        return None


def _path(image_id: str) -> Path:
    return cache_folder("facts") / f"{image_id.removeprefix('sha256:')}.json"
