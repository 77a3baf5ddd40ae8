"""A matrix file, and all that can be done with it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from imagebuild.matrix.expand import load_matrix
from imagebuild.matrix.plan import Plan, judge_matrix, require_workable
from imagebuild.matrix.schema import json_schema
from imagebuild.model.cell import DEFAULT_MATRIX
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.locked import Lock
from imagebuild.model.progress import SILENT, Reporter
from imagebuild.model.recipe import Recipe
from imagebuild.model.sizes import GIB, human_size
from imagebuild.site.files import write_atomically
from imagebuild.site.settings import load_site

if TYPE_CHECKING:
    from imagebuild.build.builder import BuildResult
    from imagebuild.publish.ci import CiJob
    from imagebuild.publish.publisher import PushResult


@dataclass(frozen=True)
class Project:
    """A matrix file as it was when it was loaded. Patterns are globs over image ids."""

    _plan: Plan
    reporter: Reporter = SILENT

    @classmethod
    def load(cls, file: str | Path = DEFAULT_MATRIX, *, reporter: Reporter = SILENT) -> Self:
        """Read a matrix and judge its cells, offline. Raises InputError for a bad file."""
        return cls(judge_matrix(load_matrix(Path(file))), reporter)

    @staticmethod
    def init(
        file: str | Path = DEFAULT_MATRIX,
        *,
        ci: Literal["github"] | None = None,
        reporter: Reporter = SILENT,
    ) -> None:
        """Write a starter matrix and, with `ci`, workflows. It never overwrites a file."""
        exists = os.path.lexists(file)
        if exists and not ci:
            raise InputError(
                f"{file} exists already.", "Edit it, or name a new file with `-f FILE`."
            )
        if ci:
            _write_workflows(Path(file), reporter)
        if not exists:
            write_atomically(Path(file), (files("imagebuild.matrix") / "starter.yaml").read_bytes())
            reporter.message(f"Wrote {file}.")

    @staticmethod
    def schema() -> dict[str, Any]:
        """Return the JSON Schema of a matrix file."""
        return json_schema()

    def plan(self, pattern: str | None = None) -> Plan:
        """Return the cells that will be built, as `images`, and the refused ones, as `dropped`."""
        return self._plan.narrowed(pattern)

    def workable_plan(self) -> Plan:
        """Return the plan. Raises FailedError if it is empty, or an `include` entry is refused."""
        require_workable(self._plan)
        return self._plan

    def lock(
        self, *, check: bool = False, upgrade: bool = False, refresh_base: bool = False
    ) -> Lock:
        """Update the lock file. With `check`, raise FailedError if it is stale instead."""
        from imagebuild.lock.locking import current_lock, update_lock

        plan, notify = self.workable_plan(), self.reporter.message
        if check:
            return current_lock(plan)
        return update_lock(
            plan, load_site(), upgrade=upgrade, refresh_base=refresh_base, notify=notify
        )

    def render(self, *, check: bool = False) -> list[Path]:
        """Write `dockerfiles/` and return the files that changed. With `check`, only list them."""
        return self._render(self._recipes(self.lock(check=check)), write=not check)

    def build(
        self,
        *patterns: str,
        push: bool = False,
        hold: bool = False,
        jobs: int = 1,
        free: bool = False,
        force: bool = False,
        refresh: bool = False,
        splice: bool = True,
        builder: str | None = None,
        require_gpu: bool = False,
        gpu_ids: Sequence[str] | None = (),
        timeout: float = 600,
    ) -> list["BuildResult"]:
        """Lock, render, build and verify the images, and with `push` publish those that pass.

        An image that fails does not stop the others: its result has an `error`. `gpu_ids` and
        `timeout` are those of `verify`.
        """
        from imagebuild.build.builder import build_images
        from imagebuild.build.session import BuildOptions, BuildSession
        from imagebuild.engine.client import Engine
        from imagebuild.publish.publisher import Publisher

        if hold and not push:
            raise InputError("--hold only goes with --push.", "Add --push.")
        plan, reporter = self.workable_plan(), self.reporter
        chosen = {j.cell.id: j for pattern in patterns or ["*"] for j in plan.select(pattern)}
        if plan.dropped and not patterns:
            count = len(plan.dropped)
            reporter.warning(f"{count} of the matrix's cells cannot work: see `imagebuild plan`.")
        for name, judgement in chosen.items():
            for finding in judgement.findings:
                reporter.message(f"{name}: {finding.as_text()}")
        site, engine, lock = load_site(), Engine.connect(), self.lock()
        if not chosen.keys() & lock.images.keys():
            findings = [finding for name in chosen for finding in lock.dropped[name]]
            raise FailedError("The wheels of every chosen cell refuse it.", findings=findings)
        recipes = self._recipes(lock)
        self._render(recipes, write=True)
        publisher = Publisher(plan, engine, site, reporter.message, hold=hold) if push else None
        options = BuildOptions(splice, builder, refresh, force, free, require_gpu, gpu_ids, timeout)
        session = BuildSession(engine, site, options, publisher)
        return build_images([r for r in recipes if r.id in chosen], plan, session, reporter, jobs)

    def push(
        self,
        *patterns: str,
        release: str | None = None,
        hold: bool = False,
        force: bool = False,
        require_gpu: bool = False,
    ) -> list["PushResult"]:
        """Publish verified images. A failure of the registry raises, and an image's is returned."""
        from imagebuild.engine.client import Engine
        from imagebuild.publish.publisher import Publisher, Pusher, PushResult
        from imagebuild.publish.tags import chosen_release

        plan = replace(self.workable_plan(), release=chosen_release(self._plan.release, release))
        connect, notify = cache(Engine.connect), self.reporter.message
        publisher = Publisher(plan, connect, load_site(), notify, hold=hold)
        pusher = Pusher(publisher, plan.repository, connect, notify, require_gpu, force)
        results = []
        for recipe in self._recipes(self.lock(check=True), *patterns):
            try:
                results.append(PushResult(recipe.id, publisher.repository, pusher.push(recipe)))
            except FailedError as error:
                self.reporter.error(error)
                results.append(PushResult(recipe.id, publisher.repository, error=error))
        return results

    def catalog(self, output: str | Path | None = None) -> dict[str, Any]:
        """Write the catalogue's page and JSON, by default in `catalog/`, and return the JSON."""
        from imagebuild.publish.catalog import write_catalog

        plan = self.workable_plan()
        folder = Path(output) if output else plan.file.parent / "catalog"
        document = write_catalog(plan, load_site(), folder, self.reporter.warning)
        listed = f"{len(document['images'])} of the matrix's {len(plan.images)} images"
        self.reporter.message(f"Wrote {folder / 'index.html'}, with {listed}.")
        return document

    def changes(self, pattern: str | None = None) -> dict[str, tuple[str, ...]]:
        """Return the reasons to build each image, by id. One that is up to date has none."""
        from imagebuild.publish.changes import find_changes

        recipes = self._recipes(self.lock(check=True), pattern)
        changes = find_changes(self._plan, recipes, load_site(), count_local=True)
        return {recipe.id: changes.get(recipe.id, ()) for recipe in recipes}

    def jobs(
        self, pattern: str | None = None, *, disk: int = 13 * GIB, changed: bool = False
    ) -> list["CiJob"]:
        """Split all images, or only the `changed` ones, into CI jobs of `disk` bytes."""
        from imagebuild.publish.changes import unpublished
        from imagebuild.publish.ci import guess_jobs, plan_jobs

        plan, warn = self.workable_plan(), self.reporter.warning
        try:
            lock = self.lock(check=True)
        except FailedError:
            if changed:
                raise
            warn("The lock is missing or stale, so the jobs' sizes are guesses.")
            jobs = guess_jobs((each.cell for each in plan.select(pattern)), disk)
        else:
            recipes = self._recipes(lock, pattern)
            jobs = plan_jobs(
                unpublished(plan, recipes, load_site(), warn) if changed else recipes, disk
            )
        if too_large := [job.disk for job in jobs if job.disk > disk]:
            warn(
                f"{len(too_large)} of the jobs may not fit in {human_size(disk)}: one image alone"
                f" needs up to {human_size(max(too_large))}."
            )
        return jobs

    def _recipes(self, lock: Lock, *patterns: str | None) -> Sequence[Recipe]:
        from imagebuild.render.recipes import recipes_for

        return recipes_for(self._plan, lock, *patterns)

    def _render(self, recipes: Sequence[Recipe], *, write: bool) -> list[Path]:
        from imagebuild.render.folders import RenderedFolders, folder_contents

        folders, wanted = RenderedFolders(self._plan.file), folder_contents(self._plan, recipes)
        stale = folders.stale_paths(wanted)
        if write:
            folders.write(wanted)
        return stale


def _write_workflows(file: Path, reporter: Reporter) -> None:
    from imagebuild.publish.ci import own_source, repository_root, workflow_files

    root, source = repository_root(file), own_source()
    matrix = (file.parent.resolve() / file.name).relative_to(root).as_posix()
    wanted = {
        Path(os.path.relpath(root / name)): text.encode()
        for name, text in workflow_files(matrix, source).items()
    }
    for path, data in wanted.items():
        if os.path.lexists(path) and path.read_bytes() != data:
            raise InputError(f"{path} exists already.", "Remove it to get a new one.")
    for path, data in wanted.items():
        write_atomically(path, data)
        reporter.message(f"Wrote {path}.")
    if source is None:
        reporter.warning(
            "This imagebuild was installed from a local path, which a runner cannot reach. Set the"
            " repository variable IMAGEBUILD_SOURCE to what pip should install, such as a Git URL."
        )
