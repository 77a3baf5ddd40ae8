"""Verifies an image with the static tier and then the GPU tier. It never edits the image."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Final

from imagebuild.compat.gpus import find_gpu
from imagebuild.engine.abilities import gpu_route, memlock_ceiling
from imagebuild.engine.client import Engine, NotStartedError
from imagebuild.engine.ledger import save_report
from imagebuild.model.claims import Claims, from_labels
from imagebuild.model.errors import EngineError, FailedError, InputError, OutsideError
from imagebuild.model.needs import UNLIMITED, RuntimeNeeds
from imagebuild.model.report import Check, Report
from imagebuild.probe.facts import DONE, IMPORT, NEEDS_DRIVER, ProbeRequest
from imagebuild.probe.frameworks import FRAMEWORK_NAMES
from imagebuild.site.settings import Site, load_site
from imagebuild.verify.container import ProbeContainer, driver_archive, run_probe
from imagebuild.verify.evidence import Evidence, ProbeResult
from imagebuild.verify.gpu import gpu_checks, skipped_gpu_checks
from imagebuild.verify.static import check_commands, static_checks

DEFAULT_TIMEOUT: Final = 600.0
_NO_GPU: Final = {
    "NVIDIA_VISIBLE_DEVICES": "void",  # even where `nvidia` is the default runtime
    "CUDA_VISIBLE_DEVICES": "",  # or Paddle takes a driver with no device for a fault
}
# What a launcher gives a user with no account. Our images see to it themselves.
_ACCOUNT: Final = {"HOME": "/tmp", "USER": "user"}
_GPU_SETTINGS: Final = {
    "NCCL_DEBUG": "WARN",
    "NCCL_SOCKET_IFNAME": "lo",
    # Leave the GPUs' memory to whatever else runs on them.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def verify_image(
    engine: Engine,
    image: str,
    *,
    gpus: Sequence[str] = (),
    require_gpu: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    framework: str | None = None,
    notify: Callable[[str], None] = lambda _: None,
    site: Site | None = None,
) -> Report:
    """Test a local image from inside a container, and record the report.

    `gpus` names cards that it must have code for. `framework` chooses among the frameworks of a
    third-party image.
    """
    found = engine.find_image(image)
    if found is None:
        raise InputError(f"The engine has no image {image}.", "Build it or pull it first.")
    claims = from_labels(found.labels)
    framework = _framework_to_test(claims, framework)
    cards = tuple(map(find_gpu, dict.fromkeys([*(claims.target_gpus if claims else ()), *gpus])))
    needs = claims.needs if claims else RuntimeNeeds()
    container = ProbeContainer(found, _within_memlock(needs, memlock_ceiling(engine, found.id)))
    why_no_driver = ""
    try:
        driver = driver_archive(found.architecture, site or load_site())
        container = replace(container, driver=driver)
    except (FailedError, OutsideError) as error:
        why_no_driver = error.message
        notify(f"Verifying without NVIDIA's driver library. {why_no_driver}")
    request = ProbeRequest(
        timeout,
        framework=framework,
        commands=check_commands(claims),
        compiled=dict(claims.compiled) if claims else {},
    )
    tiers = _Tiers(engine, request, time.monotonic() + timeout)

    notify("Running the static tier")
    try:
        container, result = tiers.static(container, third_party=claims is None)
    except NotStartedError as refusal:
        raise EngineError(f"The container engine would not start {image}: {refusal}") from refusal
    evidence = Evidence(result, claims, cards, granted=container.needs, why_no_driver=why_no_driver)
    checks = static_checks(evidence)
    checks += tiers.gpu(container, evidence, require_gpu, notify)

    report = Report(found.id, tuple(checks))
    # A card or a GPU that was wanted this once says nothing about what the image claims.
    if report.passed or not (gpus or require_gpu):
        save_report(report)
    return report


def _framework_to_test(claims: Claims | None, wanted: str | None) -> str | None:
    if claims is None:
        return wanted
    claimed = claims.stack.framework
    if claimed not in FRAMEWORK_NAMES:
        raise InputError(
            f"This image's labels name the framework {claimed!r}, which is not known.",
            "Upgrade imagebuild.",
        )
    if wanted not in (None, claimed):
        raise InputError(f"This is an image of {claimed}, not {wanted}.", "Leave --framework out.")
    return claimed


def _within_memlock(needs: RuntimeNeeds, ceiling: int) -> RuntimeNeeds:
    limits = [limit for limit in (needs.memlock, ceiling) if limit != UNLIMITED]
    return replace(needs, memlock=min(limits, default=UNLIMITED))


@dataclass
class _Tiers:
    """Runs the two tiers on one image, under one time limit."""

    _engine: Engine
    _request: ProbeRequest
    _deadline: float

    def static(
        self, container: ProbeContainer, third_party: bool
    ) -> tuple[ProbeContainer, ProbeResult]:
        """Run the static tier. Return the container that served, and the probe's result."""
        confined = replace(container, environment=_ACCOUNT if third_party else {})
        result = self._probe(confined, _NO_GPU)
        if third_party and not result.timed_out and not _imported(result):
            # It never promised to suit any user: its Python may be in /root.
            own_user = replace(container, confined=False)
            second = self._probe(own_user, _NO_GPU)
            if _imported(second) or result.facts.framework is None:
                return own_user, second
        return confined, result

    def gpu(
        self,
        container: ProbeContainer,
        evidence: Evidence,
        required: bool,
        notify: Callable[[str], None],
    ) -> list[Check]:
        """Run the GPU tier if the engine has a GPU, and return its checks."""
        route = gpu_route(self._engine, container.image.id)
        if route is None:
            return skipped_gpu_checks(evidence, "the engine offers no GPU", required)
        testable = evidence.facts.build is not None or evidence.needs_driver(IMPORT)
        if not testable or not evidence.facts.finished:
            return skipped_gpu_checks(evidence, "the static tier failed first", required)
        notify("Running the GPU tier")
        self._request = replace(self._request, gpu=True, framework=evidence.facts.framework)
        try:
            result = self._probe(replace(container, gpus=route, driver=None), _GPU_SETTINGS)
        except NotStartedError as refusal:
            return skipped_gpu_checks(evidence, f"the engine gave no GPU: {refusal}", required)
        return gpu_checks(evidence, result, required)

    def _probe(self, container: ProbeContainer, environment: dict[str, str]) -> ProbeResult:
        return run_probe(
            self._engine,
            replace(container, environment={**container.environment, **environment}),
            replace(self._request, seconds=max(0.0, self._deadline - time.monotonic())),
        )


def _imported(result: ProbeResult) -> bool:
    outcome = result.facts.outcomes.get(IMPORT)
    return result.facts.finished and outcome is not None and outcome.state in (DONE, NEEDS_DRIVER)
