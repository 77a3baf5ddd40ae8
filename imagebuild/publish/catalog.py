"""The catalogue: a page and a JSON file that list a matrix's images for people who pull them."""

import json
import shlex
from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Any, Final, Literal
from urllib.parse import quote

import jinja2

from imagebuild.compat.builds import SweepStatus
from imagebuild.compat.cuda import branch, cuda_releases
from imagebuild.compat.gpus import Gpu, known_gpus
from imagebuild.compat.rules import host_findings
from imagebuild.engine.ledger import find_report
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.launchers.launch import memory_flags
from imagebuild.matrix.plan import Plan
from imagebuild.model.cell import Cell
from imagebuild.model.claims import readable_claims
from imagebuild.model.errors import InputError
from imagebuild.model.finding import Finding
from imagebuild.model.layout import LAUNCHED_VARIABLE
from imagebuild.model.report import Report, Tier
from imagebuild.model.sizes import human_size
from imagebuild.model.stack import Stack
from imagebuild.model.versions import numbers
from imagebuild.oci.evidence import read_report
from imagebuild.oci.manifests import CREATED
from imagebuild.oci.registry import Registry
from imagebuild.publish import places
from imagebuild.publish.ownership import Ownership
from imagebuild.site.settings import Site, load_site
from imagebuild.util.files import write_atomically
from imagebuild.util.tasks import run_all

FORMAT: Final = 1
GENERATOR: Final = '<meta name="generator" content="imagebuild">'
_MARKS = {"index.html": GENERATOR, "catalog.json": '"generator": "imagebuild"'}


@dataclass(frozen=True)
class CatalogEntry:
    """An image that exists and has passed verification."""

    cell: Cell
    stack: Stack  # from the image's labels: what a visitor would pull, whatever the lock says now
    reference: str
    digest: str | None  # None for an image that is only local
    size: int  # to download or, if it is only local, on disk
    created: str
    tiers: tuple[Tier, ...]


@dataclass(frozen=True)
class ExistingImage:
    """An image of the engine or of the registry, with its latest report."""

    labels: Mapping[str, str]
    digest: str | None
    size: int
    report: Report | None


def existing_images(
    plan: Plan, cells: Sequence[Cell], registry: Registry | None, warn: Callable[[str], None]
) -> dict[str, ExistingImage]:
    """Return the images of these cells by id, from the registry or else from this machine."""
    if registry is None:
        return {
            id_: ExistingImage(image.labels, None, image.size, find_report(image.id))
            for id_, image in places.local_images(plan, cells, load_site()).items()
        }
    remote = places.published_images(registry, cells, warn)
    digests = [image.digest for image in remote.values()]
    reports = run_all(partial(read_report, registry), digests, places.PARALLEL_READS)
    return {
        id_: ExistingImage(image.labels, image.digest, image.size, report)
        for (id_, image), report in zip(remote.items(), reports, strict=True)
    }


def list_entries(
    plan: Plan, registry: Registry | None, notify: Callable[[str], None]
) -> Iterator[CatalogEntry]:
    """Yield the matrix's verified images from its registry or, if it has none, the engine."""
    cells = [judgement.cell for judgement in plan.images]
    found = existing_images(plan, cells, registry, notify)
    repository = registry.reference.name if registry else plan.repository
    ownership = Ownership(plan)
    for cell in cells:
        image = found.get(cell.id)
        if image is None:
            continue
        claims = readable_claims(image.labels)
        if claims is None:
            notify(f"{cell.id} is left out: its labels cannot be read.")
        elif neighbour := ownership.neighbour_of(image.labels):
            notify(f"{cell.id} is left out: its tag is on the image of {neighbour}.")
        elif image.report is None or not image.report.passed:
            notify(f"{cell.id} is left out: it has no report of a passed verification.")
        else:
            yield CatalogEntry(
                cell=cell,
                stack=claims.stack,
                reference=f"{repository}:{cell.id}",
                digest=image.digest,
                size=image.size,
                created=image.labels.get(CREATED, "")[: len("YYYY-MM-DD")],
                tiers=image.report.tiers_passed,
            )


class HardwareVerdicts:
    """Each image's verdict for every GPU and driver that a visitor can choose.

    The tables hold indexes into lists that all images share, which keeps the page small.
    """

    def __init__(self) -> None:
        self._gpus = sorted(known_gpus(), key=lambda gpu: gpu.capability, reverse=True)
        self._kinds = list(dict.fromkeys(map(_kind, self._gpus)))
        self._drivers = _driver_branches()
        self._findings: dict[Finding, int] = {}
        self._outcomes: dict[tuple[Finding, ...], int] = {}

    def table(self, stack: Stack) -> list[list[int]]:
        """Return a stack's outcomes by GPU, then by driver. Index 0 stands for any."""
        rows = []
        choices: list[list[Gpu]] = [[]]
        choices += [[kind] for kind in self._kinds]
        for gpus in choices:
            row = []
            for driver in (None, *self._drivers):
                row.append(self._index(host_findings(stack, gpus, driver)))
            rows.append(row)
        return rows

    def as_json(self) -> dict[str, Any]:
        """Return the lists that the tables refer to."""
        gpus = []
        for gpu in self._gpus:
            kind = _kind(gpu)
            row = self._kinds.index(kind) + 1
            gpus.append({"name": gpu.name, "architecture": kind.name, "row": row})
        outcomes = []
        for findings in self._outcomes:
            works = not any(finding.is_error for finding in findings)
            indexes = [self._findings[finding] for finding in findings]
            outcomes.append({"works": works, "findings": indexes})
        return {
            "gpus": gpus,
            "drivers": self._drivers,
            "findings": [finding.as_json() for finding in self._findings],
            "outcomes": outcomes,
        }

    def _index(self, findings: tuple[Finding, ...]) -> int:
        errors = tuple(finding for finding in findings if finding.is_error)
        for finding in errors or findings:
            self._findings.setdefault(finding, len(self._findings))
        return self._outcomes.setdefault(errors or findings, len(self._outcomes))


def _kind(gpu: Gpu) -> Gpu:
    """Return the GPU's architecture as a GPU, since products of one kind share their verdicts."""
    return replace(gpu, name=f"sm_{gpu.target}")


def _driver_branches() -> list[str]:
    releases = cuda_releases().values()
    branches = {int(branch(release.driver)) for release in releases}
    for release in releases:
        branches.update(release.let_in or ())
    return [str(number) for number in sorted(branches, reverse=True)]


@dataclass(frozen=True)
class GridCell:
    """One cell of the matrix in the page's table."""

    id: str
    label: str  # what its row and column do not say: py3.12
    state: Literal["listed", "missing", "dropped"]
    reasons: tuple[Finding, ...]
    sweep: SweepStatus


@dataclass(frozen=True)
class Grid:
    """The whole matrix as a table, with a row for each release and a column for each CUDA."""

    columns: list[str]
    rows: dict[str, dict[str, list[GridCell]]]  # by title, then by column


def make_grid(plan: Plan, listed: Collection[str]) -> Grid:
    """Arrange all the matrix's cells in a table. `listed` are the ids that have an image."""
    dropped = {judgement.cell.id for judgement in plan.dropped}
    rows: dict[str, dict[str, list[GridCell]]] = defaultdict(lambda: defaultdict(list))
    judgements = sorted(
        (*plan.images, *plan.dropped),
        key=lambda j: (j.cell.framework, numbers(j.cell.version), numbers(j.cell.python)),
    )
    for judgement in judgements:
        cell = judgement.cell
        state: Literal["listed", "missing", "dropped"] = "missing"
        if cell.id in dropped:
            state = "dropped"
        elif cell.id in listed:
            state = "listed"
        square = GridCell(
            id=cell.id,
            label=cell.id.partition(f"cuda{cell.cuda}-")[2],
            state=state,
            reasons=judgement.errors,
            sweep=judgement.sweep,
        )
        rows[f"{FRAMEWORKS[cell.framework].title} {cell.version}".strip()][cell.cuda].append(square)
    return Grid(sorted({each.cell.cuda for each in judgements}, key=numbers), rows)


def default_folder(plan: Plan) -> Path:
    """Return `catalog` beside the matrix or, if another matrix there has that, a folder in it."""
    top = plan.file.parent / "catalog"
    own = top / plan.file.stem
    holder = Path(str(_read_catalog(top).get("matrix", plan.file.name))).name
    is_taken = holder != plan.file.name and (plan.file.parent / holder).is_file()
    if is_taken or _read_catalog(own):
        return own
    return top


def _read_catalog(folder: Path) -> Mapping[str, Any]:
    """Return the `catalog.json` in a folder if it is ours, and else nothing."""
    with suppress(OSError, ValueError):
        document = json.loads((folder / "catalog.json").read_bytes())
        if isinstance(document, dict) and document.get("generator") == "imagebuild":
            return document
    return {}


def _links_below(folder: Path) -> dict[str, str]:
    """Return the addresses of the other matrices' catalogues in a folder, by their names."""
    links = {}
    for file in sorted(folder.glob("*/catalog.json")):
        if _read_catalog(file.parent):
            links[file.parent.name] = f"./{quote(file.parent.name)}/index.html"
    return links


def write_catalog(
    plan: Plan, site: Site, folder: Path, notify: Callable[[str], None]
) -> dict[str, Any]:
    """Write `index.html` and `catalog.json`, never over files that are not ours."""
    for name, mark in _MARKS.items():
        path = folder / name
        if path.exists() and mark.encode() not in path.read_bytes():
            raise InputError(
                f"{path} exists, and imagebuild did not write it.",
                "Name another folder with --output.",
            )
    destination = places.find_destination(plan, site)
    registry = Registry(destination, site, may_be_new=True) if destination else None
    entries = list(list_entries(plan, registry, notify))
    document = make_document(plan, destination.name if destination else plan.repository, entries)
    grid = make_grid(plan, {entry.cell.id for entry in entries})
    page = render_page(document, grid, _links_below(folder))
    write_atomically(folder / "catalog.json", json.dumps(document) + "\n")
    write_atomically(folder / "index.html", page)
    return document


def make_document(plan: Plan, repository: str, entries: Sequence[CatalogEntry]) -> dict[str, Any]:
    """Return the content of `catalog.json`."""
    verdicts = HardwareVerdicts()
    sweep = {each.cell.id: each.sweep.value for each in plan.images}
    images = [
        _image(entry) | {"sweep": sweep[entry.cell.id], "outcomes": verdicts.table(entry.stack)}
        for entry in entries
    ]
    listed = {entry.cell.id for entry in entries}
    return {
        "format": FORMAT,
        "generator": "imagebuild",
        "matrix": plan.file.name,
        "repository": repository,
        "images": images,
        "missing": [each.as_json() for each in plan.images if each.cell.id not in listed],
        "dropped": [each.as_json() for each in plan.dropped],
        "hardware": verdicts.as_json(),
    }


def _image(entry: CatalogEntry) -> dict[str, Any]:
    cell = entry.cell
    stack = entry.stack
    return {
        "id": cell.id,
        "reference": entry.reference,
        "digest": entry.digest,
        "platform": cell.platform.value,
        "framework": cell.framework,
        "title": FRAMEWORKS[cell.framework].title,
        "version": stack.version,
        "cuda": stack.cuda,
        "cudnn": stack.cudnn,
        "nccl": stack.nccl,
        "python": stack.python,
        "addons": cell.addons,
        "size": entry.size,
        "created": entry.created,
        "architectures": str(stack.gpu_code).split(),
        "lowest_driver": stack.lowest_driver,
        "forward_drivers": list(stack.forward_driver.branches if stack.forward_driver else ()),
        "tiers": [tier.value for tier in entry.tiers],
        "commands": _commands(entry),
    }


def _commands(entry: CatalogEntry) -> dict[str, str]:
    """Return the commands to show. Their flags come from the matrix, never from a label."""
    needs = entry.cell.needs
    host_ipc = ["--ipc", "host"] if needs.ipc == "host" else []
    flags = []
    if needs.gpus != "none":
        flags += ["--gpus", "all"]
    flags += memory_flags(needs)
    flags += ["-e", f"{LAUNCHED_VARIABLE}=1"]
    commands = {
        "pull": ["docker", "pull", entry.reference] if entry.digest else [],
        "run": ["imagebuild", "run", *host_ipc, entry.reference],
        "docker": ["docker", "run", "--rm", "-it", *flags, entry.reference],
    }
    return {name: shlex.join(words) for name, words in commands.items() if words}


def render_page(
    document: Mapping[str, Any], grid: Grid, links: Mapping[str, str] | None = None
) -> str:
    """Return the HTML page. It loads nothing, and shows every image even without scripts."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "catalog_page"),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": human_size, "fingerprint": _fingerprint}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    assets = files(__package__) / "catalog_page"
    return environment.get_template("page.html.j2").render(
        document,
        grid=grid,
        links=links,
        generator=GENERATOR,
        style=(assets / "page.css").read_text("utf-8"),
        script=(assets / "page.js").read_text("utf-8"),
    )


def _fingerprint(text: str) -> str:
    """Return the hash by which a content security policy allows a script or a style."""
    return f"sha256-{b64encode(sha256(text.encode()).digest()).decode()}"
