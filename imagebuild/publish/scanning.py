"""The vulnerability gate: runs grype or trivy on an image's SBOM before its tags move."""

import json
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Final, get_args

from imagebuild.fetch.conda import conda_tool
from imagebuild.model.errors import FailedError, InputError, OutsideError
from imagebuild.model.scan import Rating, Scanner, ScanPolicy
from imagebuild.site.network import child_environment
from imagebuild.site.settings import Site
from imagebuild.util.files import read_text, scratch_folder
from imagebuild.util.programs import run_program

_RATINGS: Final = get_args(Rating)
_EXCEPTION = re.compile(r"(?P<id>[a-z]+-[\w:.-]+)(\s+exp:\s*(?P<until>\S+))?", re.IGNORECASE)
_MOST_SHOWN = 20


@dataclass(frozen=True)
class Vulnerability:
    """One finding of a scanner, in one package."""

    names: tuple[str, ...]  # its id, then the ids that other databases give it
    package: str
    version: str
    rating: str
    fixed_in: str

    def __str__(self) -> str:
        fix = f"fixed in {self.fixed_in}" if self.fixed_in else "no fix"
        return f"{self.names[0]} ({self.rating}) in {self.package} {self.version}, {fix}"


class VulnerabilityGate:
    """Holds back the images that a matrix's `scan` does not allow."""

    def __init__(
        self, policy: ScanPolicy, folder: Path, site: Site, notify: Callable[[str], None]
    ) -> None:
        self._policy = policy
        self._site = site
        self._notify = notify
        file = folder / policy.exceptions if policy.exceptions else None
        self._excepted = parse_exceptions(read_text(file), file, date.today()) if file else set()

    def check(self, image_id: str, sbom: bytes | None) -> None:
        """Raise FailedError if the image with this SBOM may not get its tags."""
        policy = self._policy
        if sbom is None:
            raise FailedError(
                f"{image_id} has no SBOM in the registry, so it cannot be scanned.",
                f"Run `imagebuild build --push --force {image_id}`.",
            )
        self._notify(f"{image_id}: scanning with {policy.scanner}")
        found = blocking(
            scan(sbom, policy.scanner, self._site, self._notify), policy, self._excepted
        )
        if found:
            lines = [str(each) for each in found[:_MOST_SHOWN]]
            if len(found) > _MOST_SHOWN:
                lines.append("and more")
            raise FailedError(
                f"{image_id} gets no tags: {policy.scanner} finds {len(found)} vulnerabilities"
                f" rated {policy.fail_on} or worse:" + "".join(f"\n  {line}" for line in lines),
                "Update with `imagebuild lock --upgrade-package NAME` or `imagebuild build"
                " --refresh`, or list their ids in the file that `scan.exceptions` names.",
            )


def parse_exceptions(text: str, file: Path, today: date) -> set[str]:
    """Return the ids that are excepted today. Each line is `ID` or `ID exp:2027-01-31`."""
    excepted = set()
    for number, line in enumerate(text.split("\n"), 1):
        entry = line.partition("#")[0].strip()
        if not entry:
            continue
        try:
            match = _EXCEPTION.fullmatch(entry)
            if match is None:
                raise ValueError(entry)
            if match["until"] is None or today <= date.fromisoformat(match["until"]):
                excepted.add(match["id"].upper())
        except ValueError:
            raise InputError(
                f"{file}:{number}: {entry[:100]!r} is not an exception.",
                "Write one on each line, as in: CVE-2026-1234 exp:2027-01-31  # why",
            ) from None
    return excepted


def blocking(
    found: Iterable[Vulnerability], policy: ScanPolicy, excepted: Collection[str]
) -> list[Vulnerability]:
    """Return the findings that the policy does not allow, the worst first."""
    barred = _RATINGS[_RATINGS.index(policy.fail_on) :]
    kept = []
    for vulnerability in dict.fromkeys(found):
        counts = vulnerability.fixed_in or not policy.only_fixed
        is_excepted = any(name.upper() in excepted for name in vulnerability.names)
        if vulnerability.rating in barred and counts and not is_excepted:
            kept.append(vulnerability)
    return sorted(kept, key=lambda each: (-_RATINGS.index(each.rating), each.package, each.names))


def scan(
    sbom: bytes, scanner: Scanner, site: Site, notify: Callable[[str], None]
) -> list[Vulnerability]:
    """Run a scanner on an SBOM. It uses its own settings to find its database."""
    program = shutil.which(scanner) or conda_tool(scanner, site, notify) / "bin" / scanner
    arguments, read = _SCANNERS[scanner]
    with scratch_folder() as scratch:
        file = scratch / "sbom.cdx.json"
        file.write_bytes(sbom)
        environment = {"GRYPE_CHECK_FOR_APP_UPDATE": "false", **child_environment(site)}
        done = run_program([program, *arguments, file], environment)
    try:
        return list(read(json.loads(done.stdout)))
    except (ValueError, LookupError, TypeError):
        raise OutsideError(
            f"{scanner} could not scan, so no tag moves: {done.stderr[-600:]}",
            "Check that it can fetch its database, or point it at a copy.",
        ) from None


def _from_grype(report: Any) -> Iterator[Vulnerability]:
    for match in report["matches"]:
        found, package = match["vulnerability"], match["artifact"]
        names = (each["id"] for each in (found, *(match.get("relatedVulnerabilities") or ())))
        fixed_in = ", ".join((found.get("fix") or {}).get("versions") or ())
        rating = found.get("severity", "").lower()
        yield Vulnerability(tuple(names), package["name"], package["version"], rating, fixed_in)


def _from_trivy(report: Any) -> Iterator[Vulnerability]:
    for result in report.get("Results") or ():
        for found in result.get("Vulnerabilities") or ():
            yield Vulnerability(
                (found["VulnerabilityID"], *(found.get("VendorIDs") or ())),
                found["PkgName"],
                found["InstalledVersion"],
                found["Severity"].lower(),
                found.get("FixedVersion", ""),
            )


_SCANNERS: Final = {
    "grype": (("--output", "json"), _from_grype),
    "trivy": (("sbom", "--quiet", "--scanners", "vuln", "--format", "json"), _from_trivy),
}
