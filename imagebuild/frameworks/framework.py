"""What every framework's module says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from imagebuild.frameworks.build import Build, Need
from imagebuild.frameworks.nvidia import library_name
from imagebuild.model.cell import Platform
from imagebuild.model.versions import minor_of, numbers


@dataclass(frozen=True)
class Packaging:
    """Where the facts about one build are, on the default index."""

    project: str  # its wheels' tags give the Pythons and the glibc
    version: str
    extras: tuple[str, ...] = ()  # those under which it declares NVIDIA's wheels
    kernels: str | None = None  # the project with the GPU code, if that is another


@dataclass(frozen=True)
class Stamp:
    """Where a wheel records a version that it was compiled with."""

    file: str  # a glob
    pattern: str  # its groups are the version, or the version's parts


class Framework:
    name: ClassVar[str]
    title: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    project: ClassVar[str]  # its name on an index
    oldest: ClassVar[str]  # the first release that the data covers
    platforms: ClassVar[tuple[Platform, ...]] = tuple(Platform)  # any other's wheel is for the CPU
    native_folder: ClassVar[str]  # relative to site-packages
    system_packages: ClassVar[Mapping[str, tuple[str, ...]]] = {"apt": (), "dnf": ()}
    companions: ClassVar[tuple[str, ...]] = ()  # these come from the build's own index too
    components: ClassVar[tuple[str, ...]] = ()  # of CUDA, that it loads whether declared or not
    uses_nccl: ClassVar[bool] = True
    extras: ClassVar[tuple[str, ...]] = ()
    stamps: ClassVar[Mapping[str, Stamp]] = {}  # for cuda and cudnn
    vendor: ClassVar[str] = ""  # a source named VENDOR-cu126 is at `vendor_index`, given 126
    vendor_index: ClassVar[str] = ""

    def distributions(self, build: Build) -> tuple[str, ...]:
        """The wheels that are the framework itself. The first has the release's version."""
        return (self.project,)

    def requirements(self, build: Build) -> tuple[str, ...]:
        """All that the resolver must be asked for, to get a build that works."""
        libraries = self.libraries(build)
        return (
            *self.own_requirements(build),
            *build.undeclared,
            f"numpy{build.numpy}",
            *(name + libraries[name] for name in sorted(libraries)),
        )

    def own_requirements(self, build: Build) -> tuple[str, ...]:
        return (f"{self.project}=={build.wheel_version}",)

    def libraries(self, build: Build) -> dict[str, str]:
        """NVIDIA's wheels that the plain requirement does not bring, with their specifiers."""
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
        return (Packaging(self.project, version, self.extras),)

    def vendor_source(self, cuda: str) -> str:
        return f"{self.vendor}-cu{cuda.replace('.', '')}"

    def vendor_version(self, version: str, cuda: str) -> str:
        """How the vendor's index spells the build for this CUDA."""
        return version


def _specifier(need: Need, declared: str) -> str:
    """Metadata often leaves the top open, though another major has another library name."""
    if need.pinned and declared:
        return declared
    bounds = declared or f">={minor_of(need.lowest)}"
    return bounds if "<" in bounds else f"{bounds},<{numbers(need.lowest)[0] + 1}"
