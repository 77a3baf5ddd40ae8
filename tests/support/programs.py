"""Tries a made-up project with the real probe, on this Python, and judges what it finds."""

import os
import subprocess
import sys
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

from imagebuild.model.service import Service
from imagebuild.probe.system import installed_packages
from imagebuild.verification.container import probe_arguments, probe_environment, read_facts
from imagebuild.verification.demands import Demands
from imagebuild.verification.evidence import Evidence, ProbeResult
from imagebuild.verification.imports import import_checks, unimportable
from imagebuild.verification.program import program_checks, program_request
from tests.support.evidence import claiming
from tests.support.git import write_files
from tests.support.wheels import make_wheel


@dataclass
class Bench:
    """A project's folder, beside a folder of installed packages."""

    root: Path

    @property
    def app(self):
        return self.root / "app"

    def install(self, name, files, **options):
        wheel = make_wheel(self.root / "wheels", name, "1.0", files, **options)
        zipfile.ZipFile(wheel).extractall(self.root / "site-packages")

    def verify(self, files, service=Service(), patience=0, **claimed):
        """The checks of the imports and of the program, by name."""
        self.app.mkdir(exist_ok=True)
        write_files(self.app, files)
        claimed = {"code_folder": str(self.app), "service": service, **claimed}
        claims = replace(claiming(framework="none"), **claimed)
        demands = Demands(claims)
        request = demands.request(120)
        static = self._probe(replace(request, only=[*self._steps(claims)]))
        evidence = Evidence(ProbeResult(replace(static, packages=self._packages())))
        if program := program_request(claims):
            failed = unimportable(evidence, claims.listed)
            program = replace(program, unimportable=failed, patience=patience)
            answer = ProbeResult(self._probe(replace(request, program=program)))
            evidence = replace(evidence, program=answer)
        ours = replace(evidence, claims=claims, imports=claims.packages)
        names = {check.name for check in (*import_checks(ours), *program_checks(ours))}
        checks = demands.report("id", evidence, "").checks
        return {check.name: check for check in checks if check.name in names}

    def _steps(self, claims):
        for package in self._packages():
            if package.name in claims.packages:
                yield f"import:{package.name}"
                yield from (f"script:{script}" for script in package.scripts)

    def _packages(self):
        with patch.object(sys, "path", [str(self.root / "site-packages")]):
            return [each.package for each in installed_packages().values()]

    def _probe(self, request):
        variables = {
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
            "PYTHONPATH": str(self.root / "site-packages"),
            "PYTHONDONTWRITEBYTECODE": "1",
            "TMPDIR": str(self.root),
            **probe_environment(request),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, *probe_arguments()]
        with subprocess.Popen(command, env=variables, cwd=self.app, text=True, **pipes) as process:
            facts = read_facts(process.stdout.read())
        assert facts.finished
        return facts


def verdict(check):
    """Its status, or "warns" for one that has only warnings."""
    if check.findings and check.status != "failed":
        return "warns"
    return check.status.value


def verdicts(checks):
    return {name: verdict(check) for name, check in checks.items()}
