"""Builds an image again with earlier releases when an import has failed, and locks what passes."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property

from imagebuild.build.builder import BuildResult, BuildStatus, ImageBuilder, build_images
from imagebuild.build.provenance import Provenance
from imagebuild.build.session import BuildSession
from imagebuild.lock.lockfile import describe_changes
from imagebuild.lock.locking import lock_path, notifier, trial_lock, write_trial
from imagebuild.model.errors import FailedError, ImagebuildError
from imagebuild.model.locked import Lock
from imagebuild.model.progress import Reporter
from imagebuild.model.recipe import Recipe, wheel_hashes
from imagebuild.model.report import ImportFault
from imagebuild.render.recipes import OCI, recipes_for
from imagebuild.resolve.ages import OwnTimes, could_mend, installed_versions
from imagebuild.resolve.lost_names import wanted_name
from imagebuild.resolve.request import Ceilings, TargetSystem
from imagebuild.resolve.resolver import Resolver
from imagebuild.util.locks import image_lock, lease
from imagebuild.util.programs import capture

_MOST_BUILDS = 6  # for one image
_CI_VARIABLES = ("CI", "TF_BUILD", "TEAMCITY_VERSION")


def fatal_faults(result: BuildResult) -> list[ImportFault]:
    """Return the failed imports that kept an image from its tag."""
    if not (result.error and result.report):
        return []
    return [fault for fault in result.report.import_faults if fault.is_fatal]


def is_ci() -> bool:
    """Return True in a CI job, where nobody would commit a changed lock."""
    return any(os.environ.get(name, "").lower() not in ("", "0", "false") for name in _CI_VARIABLES)


@dataclass(frozen=True)
class _Trial:
    title: str
    lock: Lock
    ceilings: Ceilings


@dataclass(frozen=True)
class Retry:
    """Looks for earlier releases with which one image passes."""

    recipe: Recipe
    lock: Lock
    failure: BuildResult
    session: BuildSession
    reporter: Reporter
    _tried: list[dict[str, str]] = field(default_factory=list)  # the versions of each trial

    def run(self) -> tuple[BuildResult, Lock]:
        """Return the result and the lock of the image that passed or, if none did, the first."""
        first = _Trial("", self.lock, {})
        log = self.failure.log
        first_log = log.read_bytes() if log else b""
        found = None
        try:
            if is_ci():
                self._name_the_change(first)
            else:
                found = self._search(first, self.failure)
        except ImagebuildError as error:
            self.reporter.warning(f"{self._id}: earlier releases cannot be tried. {error.message}")
        finally:
            if log and self._tried and not found:
                log.replace(log.with_suffix(".retry.log"))
                log.write_bytes(first_log)
        if found:
            lock, passed = found
            return self._adopt(lock, passed), lock
        if self._tried:
            self.reporter.message(f"{self._id}: no earlier releases passed, so the lock stays.")
        return self.failure, self.lock

    @property
    def _id(self) -> str:
        return self.recipe.id

    @property
    def _notify(self) -> Callable[[str], None]:
        return notifier(self.reporter)

    @cached_property
    def _resolver(self) -> Resolver:
        return Resolver(self.session.site, self._notify)

    def _search(self, start: _Trial, failed: BuildResult) -> tuple[Lock, BuildResult] | None:
        """Mend one fault at a time. A trial that gets past its fault is the start for the next."""
        fault = fatal_faults(failed)[0]
        for trial in self._trials(start, fault):
            self._tried.append(installed_versions(trial.lock.images[self._id]))
            self.reporter.message(f"{self._id}: {_describe(fault)}. Trying {trial.title}.")
            result = self._build(trial.lock)
            if not result.error:
                return trial.lock, result
            self._discard(result)
            left = fatal_faults(result)
            is_past = left and not any(_is_same(fault, other) for other in left)
            if is_past and (found := self._search(trial, result)):
                return found
        return None

    def _trials(self, start: _Trial, fault: ImportFault) -> Iterator[_Trial]:
        """Yield each new lock that could mend a fault."""
        image = start.lock.images[self._id]
        cell = self.recipe.cell
        system = TargetSystem.of(cell, image.stack.python)
        times = OwnTimes(image, system, self._project_times(fault), self._resolver)
        for attempt in times.attempts(fault):
            if len(self._tried) >= _MOST_BUILDS:
                return
            ceilings = {**start.ceilings, **attempt.ceilings}
            # The first lock has said all that there is to say of these packages.
            resolver = replace(self._resolver, ceilings=ceilings, notify=lambda _: None)
            try:
                lock = trial_lock(self.session.plan, start.lock, self._id, resolver)
            except FailedError:
                continue
            after = lock.images[self._id]
            if could_mend(fault, image, after) and installed_versions(after) not in self._tried:
                yield _Trial(attempt.title, lock, ceilings)

    def _build(self, lock: Lock) -> BuildResult:
        """Build and verify, but publish nothing that the lock file does not hold yet."""
        session = self.session
        provenance = _AheadOfCommit(session.plan, session.provenance.take_over)
        (recipe,) = recipes_for(session.plan, lock, self._id)
        builder = ImageBuilder(recipe, replace(session, publisher=None, provenance=provenance))
        with lease(wheel_hashes([recipe])), image_lock(builder.reference, self.reporter.message):
            return builder.run(self.reporter)

    def _adopt(self, lock: Lock, passed: BuildResult) -> BuildResult:
        session = self.session
        self.reporter.message(f"{self._id}: that passes, so the lock takes those releases.")
        write_trial(session.plan, lock, self._id, self._notify)
        self._discard(self.failure)
        result = passed
        if session.publisher or session.options.free:
            options = replace(session.options, force=False, refresh=False)
            recipes = recipes_for(session.plan, lock, self._id)
            (result,) = build_images(recipes, replace(session, options=options), self.reporter)
        if result.error:
            return result
        seconds = self.failure.seconds + passed.seconds
        return replace(result, outcome=BuildStatus.BUILT, seconds=seconds)

    def _discard(self, failed: BuildResult) -> None:
        images = self.session.backend.images
        image = images.find(failed.image) if failed.image else None
        if image and not image.tags:
            images.remove(image.id)

    def _name_the_change(self, first: _Trial) -> None:
        """Add the first trial to the failure's remedy, without building it."""
        trial = next(self._trials(first, fatal_faults(self.failure)[0]), None)
        error = self.failure.error
        if trial and error:
            changes = " ".join(describe_changes(self.lock, trial.lock))
            error.remedy = (
                f"It may work with {trial.title}: {changes.removeprefix(f'{self._id}: ')}. A lock"
                " is not changed in CI. Run `imagebuild build` on your own machine, and commit"
                f" {lock_path(self.session.plan).name}.\n{error.remedy}"
            )

    def _project_times(self, fault: ImportFault) -> list[datetime]:
        """Return when the project's code and the file that failed last changed, if Git knows."""
        project = self.recipe.cell.project
        folder = self.session.plan.folder / (project.path if project else "")
        times = set()
        for path in filter(None, ("*.py", fault.file)):
            command = ("git", "log", "-1", "--no-show-signature", "--format=%at", "--", path)
            with suppress(OSError, ValueError):
                times.add(datetime.fromtimestamp(int(capture(command, cwd=folder).stdout), UTC))
        return sorted(times, reverse=True)


class _AheadOfCommit(Provenance):
    """Marks an image as dirty, since its commit cannot hold a lock that is not written yet."""

    def labels(self, recipe: Recipe) -> dict[str, str]:
        labels = super().labels(recipe)
        if revision := labels.get(f"{OCI}revision"):
            labels[f"{OCI}revision"] = revision.removesuffix("-dirty") + "-dirty"
        return labels


def _is_same(one: ImportFault, other: ImportFault) -> bool:
    """Return True for one fault in two images, whose messages may name other paths or versions."""
    if wanted := wanted_name(one.error):
        return wanted == wanted_name(other.error)
    return replace(one, error="") == replace(other, error="")


def _describe(fault: ImportFault) -> str:
    culprit = fault.package or fault.file or "the project"
    if wanted := wanted_name(fault.error):
        return f"{culprit} needs {wanted}, which is not there"
    return f"{culprit} fails to load"
