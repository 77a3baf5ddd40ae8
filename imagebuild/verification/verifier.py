"""Verifies an image with the static tier and then the GPU tier. It never edits the image."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

from imagebuild.backends import Backend
from imagebuild.engine.ledger import find_report, save_report
from imagebuild.engine.sandbox import NotStartedError, Sandbox
from imagebuild.model.claims import from_labels
from imagebuild.model.errors import EngineError, FailedError, OutsideError
from imagebuild.model.needs import UNLIMITED, RuntimeNeeds
from imagebuild.model.report import Report, Status, Tier
from imagebuild.oci.changes import changed_paths
from imagebuild.oci.image import ImageInfo
from imagebuild.probe.facts import DONE, IMPORT, NEEDS_DRIVER, ProbeRequest, ProgramRequest
from imagebuild.site.settings import Site
from imagebuild.verification import reuse
from imagebuild.verification.container import (
    GPU_SETTINGS,
    NO_GPU,
    ProbeContainer,
    driver_folder,
    run_probe,
)
from imagebuild.verification.demands import DEFAULT_TIMEOUT, Demands
from imagebuild.verification.evidence import ANY_UID, Evidence, ProbeResult
from imagebuild.verification.imports import unimportable
from imagebuild.verification.program import program_checks, program_request

# What a launcher gives a user with no account. Our images see to it themselves.
_ACCOUNT: Final = {"HOME": "/tmp", "USER": "user"}
# There is no network, so these need not try for minutes.
_OFFLINE: Final = {"HF_HUB_OFFLINE": "1", "PIP_RETRIES": "0"}


@dataclass(frozen=True)
class Verifier:
    """Tests a backend's images from inside, in its sandbox."""

    backend: Backend
    site: Site
    notify: Callable[[str], None]
    timeout: float = DEFAULT_TIMEOUT
    gpu_ids: Sequence[str] | None = ()  # the host's GPUs to test on. Empty: all. None: none

    def verify(self, image: ImageInfo, asked: Demands, edit_of: ImageInfo | None = None) -> Report:
        """Test what an image's labels claim and what the caller asks, and record the report.

        Results are carried over from the image `edit_of`, where they still hold.
        """
        sandbox, claims = self.backend.sandbox, from_labels(image.labels)
        demands = replace(asked, claims=claims)
        request = demands.request(self.timeout)
        abilities = sandbox.abilities(image)
        needs = _within_memlock(claims.needs if claims else RuntimeNeeds(), abilities.memlock)
        driver, why_no_driver = self._driver_for(image)
        uid = 0 if abilities.why_one_user else ANY_UID
        container = ProbeContainer(image, needs, uid, driver=driver)
        tiers = _Tiers(sandbox, request, time.monotonic() + self.timeout)

        key = reuse.conditions(sandbox.identity, container, request)
        carried = edit_of and self._carried_facts(edit_of, image, request, key)
        try:
            if carried:
                self.notify("Running what the edit can affect")
                result = tiers.repeat(container, carried)
            else:
                self.notify(f"Running the static tier in {sandbox.name}")
                container, result = tiers.static(container, third_party=claims is None)
        except NotStartedError as refusal:
            name = image.tags[0] if image.tags else image.id
            raise EngineError(f"{sandbox.name} would not start {name}: {refusal}") from refusal
        evidence = Evidence(
            result, granted=needs, why_no_driver=why_no_driver, why_one_user=abilities.why_one_user
        )
        if claims and (program := program_request(claims)):
            self.notify("Trying the program")
            program = replace(
                program,
                unimportable=unimportable(evidence, claims.listed),
                changed=carried.to_compile if carried else None,
            )
            evidence = replace(evidence, program=tiers.program(container, result, program))
        on_gpu: ProbeResult | str
        if self.gpu_ids is None:
            on_gpu = "--gpus is none"
        else:
            with_gpus = replace(container, gpu_ids=tuple(self.gpu_ids), driver=None)
            on_gpu = abilities.why_no_gpu or tiers.gpu(with_gpus, evidence, self.notify)

        def judged(wanted: Demands) -> Report:
            report = replace(wanted.report(image.id, evidence, on_gpu), sandbox=sandbox.name)
            if not carried:
                return report
            tried = [check.name for check in program_checks(replace(evidence, claims=claims))]
            return carried.marked(report, [*request.commands, *tried])

        # A card, a module or a GPU that was wanted this once is no part of the image's claims.
        claimed, report, earlier = judged(Demands(claims)), judged(demands), find_report(image.id)
        if not demands.skip:  # or else `push` would take a part of the checks for all of them
            save_report(with_earlier_gpu_tier(claimed, earlier))
        if claims and claimed.passed and not (demands.gpus or demands.imports or demands.skip):
            facts = replace(result.facts, code=evidence.program_facts.code)
            reuse.save_facts(image.id, key, facts, request.commands)
        if earlier and earlier.failed_on_gpu:
            return with_earlier_gpu_tier(report, earlier)
        return report

    def _driver_for(self, image: ImageInfo) -> tuple[Path | None, str]:
        """Return the folder of the driver to lend to an image, or else why there is none."""
        try:
            return driver_folder(image.architecture, self.site), ""
        except (FailedError, OutsideError) as error:
            self.notify(f"Verifying without NVIDIA's driver library. {error.message}")
            return None, error.message

    def _carried_facts(
        self, earlier: ImageInfo, image: ImageInfo, request: ProbeRequest, key: str
    ) -> reuse.CarriedFacts | None:
        report, facts = find_report(earlier.id), reuse.find_facts(earlier.id, key)
        if not (report and report.passed and facts):
            return None
        # Reading an image that a builder made would take longer than testing it.
        store = self.backend.store
        if not all(store.has_layer(each) for each in {*earlier.diff_ids, *image.diff_ids}):
            return None
        old, new = (self.backend.images.read(each.id) for each in (earlier, image))
        changed = changed_paths(old, new, store)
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

    _sandbox: Sandbox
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
            own_user = replace(container, uid=None)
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

    def program(
        self, container: ProbeContainer, static: ProbeResult, wanted: ProgramRequest
    ) -> ProbeResult | str:
        """Try the program as the image's own user, or else say why that was not done."""
        if not static.facts.finished:
            return "the static tier stopped first"
        own_user = replace(container, uid=None)
        try:
            return self._probe(own_user, replace(self._request, program=wanted), NO_GPU | _OFFLINE)
        except NotStartedError as refusal:
            return ProbeResult(refusal=str(refusal))

    def gpu(
        self, container: ProbeContainer, static: Evidence, notify: Callable[[str], None]
    ) -> ProbeResult | str:
        """Run the GPU tier and return the probe's result, or else say why it did not run."""
        testable = static.facts.build is not None or static.needs_driver(IMPORT)
        if not testable or not static.facts.finished:
            return "the static tier failed first"
        notify("Running the GPU tier")
        request = replace(self._request, gpu=True, framework=static.facts.framework)
        try:
            return self._probe(container, request, GPU_SETTINGS)
        except NotStartedError as refusal:
            return f"{self._sandbox.name} gave no GPU: {refusal}"

    def _probe(
        self, container: ProbeContainer, request: ProbeRequest, environment: dict[str, str]
    ) -> ProbeResult:
        return run_probe(
            self._sandbox,
            replace(container, environment={**container.environment, **environment}),
            replace(request, seconds=max(0.0, self._deadline - time.monotonic())),
        )


def _imported(result: ProbeResult) -> bool:
    outcome = result.facts.outcomes.get(IMPORT)
    return result.facts.finished and outcome is not None and outcome.state in (DONE, NEEDS_DRIVER)
