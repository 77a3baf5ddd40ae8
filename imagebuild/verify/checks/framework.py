"""The framework itself: its version, its build, and whether it computes."""

from dataclasses import replace

from imagebuild.compat.findings import error
from imagebuild.model.finding import Cause
from imagebuild.model.report import Check, Status
from imagebuild.model.versions import minor_of, numbers, starts_with
from imagebuild.probe.facts import COMPUTATION, IMPORT, LOAD, NUMPY
from imagebuild.probe.frameworks import NAMES, framework_named
from imagebuild.verify.checks.results import REBUILD, from_step, judged, skipped, softened
from imagebuild.verify.evidence import Evidence


def version(evidence: Evidence) -> Check:
    facts, claims = evidence.facts, evidence.claims
    if facts.system and facts.framework is None:
        sought = claims.stack.framework if claims else f"framework ({', '.join(NAMES)})"
        message = f"No Python on the image's PATH has {'' if claims else 'a '}{sought}."
        remedy = REBUILD if claims else "Put the framework's environment on the PATH with ENV."
        return judged("framework", "", [error(Cause.CHECK_FAILED, message, remedy)])
    if facts.build is None:
        step = LOAD if LOAD in facts.outcomes else IMPORT
        check = from_step(evidence, "framework", f"Importing {facts.framework}", step)
        if check.status is Status.FAILED or not facts.finished or evidence.needs_driver(step):
            return check
        message = "The framework was not examined."
        return judged("framework", "", [error(Cause.CHECK_FAILED, message, "Verify it again.")])
    findings = []
    if claims and numbers(facts.build.version)[:3] != numbers(claims.stack.version)[:3]:
        message = f"{facts.framework} is {facts.build.version}, not {claims.stack.version}."
        findings.append(error(Cause.LABEL_MISMATCH, message, REBUILD))
    return judged("framework", f"{facts.framework} {facts.build.version}", findings)


def cuda_build(evidence: Evidence) -> Check:
    facts, claims = evidence.facts, evidence.claims
    if facts.build is None:
        return skipped("cuda-build", evidence.why_missing)
    cuda = facts.build.cuda
    if cuda is None:
        message = f"This is the CPU build of {facts.framework} {facts.build.version}."
        remedy = "Install its GPU build, and look for a package that pulls the CPU one in over it."
        return judged("cuda-build", "", [error(Cause.CPU_BUILD, message, remedy)])
    findings = []
    if claims and cuda and minor_of(cuda) != minor_of(claims.stack.variant):
        message = f"{facts.framework} was compiled with CUDA {cuda}, not {claims.stack.variant}."
        mismatch = error(Cause.CUDA_MISMATCH, message, REBUILD)
        # JAX's metadata names only the major, so for a new release the label's minor is a guess.
        guess = facts.framework == "jax" and starts_with(cuda, claims.stack.variant.split(".")[0])
        findings.append(softened(mismatch) if guess else mismatch)
    loading = from_step(evidence, "cuda-build", "Loading the CUDA libraries", LOAD)
    check = judged("cuda-build", f"compiled with CUDA {cuda}".strip(), findings)
    if loading.status is Status.SKIPPED and check.status is Status.FAILED:
        return check
    return check if loading.status is Status.PASSED else loading


def numpy(evidence: Evidence) -> Check:
    check = from_step(evidence, NUMPY, "Passing an array to the framework and back")
    remedy = "Install a NumPy that this build supports: numpy<2 for one from before mid-2024."
    if evidence.answer.timed_out:
        return check
    findings = tuple(replace(f, cause=Cause.NUMPY_ABI, remedy=remedy) for f in check.findings)
    return replace(check, findings=findings)


def computation(evidence: Evidence) -> Check:
    return from_step(evidence, COMPUTATION, "The computation")


def extra_steps(evidence: Evidence) -> list[Check]:
    """Such as torch.compile. Only our images promise the compiler that these need."""
    name = evidence.facts.framework
    steps = framework_named(name).EXTRA_STEPS if name in NAMES else ()
    checks = [from_step(evidence, step, step) for step in steps]
    return [
        skipped(check.name, check.detail, map(softened, check.findings))
        if evidence.claims is None and "no C++ compiler" in check.detail
        else check
        for check in checks
    ]
