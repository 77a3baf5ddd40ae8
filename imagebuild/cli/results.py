"""The close of a build: a table, then each failure once, then how to run what passed."""

from collections.abc import Sequence

from imagebuild.build.builder import BuildResult
from imagebuild.cli.output import print_table, say, show_error
from imagebuild.model.claims import BOOTSTRAPPED
from imagebuild.model.report import Tier
from imagebuild.model.sizes import human_size


def print_results(results: Sequence[BuildResult]) -> None:
    print_table(["image", "result", "size", "time", "notes"], map(_row, results))


def show_failures(results: Sequence[BuildResult]) -> None:
    """One fault, such as a dead network, can fail many images alike."""
    shown: set[object] = set()
    for result in results:
        if result.error and (fault := (result.error.message, result.error.findings)) not in shown:
            shown.add(fault)
            say(f"\n{result.id}" + (f" (log: {result.log})" if result.log else ""))
            show_error(result.error)


def show_how_to_run(results: Sequence[BuildResult]) -> None:
    if passed := next((result for result in results if not result.error), None):
        say(f"\nStart one with: imagebuild run {passed.id} -- python")


def _row(result: BuildResult) -> list[str]:
    return [
        result.reference,
        result.outcome.value,
        human_size(result.size) if result.size else "",
        f"{result.seconds:.0f} s" if result.seconds else "",
        "; ".join(_notes(result)),
    ]


def _notes(result: BuildResult) -> list[str]:
    if result.error:
        return [result.error.message.splitlines()[0].rstrip(":")]
    notes = []
    if result.report:
        on_gpu = Tier.GPU in result.report.tiers_passed
        notes.append("verified on a GPU" if on_gpu else "verified, GPU tier skipped")
    if result.base_origin == BOOTSTRAPPED:
        notes.append("bootstrapped base")
    if result.digest:
        sent = f"pushed {human_size(result.uploaded)}" if result.uploaded else "in the registry"
        notes.append(sent)
    return notes
