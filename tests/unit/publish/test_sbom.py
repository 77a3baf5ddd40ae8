import json
from dataclasses import replace

from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from packageurl import PackageURL

from imagebuild.model.cell import SourcePackage
from imagebuild.model.locked import LockedFile, LockedSource
from imagebuild.model.origins import CONDA_FORGE
from imagebuild.publish.sbom import make_sbom, parse_packages
from tests.support.recipes import made_up_recipe, wheel

LISTING = """debian 12
installed deb libstdc++6 1:12.2.0-14+deb12u1 amd64
config-files deb removed 1.0 amd64
"""
PYTHON = LockedFile(
    "python", "3.12.15", "linux-64/python-3.12.15-h1_0_cpython.conda", "a" * 64, 1, CONDA_FORGE
)
APEX = SourcePackage("apex", git="https://git.test/apex", commit="b" * 40)


def sbom():
    recipe = made_up_recipe()
    locked = replace(
        recipe.locked,
        python=(PYTHON,),
        wheels=(wheel("torch", version="2.8.0+cu126"),),
        clients=(wheel("uv"),),
        sources=(LockedSource(APEX, "0.1", None, (wheel("ninja"),)),),
    )
    return make_sbom(replace(recipe, locked=locked), "sha256:" + "c" * 64, parse_packages(LISTING))


def test_it_follows_the_cyclonedx_schema():
    validator = JsonStrictValidator(SchemaVersion.V1_6)
    assert validator.validate_str(sbom().decode()) is None
    assert validator.validate_str(sbom().decode().replace("SHA-256", "SHA-7")) is not None


def test_it_lists_what_is_in_the_image_and_not_what_built_it():
    system, *packages = json.loads(sbom())["components"]
    assert (system["type"], system["name"], system["version"]) == (
        "operating-system",
        "debian",
        "12",
    )
    purls = [PackageURL.from_string(each["purl"]) for each in packages]
    assert [(purl.type, purl.name, purl.version) for purl in purls] == [
        ("deb", "libstdc++6", "1:12.2.0-14+deb12u1"),
        ("conda", "python", "3.12.15"),
        ("pypi", "torch", "2.8.0+cu126"),
        ("generic", "apex", "0.1"),
    ]
    assert purls[0].qualifiers == {"arch": "amd64", "distro": "debian-12"}
    assert purls[1].qualifiers["build"] == "h1_0_cpython"
    assert purls[3].qualifiers == {"vcs_url": f"git+https://git.test/apex@{'b' * 40}"}
