"""Build and verify one image of every release line, and record the results.

    python scripts/sweep.py [PATTERN ...] [--again] [--list]
    python scripts/sweep.py --random 5 [--seed N]

A release line is a minor release of a framework on PyPI, for one CUDA major. Each result is
written at once to imagebuild/compat/data/sweep.json and to the table in docs/status.md. Lines that
have passed are left out, so a stopped run goes on where it was. `--random` builds cells that are
drawn from all that `plan` accepts, and records nothing.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path

from imagebuild.compat.builds import SWEEP_FILE, SweepResult, SweepStatus, release_line, releases
from imagebuild.compat.cuda import library_releases, toolkits
from imagebuild.compat.datafiles import FORMAT
from imagebuild.compat.judge import Verdict, judge
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import Build
from imagebuild.model.cell import Cell
from imagebuild.model.errors import OutsideError
from imagebuild.model.sizes import GIB
from imagebuild.model.versions import minor_of, numbers
from imagebuild.util.files import cache_folder, write_atomically

CHECKOUT = Path(__file__).parents[1]
RESULTS = Path("imagebuild/compat/data", SWEEP_FILE)
STATUS_PAGE = Path("docs/status.md")
TABLE = re.compile(r"(?<=<!-- sweep -->\n).*?(?=<!-- /sweep -->)", re.DOTALL)
VARIED_AXES = ("cuda", "cudnn", "nccl")
CHANCE_TO_VARY = 0.12  # for each of those axes
ROOM_FOR_AN_IMAGE = 25 * GIB


def swept_builds() -> Iterator[Build]:
    """Yield every build that belongs to a release line, oldest first."""
    for framework in FRAMEWORKS:
        for builds in releases(framework).values():
            yield from filter(release_line, builds)


def cells_by_line() -> dict[str, Cell]:
    """Choose the cell that stands for each line. A line's name decides, so the choice is stable."""
    newest = {release_line(build): build for build in swept_builds()}
    return {
        line: draw_cell(build, random.Random(line), CHANCE_TO_VARY)
        for line, build in newest.items()
    }


def random_cells(count: int, seed: int) -> list[Cell]:
    """Draw cells of any patch release that `plan` accepts."""
    dice = random.Random(seed)
    cells = [draw_cell(build, dice, chance=0.35) for build in swept_builds()]
    return dice.sample([c for c in cells if judge(c).verdict is not Verdict.REFUSED], count)


def draw_cell(build: Build, dice: random.Random, chance: float) -> Cell:
    """Draw a Python for the build and, each with the given chance, another CUDA, cuDNN and NCCL."""
    cell = Cell(build.framework, build.version, build.cuda, build.pythons[-1])
    for axis in ("python", *(axis for axis in VARIED_AXES if dice.random() < chance)):
        others = (replace(cell, **{axis: value}) for value in axis_values(axis, build))
        cell = dice.choice([other for other in others if is_accepted(other, build)] or [cell])
    return cell


def axis_values(axis: str, build: Build) -> Sequence[str]:
    """Return the minor versions that an axis can have for this build."""
    if axis == "python":
        return build.pythons
    if axis == "cuda":
        versions = toolkits(build.platform)
    else:
        versions = library_releases(axis, str(numbers(build.cuda)[0]), build.platform)
    return list(dict.fromkeys(map(minor_of, versions)))


def is_accepted(cell: Cell, build: Build) -> bool:
    """Return True if `plan` accepts the cell and chooses this build for it."""
    judgement = judge(cell)
    return judgement.verdict is not Verdict.REFUSED and judgement.build == build


class Builder:
    """Builds cells as a user would, with a cache of its own, and frees the disk as it goes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._previous: Cell | None = None

    def build(self, cell: Cell) -> tuple[SweepStatus, str]:
        """Return how the cell fared, and the detail to record."""
        if errors := judge(cell).errors:
            return SweepStatus.REFUSED, errors[0].message
        self._write_matrix(cell)
        if shutil.disk_usage(self._folder).free < ROOM_FOR_AN_IMAGE:
            self.clean()
        done = self._imagebuild("build", "--json")
        if self._previous and self._previous.id != cell.id:  # kept until now for its layers
            self._imagebuild("clean", self._previous.id)
        self._previous = cell
        if done.returncode:
            print(done.stderr, file=sys.stderr)
        if done.returncode == OutsideError.exit_status:
            return SweepStatus.UNTESTED, "The engine, the disk or the network failed."
        return outcome_of(done)

    def clean(self) -> None:
        """Remove the sweep's images and caches."""
        self._imagebuild("clean")

    def _write_matrix(self, cell: Cell) -> None:
        axes = {axis: getattr(cell, axis) for axis in ("python", *VARIED_AXES)}
        axes["framework"] = f"{cell.framework}=={cell.version}"
        matrix = {"version": 1, "repository": "imagebuild-sweep", "matrix": axes}
        write_atomically(self._folder / "matrix.yaml", json.dumps(matrix))
        (self._folder / "matrix.lock").unlink(missing_ok=True)

    def _imagebuild(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [sys.executable, "-m", "imagebuild", *arguments],
            cwd=self._folder,
            env={**os.environ, "XDG_CACHE_HOME": str(self._folder / "cache")},
            capture_output=True,
            text=True,
        )


def outcome_of(done: subprocess.CompletedProcess[str]) -> tuple[SweepStatus, str]:
    """Read a build's outcome. A pass with no driver library has skipped too much to count."""
    if not done.stdout:
        said = done.stderr[max(done.stderr.find("error: "), 0) :]
        return SweepStatus.FAILED, " ".join(said.split())[:300]
    [image] = json.loads(done.stdout)["images"]
    if not image["passed"]:
        return SweepStatus.FAILED, (image["findings"] or [image["error"]])[0]["message"][:300]
    skipped = [c for c in image["checks"] if (c["tier"], c["status"]) == ("static", "skipped")]
    if lacking := [check for check in skipped if "libcuda" in check["detail"]]:
        return SweepStatus.UNTESTED, lacking[0]["detail"]
    names = ", ".join(check["name"] for check in skipped)
    return SweepStatus.PASSED, names and f"Does not apply: {names}."


def read_results(root: Path) -> dict[str, SweepResult]:
    """Return the results that a checkout has recorded, by release line."""
    rows = json.loads((root / RESULTS).read_text())["results"]
    return {row["line"]: SweepResult(**row) for row in rows}


def write_results(root: Path, results: Sequence[SweepResult]) -> None:
    """Write the results to a checkout's data and to its status page."""
    rows = ",\n".join(json.dumps(asdict(result)) for result in results)
    head = f'"format": {FORMAT}, "source": "written by scripts/sweep.py"'
    write_atomically(root / RESULTS, f'{{{head}, "results": [\n{rows}\n]}}\n')
    page = (root / STATUS_PAGE).read_text()
    write_atomically(root / STATUS_PAGE, TABLE.sub(lambda _: status_table(results), page))


def status_table(results: Sequence[SweepResult]) -> str:
    """Return the results as a Markdown table."""
    rows = [("Release line", "Image", "Result", "Notes"), ("---",) * 4]
    rows += [(r.line, f"`{r.id}`", r.status, " ".join(r.detail.split())) for r in results]
    escaped = ([text.replace("|", "\\|") for text in row] for row in rows)
    return "".join(f"| {' | '.join(row)} |\n" for row in escaped)


def pending_lines(cells: dict[str, Cell], results: dict[str, SweepResult]) -> list[str]:
    """List the lines that are new, have a newer patch release or a changed verdict, or failed."""

    def is_settled(line: str) -> bool:
        cell, result = cells[line], results.get(line)
        expected = SweepStatus.REFUSED if judge(cell).errors else SweepStatus.PASSED
        release = cell.id.partition("-")[0] + "-"  # with no framework, that of CUDA
        return bool(result and result.id.startswith(release) and result.status == expected)

    return [line for line in cells if not is_settled(line)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN", help="of ids")
    parser.add_argument("--again", action="store_true", help="build lines that have passed too")
    parser.add_argument("--list", action="store_true", help="only print what would be built")
    parser.add_argument("--random", type=int, metavar="COUNT")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--root", type=Path, default=CHECKOUT, help="the checkout to write to")
    options = parser.parse_args()

    cells = cells_by_line()
    if options.random:
        print(f"Seed {options.seed}")
        work = [(None, cell) for cell in random_cells(options.random, options.seed)]
    else:
        lines = cells if options.again else pending_lines(cells, read_results(options.root))
        work = [(line, cells[line]) for line in lines]
    work = [each for each in work if any(fnmatchcase(each[1].id, p) for p in options.patterns)]
    # Neighbours on one CUDA share their downloads and layers.
    work.sort(key=lambda each: (numbers(each[1].cuda), each[1].framework))
    if options.list:
        print("".join(f"{cell.id}\n" for _, cell in work), end="")
        return 0

    builder, statuses = Builder(cache_folder("sweep")), set()
    for line, cell in work:
        status, detail = builder.build(cell)
        statuses.add(status)
        print(f"{cell.id}: {status}. {detail}", flush=True)
        if line and status is not SweepStatus.UNTESTED:
            today = datetime.now(UTC).date().isoformat()
            results = read_results(options.root)
            results[line] = SweepResult(line, cell.id, status, today, detail)
            write_results(options.root, [results[line] for line in cells if line in results])
    if work:
        builder.clean()
    return int(bool(statuses & {SweepStatus.FAILED, SweepStatus.UNTESTED}))


if __name__ == "__main__":
    sys.exit(main())
