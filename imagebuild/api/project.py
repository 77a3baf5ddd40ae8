"""A matrix file, and all that can be done with it."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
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
    from imagebuild.lock.locking import UnlockedCellsError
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
        from_file: str | Path | None = None,
        packages: Sequence[str] = (),
        gpus: Sequence[str] = (),
        driver: str | None = None,
        ci: Literal["github"] | None = None,
        reporter: Reporter = SILENT,
    ) -> None:
        """Write a matrix and, with `ci`, workflows. It never overwrites a file.

        The matrix is for `from_file` and `packages`, or else for the project in its folder.
        """
        from imagebuild.api.starting import first_matrix, write_workflows

        exists = os.path.lexists(file)
        if exists and (not ci or from_file or packages or gpus or driver):
            raise InputError(
                f"{file} exists already.", "Edit it, or name a new file with `-f FILE`."
            )
        text = (
            "" if exists else first_matrix(Path(file), from_file, packages, gpus, driver, reporter)
        )
        if ci:
            write_workflows(Path(file), reporter)
        if not exists:
            write_atomically(Path(file), text)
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
        self,
        *,
        check: bool = False,
        upgrade: bool = False,
        upgrade_packages: Sequence[str] = (),
        refresh_base: bool = False,
    ) -> Lock:
        """Update the lock file. With `check`, raise FailedError if it is stale instead.

        Cells that cannot be resolved raise FailedError, after the others have been written.
        """
        from imagebuild.lock.locking import current_lock, update_lock

        plan, notify = self.workable_plan(), self.reporter.message
        if check:
            return current_lock(plan)
        return update_lock(
            plan,
            load_site(),
            upgrade=upgrade,
            upgrade_packages=upgrade_packages,
            refresh_base=refresh_base,
            notify=notify,
        )

    def render(self, *, check: bool = False) -> list[Path]:
        """Write `dockerfiles/` and return the files that changed. With `check`, only list them."""
        if check:
            return self._render(self._recipes(self.lock(check=True)), write=False)
        lock, unlocked = self._lock_what_resolves()
        changed = self._render(
            self._recipes(lock), write=True, spared=unlocked.failures if unlocked else ()
        )
        if unlocked:
            raise unlocked
        return changed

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
        from imagebuild.build.builder import BuildResult, BuildStatus, build_images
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
        site, engine = load_site(), Engine.connect()
        lock, unlocked = self._lock_what_resolves()
        failures = unlocked.failures if unlocked else {}
        if not chosen.keys() & lock.images.keys():
            if unlocked and chosen.keys() & failures.keys():
                raise unlocked
            findings = [finding for name in chosen for finding in lock.dropped[name]]
            raise FailedError("The wheels of every chosen cell refuse it.", findings=findings)
        for name in sorted(chosen.keys() & lock.dropped.keys()):
            reporter.warning(f"{name} is dropped: {lock.dropped[name][0].as_text()}")
        recipes = self._recipes(lock)
        self._render(recipes, write=True, spared=failures)
        publisher = Publisher(plan, engine, site, reporter.message, hold=hold) if push else None
        options = BuildOptions(splice, builder, refresh, force, free, require_gpu, gpu_ids, timeout)
        session = BuildSession(engine, site, options, publisher)
        results = build_images(
            [r for r in recipes if r.id in chosen], plan, session, reporter, jobs
        )
        results += (
            BuildResult(name, BuildStatus.FAILED, f"{plan.repository}:{name}", error=failures[name])
            for name in chosen.keys() & failures.keys()
        )
        return sorted(results, key=lambda result: result.id)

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

    def _lock_what_resolves(self) -> tuple[Lock, "UnlockedCellsError | None"]:
        from imagebuild.lock.locking import UnlockedCellsError

        try:
            return self.lock(), None
        except UnlockedCellsError as error:
            if not error.lock.images:
                raise
            return error.lock, error

    def _recipes(self, lock: Lock, *patterns: str | None) -> Sequence[Recipe]:
        from imagebuild.render.recipes import recipes_for

        return recipes_for(self._plan, lock, *patterns)

    def _render(
        self, recipes: Sequence[Recipe], *, write: bool, spared: Collection[str] = ()
    ) -> list[Path]:
        from imagebuild.render.folders import RenderedFolders, folder_contents

        for note in dict.fromkeys(note for recipe in recipes for note in recipe.notes):
            self.reporter.message(note)
        folders = RenderedFolders(self._plan.file, spared)
        wanted = folder_contents(self._plan, recipes)
        stale = folders.stale_paths(wanted)
        if write:
            folders.write(wanted)
        return stale
