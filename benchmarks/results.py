"""Results, printed as they come."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from imagebuild.util.files import write_atomically

FORMAT = 1


@dataclass(frozen=True)
class Cost:
    """Of building and pushing, or of pulling, where `uploaded` is the image's size."""

    seconds: float = 0
    busy_seconds: float = 0
    uploaded: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.seconds + other.seconds,
            self.busy_seconds + other.busy_seconds,
            self.uploaded + other.uploaded,
        )

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.busy_seconds:.0f} core-s, {self.uploaded / 1e6:.0f} MB"


@dataclass
class Results:
    file: Path | None
    measurements: list[dict[str, object]] = field(default_factory=list)
    targets: list[dict[str, object]] = field(default_factory=list)
    verdicts: list[str] = field(default_factory=list)

    def measured(self, name: str, cost: Cost, phases: dict[str, dict[str, float]]) -> None:
        """`phases` holds the seconds of each step, for each image."""
        print(f"{name}: {cost}", flush=True)
        for image, steps in phases.items():
            shown = ", ".join(f"{step} {seconds:.1f}" for step, seconds in steps.items())
            print(f"    {image}: {shown}", flush=True)
        self.measurements.append({"name": name, **asdict(cost), "phases": phases})
        self._save()

    def at_least(self, name: str, value: float, target: float, unit: str) -> None:
        self._judge(name, value, unit, f"at least {target:g}{unit}", value >= target)

    def at_most(self, name: str, value: float, target: float, unit: str) -> None:
        self._judge(name, value, unit, f"at most {target:g}{unit}", value <= target)

    def noted(self, name: str, value: float, unit: str) -> None:
        """For a figure that has no target."""
        self.verdicts.append(f"{'':7}{name}: {value:.2f}{unit}")
        print(self.verdicts[-1], flush=True)

    def _judge(self, name: str, value: float, unit: str, target: str, met: bool) -> None:
        self.verdicts.append(f"{'met' if met else 'MISSED':7}{name}: {value:.2f}{unit} ({target})")
        print(self.verdicts[-1], flush=True)
        self.targets.append({"name": name, "value": value, "target": target, "met": met})
        self._save()

    def _save(self) -> None:
        if self.file:
            saved = {"format": FORMAT, "measurements": self.measurements, "targets": self.targets}
            write_atomically(self.file, json.dumps(saved, indent=2) + "\n")
