"""Reads what a published imagebuild image holds, from its labels and its SBOM."""

import json
from typing import Any

from packageurl import PackageURL
from packaging.utils import canonicalize_name

from imagebuild.addons import ADDONS
from imagebuild.model.claims import PREFIX, from_labels, to_labels
from imagebuild.model.defaults import DEFAULT_BASE
from imagebuild.model.errors import FailedError, NetworkError
from imagebuild.model.origins import PYPI
from imagebuild.model.own_base import SYSTEM_LABEL, OwnBase
from imagebuild.model.stack import Platform
from imagebuild.oci.connection import parsing
from imagebuild.oci.evidence import SBOM_TYPE, read_attachment, read_report
from imagebuild.oci.manifests import RemoteImage
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site

_BASE_NAME_LABEL = "org.opencontainers.image.base.name"
_NVCC = "cuda-nvcc-impl"
_FROM_PYPI = {"name": "imagebuild:source", "value": PYPI}


def read_own_base(name: str, platform: Platform, site: Site) -> OwnBase | None:
    """Return the image that a base's name leads to now, or None if imagebuild did not make it.

    Raises NetworkError, or FailedError if it cannot be built on.
    """
    registry, image = find_base(name, platform, site)
    claims = from_labels(image.labels)
    if claims is None:
        return None
    report = read_report(registry, image.digest)
    if report and not report.passed:
        raise FailedError(
            f"The base {name} has failed verification.", "Name a release of it that has passed."
        )
    packages, elsewhere, conda, system = {}, [], {}, {}
    with parsing("an SBOM", registry.reference.registry):
        for component in base_components(registry, image):
            if component.get("type") != "library":
                continue
            purl, version = PackageURL.from_string(component["purl"]), str(component["version"])
            if purl.type in ("deb", "rpm"):
                system[str(component["name"])] = version
            elif purl.type == "conda":
                conda[purl.name] = version
            else:
                packages[package := str(canonicalize_name(purl.name))] = version
                if not _is_wheel_from_pypi(component, purl):
                    elsewhere.append(package)
    with_nvcc = (addon in ADDONS and ADDONS[addon].keeps_nvcc for addon in claims.addons)
    labels = to_labels(claims)
    return OwnBase(
        name=name,
        platform=platform,
        digest=image.index_digest or image.digest,
        system=image.labels.get(SYSTEM_LABEL) or image.labels.get(_BASE_NAME_LABEL, DEFAULT_BASE),
        labels={key: labels[key] for key in labels if not key.startswith(f"{PREFIX}recipe")},
        packages=dict(sorted(packages.items())),
        not_from_pypi=tuple(sorted({*elsewhere})),
        conda_packages=dict(sorted(conda.items())),
        system_packages=dict(sorted(system.items())),
        has_nvcc=_NVCC in conda or any(with_nvcc),
        size=image.size,
    )


def find_base(name: str, platform: Platform, site: Site) -> tuple[Registry, RemoteImage]:
    """Return a base's repository, and its image for a platform. Raises NetworkError."""
    reference = Reference.parse(name).through(site.registry_mirror)
    registry = Registry(reference, site)
    image = registry.read_image(reference.version, platform)
    if image is None or image.architecture not in ("", platform.architecture):
        raise NetworkError(
            f"{reference.registry} has no image {name} for {platform}.",
            "Check the base's name. One of your own must be published first.",
        )
    return registry, image


def base_components(registry: Registry, image: RemoteImage) -> list[dict[str, Any]]:
    """Return the components in a base's SBOM. Raises FailedError if it has none."""
    document = read_attachment(registry, image.digest, SBOM_TYPE)
    if document is None:
        raise FailedError(
            f"The base {registry.reference} has no SBOM beside it, so its packages are not known.",
            "Name an image that `imagebuild push` has published, or `imagebuild promote` has"
            " copied.",
        )
    with parsing("an SBOM", registry.reference.registry):
        return [dict(component) for component in json.loads(document)["components"]]


def _is_wheel_from_pypi(component: dict[str, Any], purl: PackageURL) -> bool:
    filename = purl.qualifiers.get("file_name", "") if isinstance(purl.qualifiers, dict) else ""
    return filename.endswith(".whl") and _FROM_PYPI in component.get("properties", ())
