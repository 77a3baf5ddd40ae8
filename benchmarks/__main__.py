"""Time imagebuild and a hand-written Dockerfile side by side, from cold caches. It needs root."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from benchmarks.results import Results
from benchmarks.scenarios import PYTHONS, SCENARIOS, WAYS, measure
from tests.support.fake_torch import write_stack
from tests.support.index import serve_index


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    parser.add_argument("--quick", action="store_true", help="use a small made-up torch")
    parser.add_argument("--no-baseline", action="store_true", help="time our side alone")
    parser.add_argument("--way", choices=WAYS, action="append", help="default: each in turn")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(unknown)}. Choose from {', '.join(SCENARIOS)}")

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so as to clean up
    results = Results(options.json)
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}", flush=True)
    with _made_up_torch() if options.quick else nullcontext():
        ways = options.way or list(WAYS)
        measure(
            options.scenarios or SCENARIOS, ways, results, with_baseline=not options.no_baseline
        )
    print("", *results.verdicts, sep="\n")
    if options.quick:
        print(
            "These figures only show that the benchmark runs: the targets are for the real torch."
        )


@contextmanager
def _made_up_torch() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        write_stack(Path(folder), PYTHONS, padding=5_000_000)
        with serve_index(folder) as index:
            os.environ["IMAGEBUILD_PYTHON_INDEX"] = index.url
            yield


main()
