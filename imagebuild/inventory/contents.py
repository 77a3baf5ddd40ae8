"""What a lock or an image holds, how two of them differ, and where their bytes are."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name

from imagebuild.backends import Backend
from imagebuild.build.order import stack_order
from imagebuild.lock.lockfile import versions_in
from imagebuild.model.claims import readable_claims
from imagebuild.model.locked import LockedImage
from imagebuild.oci.connection import parsing
from imagebuild.oci.evidence import SBOM_TYPE, read_attachment
from imagebuild.oci.image import ImageInfo
from imagebuild.oci.manifests import RemoteImage
from imagebuild.oci.registry import Registry
from imagebuild.publish.sbom import (
    CONDA_RECORD,
    DIST_INFO,
    LIST_FOLDERS,
    LIST_PACKAGES,
    parse_packages,
    run_script,
)
from imagebuild.render.stages import plan_layers

_OF_CONDA = " (conda)"
_NOISE = re.compile(
    r"^imagebuild: (wheel-)?|\|\d+ (\w+=\S* )*|--mount=\S+ |/bin/sh -c (#\(nop\) *)?| # buildkit$"
)


class Part(NamedTuple):
    """A layer, with its size as it is downloaded."""

    name: str
    size: int
    key: str  # equal for equal content


@dataclass(frozen=True)
class Contents:
    """The packages and the layers of one image."""

    # Versions by name. Any but Python's ends in its kind. None if they are not known.
    packages: Mapping[str, str] | None
    layers: Sequence[Part]

    def has_layers_of(self, other: "Contents") -> bool:
        """Return True if both have the same layers, in the same order."""
        return [layer.key for layer in self.layers] == [layer.key for layer in other.layers]


@dataclass(frozen=True)
class Difference:
    """How one image has changed. `old` or `new` is None for a package that came or went."""

    id: str
    packages: Mapping[str, tuple[str | None, str | None]]
    bytes_to_pull: int  # for an engine that has the old image, and reuses any equal layer
    bytes_to_pull_classic: int  # for Docker's classic store, which reuses only the lowest ones

    def as_json(self) -> dict[str, Any]:
        """Return it as `diff --json` prints it."""
        changes = [{"name": k, "old": old, "new": new} for k, (old, new) in self.packages.items()]
        return vars(self) | {"packages": changes}


NOTHING = Contents({}, ())


def compare(name: str, old: Contents, new: Contents) -> Difference:
    """Return what has changed from one image to another."""
    had = {layer.key for layer in old.layers}
    pairs = zip(old.layers, new.layers, strict=False)
    shared = len([*takewhile(lambda pair: pair[0].key == pair[1].key, pairs)])
    return Difference(
        name,
        _changed_packages(old.packages, new.packages),
        sum(layer.size for layer in new.layers if layer.key not in had),
        sum(layer.size for layer in new.layers[shared:]),
    )


def _changed_packages(
    old: Mapping[str, str] | None, new: Mapping[str, str] | None
) -> dict[str, tuple[str | None, str | None]]:
    if old is None or new is None:
        return {}
    names = {*old, *new}
    of_conda = {name for name in names if name.endswith(_OF_CONDA)}
    # Our images keep no list of their conda packages: only a lock and an SBOM have one.
    if of_conda.isdisjoint(old) or of_conda.isdisjoint(new):
        names -= of_conda
    changed = {}
    for name in sorted(names):
        if old.get(name) != new.get(name):
            changed[name] = (old.get(name), new.get(name))
    return changed


def locked_contents(image: LockedImage) -> Contents:
    """Return what a lock says of an image. It knows the sizes of downloads, and no others."""
    layers = []
    for layer in stack_order(plan_layers(image)).layers:
        size = sum(file.size for file in layer.files)
        hashes = " ".join(file.sha256 for file in layer.files)
        layers.append(Part(layer.name.removeprefix("wheel-"), size, hashes))
    system = {f"{name} (system)": "any" for name in image.system_packages}
    of_conda = (*image.compiler, *image.forward_driver, *image.python)
    conda = {_name("conda", each.name): each.version for each in of_conda}
    others = versions_in(replace(image, python=(), compiler=(), forward_driver=(), clients=()))
    return Contents(others | conda | system, layers)


def local_contents(backend: Backend, info: ImageInfo) -> Contents:
    """Return what a local image holds, by looking inside it."""
    said = run_script(backend, info, LIST_PACKAGES + LIST_FOLDERS).stdout
    packages = {_name(each.kind, each.name): each.version for each in parse_packages(said)}
    packages |= {_name("conda", name): version for name, version in CONDA_RECORD.findall(said)}
    packages |= {_name("pypi", name): version for name, version in DIST_INFO.findall(said)}
    if claims := readable_claims(info.labels):
        packages["python"] = claims.stack.python
    image = backend.images.read(info.id)
    return Contents(packages, _parts(image.config, (layer.size for layer in image.layers)))


def published_contents(registry: Registry, image: RemoteImage) -> Contents:
    """Return what a published image holds, by its SBOM. With none, its packages are not known."""
    packages = {}
    with parsing("an SBOM", registry.reference.registry):
        sbom = json.loads(read_attachment(registry, image.digest, SBOM_TYPE) or "{}")
        for each in sbom.get("components", ()):
            if "purl" not in each:
                continue
            kind = each["purl"].removeprefix("pkg:").partition("/")[0]
            packages[_name(kind, each["name"])] = str(each["version"])
        sizes = (int(layer["size"]) for layer in image.manifest.json()["layers"])
        return Contents(packages or None, _parts(registry.small_blob(image.config_digest), sizes))


def _name(kind: str, name: str) -> str:
    is_python = kind in ("pypi", "generic") or (kind, name) == ("conda", "python")
    if is_python:
        return canonicalize_name(name)
    return f"{name} ({kind})"


def _parts(config: bytes, sizes: Iterable[int]) -> list[Part]:
    image = json.loads(config)
    steps = (
        e.get("created_by", "") for e in image.get("history") or () if not e.get("empty_layer")
    )
    return [
        Part(" ".join(_NOISE.sub("", next(steps, "")).split()) or "the base image", size, diff_id)
        for diff_id, size in zip(image["rootfs"]["diff_ids"], sizes, strict=False)
    ]
