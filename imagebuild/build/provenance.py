"""Where an image comes from: its project, its commit and its release."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from imagebuild.matrix.plan import Plan
from imagebuild.model.claims import PROJECT_LABEL
from imagebuild.model.errors import InputError
from imagebuild.model.recipe import CopiedFile, Recipe
from imagebuild.oci.tars import MTIME
from imagebuild.publish.ownership import Ownership, ask_git, source_address
from imagebuild.render.recipes import OCI


@dataclass(frozen=True)
class Provenance:
    """Labels a matrix's images with their origin, and tells them from other projects' images."""

    plan: Plan
    take_over: bool = False  # other projects' tags may be replaced

    @cached_property
    def ownership(self) -> Ownership:
        """What marks the matrix's images as its own."""
        return Ownership(self.plan)

    @cached_property
    def created(self) -> str:
        """The images' time: SOURCE_DATE_EPOCH, the commit's, or else that of their files."""
        given = os.environ.get("SOURCE_DATE_EPOCH", "").strip()
        committed = ("log", "-1", "--no-show-signature", "--format=%ct", "HEAD", "--")
        seconds = given or ask_git(self.plan.folder, *committed) or MTIME
        try:
            return datetime.fromtimestamp(int(seconds), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        except (ValueError, OverflowError, OSError) as error:
            raise InputError(
                f"SOURCE_DATE_EPOCH holds {given[:40]!r}, which is not a time.",
                "Give the seconds since 1970, as `date +%s` prints them.",
            ) from error

    def labels(self, recipe: Recipe) -> dict[str, str]:
        """Return the labels that depend on the run, which no Dockerfile can hold."""
        standard = {
            "created": self.created,
            "revision": self._revision(recipe),
            "source": _ci_project_address() or source_address(self.plan.folder),
            "version": self.plan.release,  # in no hash, so that a new release rebuilds nothing
        }
        labels = {OCI + name: value for name, value in standard.items() if value}
        labels[PROJECT_LABEL] = self.ownership.label
        return labels

    def require_own(self, tag: str, labels: Mapping[str, str], image_ids: Iterable[str]) -> None:
        """Raise FailedError if the image that holds a tag is another project's.

        `image_ids` are the ids by which this machine's ledger may know the image.
        """
        if not self.take_over:
            self.ownership.require_own(tag, labels, image_ids)

    def _revision(self, recipe: Recipe) -> str:
        """Return the commit, with `-dirty` if the image may hold something that it does not."""
        folder = self.plan.folder
        commit = ask_git(folder, "rev-parse", "--verify", "--quiet", "HEAD")
        if not commit:
            return ""
        if ask_git(folder, "status", "--porcelain", "--untracked-files=no"):
            return f"{commit}-dirty"
        # An untracked file counts only if it is used, since a job's own outputs are untracked too.
        used = {self.plan.file.absolute()}
        for file in (*recipe.context.values(), *recipe.project.values()):
            if isinstance(file, CopiedFile):
                used.update((file.path.absolute(), *file.path.absolute().parents))
        untracked = ask_git(folder, "ls-files", "-z", "--others", "--exclude-standard").split("\0")
        if any(folder / name in used for name in untracked if name):
            return f"{commit}-dirty"
        return commit


def _ci_project_address() -> str:
    """Return the project's address as a CI service gives it."""
    server, repository = os.environ.get("GITHUB_SERVER_URL"), os.environ.get("GITHUB_REPOSITORY")
    if server and repository:
        return f"{server}/{repository}"
    return os.environ.get("CI_PROJECT_URL", "")
