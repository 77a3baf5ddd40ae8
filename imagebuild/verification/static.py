"""The checks of the static tier. Each is a pure function of the evidence."""

from dataclasses import replace

from imagebuild.addons import ADDONS
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.claims import Claims
from imagebuild.model.finding import Cause, Finding, error, warning
from imagebuild.model.needs import UNLIMITED, RuntimeNeeds
from imagebuild.model.report import Check, Status
from imagebuild.model.sizes import GIB, human_size
from imagebuild.model.stack import NO_FRAMEWORK
from imagebuild.model.versions import minor_of, numbers, starts_with
from imagebuild.probe.facts import COMPUTATION, DONE, IMPORT, LOAD, NUMPY, MemoryLimit
from imagebuild.probe.frameworks import FRAMEWORK_NAMES, framework_probe
from imagebuild.verification.evidence import (
    ANY_UID,
    REBUILD,
    Evidence,
    make_check,
    skipped_check,
    step_check,
    unfinished_checks,
)
from imagebuild.verification.imports import import_checks
from imagebuild.verification.native import (
    architectures_check,
    compiled_package_checks,
    compiler_checks,
    loaded_library_checks,
    native_libraries_check,
)
from imagebuild.verification.packages import library_checks, requirements_check
from imagebuild.verification.program import program_checks


def static_checks(evidence: Evidence) -> list[Check]:
    """Return every check of the static tier, in the order of the report."""
    return [
        *unfinished_checks(evidence.answer),
        _python_check(evidence),
        _framework_check(evidence),
        _cuda_build_check(evidence),
        native_libraries_check(evidence),
        *loaded_library_checks(evidence),
        architectures_check(evidence),
        requirements_check(evidence),
        _numpy_check(evidence),
        step_check(evidence, COMPUTATION, "The computation"),
        *_extra_step_checks(evidence),
        *compiler_checks(evidence),
        _any_user_check(evidence),
        _shm_check(evidence),
        _memlock_check(evidence),
        *library_checks(evidence),
        *import_checks(evidence),
        *compiled_package_checks(evidence),
        *program_checks(evidence),
        *_command_checks(evidence),
    ]


def check_commands(claims: Claims | None) -> dict[str, str]:
    """Return the shell commands of the image's add-on checks and tests, by check name."""
    if claims is None:
        return {}
    known = {n: ADDONS[n].check for n in claims.addons if n in ADDONS} | dict(claims.addon_checks)
    addons = {f"addon:{name}": known[name] for name in claims.addons if name in known}
    return addons | {f"test:{n}": command for n, command in enumerate(claims.tests, start=1)}


def _python_check(evidence: Evidence) -> Check:
    system = evidence.facts.system
    claims = evidence.claims
    if system is None:
        return skipped_check("python", evidence.skip_reason)
    findings = []
    if claims and not starts_with(system.python, claims.stack.python):
        message = f"{system.executable} is Python {system.python}, not {claims.stack.python}."
        findings.append(error(Cause.LABEL_MISMATCH, message, REBUILD))
    return make_check("python", f"{system.python}, at {system.executable}", findings)


def _framework_check(evidence: Evidence) -> Check:
    facts = evidence.facts
    claims = evidence.claims
    if facts.system and facts.framework is None:
        importable = (name for name in FRAMEWORK_NAMES if name != NO_FRAMEWORK)
        sought = claims.stack.framework if claims else f"framework ({', '.join(importable)})"
        article = "" if claims else "a "
        message = f"No Python on the image's PATH has {article}{sought}."
        remedy = REBUILD if claims else "Put the framework's environment on the PATH with ENV."
        return make_check("framework", "", [error(Cause.CHECK_FAILED, message, remedy)])
    if facts.build is None:
        step = LOAD if LOAD in facts.outcomes else IMPORT
        check = step_check(evidence, "framework", f"Importing {facts.framework}", step)
        if check.status is Status.FAILED or not facts.finished or evidence.needs_driver(step):
            return check
        message = "The framework was not examined."
        return make_check("framework", "", [error(Cause.CHECK_FAILED, message, "Verify it again.")])
    findings = []
    if claims and numbers(facts.build.version)[:3] != numbers(claims.stack.version)[:3]:
        message = f"{facts.framework} is {facts.build.version}, not {claims.stack.version}."
        findings.append(error(Cause.LABEL_MISMATCH, message, REBUILD))
    return make_check("framework", f"{facts.framework} {facts.build.version}".strip(), findings)


def _cuda_build_check(evidence: Evidence) -> Check:
    """Check that this is a GPU build, for the labelled CUDA, and that its libraries load."""
    facts = evidence.facts
    claims = evidence.claims
    if facts.build is None:
        return skipped_check("cuda-build", evidence.skip_reason)
    cuda = facts.build.cuda
    if cuda is None:
        message = f"This is the CPU build of {facts.framework} {facts.build.version}."
        remedy = "Install its GPU build, and look for a package that pulls the CPU one in over it."
        return make_check("cuda-build", "", [error(Cause.CPU_BUILD, message, remedy)])
    findings = []
    if claims and cuda and minor_of(cuda) != minor_of(claims.stack.variant):
        message = f"{facts.framework} was compiled with CUDA {cuda}, not {claims.stack.variant}."
        mismatch = error(Cause.CUDA_MISMATCH, message, REBUILD)
        # If the metadata names only CUDA's major, the label's minor is a guess for a new release.
        framework = FRAMEWORKS.get(facts.framework or "")
        same_major = starts_with(cuda, claims.stack.variant.split(".")[0])
        guess = framework and not framework.declares_cuda_minor and same_major
        findings.append(mismatch.as_warning() if guess else mismatch)
    loading = step_check(evidence, "cuda-build", "Loading the CUDA libraries", LOAD)
    check = make_check(
        "cuda-build", f"compiled with CUDA {cuda}" if cuda else "CUDA's libraries load", findings
    )
    if loading.status is Status.SKIPPED and check.status is Status.FAILED:
        return check
    if loading.status is Status.PASSED:
        return check
    return loading


def _numpy_check(evidence: Evidence) -> Check:
    check = step_check(evidence, NUMPY, "Passing an array to the framework and back")
    remedy = "Install a NumPy that this build supports: numpy<2 for one from before mid-2024."
    if evidence.answer.timed_out:
        return check
    findings = tuple(replace(f, cause=Cause.NUMPY_ABI, remedy=remedy) for f in check.findings)
    return replace(check, findings=findings)


def _extra_step_checks(evidence: Evidence) -> list[Check]:
    """Check steps such as torch.compile. A third-party image need not have their compiler."""
    name = evidence.facts.framework
    steps = framework_probe(name).EXTRA_STEPS if name in FRAMEWORK_NAMES else ()
    checks = [step_check(evidence, step, step) for step in steps]
    judged = []
    for check in checks:
        if evidence.claims is None and "no C++ compiler" in check.detail:
            warnings = map(Finding.as_warning, check.findings)
            check = skipped_check(check.name, check.detail, warnings)
        judged.append(check)
    return judged


def _any_user_check(evidence: Evidence) -> Check:
    """Check that the framework works as an arbitrary user on a read-only root."""
    proof = LOAD if evidence.facts.framework == NO_FRAMEWORK else COMPUTATION
    system = evidence.facts.system
    computed = evidence.facts.outcomes.get(proof)
    if not evidence.is_sandboxed:
        return skipped_check("any-user", "the tests ran as the caller")
    if system is None or computed is None:
        return skipped_check("any-user", evidence.skip_reason)
    if computed.state != DONE:
        return skipped_check("any-user", "the computation did not succeed")
    if system.uid == ANY_UID and system.read_only_root:
        return make_check("any-user", f"it works as uid {ANY_UID} on a read-only root")
    if evidence.why_one_user and system.read_only_root:
        return skipped_check("any-user", evidence.why_one_user)
    message = "The framework imports only as the image's own user, or on a writable root."
    remedy = "Apptainer and restricted Kubernetes pods need its Python to be readable by all."
    if evidence.claims:
        return make_check("any-user", "", [error(Cause.CHECK_FAILED, message, remedy)])
    finding = warning(Cause.CHECK_FAILED, message, remedy)
    return skipped_check("any-user", f"it does not claim to; tested as uid {system.uid}", [finding])


def _shm_check(evidence: Evidence) -> Check:
    shm = evidence.facts.shm
    if shm is None:
        return skipped_check("shm", evidence.skip_reason)
    fault = _limit_fault("/dev/shm", shm, evidence.granted.shm_size)
    remedy = "Check that the engine honours --shm-size, and that the host has memory free."
    findings = [error(Cause.SHM_TOO_SMALL, fault, remedy)] if fault else []
    if not evidence.is_sandboxed and shm.granted < GIB:
        message = f"/dev/shm holds only {_size(shm.granted)}, and data loaders and NCCL need more."
        remedy = "Give it more: --shm-size for Docker, or a memory volume in a pod."
        findings.append(warning(Cause.SHM_TOO_SMALL, message, remedy))
    detail = f"/dev/shm holds {_size(shm.granted)}, and {_size(shm.used)} of it was written"
    return make_check("shm", detail, findings)


def _memlock_check(evidence: Evidence) -> Check:
    memlock = evidence.facts.memlock
    if memlock is None:
        return skipped_check("memlock", evidence.skip_reason)
    needed = (evidence.claims.needs if evidence.claims else RuntimeNeeds()).memlock
    remedy = "Raise the engine's own limit, as with LimitMEMLOCK=infinity. RDMA needs it."
    detail = f"the limit is {_size(memlock.granted)}, and {_size(memlock.used)} was locked"
    if fault := _limit_fault("The memlock limit", memlock, evidence.granted.memlock):
        return make_check("memlock", "", [error(Cause.MEMLOCK_TOO_LOW, fault, remedy)])
    if _is_below(memlock.granted, needed):
        message = (
            f"This host holds memlock down to {_size(memlock.granted)}, "
            f"and the image asks for {_size(needed)}."
        )
        return make_check("memlock", detail, [warning(Cause.MEMLOCK_TOO_LOW, message, remedy)])
    return make_check("memlock", detail)


def _command_checks(evidence: Evidence) -> list[Check]:
    checks = []
    commands = check_commands(evidence.claims)
    for name, command in commands.items():
        kind, _, which = name.partition(":")
        what = f"`{' '.join(command.split())}`" if kind == "test" else f"The check of {which}"
        check = step_check(evidence, name, what)
        passed = check.status is Status.PASSED
        checks.append(replace(check, detail=f"{what} succeeded") if passed else check)
    addons = [f"addon:{name}" for name in evidence.claims.addons] if evidence.claims else []
    unknown = "this imagebuild does not know that add-on"
    return checks + [skipped_check(name, unknown) for name in addons if name not in commands]


def _limit_fault(what: str, limit: MemoryLimit, asked: int) -> str | None:
    if _is_below(limit.granted, asked):
        return f"{what} is {_size(limit.granted)}, although {_size(asked)} was asked for."
    if limit.error:
        return f"{what} is {_size(limit.granted)}, but using it failed: {limit.error}."
    return None


def _is_below(granted: int, wanted: int) -> bool:
    return granted != UNLIMITED and (wanted == UNLIMITED or granted < wanted)


def _size(size: int) -> str:
    if size == UNLIMITED:
        return "unlimited"
    return human_size(size)
