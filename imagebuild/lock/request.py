"""One question for the resolver, and the system that its answer must suit."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from imagebuild.model.cell import Platform
from imagebuild.model.locked import PYPI, LockedFile
from imagebuild.model.versions import numbers

_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
OLDEST_GLIBC_MINOR = 17  # an older base is resolved for this one
_KNOWN_TO_UV = (OLDEST_GLIBC_MINOR, 28, *range(31, 41))  # minor versions of glibc 2
Resolution = dict[str, LockedFile]  # by name


@dataclass(frozen=True)
class TargetSystem:
    """The Python, glibc and platform that wheels must suit."""

    python: str
    glibc: str
    platform: Platform

    @property
    def uv_platform(self) -> str:
        """The platform as uv spells it, such as `x86_64-manylinux_2_36`."""
        return f"{self.platform.machine}-manylinux_2_{self._glibc_minor}"

    def needs(self, requirement: Requirement) -> bool:
        """Return True if the requirement has no marker, or one that holds on this system."""
        environment = self.platform.markers(self.python)
        try:
            return requirement.marker is None or requirement.marker.evaluate(environment)
        except (ValueError, KeyError):  # a comparison with no meaning: the resolver has a rule
            return True

    def best_wheel(self, filenames: Iterable[str]) -> str | None:
        """Return the wheel that pip would install on this system, or None if none fits."""
        ranked = []
        for filename in filenames:
            try:
                _, _, build, offered = parse_wheel_filename(filename)
            except InvalidWheelFilename:
                continue
            if ranks := [self._ranks[tag] for tag in offered if tag in self._ranks]:
                ranked.append((-min(ranks), build, filename))
        return max(ranked)[-1] if ranked else None

    @property
    def _glibc_minor(self) -> int:
        minor = numbers(self.glibc)[1]
        return max((known for known in _KNOWN_TO_UV if known <= minor), default=OLDEST_GLIBC_MINOR)

    @cached_property
    def _ranks(self) -> dict[tags.Tag, int]:
        systems = []
        for minor in range(self._glibc_minor, 4, -1):
            systems.append(f"manylinux_2_{minor}")
            if minor in _OLD_NAMES:
                systems.append(_OLD_NAMES[minor])
        platforms = [f"{system}_{self.platform.machine}" for system in (*systems, "linux")]
        version = numbers(self.python)[:2]
        interpreter = f"cp{version[0]}{version[1]}"
        abi = interpreter + "m" * (version < (3, 8))
        supported = [
            *tags.cpython_tags(version, [abi], platforms),
            *tags.compatible_tags(version, interpreter, platforms),
        ]
        return {tag: rank for rank, tag in enumerate(supported)}


@dataclass(frozen=True)
class ResolveRequest:
    """All that uv is told for one resolution."""

    system: TargetSystem
    requirements: tuple[str, ...]
    constraints: tuple[str, ...] = ()  # hold if the package is needed at all
    overrides: tuple[str, ...] = ()  # replace whatever other packages declare
    excluded: tuple[str, ...] = ()  # names that something else provides
    preferred: tuple[tuple[str, str], ...] = ()  # names and versions, taken wherever they fit
    vendor: str = PYPI  # the one index that serves the names in `from_vendor`
    from_vendor: tuple[str, ...] = ()
    only_wheels: tuple[str, ...] = ()  # the framework's own packages
    never_compiled: tuple[str, ...] = ()  # other names that must come as wheels
    # Packages to take as source archives, and what each version is known to require. Stating this
    # keeps uv from running their code to find out.
    archives: Mapping[str, Mapping[str, tuple[str, ...]]] = field(default_factory=dict)

    def source_of(self, name: str) -> str:
        """Return the index that a package must come from."""
        return self.vendor if name in self.from_vendor else PYPI


class UnsolvableError(Exception):
    """No set of packages satisfies a request. The caller adds the remedy."""

    def __init__(self, explanation: str, without_wheels: tuple[str, ...] = ()) -> None:
        super().__init__(explanation)
        self.explanation = explanation
        self.without_wheels = without_wheels  # a source archive of these might have served


def by_name(resolution: Resolution) -> tuple[LockedFile, ...]:
    """Return the files, sorted by name."""
    return tuple(resolution[name] for name in sorted(resolution))
