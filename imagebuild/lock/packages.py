"""Adds the user's and the add-ons' packages to a GPU stack that they cannot change."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from imagebuild.addons import content_of
from imagebuild.lock.fitting import Fitted, Fitter
from imagebuild.lock.request import Resolution, ResolveRequest, UnsolvableError, by_name
from imagebuild.lock.resolver import Resolver, name_of, resolve, with_archives
from imagebuild.lock.source_metadata import (
    SourceMetadata,
    archive_files,
    folder_files,
    read_source_metadata,
)
from imagebuild.lock.wheel_contents import WheelReader
from imagebuild.model.cell import Cell, SourcePackage
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.finding import Cause, Finding, error
from imagebuild.model.locked import LockedFile, LockedSource
from imagebuild.probe.nvidia import library_of
from imagebuild.sources.git import commit_archive


def add_packages(
    cell: Cell,
    folder: Path,
    stack: ResolveRequest,
    stack_files: Resolution,
    cuda_pins: Mapping[str, str],
    resolver: Resolver,
) -> tuple[Fitted, tuple[LockedSource, ...]]:
    """Return all the image's packages, and those of them to compile. Raises UnsolvableError."""
    content = content_of(cell)
    declared = {source.name: source for source in content.sources}
    fixed = {
        name: file.version
        for name, file in stack_files.items()
        if library_of(name) or name in stack.only_wheels
    }
    pip = [line for line in content.pip if stack.system.needs(Requirement(line))]
    _refuse(list(replacements(pip, declared, fixed)))

    trees = {
        name: _tree_metadata(source, folder, resolver)
        for name, source in declared.items()
        if source.git or source.path
    }
    indexed = [name + source.specifier for name, source in declared.items() if name not in trees]
    wanted = [*pip, *indexed, *(line for tree in trees.values() for line in tree.requires or ())]
    fitted = Fitted(stack, stack_files)
    if wanted:
        request = replace(
            stack,
            requirements=(*stack.requirements, *wanted),
            constraints=(*stack.constraints, *(f"{name}=={fixed[name]}" for name in fixed)),
            overrides=tuple(f"{name}=={fixed[name]}" for name in map(name_of, stack.overrides)),
            excluded=tuple(trees),
        )
        archives = [*map(name_of, indexed), *_without_wheels(pip, request, resolver)]
        named = {*map(name_of, cell.content.pip), *declared}
        fitter = Fitter(cell, stack_files, named, cuda_pins, resolver, WheelReader(resolver))
        fitted = fitter.fit(with_archives(request, archives))

    request, resolution, wheels = fitted.request, fitted.resolution, fitted.wheels
    archived = {name: file for name, file in resolution.items() if name not in wheels}
    metadata = trees | {name: resolver.metadata(file) for name, file in archived.items()}
    sources = (
        LockedSource(
            package=declared.get(name) or SourcePackage(name, cuda=False),
            version=archived[name].version if name in archived else metadata[name].version,
            archive=archived.get(name),
            build_wheels=_build_wheels(name, metadata[name], request, wheels, fixed, resolver),
        )
        for name in sorted(metadata)
    )
    return fitted, tuple(sources)


def replacements(
    requirements: Iterable[str], compiled: Iterable[str], fixed: Mapping[str, str]
) -> Iterator[Finding]:
    """Yield an error for each package asked for that would replace one that the axes fix."""
    for name in compiled:
        if name in fixed or library_of(name):
            problem = f"{name}, compiled from source, would replace the image's own."
            yield error(Cause.PACKAGE_CONFLICT, problem, _axis_remedy(name))
    for requirement in map(Requirement, requirements):
        name = canonicalize_name(requirement.name)
        if name in fixed and not requirement.specifier.contains(fixed[name], prereleases=True):
            problem = f"{requirement} would replace the image's {name} {fixed[name]}."
            yield error(Cause.PACKAGE_CONFLICT, problem, _axis_remedy(name))


def _without_wheels(
    pip: Iterable[str], request: ResolveRequest, resolver: Resolver
) -> Iterable[str]:
    for requirement in map(Requirement, pip):
        name = canonicalize_name(requirement.name)
        settled = name in (*request.only_wheels, *request.excluded) or library_of(name)
        if not settled:
            pinned = [version for each, version in request.preferred if each == name]
            specifier = requirement.specifier
            if pinned and specifier.contains(pinned[0], prereleases=True):
                specifier &= f"=={pinned[0]}"
            if resolver.newest_has_no_wheels(name, specifier):
                yield name


def _tree_metadata(source: SourcePackage, folder: Path, resolver: Resolver) -> SourceMetadata:
    try:
        if source.git:
            archive = commit_archive(source.git, source.commit or "", folder, resolver.site)
            metadata = read_source_metadata(archive_files(archive))
        else:
            metadata = read_source_metadata(folder_files(folder / (source.path or "")))
    except ValueError as fault:
        raise InputError(
            f"The source package {source.name} at {source.git or source.path} cannot be used:"
            f" {fault}.",
            "Name the folder, or a repository, that has the package at its top.",
        ) from fault
    if metadata.requires is None:
        resolver.notify(
            f"warning: {source.name} computes its requirements in setup.py, which `lock` does not"
            " run. List them under `packages.pip`."
        )
    return metadata


def _build_wheels(
    name: str,
    metadata: SourceMetadata,
    image: ResolveRequest,
    wheels: Resolution,
    fixed: Mapping[str, str],
    resolver: Resolver,
) -> tuple[LockedFile, ...]:
    """Return the extra wheels that a source package needs while it compiles.

    It compiles against the image's own framework, whichever one it asks to be built with.
    """
    # Many a `setup.py` imports these without saying so; ninja makes torch's extensions parallel.
    usual = ("setuptools", "wheel", "packaging", "ninja")
    kept = [line for line in image.requirements if name_of(line) in usual]
    preferred = {**dict(image.preferred), **{name: w.version for name, w in wheels.items()}}
    request = ResolveRequest(
        image.system,
        requirements=(*metadata.build_requires, *usual),
        excluded=(*fixed, *image.only_wheels),
        preferred=tuple(preferred.items()),
    )
    try:
        try:  # the framework's bound on setuptools holds while it compiles extensions, if it can
            resolution = resolve(replace(request, constraints=tuple(kept)), resolver.site)
        except UnsolvableError:
            resolution = resolve(request, resolver.site)
    except UnsolvableError as fault:
        raise UnsolvableError(f"{name} cannot be built: {fault.explanation}") from fault
    return tuple(file for file in by_name(resolution) if wheels.get(file.name) != file)


def _refuse(findings: Sequence[Finding]) -> None:
    if findings:
        raise FailedError("Its packages conflict with its GPU stack.", findings=findings)


def _axis_remedy(name: str) -> str:
    library = library_of(name)
    axis = library if library in ("cudnn", "nccl") else "cuda" if library else "framework"
    return f"Remove it from `packages`, and choose its version on the `{axis}` axis."
