"""Python, the user, and the memory limits."""

from imagebuild.compat.findings import error, warning
from imagebuild.model.finding import Cause
from imagebuild.model.needs import UNLIMITED, RuntimeNeeds
from imagebuild.model.report import Check
from imagebuild.model.sizes import human_size
from imagebuild.model.versions import starts_with
from imagebuild.probe.facts import COMPUTATION, DONE, Limit
from imagebuild.verify.causes import failure_finding
from imagebuild.verify.checks.results import REBUILD, judged, skipped
from imagebuild.verify.evidence import ANY_UID, Answer, Evidence


def unfinished(answer: Answer, name: str = "probe") -> list[Check]:
    """A failed check if the probe did not reach its end, so that skips cannot add up to a pass."""
    if answer.facts.finished:
        return []
    if answer.timed_out:
        finding = error(
            Cause.CHECK_FAILED,
            "Verification did not finish within the time limit.",
            "Raise --timeout, or look at the step that was still running.",
        )
    elif answer.facts.system is None and "SyntaxError" in answer.trouble:
        finding = error(
            Cause.PYTHON_UNSUPPORTED,
            "The image's Python is too old to run the tests.",
            "They need Python 3.7 or later.",
        )
    else:
        last_words = answer.trouble.rpartition("\n")[2] or "it was stopped from outside"
        finding = failure_finding("The test program", last_words, answer.trouble)
    return [judged(name, "", [finding])]


def python(evidence: Evidence) -> Check:
    system, claims = evidence.facts.system, evidence.claims
    if system is None:
        return skipped("python", evidence.why_missing)
    findings = []
    if claims and not starts_with(system.python, claims.stack.python):
        message = f"{system.executable} is Python {system.python}, not {claims.stack.python}."
        findings.append(error(Cause.LABEL_MISMATCH, message, REBUILD))
    return judged("python", f"{system.python}, at {system.executable}", findings)


def any_user(evidence: Evidence) -> Check:
    system, computed = evidence.facts.system, evidence.facts.outcomes.get(COMPUTATION)
    if system is None or computed is None:
        return skipped("any-user", evidence.why_missing)
    if computed.state != DONE:
        return skipped("any-user", "the computation did not succeed")
    if system.uid == ANY_UID and system.read_only_root:
        return judged("any-user", f"it works as uid {ANY_UID} on a read-only root")
    message = "The framework imports only as the image's own user, or on a writable root."
    remedy = "Apptainer and restricted Kubernetes pods need its Python to be readable by all."
    if evidence.claims:
        return judged("any-user", "", [error(Cause.CHECK_FAILED, message, remedy)])
    finding = warning(Cause.CHECK_FAILED, message, remedy)
    return skipped("any-user", f"it does not claim to; tested as uid {system.uid}", [finding])


def shared_memory(evidence: Evidence) -> Check:
    shm = evidence.facts.shm
    if shm is None:
        return skipped("shm", evidence.why_missing)
    fault = _fault("/dev/shm", shm, evidence.granted.shm_size)
    remedy = "Check that the engine honours --shm-size, and that the host has memory free."
    return judged(
        "shm",
        f"/dev/shm holds {_size(shm.granted)}, and {_size(shm.used)} of it was written",
        [error(Cause.SHM_TOO_SMALL, fault, remedy)] if fault else [],
    )


def locked_memory(evidence: Evidence) -> Check:
    memlock = evidence.facts.memlock
    if memlock is None:
        return skipped("memlock", evidence.why_missing)
    needed = (evidence.claims.needs if evidence.claims else RuntimeNeeds()).memlock
    remedy = "Raise the engine's own limit, as with LimitMEMLOCK=infinity. RDMA needs it."
    detail = f"the limit is {_size(memlock.granted)}, and {_size(memlock.used)} was locked"
    if fault := _fault("The memlock limit", memlock, evidence.granted.memlock):
        return judged("memlock", "", [error(Cause.MEMLOCK_TOO_LOW, fault, remedy)])
    if _below(memlock.granted, needed):
        message = (
            f"This host holds memlock down to {_size(memlock.granted)}, "
            f"and the image asks for {_size(needed)}."
        )
        return judged("memlock", detail, [warning(Cause.MEMLOCK_TOO_LOW, message, remedy)])
    return judged("memlock", detail)


def _fault(what: str, limit: Limit, asked: int) -> str | None:
    if _below(limit.granted, asked):
        return f"{what} is {_size(limit.granted)}, although {_size(asked)} was asked for."
    if limit.error:
        return f"{what} is {_size(limit.granted)}, but using it failed: {limit.error}."
    return None


def _below(granted: int, wanted: int) -> bool:
    return granted != UNLIMITED and (wanted == UNLIMITED or granted < wanted)


def _size(size: int) -> str:
    return "unlimited" if size == UNLIMITED else human_size(size)
