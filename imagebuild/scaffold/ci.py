"""CI pipelines: splitting a matrix into jobs, and the workflows that run them."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, Final, Literal
from urllib.parse import quote

import jinja2

from imagebuild.addons import content_of
from imagebuild.build.disk import disk_needed
from imagebuild.engine.interface import NO_ENGINE, BuildEngine
from imagebuild.model.cell import Cell
from imagebuild.model.errors import InputError
from imagebuild.model.recipe import Recipe
from imagebuild.model.sizes import GIB
from imagebuild.model.stack import Platform
from imagebuild.site.addresses import split_login
from imagebuild.site.credentials import Credentials

MOST_JOBS: Final = 256  # in one matrix of GitHub's
RUNNERS: Final = {Platform.AMD64: "ubuntu-24.04", Platform.ARM64: "ubuntu-24.04-arm"}

# Downloaded and unpacked, rounded from torch 2.8.0 on CUDA 12.8.
_TYPICAL_LIBRARIES = 8 * GIB
_TYPICAL_REST = 4 * GIB
GITLAB_PIPELINE: Final = ".gitlab-ci.yml"
CiService = Literal["github", "gitlab"]
Served = dict[str, tuple[str, ...]]  # the names of each matrix's secrets, by its path
_HEADER = "# `imagebuild init --ci -f FILE` adds a matrix or its secrets. It reads this list:\n"
_LONGEST_NAME = 40
_FILES = {
    "github": {
        ".github/workflows/check-images.yml": "check.yml.j2",
        ".github/workflows/publish-images.yml": "publish.yml.j2",
        ".github/workflows/refresh-lock.yml": "refresh.yml.j2",
    },
    "gitlab": {GITLAB_PIPELINE: "pipeline.yml.j2", ".gitlab/image-jobs.yml": "jobs.yml.j2"},
}
_SAFE_IN_SOURCE = "/:@+=%?&"
_PLAIN_NAME = re.compile(r"[\w.][\w./-]*")  # needs no quoting in YAML, the shell or an expression


@dataclass(frozen=True)
class CiJob:
    """The cells that one CI runner builds."""

    cells: tuple[Cell, ...]
    disk: int  # bytes
    free: bool = False  # it fits only if each image is removed once it is done

    @property
    def engine(self) -> BuildEngine:
        """The quickest engine for them. With `none`, a runner that forbids it uses Docker."""
        has_templates = any(content_of(cell).templates for cell in self.cells)
        if has_templates:
            return "docker"
        return NO_ENGINE

    def as_json(self) -> dict[str, Any]:
        """Return it as an entry of a GitHub job matrix."""
        first, *others = self.cells
        return {
            "name": first.id + (f" and {len(others)} more" if others else ""),
            "images": " ".join(cell.id for cell in self.cells),
            "platform": first.platform.value,
            "runner": RUNNERS[first.platform],
            "disk": self.disk,
            "free": self.free,
            "engine": self.engine,
        }


def plan_jobs(recipes: Iterable[Recipe], budget: int) -> list[CiJob]:
    """Split recipes into jobs that fit a disk budget, keeping images that share layers together."""
    by_id = {recipe.id: recipe for recipe in recipes}

    def layers(cell: Cell) -> Sequence[str]:
        recipe = by_id[cell.id]
        contents = []
        for layer in recipe.layers:
            contents.append(" ".join(file.sha256 for file in layer.files))
        return [recipe.system_hash, *contents]

    def disk(cells: Sequence[Cell]) -> int:
        # An engine shares less than the store, and any runner may have to use its engine.
        return disk_needed(by_id[cell.id] for cell in cells)

    return _pack([recipe.cell for recipe in by_id.values()], layers, disk, budget)


def guess_jobs(cells: Iterable[Cell], budget: int) -> list[CiJob]:
    """Split cells that have no lock into jobs, by their axes and typical sizes."""

    def layers(cell: Cell) -> Sequence[str]:
        return [cell.base, cell.cuda, cell.framework, cell.version, cell.cudnn, cell.nccl]

    def disk(cells: Sequence[Cell]) -> int:
        library_sets = {tuple(layers(cell)) for cell in cells}
        return len(library_sets) * _TYPICAL_LIBRARIES + len(cells) * _TYPICAL_REST

    return _pack(cells, layers, disk, budget)


def _pack(
    cells: Iterable[Cell],
    layers: Callable[[Cell], Sequence[str]],
    disk: Callable[[Sequence[Cell]], int],
    budget: int,
) -> list[CiJob]:
    """Group cells by their layers. A cell that alone exceeds the budget gets a job of its own."""
    # An engine shares a layer only among images with the same layers below it. So in this order
    # neighbours share the most, and a run with the same two lowest layers is worth one job.
    ordered = sorted(cells, key=lambda cell: (cell.platform, layers(cell), cell.id))
    groups: list[list[Cell]] = []
    for _, (first, *rest) in groupby(ordered, key=lambda cell: (cell.platform, layers(cell)[:2])):
        groups.append([first])
        for cell in rest:
            if disk([*groups[-1], cell]) <= budget:
                groups[-1].append(cell)
            else:
                groups.append([cell])
    jobs = []
    for group in _merge_jobs_to_limit(MOST_JOBS, groups):
        if len(group) == 1 or disk(group) <= budget:
            jobs.append(CiJob(tuple(group), disk(group)))
        else:
            largest = max(disk([cell]) for cell in group)
            jobs.append(CiJob(tuple(group), largest, free=True))
    return jobs


def _merge_jobs_to_limit(limit: int, groups: list[list[Cell]]) -> list[list[Cell]]:
    """Merge neighbouring groups of one platform until at most `limit` remain."""
    if len(groups) <= limit:
        return groups
    width = -(-len(groups) // (limit - len(Platform)))  # each platform may leave a short run
    joined = []
    for _, same_platform in groupby(groups, key=lambda group: group[0].platform):
        run = list(same_platform)
        for start in range(0, len(run), width):
            merged = []
            for group in run[start : start + width]:
                merged += group
            joined.append(merged)
    return joined


def gitlab_jobs(jobs: Sequence[CiJob]) -> dict[str, Any]:
    """Return a child pipeline that runs the jobs, each as `.gitlab/image-jobs.yml` defines it."""
    pipeline: dict[str, Any] = {
        "workflow": {"rules": [{"when": "always"}]},  # or a merge request would start no job
        "stages": ["build", "gpu"],
    }
    for job in jobs:
        entry = job.as_json()
        architecture = job.cells[0].platform.architecture
        variables = {"IMAGES": entry["images"], "FREE": "yes" if job.free else ""}
        build = f"build {entry['name']}"
        pipeline[build] = {
            "extends": f".build-{architecture}",
            "variables": variables | {"ENGINE": job.engine},
        }
        pipeline[f"test {entry['name']} on a GPU"] = {
            "extends": f".gpu-{architecture}",
            "variables": variables,
            "needs": [build],
        }
    if not jobs:  # an empty pipeline would be an error
        pipeline["nothing to build"] = {"extends": ".nothing"}
    return pipeline


def ci_logins(registry: str, environment: Mapping[str, str]) -> dict[str, Credentials]:
    """Return a CI job's logins by host. The job's own token goes only to its service's registry."""
    sources = [
        ("ghcr.io", "GITHUB_ACTOR", "GITHUB_TOKEN"),
        (environment.get("CI_REGISTRY"), "CI_REGISTRY_USER", "CI_REGISTRY_PASSWORD"),
        (registry, "IMAGEBUILD_REGISTRY_USER", "IMAGEBUILD_REGISTRY_PASSWORD"),
    ]
    logins = {}
    for host, user, password in sources:
        if host and environment.get(user) and environment.get(password):
            logins[host] = Credentials(environment[user].strip(), environment[password].strip())
    return logins


@dataclass(frozen=True)
class CiMatrix:
    """One of the matrices that a repository's CI files serve."""

    path: str  # from the top of the repository
    name: str  # fits in a job's id, a Git tag and the name of an image repository
    secrets: Sequence[str]
    is_first: bool  # its jobs, images and catalogue stay where they were while it was alone

    @property
    def flag(self) -> str:
        """What makes a command read it."""
        return "" if self.path == "matrix.yaml" else f" -f {self.path}"

    @property
    def lock(self) -> str:
        """The path of its lock."""
        return Path(self.path).with_suffix(".lock").as_posix()

    @property
    def suffix(self) -> str:
        """The end of its jobs' ids."""
        return "" if self.is_first else f"-{self.name}"

    @property
    def title(self) -> str:
        """The end of its jobs' titles."""
        return "" if self.is_first else f" for {self.name}"

    @property
    def below(self) -> str:
        """The end of its default image repository, and of its catalogue's folder."""
        return "" if self.is_first else f"/{self.name}"


def workflow_files(
    matrix: str, source: str | None, service: CiService = "github"
) -> dict[str, str]:
    """Return a CI service's files for one matrix that has no secrets."""
    return pipeline_files({matrix: ()}, source, service)


def pipeline_files(served: Served, source: str | None, service: CiService) -> dict[str, str]:
    """Return a CI service's files by path. `source` is what pip installs imagebuild from."""
    matrices: list[CiMatrix] = []
    for path, secrets in served.items():
        if not _PLAIN_NAME.fullmatch(path):
            raise InputError(
                f"A workflow cannot name the file {path!r}.",
                "Use letters, digits, '.', '_' and '-'.",
            )
        name = _short_name(path, [each.name for each in matrices])
        matrices.append(CiMatrix(path, name, secrets, is_first=not matrices))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("imagebuild.scaffold", service),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        # GitHub's expressions take the usual braces, and the shell the usual comment mark.
        variable_start_string="<{",
        variable_end_string="}>",
        comment_start_string="<#",
    )
    values = {
        "matrices": matrices,
        "several": len(matrices) > 1,
        "source": quote(source or "", safe=_SAFE_IN_SOURCE),
    }
    header = _HEADER
    for matrix in matrices:
        header += f"#   matrix: {' '.join([matrix.path, *matrix.secrets])}\n"
    return {
        path: f"{header}\n{environment.get_template(name).render(values)}"
        for path, name in _FILES[service].items()
    }


def served_by(text: str) -> Served:
    """Return what the top of one of our CI files lists. Any other file lists nothing."""
    served = {}
    for line in re.findall(r"^#   matrix: (\S.*)", text, re.MULTILINE):
        path, *secrets = line.split()
        served[path] = tuple(secrets)
    return served


def _short_name(path: str, taken: Sequence[str]) -> str:
    """Name a matrix for its folder and its file: `api` for services/api/matrix.yaml."""
    file = PurePosixPath(path)
    words = file.parent.name
    if file.stem != "matrix":
        words += f"-{file.stem}"
    plain = re.sub("[^a-z0-9]+", "-", words.lower())[:_LONGEST_NAME].strip("-") or "root"
    name = plain
    number = 1
    while name in taken:
        number += 1
        name = f"{plain}-{number}"
    return name


def repository_root(matrix: Path) -> Path:
    """Return the top of the Git repository that holds the matrix, or else its folder."""
    folder = matrix.parent.resolve()
    return next((up for up in (folder, *folder.parents) if (up / ".git").exists()), folder)


def own_source() -> str | None:
    """Return the requirement that installs this same imagebuild. None if it is a local copy."""
    if named := os.environ.get("IMAGEBUILD_SOURCE"):
        return split_login(named)[0]
    installed = distribution("imagebuild")
    recorded = installed.read_text("direct_url.json")
    if recorded is None:
        return f"imagebuild=={installed.version}"
    origin = json.loads(recorded)  # installers leave passwords out of it
    url: str = origin["url"]
    if url.startswith("file:"):
        return None
    if checkout := origin.get("vcs_info"):
        return f"{checkout['vcs']}+{url}@{checkout['commit_id']}"
    return url
