"""An image's software bill of materials, in CycloneDX 1.6."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

from packageurl import PackageURL
from packaging.utils import canonicalize_name

from imagebuild.addons import keeps_nvcc
from imagebuild.backends import Backend
from imagebuild.engine.sandbox import Command, NotStartedError, Outcome
from imagebuild.model.claims import readable_claims
from imagebuild.model.downloads import LockedDownload, OriginKind
from imagebuild.model.errors import FailedError
from imagebuild.model.locked import LockedFile, LockedSource
from imagebuild.model.origins import CONDA_FORGE
from imagebuild.model.recipe import Recipe
from imagebuild.oci.image import Image, ImageInfo
from imagebuild.oci.outline import layer_outline
from imagebuild.oci.reference import Reference
from imagebuild.oci.store import key_of

LIST_PACKAGES = r"""
. /etc/os-release
echo "${ID:-linux} ${VERSION_ID:-unknown}"
if [ -s /var/lib/dpkg/status ]; then
    dpkg-query -W -f '${db:Status-Status} deb ${Package} ${Version} ${Architecture} '\
'${source:Package} ${source:Version}\n'
elif command -v rpm > /dev/null; then
    rpm -qa --qf 'installed rpm %{NAME} %|EPOCH?{%{EPOCH}:}|%{VERSION}-%{RELEASE} %{ARCH} '\
'%{SOURCERPM}\n'
fi
"""
# Folder names, so that no code of the image's Python runs.
LIST_FOLDERS = """
for prefix in /opt/python /opt/conda /opt/venv /usr/local /usr; do
    ls -d $prefix/conda-meta/*.json $prefix/lib/python3*/*-packages/*.dist-info 2> /dev/null
done
true
"""
DIST_INFO = re.compile(r"^/\S*/([^/\s-]+)-([^/\s-]+)\.dist-info$", re.MULTILINE)
CONDA_RECORD = re.compile(r"^/\S*/conda-meta/(\S+)-([^\s-]+)-[^\s-]+\.json$", re.MULTILINE)
# A layer that has none of these cannot change what LIST_PACKAGES prints.
_PACKAGE_FOLDERS = frozenset({"etc", "usr/lib", "var/lib"})
Component = dict[str, Any]


@dataclass(frozen=True, order=True)
class SystemPackage:
    """A package that apt or dnf installed."""

    kind: str  # deb or rpm
    name: str
    version: str
    architecture: str
    system: str  # debian
    system_version: str
    source: tuple[str, ...] = ()  # as advisories name it: a name and a version, or an RPM's file


def list_system_packages(backend: Backend, image: Image, info: ImageInfo) -> list[SystemPackage]:
    """Ask an image for its system packages, which the lock does not pin. The answer is kept."""
    store = backend.store
    layers = []
    for layer in image.layers:
        if _PACKAGE_FOLDERS & layer_outline(layer, store).folders.keys():
            layers.append(layer.diff_id)
    name = key_of("system-packages", LIST_PACKAGES, layers)
    listing = store.get_record(name)
    if listing is None:
        outcome = run_script(backend, info, LIST_PACKAGES)
        if outcome.status:
            raise FailedError(
                f"The image's system packages could not be listed: {outcome.stderr[-300:].strip()}",
                "Keep /etc/os-release and the package database in the image.",
            )
        listing = outcome.stdout.encode()
        store.put_record(name, listing)
    return parse_packages(listing.decode())


def run_script(backend: Backend, image: ImageInfo, script: str) -> Outcome:
    """Run a shell script that only looks at an image."""
    command = Command(("/bin/sh", "-c", script), {"NVIDIA_VISIBLE_DEVICES": "void"}, user="0")
    try:
        return backend.sandbox.run(image, command)
    except NotStartedError as refusal:
        return Outcome(status=1, stderr=str(refusal))


def parse_packages(output: str) -> list[SystemPackage]:
    """Parse what the listing script printed: the distribution, then a package on each line."""
    head, *rows = (line.split() for line in output.split("\n"))
    system, system_version, *_ = [*head, "linux", "unknown"]
    packages = []
    for row in rows:
        if len(row) >= 5 and row[0] == "installed":
            packages.append(
                SystemPackage(
                    row[1], row[2], row[3], row[4], system, system_version, tuple(row[5:])
                )
            )
    return sorted(packages)


def make_sbom(
    recipe: Recipe, digest: str, system: Sequence[SystemPackage], of_base: Sequence[Component] = ()
) -> bytes:
    """Return the SBOM as JSON. It has no time or serial number, so an image's never changes.

    `of_base` are the components of a base of your own. `system` has its system packages too.
    """
    locked = recipe.locked
    compiler = locked.compiler if keeps_nvcc(recipe.cell) else ()
    components = [
        *map(_distribution_component, system[:1]),
        *map(_system_component, system),
        *(each for each in of_base if not _is_of_system(each)),
        *map(
            _locked_component, (*locked.python, *compiler, *locked.forward_driver, *locked.wheels)
        ),
        *map(_source_component, locked.sources),
        *map(_download_component, locked.downloads),
    ]
    properties = {"imagebuild:recipe": recipe.hash, "imagebuild:base": recipe.base}
    return _document(recipe.id, digest, properties, components)


def surveyed_sbom(backend: Backend, info: ImageInfo, name: str) -> bytes:
    """Return the SBOM of an image that no lock describes, from what is installed in it."""
    outcome = run_script(backend, info, LIST_PACKAGES + LIST_FOLDERS)
    if outcome.status:
        raise FailedError(
            f"The packages of {name} could not be listed: {outcome.stderr[-300:].strip()}",
            "Only an image with /bin/sh and /etc/os-release can be looked into.",
        )
    system = parse_packages(outcome.stdout)
    components = [*map(_distribution_component, system[:1]), *map(_system_component, system)]
    conda = dict(CONDA_RECORD.findall(outcome.stdout))
    if claims := readable_claims(info.labels):  # our images keep no list of their conda packages
        conda["python"] = claims.stack.python
    for package, release in conda.items():
        components.append(_component("conda", package, release, {}))
    for package, release in DIST_INFO.findall(outcome.stdout):
        components.append(_component("pypi", canonicalize_name(package), release, {}))
    return _document(name, info.id, {}, components)


def _document(
    name: str, digest: str, properties: Mapping[str, str], components: Sequence[Component]
) -> bytes:
    by_reference = {component["bom-ref"]: component for component in components}
    image = {
        "type": "container",
        "bom-ref": name,
        "name": name,
        "version": digest,
        "properties": [{"name": key, "value": value} for key, value in properties.items()],
    }
    tool = {"type": "application", "name": "imagebuild", "version": version("imagebuild")}
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"component": image, "tools": {"components": [tool]}},
        "components": list(by_reference.values()),
        "dependencies": [{"ref": name, "dependsOn": list(by_reference)}],
    }
    return json.dumps(document, indent=1).encode()


def _is_of_system(component: Component) -> bool:
    is_package = str(component.get("purl")).startswith(("pkg:deb/", "pkg:rpm/"))
    return is_package or component.get("type") == "operating-system"


def _distribution_component(package: SystemPackage) -> Component:
    """Return the distribution's component, by which a scanner chooses its advisories."""
    name = package.system
    release = package.system_version
    return {"type": "operating-system", "bom-ref": name, "name": name, "version": release}


def _system_component(package: SystemPackage) -> Component:
    """Describe a package with its source, which grype reads as `upstream`, and trivy as its own."""
    where = {"arch": package.architecture, "distro": f"{package.system}-{package.system_version}"}
    name = package.name
    release = package.version
    if package.kind == "deb" and package.source:
        name, release = package.source
    elif package.source:
        name = package.source[0].rsplit("-", 2)[0]
    if (name, release) != (package.name, package.version):
        where["upstream"] = "@".join(package.source)
    source = {"SrcName": name, "SrcVersion": release}
    return _component(package.kind, package.name, package.version, where, package.system) | {
        "properties": [{"name": f"aquasecurity:trivy:{k}", "value": v} for k, v in source.items()]
    }


def _locked_component(file: LockedFile) -> Component:
    if file.source == CONDA_FORGE:
        subdir, _, filename = file.filename.partition("/")
        build = filename.removesuffix(".conda").removesuffix(".tar.bz2").rpartition("-")[2]
        kind = "conda"
        qualifiers = {"build": build, "channel": file.source, "subdir": subdir}
    else:
        kind = "pypi"
        qualifiers = {"file_name": file.filename}
    component = _component(kind, file.name, file.version, qualifiers)
    if kind == "conda":
        # No database has advisories for conda's packages, so scanners look them up by CPE.
        component["cpe"] = f"cpe:2.3:a:*:{file.name}:{file.version}:*:*:*:*:*:*:*"
    component["hashes"] = [{"alg": "SHA-256", "content": file.sha256}]
    component["properties"] = [{"name": "imagebuild:source", "value": file.source}]
    return component


def _source_component(source: LockedSource) -> Component:
    if source.archive:
        return _locked_component(source.archive)
    # Not "pypi": the index may have another project of this name.
    package = source.package
    origin = {"vcs_url": f"git+{package.git}@{package.commit}"} if package.git else {}
    return _component("generic", package.name, source.version, origin)


def _download_component(download: LockedDownload) -> Component:
    origin = download.origin
    if origin.kind is OriginKind.IMAGE:
        name = Reference.parse(origin.address).name
        where = {"repository_url": name}
        component = _component("oci", name.rpartition("/")[2], download.revision, where)
        return component | {"type": "container"}
    hashes = {}
    for file in download.files:
        hashes[file.path] = [{"alg": "SHA-256", "content": file.sha256}]
    if origin.kind is OriginKind.ADDRESS:
        name = urlsplit(origin.address).path.rpartition("/")[2] or "download"
        component = _component("generic", name, download.version, {"download_url": origin.address})
        return component | {"type": "file", "hashes": hashes[""]}
    owner, _, name = origin.name.rpartition("/")
    component = _component("huggingface", name, download.revision, {}, owner or None)
    return component | {
        "type": "machine-learning-model" if origin.repository.kind == "model" else "data",
        "name": origin.name,
        "components": [{"type": "file", "name": path, "hashes": hashes[path]} for path in hashes],
    }


def _component(
    kind: str, name: str, release: str, qualifiers: dict[str, str], namespace: str | None = None
) -> Component:
    purl = PackageURL(kind, namespace, name, release, qualifiers).to_string()
    return {"type": "library", "bom-ref": purl, "name": name, "version": release, "purl": purl}
