"""What a framework declares, one GPU build of it, and the names of NVIDIA's wheels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Final

from imagebuild.model.origins import PYPI
from imagebuild.model.stack import GpuCode, Platform
from imagebuild.model.versions import minor_of, numbers
from imagebuild.probe.nvidia import SEPARATE

HEADERS_ONLY: Final = ("cuda-profiler-api",)  # only images that compile CUDA code get these


@dataclass(frozen=True)
class LibraryNeed:
    """What a build needs of cuDNN or of NCCL."""

    lowest: str  # what it was compiled against: the same major and no older minor. Empty: any
    pinned: str | None = None  # the one version that its metadata asks for
    own: str | None = None  # the version of the copy inside the build, which it uses instead


@dataclass(frozen=True)
class Build:
    """One GPU build of a framework release, for one CUDA minor and one platform."""

    framework: str
    version: str  # the release, with no variant: 2.8.0
    cuda: str  # the minor that it was compiled with: 12.8
    cuda_range: tuple[str, str]  # the lowest and highest minor declared; "12" is any 12.x
    wheel_version: str  # with its variant, as the index has it: 2.8.0+cu126
    pythons: tuple[str, ...]  # minors, in rising order
    glibc: str
    cudnn: LibraryNeed
    nccl: LibraryNeed | None  # None when it uses none
    platform: Platform = Platform.AMD64
    source: str = PYPI  # or a vendor's index, such as pytorch-cu126
    linked_in: tuple[str, ...] = ()  # those of cudart, cudnn and nccl that it has its own of
    gpu_code: GpuCode = GpuCode()  # empty when not known for certain
    likely_code: GpuCode = GpuCode()  # an unconfirmed guess, where `gpu_code` is empty
    numpy: str = ""  # a specifier
    undeclared: tuple[str, ...] = ()  # requirements that it has, and that its metadata lacks
    # NVIDIA's wheels and `cuda-toolkit` in its metadata, to specifiers. Empty if never read.
    declared: Mapping[str, str] = field(default_factory=dict)
    unconfirmed: frozenset[str] = frozenset()  # of: build, glibc, cudnn, nccl, numpy
    evidence: str = "read from the wheel"  # or the sources that describe it

    def __hash__(self) -> int:
        """Hash only a few fields, since every cached rule hashes its build."""
        return hash((self.framework, self.version, self.cuda))


@dataclass(frozen=True)
class Packaging:
    """The wheels on the default index from which the facts about one build are read."""

    project: str  # its wheels' tags give the Pythons and the glibc
    version: str
    extras: tuple[str, ...] = ()  # those under which it declares NVIDIA's wheels
    kernels: str | None = None  # the project with the GPU code, if that is another


@dataclass(frozen=True)
class Stamp:
    """Where a wheel records a version that it was compiled with."""

    library: str  # cuda or cudnn
    file: str  # a glob
    pattern: str  # its groups are the version, or the version's parts


class Framework:
    """How a framework is packaged, and what it needs beside it. Each framework subclasses it."""

    name: ClassVar[str]
    title: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    project: ClassVar[str]  # its name on an index. Empty for `none`, which installs nothing
    oldest: ClassVar[str]  # the first release that the data covers
    platforms: ClassVar[tuple[Platform, ...]] = tuple(Platform)  # any other's wheel is for the CPU
    native_folder: ClassVar[str]  # relative to site-packages
    companions: ClassVar[tuple[str, ...]] = ()  # these come from the build's own index too
    parts: ClassVar[tuple[str, ...]] = ()  # globs of the other projects that are built with it
    rivals: ClassVar[tuple[str, ...]] = ()  # projects that write the same files, for the CPU
    components: ClassVar[tuple[str, ...]] = ()  # of CUDA, that it loads whether declared or not
    uses_nccl: ClassVar[bool] = True
    extras: ClassVar[tuple[str, ...]] = ()
    stamps: ClassVar[tuple[Stamp, ...]] = ()
    vendor: ClassVar[str] = ""  # a source named VENDOR-cu126 is at `vendor_index`, given 126
    vendor_index: ClassVar[str] = ""
    old_index: ClassVar[str] = ""  # where its GPU builds were, before PyPI had them
    commands: ClassVar[tuple[str, ...]] = ()  # programs that it installs, for a module to wrap
    declares_cuda_minor: ClassVar[bool] = True  # False if its metadata names only the major
    # Where a project has several, `init` takes the highest. One of 0 usually serves another.
    precedence: ClassVar[int] = 1
    # A package that can use several frameworks, with the variable and the value that choose this.
    variables_for: ClassVar[tuple[tuple[str, str, str], ...]] = ()

    def distributions(self, build: Build) -> tuple[str, ...]:
        """Return the projects that make up the framework. The first has the release's version."""
        return (self.project,)

    def requirements(self, build: Build) -> tuple[str, ...]:
        """Return every requirement that the resolver needs to produce a working build."""
        libraries = self.libraries(build)
        return (
            *self.own_requirements(build),
            *build.undeclared,
            f"numpy{build.numpy}",
            *(name + libraries[name] for name in sorted(libraries)),
        )

    def own_requirements(self, build: Build) -> tuple[str, ...]:
        """Return the requirements that pin the framework's own wheels."""
        return (f"{self.project}=={build.wheel_version}",)

    def libraries(self, build: Build) -> dict[str, str]:
        """Return the NVIDIA wheels that the framework does not pull in, with their specifiers."""
        wanted = {library_name(component, build.cuda): "" for component in self.components}
        wanted |= build.declared
        for library, need in (("cudnn", build.cudnn), ("nccl", build.nccl)):
            name = library_name(library, build.cuda)
            if need and need.own:
                wanted.pop(name, None)
            elif need:
                wanted[name] = _specifier(need, wanted.get(name, ""))
        return wanted

    def packagings(self, version: str) -> tuple[Packaging, ...]:
        """Return the wheels on the default index that may describe a release's builds."""
        return (Packaging(self.project, version, self.extras),)

    def vendor_source(self, cuda: str) -> str:
        """Return the name of the vendor's index for a CUDA minor, such as `pytorch-cu126`."""
        return f"{self.vendor}-cu{cuda.replace('.', '')}"

    def vendor_version(self, version: str, cuda: str) -> str:
        """Return the version that the vendor's index gives to a release's build for this CUDA."""
        return version


def _specifier(need: LibraryNeed, declared: str) -> str:
    """Return a library's version range, capped because the next major has another soname."""
    if need.pinned and declared:
        return declared
    bounds = declared or f">={minor_of(need.lowest)}"
    if "<" in bounds:
        return bounds
    return f"{bounds},<{numbers(need.lowest)[0] + 1}"


def library_name(library: str, cuda: str) -> str:
    """Return the name of a library's wheel: `cudnn` on CUDA 12.8 is `nvidia-cudnn-cu12`."""
    major = numbers(cuda)[0]
    suffix = f"-cu{major}" if major < 13 or library in SEPARATE else ""
    return f"nvidia-{library}{suffix}"
