"""What one verification asks for: the probe's request, and the report on its answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

from imagebuild.compat.gpus import Gpu, find_gpu
from imagebuild.model.claims import Claims
from imagebuild.model.errors import InputError
from imagebuild.model.report import Check, Report, Status, Tier
from imagebuild.probe.facts import COMPILED, IMPORTED, TURNED_OFF, ProbeRequest, is_turned_off
from imagebuild.probe.frameworks import FRAMEWORK_NAMES
from imagebuild.verification.evidence import PROBE_CHECK, PROGRAM_PROBE_CHECK, Evidence, ProbeResult
from imagebuild.verification.gpu import gpu_checks, skipped_gpu_checks
from imagebuild.verification.static import check_commands, static_checks

DEFAULT_TIMEOUT: Final = 600.0


@dataclass(frozen=True)
class Demands:
    """What an image's labels claim, and what the caller wants of it beside that."""

    claims: Claims | None  # None for a third-party image
    gpus: Sequence[str] = ()  # cards that it must have code for
    require_gpu: bool = False
    framework: str | None = None  # the one to test, among those of a third-party image
    imports: Sequence[str] = ()  # modules
    excuse: Sequence[str] = ()  # packages
    skip: Sequence[str] = ()  # checks to turn off, by their names or by globs

    def request(self, seconds: float) -> ProbeRequest:
        """Return the request for the static tier. Raise InputError for a wrong framework."""
        claims = self.claims
        compiled = {}
        packages = []
        modules: list[str] = []
        if claims:
            for name, extensions in claims.compiled.items():
                if name not in claims.excused and self._wants(COMPILED + name):
                    compiled[name] = extensions
            packages = [name for name in claims.packages if name not in claims.excused]
            modules += claims.modules
        modules += self.imports
        commands = check_commands(claims)
        return ProbeRequest(
            seconds,
            framework=self._framework(),
            commands={name: commands[name] for name in commands if self._wants(name)},
            compiled=compiled,
            packages=[name for name in packages if self._wants(IMPORTED + name)],
            modules=[name for name in modules if self._wants(IMPORTED + name)],
            targets=list(dict.fromkeys(gpu.target for gpu in self._cards())),
            listed=list(claims.listed) if claims else [],
            code_packages=list(claims.code_packages) if claims else [],
            turned_off=self._turned_off,
        )

    def report(self, image: str, static: Evidence, on_gpu: ProbeResult | str) -> Report:
        """Judge both tiers. `on_gpu` is the GPU tier's result, or why it did not run."""
        claims = self.claims
        named = (*claims.packages, *claims.modules) if claims else ()
        excused = claims.excused if claims else ()
        evidence = replace(
            static,
            claims=claims,
            gpus=self._cards(),
            imports=tuple(dict.fromkeys([*named, *self.imports])),
            excused=(*excused, *self.excuse),
        )
        checks = static_checks(evidence)
        if isinstance(on_gpu, str):
            checks += skipped_gpu_checks(evidence, on_gpu, self.require_gpu)
        else:
            checks += gpu_checks(evidence, on_gpu, self.require_gpu)
        return Report(image, tuple(map(self._unless_turned_off, checks)))

    @property
    def _turned_off(self) -> list[str]:
        claimed = self.claims.skipped_checks if self.claims else ()
        return [*claimed, *self.skip]

    def _wants(self, check: str) -> bool:
        return not is_turned_off(check, self._turned_off)

    def _unless_turned_off(self, check: Check) -> Check:
        # If the probe stopped early, the checks that are still wanted did not run either.
        is_required = check.name in (PROBE_CHECK, PROGRAM_PROBE_CHECK)
        is_required = is_required or (self.require_gpu and check.tier is Tier.GPU)
        if is_required or self._wants(check.name):
            return check
        return Check(check.name, Status.SKIPPED, TURNED_OFF, check.tier)

    def _cards(self) -> tuple[Gpu, ...]:
        targets = self.claims.target_gpus if self.claims else ()
        names = [*targets, *self.gpus]
        return tuple(map(find_gpu, dict.fromkeys(names)))

    def _framework(self) -> str | None:
        if self.claims is None:
            return self.framework
        claimed = self.claims.stack.framework
        if claimed not in FRAMEWORK_NAMES:
            raise InputError(
                f"This image's labels name the framework {claimed!r}, which is not known.",
                "Upgrade imagebuild.",
            )
        if self.framework not in (None, claimed):
            raise InputError(
                f"This is an image of {claimed}, not {self.framework}.", "Leave --framework out."
            )
        return claimed
