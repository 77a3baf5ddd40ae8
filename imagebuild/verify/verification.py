"""Verifies an image with the static tier and then the GPU tier. It never edits the image."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Final

from imagebuild.engine.abilities import gpu_route, memlock_ceiling
from imagebuild.engine.client import Engine, NotStartedError
from imagebuild.engine.interface import Image
from imagebuild.engine.ledger import find_report, save_report
from imagebuild.layers.edits import changed_paths
from imagebuild.model.claims import from_labels
from imagebuild.model.errors import EngineError, FailedError, InputError, OutsideError
from imagebuild.model.needs import UNLIMITED, RuntimeNeeds
from imagebuild.model.report import Report, Status, Tier
from imagebuild.probe.facts import DONE, IMPORT, NEEDS_DRIVER, ProbeRequest
from imagebuild.site.settings import Site, load_site
from imagebuild.verify import reuse
from imagebuild.verify.container import (
    GPU_SETTINGS,
    NO_GPU,
    ProbeContainer,
    driver_archive,
    run_probe,
)
from imagebuild.verify.demands import DEFAULT_TIMEOUT, Demands
from imagebuild.verify.evidence import Evidence, ProbeResult

# What a launcher gives a user with no account. Our images see to it themselves.
_ACCOUNT: Final = {"HOME": "/tmp", "USER": "user"}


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
    gpu_ids: Sequence[str] | None = (),
    imports: Sequence[str] = (),
    excuse: Sequence[str] = (),
    edit_of: Image | None = None,
) -> Report:
    """Test a local image from inside a container, and record the report.

    `gpus` names cards that it must have code for. `gpu_ids` chooses the host's GPUs to test on:
    all if it is empty, and none if it is None. `framework` chooses among the frameworks of a
    third-party image. Results are carried over from the image `edit_of`, where they still hold.
    """
    found = engine.find_image(image)
    if found is None:
        raise InputError(f"The engine has no image {image}.", "Build it or pull it first.")
    claims = from_labels(found.labels)
    demands = Demands(claims, gpus, require_gpu, framework, imports, excuse)
    request = demands.request(timeout)
    needs = claims.needs if claims else RuntimeNeeds()
    container = ProbeContainer(found, _within_memlock(needs, memlock_ceiling(engine, found.id)))
    site, why_no_driver = site or load_site(), ""
    try:
        driver = driver_archive(found.architecture, site)
        container = replace(container, driver=driver)
    except (FailedError, OutsideError) as error:
        why_no_driver = error.message
        notify(f"Verifying without NVIDIA's driver library. {why_no_driver}")
    tiers = _Tiers(engine, request, time.monotonic() + timeout)

    key = reuse.conditions(engine.info.get("ID", ""), container, request)
    carried = edit_of and _carried_facts(edit_of, found, request, key, engine, site)
    notify(f"Running {'what the edit can affect' if carried else 'the static tier'}")
    try:
        if carried:
            result = tiers.repeat(container, carried)
        else:
            container, result = tiers.static(container, third_party=claims is None)
    except NotStartedError as refusal:
        raise EngineError(f"The container engine would not start {image}: {refusal}") from refusal
    evidence = Evidence(result, granted=container.needs, why_no_driver=why_no_driver)
    on_gpu = tiers.gpu(container, evidence, gpu_ids, notify)

    # A card, a module or a GPU that was wanted this once says nothing about what the image claims.
    earlier = find_report(found.id)
    claimed = Demands(claims).report(found.id, evidence, on_gpu)
    report = demands.report(found.id, evidence, on_gpu)
    if carried:
        claimed, report = (carried.marked(each, request.commands) for each in (claimed, report))
    save_report(with_earlier_gpu_tier(claimed, earlier))
    if claims and claimed.passed and not (gpus or imports):
        reuse.save_facts(found.id, key, result.facts, request.commands)
    return with_earlier_gpu_tier(report, earlier) if earlier and earlier.failed_on_gpu else report


def _carried_facts(
    earlier: Image, image: Image, request: ProbeRequest, key: str, engine: Engine, site: Site
) -> reuse.CarriedFacts | None:
    report, facts = find_report(earlier.id), reuse.find_facts(earlier.id, key)
    if not (report and report.passed and facts):
        return None
    changed = changed_paths(earlier, image, engine, site)
    if changed is None:
        return None
    return reuse.carry_over(earlier.id, facts, changed, image.environment, request.modules)


def with_earlier_gpu_tier(report: Report, earlier: Report | None) -> Report:
    """Return the report with the earlier one's GPU checks, if no GPU gave a verdict this time."""
    checks = [check for check in earlier.checks if check.tier is Tier.GPU] if earlier else []
    has_verdict = report.failed_on_gpu or Tier.GPU in report.tiers_passed
    if has_verdict or all(check.status is Status.SKIPPED for check in checks):
        return report
    static = (check for check in report.checks if check.tier is Tier.STATIC)
    return replace(report, checks=(*static, *checks))


def _within_memlock(needs: RuntimeNeeds, ceiling: int) -> RuntimeNeeds:
    limits = [limit for limit in (needs.memlock, ceiling) if limit != UNLIMITED]
    return replace(needs, memlock=min(limits, default=UNLIMITED))


@dataclass(frozen=True)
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
        result = self._probe(confined, self._request, NO_GPU)
        if third_party and not result.timed_out and not _imported(result):
            # It never promised to suit any user: its Python may be in /root.
            own_user = replace(container, confined=False)
            second = self._probe(own_user, self._request, NO_GPU)
            if _imported(second) or result.facts.framework is None:
                return own_user, second
        return confined, result

    def repeat(self, container: ProbeContainer, carried: reuse.CarriedFacts) -> ProbeResult:
        """Run the part of the static tier that is not carried over, and return all the facts."""
        if not (carried.repeat or self._request.commands):
            return ProbeResult(carried.facts)
        result = self._probe(container, replace(self._request, only=[*carried.repeat]), NO_GPU)
        return replace(result, facts=carried.joined(result.facts))

    def gpu(
        self,
        container: ProbeContainer,
        static: Evidence,
        ids: Sequence[str] | None,
        notify: Callable[[str], None],
    ) -> ProbeResult | str:
        """Run the GPU tier and return the probe's result, or else say why it did not run."""
        if ids is None:
            return "--gpus is none"
        route = gpu_route(self._engine, container.image.id)
        if route is None:
            return "the engine offers no GPU"
        testable = static.facts.build is not None or static.needs_driver(IMPORT)
        if not testable or not static.facts.finished:
            return "the static tier failed first"
        notify("Running the GPU tier")
        request = replace(self._request, gpu=True, framework=static.facts.framework)
        with_gpus = replace(container, gpus=route, gpu_ids=tuple(ids), driver=None)
        try:
            return self._probe(with_gpus, request, GPU_SETTINGS)
        except NotStartedError as refusal:
            return f"the engine gave no GPU: {refusal}"

    def _probe(
        self, container: ProbeContainer, request: ProbeRequest, environment: dict[str, str]
    ) -> ProbeResult:
        return run_probe(
            self._engine,
            replace(container, environment={**container.environment, **environment}),
            replace(request, seconds=max(0.0, self._deadline - time.monotonic())),
        )


def _imported(result: ProbeResult) -> bool:
    outcome = result.facts.outcomes.get(IMPORT)
    return result.facts.finished and outcome is not None and outcome.state in (DONE, NEEDS_DRIVER)
