"""The checks on native libraries: what they link to, and which copies the framework loads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Final

from imagebuild.model.finding import Cause, Finding, error, warning
from imagebuild.model.layout import NVIDIA_TARGET
from imagebuild.model.locked import Stack
from imagebuild.model.report import Check, Status
from imagebuild.model.versions import numbers
from imagebuild.probe.facts import (
    CUDART,
    CUDNN,
    DONE,
    LOAD,
    NCCL,
    BuildInfo,
    LibraryNeed,
    LoadedLibrary,
)
from imagebuild.probe.libraries import library_files
from imagebuild.verify.evidence import (
    REBUILD,
    REMEDIES,
    Evidence,
    as_warning,
    library_cause,
    make_check,
    skipped_check,
    unless_allowed,
)

_LINKS_CHECK: Final = "native-libraries"
_SYSTEM_VERSIONS: Final = ("GLIBC_", "GLIBCXX_", "CXXABI_", "GCC_")
_UNSHADOW: Final = "Remove that copy, or take its folder out of LD_LIBRARY_PATH and LD_PRELOAD."


def native_libraries_check(evidence: Evidence) -> Check:
    links, system = evidence.facts.links, evidence.facts.system
    if links is None or system is None:
        return skipped_check(_LINKS_CHECK, evidence.why_missing)
    unmet = [_unmet(need, count, system.glibc) for need, count in _once_each(links.unmet)]
    changed = [_changed(file, deleted=True) for file in links.deleted]
    changed += [_changed(file, deleted=False) for file in links.replaced]
    if evidence.claims is None:  # removing libraries that go unused is a common way to save space
        changed = [as_warning(finding) for finding in changed]
        # With only the framework opening it, NCCL is not needed for one GPU.
        optional = _unmet(
            LibraryNeed(evidence.facts.framework or "", "libnccl.so"), 1, system.glibc
        )
        unmet = [as_warning(finding) if finding == optional else finding for finding in unmet]
    if not links.examined and not unmet and not changed:
        return skipped_check(_LINKS_CHECK, "the framework has no native library")
    return make_check(_LINKS_CHECK, f"all {links.examined} find what they need", unmet + changed)


def _once_each(needs: Iterable[LibraryNeed]) -> list[tuple[LibraryNeed, int]]:
    """The first user of each missing thing, and how many users it has."""
    users: dict[tuple[str, str], list[LibraryNeed]] = {}
    for need in needs:
        users.setdefault((_name(need.library), need.symbol_version), []).append(need)
    return [(alike[0], len(alike)) for alike in users.values()]


def _unmet(need: LibraryNeed, users: int, glibc: str) -> Finding:
    who = f"{_name(need.user)} needs" if users == 1 else f"{_name(need.user)} and others need"
    if not need.symbol_version:
        cause = library_cause(_name(need.library))
        return error(cause, f"{who} {need.library}, which cannot be found.", REMEDIES[cause])
    message = f"{who} {need.symbol_version}, which {need.library} lacks"
    if need.symbol_version.startswith(_SYSTEM_VERSIONS):
        cause, message = Cause.GLIBC_TOO_OLD, f"{message}: the image has glibc {glibc}"
    else:
        cause = library_cause(_name(need.library), missing=False)
    return error(cause, f"{message}.", REMEDIES[cause])


def _changed(file: LibraryNeed, *, deleted: bool) -> Finding:
    name, fate = _name(file.library), "deleted" if deleted else "replaced"
    cause = library_cause(name, missing=deleted)
    return error(cause, f"{name} of {file.user} has been {fate}.", REMEDIES[cause])


def _name(path: str) -> str:
    return PurePosixPath(path).name


@dataclass(frozen=True)
class _Kind:
    name: str
    check: str
    title: str
    wrong: Cause
    missing: Cause
    parts: int  # how many parts of a version the library itself tells


_KINDS: Final = {
    kind.name: kind
    for kind in (
        _Kind(CUDART, "cuda-runtime", "CUDA", Cause.CUDA_MISMATCH, Cause.CUDA_LIBRARY_MISSING, 2),
        _Kind(CUDNN, "cudnn", "cuDNN", Cause.CUDNN_MISMATCH, Cause.CUDNN_MISMATCH, 3),
        _Kind(NCCL, "nccl", "NCCL", Cause.NCCL_MISMATCH, Cause.NCCL_MISMATCH, 3),
    )
}


def loaded_library_check(evidence: Evidence, name: str) -> Check:
    kind, facts = _KINDS[name], evidence.facts
    if evidence.cpu_build:
        return skipped_check(kind.check, "a CPU build loads none")
    libraries = facts.loaded.get(name)
    if libraries is None:
        return skipped_check(kind.check, evidence.why_missing)
    findings = [finding for library in libraries for finding in _faults(evidence, kind, library)]
    if LOAD not in facts.outcomes or facts.outcomes[LOAD].state != DONE:
        # These are only the loader's choices: enough to find a fault, but not to pass.
        check = make_check(kind.check, "", findings)
        return (
            check
            if check.status is Status.FAILED
            else skipped_check(kind.check, evidence.why_missing)
        )
    if not libraries:
        return _not_loaded(evidence, kind)
    findings += [
        warning(Cause.NATIVE_LIBRARY_PATH, f"{path} is a second copy of {kind.title}.", _UNSHADOW)
        for path in facts.copies.get(name, ())
        # The wheel beside a build that has its own is there on purpose, for other programs.
        if not _is_locked(path) and all(library.path for library in libraries)
    ]
    return make_check(kind.check, "; ".join(map(_describe, libraries)), findings)


def _not_loaded(evidence: Evidence, kind: _Kind) -> Check:
    framework, claims = evidence.facts.framework, evidence.claims
    if kind.name == NCCL and not (claims and claims.stack.nccl):
        return skipped_check(kind.check, f"{framework} loads no NCCL")
    # One missing link keeps all the others from loading. `native-libraries` fails for that one.
    needs = evidence.facts.links.unmet if evidence.facts.links else []
    unmet = [need.library for need in needs if need.user != framework]
    if unmet and not library_files((need.library for need in needs), kind.name):
        return skipped_check(kind.check, f"{framework} does not get to it, for want of {unmet[0]}")
    message = f"{framework} does not find {kind.title}, so it cannot use a GPU."
    return make_check(kind.check, "", [error(kind.missing, message, REMEDIES[kind.missing])])


def _faults(evidence: Evidence, kind: _Kind, library: LoadedLibrary) -> Iterator[Finding]:
    framework = evidence.facts.framework
    if evidence.claims:
        yield from _against_labels(evidence.claims.stack, kind, library)
    built = _compiled_against(evidence.facts.build, kind)
    if built and library.version and not _serves(kind, library.version, built):
        message = (
            f"{framework} was compiled against {kind.title} {built}, "
            f"and cannot use {_describe(library)}."
        )
        remedy = f"Install {kind.title} {built} or a later {numbers(built)[0]}.x."
        yield from unless_allowed(evidence, [error(kind.wrong, message, remedy)])


def _against_labels(stack: Stack, kind: _Kind, library: LoadedLibrary) -> Iterator[Finding]:
    own = kind.name in stack.linked_in
    claimed = {CUDART: stack.cuda, CUDNN: stack.cudnn, NCCL: stack.nccl or ""}[kind.name]
    if kind.name == CUDART and own and not _is_locked(library.path):
        claimed = stack.variant
    wanted = numbers(claimed)[: kind.parts]
    if numbers(library.version)[: len(wanted)] != wanted:
        message = f"{stack.framework} uses {kind.title} {_describe(library)}, not {claimed}."
        yield error(kind.wrong, message, REBUILD)
    if library.path and not own and not _is_locked(library.path):
        message = f"{library.path} is loaded in place of the {kind.title} in {NVIDIA_TARGET}."
        yield error(Cause.NATIVE_LIBRARY_PATH, message, _UNSHADOW)


def _compiled_against(build: BuildInfo | None, kind: _Kind) -> str:
    if build is None:
        return ""
    built = {CUDART: build.cuda or "", CUDNN: build.cudnn, NCCL: build.nccl}[kind.name]
    return built if numbers(built) else ""


def _serves(kind: _Kind, loaded: str, built: str) -> bool:
    """The majors must be equal. Only the CUDA runtime may be of an older minor."""
    same_major = numbers(loaded)[:1] == numbers(built)[:1]
    return same_major and (kind.name == CUDART or numbers(loaded)[:2] >= numbers(built)[:2])


def _is_locked(path: str | None) -> bool:
    return path is not None and path.startswith(f"{NVIDIA_TARGET}/")


def _describe(library: LoadedLibrary) -> str:
    version = library.version or "of an unknown version"
    return f"{version} from {library.path}" if library.path else f"{version} (linked in)"
