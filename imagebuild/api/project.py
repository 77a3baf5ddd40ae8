"""A matrix file, and all that can be done with it."""

import os
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from imagebuild.engine.interface import BuildEngine
from imagebuild.matrix.expand import load_matrix
from imagebuild.matrix.plan import Plan, judge_matrix, require_workable
from imagebuild.matrix.schema import json_schema
from imagebuild.model.defaults import DEFAULT_MATRIX
from imagebuild.model.errors import FailedError, ImagebuildError, InputError
from imagebuild.model.finding import Finding
from imagebuild.model.locked import Lock
from imagebuild.model.progress import SILENT, Meter, Reporter
from imagebuild.model.recipe import Recipe, wheel_hashes
from imagebuild.model.sizes import GIB, human_size
from imagebuild.model.stack import Platform
from imagebuild.site.settings import load_site
from imagebuild.util.files import write_atomically
from imagebuild.util.locks import image_lock, lease, using_cache

if TYPE_CHECKING:
    from imagebuild.api.inspecting import ListedImage
    from imagebuild.build.builder import BuildResult
    from imagebuild.build.session import BuildSession
    from imagebuild.lock.locking import UnlockedCellsError
    from imagebuild.publish.publisher import PushResult
    from imagebuild.publish.retention import Expired
    from imagebuild.scaffold.ci import CiJob


@dataclass
class Project:
    """A matrix file as it was when it was loaded. Patterns are globs over image ids."""

    _plan: Plan
    reporter: Reporter = SILENT

    @classmethod
    def load(cls, file: str | Path = DEFAULT_MATRIX, *, reporter: Reporter = SILENT) -> Self:
        """Read a matrix and judge its cells. Raises InputError for a bad file.

        No network is used, unless the axes are left to a base that is not locked yet.
        """
        return cls(judge_matrix(load_matrix(Path(file))), reporter)

    @staticmethod
    def init(
        file: str | Path = DEFAULT_MATRIX,
        *,
        from_file: str | Path | None = None,
        packages: Sequence[str] = (),
        gpus: Sequence[str] = (),
        driver: str | None = None,
        ci: Literal["github", "gitlab"] | None = None,
        reporter: Reporter = SILENT,
    ) -> None:
        """Write a matrix and, with `ci`, workflows. It never overwrites a file.

        The matrix is for `from_file` and `packages`, or else for the project in its folder.
        """
        from imagebuild.api.starting import first_matrix

        exists = os.path.lexists(file)
        if exists and (not ci or from_file or packages or gpus or driver):
            raise InputError(
                f"{file} exists already.", "Edit it, or name a new file with `-f FILE`."
            )
        if exists:
            text = ""
        else:
            text = first_matrix(Path(file), from_file, packages, gpus, driver, reporter)
        if ci:
            from imagebuild.scaffold.ci_files import write_workflows

            write_workflows(Path(file), ci, reporter)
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
        from imagebuild.lock.locking import current_lock, notifier, site_for, update_lock

        if check:
            return current_lock(self.workable_plan())
        plan = self._plan_to_lock(refresh=upgrade or refresh_base)
        notify = notifier(self.reporter)
        return update_lock(
            plan,
            site_for(plan),
            upgrade=upgrade,
            upgrade_packages=upgrade_packages,
            refresh_base=refresh_base,
            notify=notify,
        )

    def render(self, *, check: bool = False) -> list[Path]:
        """Write `dockerfiles/` and return the files that changed. With `check`, only list them."""
        if check:
            return self._render(self._recipes(self.lock(check=True)), write=False)
        self._plan_to_lock()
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
        take_over: bool = False,
        refresh: bool = False,
        splice: bool = True,
        builder: str | None = None,
        require_gpu: bool = False,
        gpu_ids: Sequence[str] | None = (),
        timeout: float = 600,
        engine: BuildEngine | None = None,
    ) -> list["BuildResult"]:
        """Lock, render, build and verify the images, and with `push` publish those that pass.

        An image that fails does not stop the others: its result has an `error`. If an import
        fails, earlier releases are tried, and locked if they pass. `gpu_ids` and `timeout` are
        those of `verify`.
        """
        from imagebuild.build.builder import BuildResult, BuildStatus, build_images
        from imagebuild.build.session import BuildOptions, open_session

        if hold and not push:
            raise InputError("--hold only goes with --push.", "Add --push.")
        plan = self._plan_to_lock()
        reporter = self.reporter
        chosen = {}
        for pattern in patterns or ["*"]:
            for selected in plan.select(pattern):
                chosen[selected.cell.id] = selected
        if plan.dropped and not patterns:
            count = len(plan.dropped)
            reporter.warning(f"{count} of the matrix's cells cannot work: see `imagebuild plan`.")
        for name, judgement in chosen.items():
            for finding in judgement.findings:
                reporter.message(f"{name}: {finding.as_text()}")
        options = BuildOptions(
            splice=splice,
            builder=builder,
            refresh=refresh,
            force=force,
            free=free,
            require_gpu=require_gpu,
            gpu_ids=gpu_ids,
            timeout=timeout,
            push=push,
            hold=hold,
            take_over=take_over,
            engine=engine,
        )
        cells = [judgement.cell for judgement in chosen.values()]
        with open_session(plan, cells, options, reporter) as session:
            lock, recipes, failures = self._render_chosen(chosen.keys())
            results = build_images(recipes, session, reporter, jobs)
            if any(result.error for result in results):
                results = self._retry(results, recipes, lock, session, failures)
        results += (
            BuildResult(name, BuildStatus.FAILED, f"{plan.repository}:{name}", error=failures[name])
            for name in chosen.keys() & failures.keys()
        )
        return sorted(results, key=lambda result: result.id)

    def shell(
        self, image: str, command: Sequence[str] = (), *, engine: BuildEngine | None = None
    ) -> int:
        """Open a shell in an image where its build failed or, if no step fails, at its end.

        `command` runs in place of the shell. Return its exit status.
        """
        from imagebuild.build.session import BuildOptions, open_session
        from imagebuild.build.shell import open_shell
        from imagebuild.inventory.naming import from_matrix

        plan = self._plan_to_lock()
        _, named = from_matrix(image, plan.file)
        cell = plan.select(named.id)[0].cell
        with open_session(plan, [cell], BuildOptions(engine=engine), self.reporter) as session:
            _, recipes, failures = self._render_chosen({cell.id})
            if not recipes:
                raise failures[cell.id]
            return open_shell(recipes[0], session, tuple(command), self.reporter)

    def push(
        self,
        *patterns: str,
        release: str | None = None,
        hold: bool = False,
        force: bool = False,
        take_over: bool = False,
        require_gpu: bool = False,
        engine: BuildEngine | None = None,
    ) -> list["PushResult"]:
        """Publish verified images. A failure of the registry raises, and an image's is returned."""
        from imagebuild.backends import Backends
        from imagebuild.build.cache_limit import using_limited_cache
        from imagebuild.build.provenance import Provenance
        from imagebuild.publish.publisher import Publisher, Pusher, PushResult

        plan = self.workable_plan()
        site = load_site()
        notify = self.reporter.message
        backends = Backends(engine, site, notify)
        publisher = Publisher(
            plan,
            backends,
            site,
            notify,
            release=release,
            hold=hold,
            meter=Meter(self.reporter, "uploading"),
            require_own=Provenance(plan, take_over).require_own,
        )
        pusher = Pusher(publisher, plan.repository, backends, site, notify, require_gpu, force)
        results = []
        recipes = self._recipes(self.lock(check=True), *patterns)
        with using_limited_cache(site, notify), backends, lease(wheel_hashes(recipes)):
            # amd64 goes last, so that a tag for both platforms gets its index in one write.
            for recipe in sorted(recipes, key=lambda each: each.cell.platform is Platform.AMD64):
                try:
                    with image_lock(f"{plan.repository}:{recipe.id}", notify):
                        published = pusher.push(recipe)
                    results.append(PushResult(recipe.id, publisher.repository, published))
                except FailedError as error:
                    self.reporter.error(error)
                    results.append(PushResult(recipe.id, publisher.repository, error=error))
        return sorted(results, key=lambda result: result.id)

    def login(self, folder: str | Path) -> list[str]:
        """Write a CI job's logins in a new Docker configuration folder, and return their hosts.

        They come from IMAGEBUILD_REGISTRY_USER and _PASSWORD, and from the CI service's variables.
        """
        from imagebuild.publish.places import require_destination
        from imagebuild.scaffold.ci import ci_logins
        from imagebuild.site.credentials import find_credentials, write_logins

        host = require_destination(self._plan, load_site()).registry
        logins = ci_logins(host, os.environ)
        if host not in logins and not find_credentials(host):
            self.reporter.warning(
                f"There is no login for {host}. To publish there, set IMAGEBUILD_REGISTRY_USER"
                " and IMAGEBUILD_REGISTRY_PASSWORD."
            )
        write_logins(Path(folder), logins)
        return list(logins)

    def prune(
        self, *, older_than: timedelta = timedelta(days=14), delete: bool = False
    ) -> list["Expired"]:
        """List the matrix's old candidates and pre-releases, and the repository's leftovers.

        With `delete`, they are deleted too. No release is, nor the evidence of an image that stays.
        """
        from imagebuild.oci.registry import Registry
        from imagebuild.publish.ownership import Ownership
        from imagebuild.publish.places import require_destination
        from imagebuild.publish.retention import delete_expired, find_expired

        site = load_site()
        registry = Registry(require_destination(self._plan, site), site, to_delete=delete)
        before = datetime.now(UTC) - older_than
        expired = find_expired(registry, before, Ownership(self._plan).is_foreign)
        if delete:
            delete_expired(registry, expired)
        return expired

    def catalog(self, output: str | Path | None = None) -> dict[str, Any]:
        """Write the catalogue's page and JSON, by default in `catalog/`, and return the JSON."""
        from imagebuild.publish.catalog import default_folder, write_catalog

        plan = self.workable_plan()
        folder = Path(output) if output else default_folder(plan)
        document = write_catalog(plan, load_site(), folder, self.reporter.warning)
        listed = f"{len(document['images'])} of the matrix's {len(plan.images)} images"
        self.reporter.message(f"Wrote {folder / 'index.html'}, with {listed}.")
        return document

    def images(self, pattern: str | None = None) -> list["ListedImage"]:
        """List the matrix's images, here and in the registry, with their tiers and staleness."""
        from imagebuild.api.inspecting import list_images

        return list_images(self.workable_plan(), pattern, self.reporter)

    def why(self, package: str, pattern: str | None = None) -> dict[str, list[str]]:
        """Return the reasons that a package is in each locked image that has it, by id."""
        from imagebuild.api.inspecting import why

        return why(self.workable_plan(), package, pattern, self.reporter)

    def changes(self, pattern: str | None = None) -> dict[str, tuple[str, ...]]:
        """Return the reasons to build each image, by id. One that is up to date has none."""
        from imagebuild.inventory.changes import find_changes

        recipes = self._recipes(self.lock(check=True), pattern)
        changes = find_changes(
            self._plan, recipes, load_site(), self.reporter.warning, count_local=True
        )
        return {recipe.id: changes.get(recipe.id, ()) for recipe in recipes}

    def jobs(
        self, pattern: str | None = None, *, disk: int = 13 * GIB, changed: bool = False
    ) -> list["CiJob"]:
        """Split all images, or only the `changed` ones, into CI jobs of `disk` bytes."""
        from imagebuild.inventory.changes import unpublished
        from imagebuild.scaffold.ci import guess_jobs, plan_jobs

        plan = self.workable_plan()
        warn = self.reporter.warning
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

    def _plan_to_lock(self, *, refresh: bool = False) -> Plan:
        """Return the workable plan, which is made anew if a base proves to be one of ours."""
        from imagebuild.lock.locking import plan_on_bases

        self._plan = plan_on_bases(self._plan, self.reporter.message, refresh=refresh)
        return self.workable_plan()

    def _retry(
        self,
        results: Sequence["BuildResult"],
        recipes: Sequence[Recipe],
        lock: Lock,
        session: "BuildSession",
        unlocked: Collection[str],
    ) -> list["BuildResult"]:
        """Try earlier releases in each image where an import failed, and render those that pass."""
        from imagebuild.build.retry import Retry, fatal_faults

        by_id = {recipe.id: recipe for recipe in recipes}
        retried = []
        for result in results:
            if fatal_faults(result):
                result, taken = Retry(by_id[result.id], lock, result, session, self.reporter).run()
                if taken != lock:
                    lock = taken
                    self._render(self._recipes(lock), write=True, spared=unlocked)
            retried.append(result)
        return retried

    def _render_chosen(
        self, chosen: Set[str]
    ) -> tuple[Lock, list[Recipe], Mapping[str, ImagebuildError]]:
        """Lock and render. Return the lock, the chosen recipes, and the cells that failed."""
        lock, unlocked = self._lock_what_resolves()
        failures = unlocked.failures if unlocked else {}
        if not chosen & lock.images.keys():
            if unlocked and chosen & failures.keys():
                raise unlocked
            findings: list[Finding] = []
            for dropped_id in chosen:
                findings.extend(lock.dropped[dropped_id])
            raise FailedError("The wheels of every chosen cell refuse it.", findings=findings)
        for name in sorted(chosen & lock.dropped.keys()):
            self.reporter.warning(f"{name} is dropped: {lock.dropped[name][0].as_text()}")
        recipes = self._recipes(lock)
        self._render(recipes, write=True, spared=failures)
        return lock, [recipe for recipe in recipes if recipe.id in chosen], failures

    def _lock_what_resolves(self) -> tuple[Lock, "UnlockedCellsError | None"]:
        from imagebuild.lock.locking import UnlockedCellsError, notifier, site_for, update_lock

        plan = self.workable_plan()
        notify = notifier(self.reporter)
        try:
            # A build does not wait for a registry that `lock` could not reach.
            return update_lock(plan, site_for(plan), retry_bases=False, notify=notify), None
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

        notes: list[str] = []
        for recipe in recipes:
            notes += recipe.notes
        for note in dict.fromkeys(notes):
            self.reporter.message(note)
        folders = RenderedFolders(self._plan.file, spared)
        wanted = folder_contents(self._plan, recipes)
        stale = folders.stale_paths(wanted)
        if write:
            with using_cache(self.reporter.message):
                folders.write(wanted)
        return stale
