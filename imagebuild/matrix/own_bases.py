"""What a matrix knows of its bases that imagebuild made. The lock beside it keeps that."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from imagebuild.model.errors import InputError, NetworkError
from imagebuild.model.own_base import OwnBase, base_key
from imagebuild.model.stack import Platform
from imagebuild.oci.reference import DIGEST, DOCKER_HUB, Reference
from imagebuild.site.settings import Site, load_site
from imagebuild.util.files import decode

_Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+!~:^-]*$")]


class OwnBaseForm(BaseModel):
    """The schema of one entry of the lock's `own_bases`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    platform: Platform
    digest: Annotated[str, Field(pattern=f"^{DIGEST.pattern}$")]
    system: Annotated[str, Field(pattern=r"^[A-Za-z0-9_./:@\[\]-]+$")]
    has_nvcc: bool = False
    size: Annotated[int, Field(ge=0)] = 0
    labels: dict[str, str]
    packages: dict[_Word, _Word]
    not_from_pypi: tuple[_Word, ...] = ()
    conda_packages: dict[_Word, _Word] = {}
    system_packages: dict[_Word, _Word] = {}

    def as_base(self) -> OwnBase:
        """Return the base that this entry describes. Raise ValueError if it is damaged."""
        base = OwnBase(**dict(self))
        try:
            _ = base.claims
        except InputError as error:
            raise ValueError(f"the labels of {self.name[:200]} cannot be read") from error
        return base


def own_base_json(base: OwnBase) -> dict[str, Any]:
    """Return a base as the lock file holds it."""
    return {key: value for key, value in asdict(base).items() if value}


def may_be_own(name: str) -> bool:
    """Return False for the images of Docker's library and of NVIDIA, which need not be asked."""
    reference = Reference.parse(name)
    is_known = reference.repository.startswith(("library/", "nvidia/"))
    return not (is_known and reference.registry in (DOCKER_HUB, "nvcr.io"))


def ask_registry(name: str, platform: Platform, site: Site) -> OwnBase | None:
    """Return what a base's name leads to now, checked as the lock's entry would be."""
    from imagebuild.fetch.own_bases import read_own_base

    base = read_own_base(name, platform, site)
    try:
        return base and OwnBaseForm.model_validate(own_base_json(base)).as_base()
    except ValueError as error:
        raise NetworkError(
            f"The labels or the SBOM of the base {name} are damaged.", "Publish it again."
        ) from error


class KnownBases:
    """Finds the bases of a matrix among those that are given, or else in its lock."""

    def __init__(self, matrix: Path, given: Mapping[str, OwnBase] | None = None) -> None:
        self._lock = matrix.with_suffix(".lock")
        self._given = given
        self._asked: dict[str, OwnBase | None] = {}

    def find(self, name: str, platform: Platform) -> OwnBase | None:
        """Return a base, if it is known to be one of your own. No network is used."""
        key = base_key(name, platform)
        if not may_be_own(name):
            return None
        return self._asked.get(key) or self._recorded.get(key)

    def require(self, name: str, platform: Platform) -> OwnBase | None:
        """Return what `find` does, but ask the registry about a base that is not known."""
        key = base_key(name, platform)
        if may_be_own(name) and key not in self._recorded and key not in self._asked:
            self._asked[key] = ask_registry(name, platform, load_site())
        return self.find(name, platform)

    @cached_property
    def _recorded(self) -> Mapping[str, OwnBase]:
        if self._given is not None:
            return self._given
        bases = {}
        # Whatever reads the whole lock reports its damage.
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            for entry in json.loads(decode(self._lock.read_bytes()))["own_bases"]:
                base = OwnBaseForm.model_validate(entry).as_base()
                bases[base.key] = base
        return bases
