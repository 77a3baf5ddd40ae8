"""Resolves an image around the packages that its base, an imagebuild image, has already."""

import hashlib
import io
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.version import Version

from imagebuild.addons import content_of
from imagebuild.compat.bases import header_wheels
from imagebuild.fetch.downloads import cached_path
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import Build
from imagebuild.model.cell import Cell
from imagebuild.model.errors import FailedError
from imagebuild.model.finding import Cause, error
from imagebuild.model.locked import LockedFile, LockedImage
from imagebuild.model.origins import DIRECT, PYPI
from imagebuild.model.own_base import OwnBase
from imagebuild.projects.packages.conda import parse_spec
from imagebuild.resolve.conda_packages import Environment
from imagebuild.resolve.request import ResolveRequest, TargetSystem, name_of
from imagebuild.util.files import write_atomically


def base_request(
    cell: Cell,
    base: OwnBase,
    build: Build,
    cuda_pins: Mapping[str, str],
    system: TargetSystem,
    preferred: Sequence[tuple[str, str]],
) -> ResolveRequest:
    """Return the request whose answer is all that the base has, at its very versions."""
    framework = FRAMEWORKS[build.framework]
    from_vendor = () if build.source == PYPI else (framework.project, *framework.companions)
    pins = {name: f"{name}=={version}" for name, version in base.packages.items()}
    stand_ins = {}
    for name in base.not_from_pypi:
        if name not in from_vendor:
            stand_ins[name] = _stand_in(name, base.packages[name])
    others = {**dict(preferred), **cuda_pins}
    return ResolveRequest(
        system,
        requirements=(*pins.values(), *header_wheels(cell)),
        overrides=tuple(pins[name] for name in base.claims.overrides if name in pins),
        excluded=tuple(name for name in base.claims.left_out if name not in pins),
        preferred=tuple({**others, **base.packages}.items()),
        vendor=build.source,
        from_vendor=from_vendor,
        only_wheels=(*framework.distributions(build), *framework.companions),
        direct=stand_ins,
    )


def _stand_in(name: str, version: str) -> LockedFile:
    """Return an empty wheel that tells uv of a package, so that no index is asked for it.

    The base's private index may be closed to this matrix, and a stranger may have the name on PyPI.
    """
    stem = f"{name.replace('-', '_')}-{Version(version)}"
    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for file, text in texts.items():
            wheel.writestr(zipfile.ZipInfo(f"{stem}.dist-info/{file}"), text)
    data, filename = buffer.getvalue(), f"{stem}-py3-none-any.whl"
    sha256 = hashlib.sha256(data).hexdigest()
    write_atomically(path := cached_path(sha256, filename), data)
    return LockedFile(name, version, filename, sha256, len(data), DIRECT, path.as_uri())


def refuse_clashes(requirements: Iterable[str], base: OwnBase) -> None:
    """Raise FailedError if one of the requirements would replace a package of the base."""
    findings = []
    for requirement in map(Requirement, dict.fromkeys(requirements)):
        name = name_of(requirement.name)
        version = base.packages.get(name)
        if version and not requirement.specifier.contains(version, prereleases=True):
            message = f"The image needs {requirement}, and the base has {name} {version}."
            findings.append(error(Cause.PACKAGE_CONFLICT, message, clash_remedy(base)))
    if findings:
        raise FailedError("Its packages conflict with those of its base.", findings=findings)


def clash_remedy(base: OwnBase) -> str:
    """Return what to do about a package that does not fit those of the base."""
    return f"The packages of {base.name} cannot change. Accept its version, or name another base."


def refuse_conda_packages(cell: Cell, base: OwnBase, environment: Environment) -> None:
    """Raise FailedError if the cell needs conda packages that the base lacks."""
    specs = (*map(parse_spec, content_of(cell).dependencies.conda), *environment.specs)
    lacking = []
    for spec in specs:
        version = base.conda_packages.get(spec.name)
        if version is None:
            lacking.append(str(spec))
        elif not Requirement(spec.requirement).specifier.contains(version, prereleases=True):
            lacking.append(f"{spec} (it has {version})")
    if lacking:
        raise FailedError(
            f"The base {base.name} lacks {', '.join(lacking)} of conda-forge.",
            "Conda's packages are solved together with Python, so name them in the base's matrix.",
        )


def beyond_base(image: LockedImage, base: OwnBase) -> LockedImage:
    """Return the image without what its base has. A package of the user's own code stays."""
    versions = [f"{wheel.name}=={wheel.version}" for wheel in image.wheels]
    versions += [f"{source.package.name}=={source.version}" for source in image.sources]
    refuse_clashes(versions, base)
    sources = []
    for source in image.sources:
        if source.archive is None or source.package.name not in base.packages:
            sources.append(source)
    return replace(
        image,
        own_base=base,
        wheels=tuple(wheel for wheel in image.wheels if wheel.name not in base.packages),
        sources=tuple(sources),
        excused=tuple(name for name in image.excused if name not in base.packages),
    )
