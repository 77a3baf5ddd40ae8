"""The other side: `docker build` of a hand-written Dockerfile, then `docker push`."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from benchmarks.measuring import timed
from benchmarks.results import Cost, Results
from benchmarks.rig import Rig
from imagebuild.model.stack import Platform
from imagebuild.site.files import write_atomically
from imagebuild.site.network import child_environment
from imagebuild.site.settings import load_site
from imagebuild.sources import conda

_DOCKERFILE = Path(__file__).with_name("baseline.Dockerfile")


@dataclass
class Baseline:
    rig: Rig
    results: Results
    name: str = "uv"
    _installed: tuple[str, ...] = ()  # the Python and the further packages of the last build

    def reference(self, python: str) -> str:
        return f"{self.rig.repository}:py{python}"

    def build(self, name: str, pythons: Sequence[str], pip: Sequence[str], code: str) -> Cost:
        cost = sum((self._build_and_push(python, pip, code) for python in pythons), Cost())
        self.results.measured(f"{self.name}, Docker {self.rig.version}, {name}", cost, {})
        return cost

    def _build_and_push(self, python: str, pip: Sequence[str], code: str) -> Cost:
        rig, site, tag = self.rig, load_site(), self.reference(python)
        context, env = rig.folder / f"baseline-{python}", child_environment(site) | rig.env
        build = [
            *("docker", "buildx", "build", context, f"--file={_DOCKERFILE}", "--provenance=false"),
            *("--network=host", "--build-arg=UV_DEFAULT_INDEX"),
            f"--secret=id=ca,src={site.ca_bundle}",
            f"--secret=id=netrc,src={site.netrc or os.devnull}",
        ]
        if not context.exists():
            packages = conda.solve([f"python={python}"], Platform.AMD64, "2.36", site)
            conda.install(packages, context / "python", "/opt/python", site)
            shutil.copy(find_uv_bin(), context / "uv")
        if self._installed != (python, *pip):
            # Each install takes 20 GB and shares no layer with another, so the last one can go.
            if self._installed:
                rig.engine.remove_image(self.reference(self._installed[0]))
                timed(["docker", "buildx", "prune", "--all", "--force"], rig.folder, env)
            timed([*build, "--target=python"], rig.folder, env)
            os.sync()
            self._installed = (python, *pip)
        write_atomically(context / "requirements.txt", "\n".join(["torch==2.8.0", "numpy", *pip]))
        write_atomically(context / "app/train.py", code)

        before = rig.registry_bytes()
        output = f"--output=type=image,name={tag},compression=zstd,oci-mediatypes=true"
        named = output if rig.engine.has_containerd_store else f"--tag={tag}"
        steps = [
            timed(each, rig.folder, env) for each in ([*build, named], ["docker", "push", tag])
        ]
        return Cost(
            sum(step.seconds for step in steps),
            sum(step.busy_seconds for step in steps),
            rig.registry_bytes() - before,
        )
