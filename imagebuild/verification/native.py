"""The checks of an image's native code: the libraries that it loads, and the GPUs it serves."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Final

from imagebuild.compat.binaries import coverage_gaps
from imagebuild.compat.rules import host_findings
from imagebuild.model.finding import Cause, Finding, error, warning
from imagebuild.model.layout import NVIDIA_TARGET
from imagebuild.model.report import Check, Status
from imagebuild.model.stack import NO_FRAMEWORK, GpuCode, Stack
from imagebuild.model.versions import numbers
from imagebuild.probe.facts import (
    COMPILED,
    CUDART,
    CUDNN,
    CUDNN_PARTS,
    DONE,
    LOAD,
    NCCL,
    NVRTC,
    TRITON,
    XLA,
    BuildInfo,
    KernelTargets,
    LoadedLibrary,
    NativeDependency,
)
from imagebuild.probe.libraries import library_files
from imagebuild.verification.evidence import (
    REBUILD,
    REMEDIES,
    Evidence,
    make_check,
    skipped_check,
    step_check,
    unless_allowed,
)

_LINKS_CHECK: Final = "native-libraries"
_SYSTEM_VERSIONS: Final = ("GLIBC_", "GLIBCXX_", "CXXABI_", "GCC_")
_REMOVE_IT: Final = "Remove that copy, or take its folder out of LD_LIBRARY_PATH and LD_PRELOAD."
_CUDA_LIBRARY = re.compile(
    r"lib(cudart|cublas|cufft|cufile|cupti|curand|cusolver|cusparse|npp"
    r"|nvJitLink|nvjpeg|nvrtc|nvshmem|nvToolsExt)"
)
_GPU_CODE_CHECK: Final = "gpu-architectures"
_COMPILERS: Final = {
    TRITON: "Compiling with Triton",
    NVRTC: "Compiling with NVRTC",
    XLA: "Compiling with XLA",
    CUDNN_PARTS: "Loading cuDNN's sub-libraries",
}


@dataclass(frozen=True)
class _Rule:
    """How to check one of the libraries that an image's tag names."""

    name: str
    check: str
    title: str
    wrong: Cause
    missing: Cause
    parts: int  # how many parts of its version the library reports


_RULES: Final = (
    _Rule(CUDART, "cuda-runtime", "CUDA", Cause.CUDA_MISMATCH, Cause.CUDA_LIBRARY_MISSING, 2),
    _Rule(CUDNN, "cudnn", "cuDNN", Cause.CUDNN_MISMATCH, Cause.CUDNN_MISMATCH, 3),
    _Rule(NCCL, "nccl", "NCCL", Cause.NCCL_MISMATCH, Cause.NCCL_MISMATCH, 3),
)


def native_libraries_check(evidence: Evidence) -> Check:
    """Check that the native libraries find what they link to, and that none was altered."""
    links = evidence.facts.links
    system = evidence.facts.system
    if links is None or system is None:
        return skipped_check(_LINKS_CHECK, evidence.skip_reason)
    unmet = [_unmet_error(need, count, system.glibc) for need, count in _group_needs(links.unmet)]
    changed = [_altered_error(file, deleted=True) for file in links.deleted]
    changed += [_altered_error(file, deleted=False) for file in links.replaced]
    if evidence.claims is None:  # removing libraries that go unused is a common way to save space
        changed = [finding.as_warning() for finding in changed]
        # If only the framework opens NCCL, at run time, one GPU works without it.
        nccl = NativeDependency(evidence.facts.framework or "", "libnccl.so")
        optional = _unmet_error(nccl, 1, system.glibc)
        unmet = [finding.as_warning() if finding == optional else finding for finding in unmet]
    if not links.examined and not unmet and not changed:
        return skipped_check(_LINKS_CHECK, "the framework has no native library")
    return make_check(_LINKS_CHECK, f"all {links.examined} find what they need", unmet + changed)


def loaded_library_checks(evidence: Evidence) -> list[Check]:
    """Check the version and the path of the CUDA runtime, cuDNN and NCCL that were loaded."""
    return [_loaded_library_check(evidence, rule) for rule in _RULES]


def _loaded_library_check(evidence: Evidence, rule: _Rule) -> Check:
    facts = evidence.facts
    if evidence.cpu_build:
        return skipped_check(rule.check, "a CPU build loads none")
    libraries = facts.loaded.get(rule.name)
    if libraries is None:
        return skipped_check(rule.check, evidence.skip_reason)
    findings: list[Finding] = []
    for library in libraries:
        findings += _faults_of(evidence, rule, library)
    if LOAD not in facts.outcomes or facts.outcomes[LOAD].state != DONE:
        # These are only what the loader would choose: enough to fail the check, not to pass it.
        check = make_check(rule.check, "", findings)
        failed = check.status is Status.FAILED
        if failed:
            return check
        return skipped_check(rule.check, evidence.skip_reason)
    if not libraries:
        return _not_loaded_check(evidence, rule)
    # A copy beside a build that has the library linked in is there for other programs.
    if all(library.path for library in libraries):
        for path in facts.copies.get(rule.name, ()):
            if not _is_locked(path):
                message = f"{path} is a second copy of {rule.title}."
                findings.append(warning(Cause.NATIVE_LIBRARY_PATH, message, _REMOVE_IT))
    return make_check(rule.check, "; ".join(map(_describe_copy, libraries)), findings)


def _group_needs(needs: Iterable[NativeDependency]) -> list[tuple[NativeDependency, int]]:
    """Return one need for each missing library or symbol version, and how many files share it."""
    users: dict[tuple[str, str], list[NativeDependency]] = {}
    for need in needs:
        users.setdefault((_name(need.library), need.symbol_version), []).append(need)
    return [(alike[0], len(alike)) for alike in users.values()]


def _unmet_error(need: NativeDependency, users: int, glibc: str) -> Finding:
    who = f"{_name(need.user)} needs" if users == 1 else f"{_name(need.user)} and others need"
    if not need.symbol_version:
        cause = _library_cause(_name(need.library))
        return error(cause, f"{who} {need.library}, which cannot be found.", REMEDIES[cause])
    message = f"{who} {need.symbol_version}, which {need.library} lacks"
    if need.symbol_version.startswith(_SYSTEM_VERSIONS):
        cause = Cause.GLIBC_TOO_OLD
        message = f"{message}: the image has glibc {glibc}"
    else:
        cause = _library_cause(_name(need.library), missing=False)
    return error(cause, f"{message}.", REMEDIES[cause])


def _altered_error(file: NativeDependency, *, deleted: bool) -> Finding:
    name = _name(file.library)
    fate = "deleted" if deleted else "replaced"
    cause = _library_cause(name, missing=deleted)
    return error(cause, f"{name} of {file.user} has been {fate}.", REMEDIES[cause])


def _library_cause(name: str, *, missing: bool = True) -> Cause:
    """Return the cause for a library of this file name that is missing, or is a wrong copy."""
    if name.startswith("libcudnn"):
        return Cause.CUDNN_MISMATCH
    if name.startswith("libnccl"):
        return Cause.NCCL_MISMATCH
    if missing and _CUDA_LIBRARY.match(name):
        return Cause.CUDA_LIBRARY_MISSING
    return Cause.NATIVE_LIBRARY_PATH


def _not_loaded_check(evidence: Evidence, rule: _Rule) -> Check:
    framework = evidence.facts.framework
    claims = evidence.claims
    if rule.name == NCCL and not (claims and claims.stack.nccl):
        return skipped_check(rule.check, f"{framework} loads no NCCL")
    # One missing link keeps all the others from loading. `native-libraries` fails for that one.
    needs = evidence.facts.links.unmet if evidence.facts.links else []
    unmet = [need.library for need in needs if need.user != framework]
    if unmet and not library_files((need.library for need in needs), rule.name):
        return skipped_check(rule.check, f"{framework} does not get to it, for want of {unmet[0]}")
    message = f"{framework} does not find {rule.title}, so it cannot use a GPU."
    return make_check(rule.check, "", [error(rule.missing, message, REMEDIES[rule.missing])])


def _faults_of(evidence: Evidence, rule: _Rule, library: LoadedLibrary) -> Iterator[Finding]:
    framework = evidence.facts.framework
    build = evidence.facts.build
    if evidence.claims:
        yield from _label_mismatches(evidence.claims.stack, rule, library)
    if build is None:
        return
    built = {CUDART: build.cuda or "", CUDNN: build.cudnn, NCCL: build.nccl}[rule.name]
    if numbers(built) and library.version and not _is_compatible(rule, library.version, built):
        message = (
            f"{framework} was compiled against {rule.title} {built}, "
            f"and cannot use {_describe_copy(library)}."
        )
        remedy = f"Install {rule.title} {built} or a later {numbers(built)[0]}.x."
        yield from unless_allowed(evidence, [error(rule.wrong, message, remedy)])


def _label_mismatches(stack: Stack, rule: _Rule, library: LoadedLibrary) -> Iterator[Finding]:
    own = rule.name in stack.linked_in
    claimed = {CUDART: stack.cuda, CUDNN: stack.cudnn, NCCL: stack.nccl or ""}[rule.name]
    if rule.name == CUDART and own and not _is_locked(library.path):
        claimed = stack.variant
    wanted = numbers(claimed)[: rule.parts]
    if numbers(library.version)[: len(wanted)] != wanted:
        message = f"{stack.framework} uses {rule.title} {_describe_copy(library)}, not {claimed}."
        yield error(rule.wrong, message, REBUILD)
    if library.path and not own and not _is_locked(library.path):
        message = f"{library.path} is loaded in place of the {rule.title} in {NVIDIA_TARGET}."
        yield error(Cause.NATIVE_LIBRARY_PATH, message, _REMOVE_IT)


def _is_compatible(rule: _Rule, loaded: str, built: str) -> bool:
    """Return True if the majors are equal and, except for CUDA, the loaded minor is no older."""
    same_major = numbers(loaded)[:1] == numbers(built)[:1]
    return same_major and (rule.name == CUDART or numbers(loaded)[:2] >= numbers(built)[:2])


def _is_locked(path: str | None) -> bool:
    return path is not None and path.startswith(f"{NVIDIA_TARGET}/")


def _describe_copy(library: LoadedLibrary) -> str:
    version = library.version or "of an unknown version"
    if library.path:
        return f"{version} from {library.path}"
    return f"{version} (linked in)"


def _name(path: str) -> str:
    return PurePosixPath(path).name


def compiler_checks(evidence: Evidence) -> list[Check]:
    """Check that each of the image's run-time compilers works, and that cuDNN's parts load.

    A target that a sound compiler refuses only warns, since compiled kernels still run on it.
    """
    checks = []
    for name in _COMPILERS:
        if name not in evidence.facts.outcomes:
            continue
        check = step_check(evidence, name, _COMPILERS[name])
        if check.status is Status.FAILED and evidence.claims is None:  # it never promised this
            check = skipped_check(name, check.detail, map(Finding.as_warning, check.findings))
        refused = evidence.facts.refused.get(name, {})
        refusals = []
        for gpu in evidence.gpus:
            if gpu.target in refused:
                message = (
                    f"{_COMPILERS[name]} fails for the {gpu}: {_error_line(refused[gpu.target])}"
                )
                remedy = (
                    "Kernels that are compiled at run time, as by torch.compile or jax.jit, will"
                    " fail on it. Use a release that knows this GPU."
                )
                refusals.append(warning(Cause.GPU_ARCH_UNSUPPORTED, message, remedy))
        checks.append(replace(check, findings=(*check.findings, *refusals)))
    return checks


def _error_line(output: str) -> str:
    """Return the line of a compiler's output that says why it stopped."""
    lines = [" ".join(line.split()) for line in output.splitlines()] or [""]
    telling = (line for line in lines if re.search(r"(?i)fatal|LLVM ERROR|invalid|support", line))
    return next(telling, lines[0])[:300]


def architectures_check(evidence: Evidence) -> Check:
    """Check that the framework has code for the target GPUs, and the code that its labels list."""
    kernels = evidence.facts.kernels
    claims = evidence.claims
    if kernels is None:
        return skipped_check(_GPU_CODE_CHECK, evidence.skip_reason)
    code = _gpu_code(kernels)
    claimed = claims.stack.gpu_code if claims else GpuCode()
    if evidence.facts.framework == NO_FRAMEWORK:
        findings = host_findings(_measured_stack(evidence, code), evidence.gpus, None)
        if not evidence.gpus:
            return skipped_check(_GPU_CODE_CHECK, "there is no framework, and no target")
        detail = "CUDA and cuDNN serve the targets"
        return make_check(_GPU_CODE_CHECK, detail, unless_allowed(evidence, findings))
    if not code:
        if kernels.error:
            reason = f"{_name(kernels.library)}: {kernels.error}"
        else:
            reason = "no GPU code was found"
        if evidence.cpu_build or not (claims or evidence.gpus):
            return skipped_check(_GPU_CODE_CHECK, reason)
        message = f"The GPU architectures cannot be read: {reason}."
        return make_check(
            _GPU_CODE_CHECK, "", [error(Cause.GPU_ARCH_UNSUPPORTED, message, REBUILD)]
        )
    measured = _measured_stack(evidence, code)
    faults = unless_allowed(evidence, host_findings(measured, evidence.gpus, None))
    if claimed and set(str(claimed).split()) != set(str(code).split()):
        message = f"{_name(kernels.library)} has {code}, but the labels say {claimed}."
        faults.append(error(Cause.LABEL_MISMATCH, message, REBUILD))
    return make_check(_GPU_CODE_CHECK, f"{code}, in {_name(kernels.library)}", faults)


def compiled_package_checks(evidence: Evidence) -> list[Check]:
    """Check that each package compiled in the image imports, and has code for the target GPUs."""
    packages = evidence.claims.compiled if evidence.claims else ()
    return [_compiled_package_check(evidence, p) for p in packages if p not in evidence.excused]


def _measured_stack(evidence: Evidence, code: GpuCode) -> Stack:
    """Return the image's stack, with the GPU code that was read from its binaries."""
    if evidence.claims:  # other checks compare the versions with the labels
        return replace(evidence.claims.stack, gpu_code=code)
    facts = evidence.facts
    build = facts.build or BuildInfo("", "")
    loaded = {kind: found[0].version for kind, found in facts.loaded.items() if found}
    return Stack(
        framework=facts.framework or "",
        version=build.version,
        variant=build.cuda or "",
        cuda=loaded.get(CUDART) or build.cuda or "",
        cudnn=loaded.get(CUDNN, ""),
        nccl=None,
        python="",
        gpu_code=code,
    )


def _compiled_package_check(evidence: Evidence, package: str) -> Check:
    name = COMPILED + package
    imported = step_check(evidence, name, f"Importing the extensions of {package}")
    libraries = evidence.facts.extensions.get(package, [])
    findings = []
    for library in libraries:
        if library.error:
            message = f"{_name(library.library)} cannot be read: {library.error}."
            findings.append(error(Cause.CHECK_FAILED, message, REBUILD))
    if codes := list(dict.fromkeys(filter(None, map(_gpu_code, libraries)))):
        findings += unless_allowed(evidence, coverage_gaps(package, codes, evidence.gpus))
    has = f"it has {'; '.join(map(str, codes)) or 'no GPU code'}"
    if any(finding.cause is Cause.NO_GPU_ACCESS for finding in imported.findings):
        imported = skipped_check(name, f"it imports only where there is a driver; {has}")
    check = make_check(name, f"{imported.detail}; {has}", [*imported.findings, *findings])
    if imported.status is Status.SKIPPED and check.status is Status.PASSED:
        return skipped_check(name, imported.detail, check.findings)
    return check


def _gpu_code(kernels: KernelTargets) -> GpuCode:
    return GpuCode(tuple(kernels.sass), tuple(kernels.ptx))
