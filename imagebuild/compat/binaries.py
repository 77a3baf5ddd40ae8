"""The rules on a package's native libraries, which `lock` and verification both apply.

Many packages ship alternatives, such as a library for each CUDA, and load the one that fits.
So a rule finds a fault only where no alternative is left.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from imagebuild.compat.bases import describe_base
from imagebuild.compat.datafiles import load_data
from imagebuild.compat.gpus import Coverage, Gpu, coverage
from imagebuild.model.finding import Cause, Finding, error, warning
from imagebuild.model.stack import GpuCode
from imagebuild.model.versions import numbers
from imagebuild.probe.binaries import names_of
from imagebuild.probe.facts import CUDNN, NCCL, NativeLibrary
from imagebuild.probe.nvidia import cuda_major_of, library_with

Libraries = Sequence[NativeLibrary]
_CAUSES = {CUDNN: Cause.CUDNN_MISMATCH, NCCL: Cause.NCCL_MISMATCH}
# The oldest glibc of a system that is like each of Debian's releases.
_LIKE_DEBIAN = {"13": (2, 39), "12": (2, 34), "11": (2, 0)}


def misfits(
    package: str, libraries: Libraries, cuda: str, numpy: str, gpus: Sequence[Gpu]
) -> Iterator[Finding]:
    """Yield each sign that a package was built for another CUDA, framework, NumPy or GPU.

    `package` is its name with its version, and `numpy` the image's version of NumPy, if any.
    """
    if finding := _nvidia_misfit(package, libraries, cuda):
        yield finding
    elif group := next(_failing(libraries, lambda each: bool(each.missing_symbols)), None):
        library = group[-1]
        yield error(
            Cause.PACKAGE_CONFLICT,
            f"{package} was built for another release of the framework: {library.path} needs"
            f" {library.missing_symbols[0]}, which this one lacks.",
            "Use the release that was made for this framework, or compile it: `packages.source`.",
        )
    if numbers(numpy) >= (2,):
        group = next(_failing(libraries, _needs_numpy_1), None)
        if group:
            yield error(
                Cause.NUMPY_ABI,
                f"{package} was built for NumPy 1, and the image has NumPy {numpy}: {group[0].path}"
                " cannot load.",
                "Use a later release of it, or name numpy<2 under `packages`.",
            )
    yield from coverage_gaps(package, gpu_codes(libraries), gpus)


def half_bundled_cudnn(package: str, libraries: Libraries, cudnn: str) -> Iterator[Finding]:
    """Warn of a package that bundles only the front of a cuDNN whose major the image lacks.

    From cuDNN 8 on, that library opens the others by name, and only on a GPU.
    """
    names = [library.path.rpartition("/")[2] for library in libraries]
    if any(name.startswith("libcudnn_") for name in names):
        return
    for name in names:
        front = re.fullmatch(r"libcudnn-[0-9a-f]+\.so\.(\d+)[\d.]*", name)
        if front and int(front[1]) >= 8 and numbers(cudnn)[:1] != (int(front[1]),):
            yield warning(
                Cause.CUDNN_MISMATCH,
                f"{package} needs cuDNN {front[1]} on a GPU, and the image has {cudnn}: its {name}"
                " opens libraries that it does not bring.",
                "Use a release of it that was built for this image's cuDNN, or change the axes.",
            )


def gpu_codes(libraries: Libraries) -> list[GpuCode]:
    """Return the GPU code of each library that has some, without repeats."""
    codes = (GpuCode(tuple(each.sass), tuple(each.ptx)) for each in libraries)
    return list(dict.fromkeys(filter(None, codes)))


def coverage_gaps(package: str, codes: Sequence[GpuCode], gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Yield a finding for each GPU that none of the package's libraries has machine code for.

    One library is enough, since a package may keep each generation's kernels in its own.
    """
    remedy = "Use a build that has code for it, or compile one with that GPU in `targets.gpus`."
    if not codes:
        return
    for gpu in gpus:
        kinds = {coverage(code, gpu) for code in codes}
        if kinds == {Coverage.NONE}:
            message = f"{package} has no code for the {gpu}: it has {'; '.join(map(str, codes))}."
            yield error(Cause.GPU_ARCH_UNSUPPORTED, message, remedy)
        elif Coverage.SASS not in kinds:
            message = f"{package} reaches the {gpu} only through PTX, which the driver compiles."
            yield warning(Cause.GPU_ARCH_UNSUPPORTED, message, remedy)


def entry_points(libraries: Libraries) -> list[list[NativeLibrary]]:
    """Return the libraries that a package loads by itself, in groups of alternatives.

    Plug-ins are left out, and so are libraries that are only there for others to link to.
    """
    linked = set()
    for library in libraries:
        linked.update(library.needs)
    entries = []
    for library in libraries:
        is_unlinked = linked.isdisjoint(names_of(library))
        if library.is_extension or (is_unlinked and not _is_plugin(library)):
            entries.append(library)
    return _alternatives(entries)


def system_package_of(soname: str, base_name: str) -> str | None:
    """Return the base's package for a library: "" if every image has it, None if none is known."""
    base = describe_base(base_name)
    by_release = _debian_packages().get(soname, {})
    if soname.startswith(("ld-linux", "libpython3")):  # the loader, and our own Python's
        return ""
    if base.debian_release in _LIKE_DEBIAN:
        return by_release.get(base.debian_release)
    # Another distribution surely has only the libraries that outlast one release of Debian.
    like = next(name for name, glibc in _LIKE_DEBIAN.items() if numbers(base.glibc) >= glibc)
    if like not in by_release or len(by_release) < 2:
        return None
    if base.package_manager == "apt" or not by_release[like]:
        return by_release[like]
    return f"{soname}()(64bit)"  # RPM knows each package by the libraries in it


@cache
def _debian_packages() -> dict[str, dict[str, str]]:
    packages: dict[str, dict[str, str]] = {}
    for soname, package, releases in load_data("debian.json")["libraries"]:
        packages.setdefault(soname, {}).update(dict.fromkeys(releases.split(), package))
    return packages


def _first_unmet(library: NativeLibrary, is_telling: Callable[[str], object]) -> str | None:
    for soname in library.unmet:
        if is_telling(soname):
            return soname
    return None


def _nvidia_misfit(package: str, libraries: Libraries, cuda: str) -> Finding | None:
    # First by the sonames that tell CUDA's major, since some others are the same in two majors.
    for is_telling in (cuda_major_of, library_with):
        users = [each for each in libraries if any(map(is_telling, each.needs))]
        lacking = [_first_unmet(each, is_telling) for each in users]
        if not users or not all(lacking):
            continue
        soname = lacking[-1] or ""
        major = cuda_major_of(soname)
        needs = f"{users[-1].path} needs {soname}"
        if major and (major,) != numbers(cuda)[:1]:
            message = f"{package} was built for CUDA {major}, and the image has {cuda}: {needs}."
            remedy = f"Use its build for CUDA {cuda.partition('.')[0]}, or change the image's CUDA."
            return error(Cause.CUDA_MISMATCH, message, remedy)
        return error(
            _CAUSES.get(library_with(soname) or "", Cause.CUDA_LIBRARY_MISSING),
            f"{package} lacks one of NVIDIA's libraries: {needs}.",
            "Use a release of it that was built for this image's libraries, or change the axes.",
        )
    return None


def _failing(
    libraries: Libraries, fails: Callable[[NativeLibrary], bool]
) -> Iterator[list[NativeLibrary]]:
    """Yield each group of alternatives in which every library fails."""
    return (group for group in _alternatives(libraries) if all(map(fails, group)))


def _alternatives(libraries: Libraries) -> list[list[NativeLibrary]]:
    """Group the libraries whose paths differ only in numbers or in tags, as `ops_cu12.so` does."""
    groups: dict[str, list[NativeLibrary]] = {}
    for library in sorted(libraries, key=lambda each: each.path):
        folder, _, name = library.path.rpartition("/")
        groups.setdefault(re.sub(r"\d+", "", f"{folder}/{name.partition('.')[0]}"), []).append(
            library
        )
    return list(groups.values())


def _needs_numpy_1(library: NativeLibrary) -> bool:
    return library.needs_numpy_1


def _is_plugin(library: NativeLibrary) -> bool:
    return re.search(r"(?i)(^|/)(plug-?ins?|qml)/", library.path) is not None
