"""What one verification asks for: the probe's request, and the report on its answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

from imagebuild.compat.gpus import Gpu, find_gpu
from imagebuild.model.claims import Claims
from imagebuild.model.errors import InputError
from imagebuild.model.report import Report
from imagebuild.probe.facts import ProbeRequest
from imagebuild.probe.frameworks import FRAMEWORK_NAMES
from imagebuild.verification.evidence import Evidence, ProbeResult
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

    def request(self, seconds: float) -> ProbeRequest:
        """Return the request for the static tier. Raise InputError for a wrong framework."""
        claims = self.claims
        compiled = {}
        packages = []
        modules: list[str] = []
        if claims:
            for name, extensions in claims.compiled.items():
                if name not in claims.excused:
                    compiled[name] = extensions
            packages = [name for name in claims.packages if name not in claims.excused]
            modules += claims.modules
        modules += self.imports
        return ProbeRequest(
            seconds,
            framework=self._framework(),
            commands=check_commands(claims),
            compiled=compiled,
            packages=packages,
            modules=modules,
            targets=list(dict.fromkeys(gpu.target for gpu in self._cards())),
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
        return Report(image, tuple(checks))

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
