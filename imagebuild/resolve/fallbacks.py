"""Finds where uv fell back to an old release for no good reason.

An old release declares few bounds, so a resolver finds that it fits anything. Only declared
requirements are read here, which are the same on every mirror.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from packaging.version import Version

from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.cell import Cell
from imagebuild.model.locked import LockedFile
from imagebuild.model.origins import PYPI
from imagebuild.model.versions import numbers, starts_with
from imagebuild.resolve.request import Proposal, ResolveRequest, UnsolvableError
from imagebuild.resolve.resolver import Resolver
from imagebuild.resolve.wheel_contents import WheelReader


@dataclass(frozen=True)
class Fallbacks:
    """The wheels that a resolution added to a cell's stack, and what uv tried before them."""

    cell: Cell
    request: ResolveRequest
    wheels: Sequence[LockedFile]
    first_choices: Mapping[str, Version]
    resolver: Resolver
    reader: WheelReader

    def upgrades(self, free: Sequence[LockedFile]) -> Iterator[Proposal]:
        """Propose the newest release of each package that is old only so that others are newer."""
        for wheel in free:
            newest = self.first_choices.get(wheel.name)
            if newest and self._is_held_back(wheel, newest):
                reason = f"{wheel.name} {wheel.version} is old, and only lets others be newer."
                yield Proposal(wheel.name, f">={newest}", reason, is_upgrade=True)

    def reject_outdated(self, file: LockedFile) -> None:
        """Raise UnsolvableError if a package fits only because it is too old to name a release.

        That is so if a later release of it pins an earlier framework than the image has.
        """
        project = FRAMEWORKS[self.cell.framework].project
        chosen = Version(file.version)
        newest = self.first_choices.get(file.name, chosen)
        if not project or file.source != PYPI or newest <= chosen:
            return
        if file in self.wheels and self.reader.listing(file).caps(project):
            return
        needed = self._pin_of(project, file.name, newest)
        if not needed or starts_with(self.cell.version, needed):
            return
        for version in sorted(self.resolver.releases(file.name)):
            if not chosen < version <= newest:
                continue
            if pin := self._pin_of(project, file.name, version):
                if numbers(pin)[:2] > numbers(self.cell.version)[:2]:
                    return
                raise UnsolvableError(
                    f"No release of {file.name} is made for {project} {self.cell.version}. The"
                    f" newest, {newest}, needs {project}=={needed}."
                )

    def _pin_of(self, project: str, name: str, version: Version) -> str:
        """Return the release of the framework that a package's release pins, if it pins one."""
        wheel = self.resolver.wheel_of(name, version, self.request.system)
        if wheel is None:
            return ""
        pin = re.match(r"==([\w.]+)", self.reader.listing(wheel).bounds.get(project, ""))
        return pin[1].rstrip(".") if pin else ""

    def _is_held_back(self, wheel: LockedFile, newest: Version) -> bool:
        """Return True if a later release suits this system, and no other package refuses it."""
        return (
            newest > Version(wheel.version)
            and not any(self.reader.listing(each).caps(wheel.name) for each in self.wheels)
            and self.resolver.wheel_of(wheel.name, newest, self.request.system) is not None
        )
