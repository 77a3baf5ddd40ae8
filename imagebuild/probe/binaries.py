"""Reads what a package's native libraries need. `lock` does so in wheels, and the probe on disk."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import lru_cache
from typing import BinaryIO, Callable, Collection, Iterable, Pattern, Sequence

from .elf import ElfFile
from .facts import NativeLibrary
from .fatbin import read_gpu_code
from .frameworks import FRAMEWORK_NAMES, framework_probe
from .nvidia import is_driver_library

_MODULE_ENTRY = "PyInit_"
# NumPy's headers put the first text in every extension, and the second only from NumPy 2 on.
_USES_NUMPY, _KNOWS_NUMPY_2 = b"module compiled against ABI version", b"numpy._core"


def read_library(stream: BinaryIO, path: str) -> tuple[NativeLibrary, set[str]]:
    """Return a library's needs, and the symbols that it defines in a framework's namespaces.

    Raises ValueError for a file that is not a sound ELF library.
    """
    elf = ElfFile(stream)
    soname, needs = elf.links()
    imported, defined = elf.symbols(_telling_symbols())
    entries = {name for name in defined if name.startswith(_MODULE_ENTRY)}
    constants = elf.section(".rodata") if entries else range(0)
    texts = elf.read(constants.start, len(constants))
    try:
        sass, ptx = read_gpu_code(stream)
    except ValueError:  # some packages keep their kernels in a form of their own
        sass = []
        ptx = []
    library = NativeLibrary(
        path,
        soname,
        needs,
        symbols=sorted(name for name in imported if not name.startswith(_MODULE_ENTRY)),
        is_extension=bool(entries),
        needs_numpy_1=_USES_NUMPY in texts and _KNOWS_NUMPY_2 not in texts,
        sass=sass,
        ptx=ptx,
    )
    return library, defined - entries


def names_of(library: NativeLibrary) -> set[str]:
    """Return the names under which other libraries can link to this one."""
    return {library.path.rpartition("/")[2], library.soname} - {""}


def with_unmet_needs(
    libraries: Sequence[NativeLibrary], is_available: Callable[[str], bool]
) -> list[NativeLibrary]:
    """Return one package's libraries, each with the needs that nothing meets."""
    own = {}
    for binary in libraries:
        if not binary.is_deleted:
            own.update(dict.fromkeys(names_of(binary), binary))

    def unmet(library: NativeLibrary) -> list[str]:
        needs = list(library.needs)
        for name in needs:  # which grows
            needs += [more for more in own[name].needs if more not in needs] if name in own else []
        outside = (name for name in needs if name not in own and not is_driver_library(name))
        return [name for name in outside if not is_available(name)]

    return [replace(library, unmet=unmet(library)) for library in libraries]


def with_missing_symbols(
    libraries: Iterable[NativeLibrary], framework: str, defined: Collection[str]
) -> list[NativeLibrary]:
    """Return the libraries, each with those symbols of this framework that nothing defines."""
    checked = []
    for library in libraries:
        missing = [name for name in symbols_from(framework, library) if name not in defined]
        checked.append(replace(library, missing_symbols=library.missing_symbols + missing))
    return checked


def symbols_from(framework: str, library: NativeLibrary) -> list[str]:
    """Return the symbols that a library takes from this framework."""
    namespaces = framework_probe(framework).SYMBOLS
    return [name for name in library.symbols if namespaces and re.match(namespaces, name)]


@lru_cache(maxsize=None)
def _telling_symbols() -> Pattern[bytes]:
    namespaces = (framework_probe(name).SYMBOLS for name in FRAMEWORK_NAMES)
    return re.compile("|".join([_MODULE_ENTRY, *filter(None, namespaces)]).encode())
