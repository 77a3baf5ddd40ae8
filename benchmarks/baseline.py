"""The other side: `docker build` of a hand-written Dockerfile and a push, or Podman's."""

import os
import resource
import shutil
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from benchmarks.measuring import timed
from benchmarks.results import Cost, Results
from benchmarks.rig import Rig
from imagebuild.fetch import conda
from imagebuild.model.defaults import DEFAULT_BASE
from imagebuild.model.stack import Platform
from imagebuild.oci.reference import Reference
from imagebuild.site.network import child_environment
from imagebuild.site.settings import load_site
from imagebuild.util.files import write_atomically
from tests.support.podman import podman_in
from tests.support.tools import conda_program
from tests.support.users import UID, ordinary_user

_DOCKERFILE = Path(__file__).with_name("baseline.Dockerfile")
_AS_USER = ("setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups")
_LIMITS = (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC)  # Podman would ask for higher ones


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
        _write_context(context, python, pip, code)
        if self._installed != (python, *pip):
            # Each install takes 20 GB and shares no layer with another, so the last one can go.
            if self._installed:
                rig.engine.remove_image(self.reference(self._installed[0]))
                timed(["docker", "buildx", "prune", "--all", "--force"], rig.folder, env)
            timed([*build, "--target=python"], rig.folder, env)
            os.sync()
            self._installed = (python, *pip)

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


def rootless_podman(rig: Rig, results: Results, python: str, code: str) -> Cost:
    """Build the same Dockerfile and push it, as an ordinary user with no range of uids."""
    site, tag = load_site(), f"{rig.repository}:podman"
    with ordinary_user() as user:
        home, context = user.home, user.home / "context"
        env = child_environment(site) | user.environment | podman_in(home, "overlay")
        shutil.copytree(conda_program("podman"), home / "podman", symlinks=True)  # out of /root
        env |= {"XDG_RUNTIME_DIR": str(home), "PATH": f"{os.environ['PATH']}:{home}/podman/bin"}
        with (home / "storage.conf").open("a") as settings:
            settings.write('[storage.options.overlay]\nignore_chown_errors = "true"\n')
        _write_context(context, python, [], code)
        shutil.copy(str(site.ca_bundle), home / "ca")
        shutil.copy(site.netrc or os.devnull, home / "netrc")
        user.give(home)
        files, processes = (resource.getrlimit(r)[1] for r in _LIMITS)
        build = [
            *("build", context, f"--file={_DOCKERFILE}", "--layers"),
            *("--network=host", "--build-arg=UV_DEFAULT_INDEX"),
            *(f"--secret=id={name},src={home / name}" for name in ("ca", "netrc")),
            *(f"--ulimit=nofile={files}:{files}", f"--ulimit=nproc={processes}:{processes}"),
        ]

        def podman(*arguments: object) -> Cost:
            timing = timed([*_AS_USER, home / "podman/bin/podman", *arguments], home, env)
            return Cost(timing.seconds, timing.busy_seconds)

        try:
            base = Reference.parse(DEFAULT_BASE).through(rig.env["IMAGEBUILD_REGISTRY_MIRROR"])
            podman("pull", "--tls-verify=false", base)
            podman("tag", base, DEFAULT_BASE)
            podman(*build, "--target=python")
            os.sync()
            before = rig.registry_bytes()
            cost = podman(*build, f"--tag={tag}")
            cost += podman("push", "--tls-verify=false", "--compression-format=zstd", tag)
            cost += Cost(uploaded=rig.registry_bytes() - before)
        finally:  # Podman leaves a process, to keep its namespace
            for pause in (*home.glob("tmp/pause.pid"), *home.glob("libpod/tmp/pause.pid")):
                os.kill(int(pause.read_text()), signal.SIGKILL)
    results.measured("uv, rootless Podman, one image", cost, {})
    return cost


def _write_context(context: Path, python: str, pip: Sequence[str], code: str) -> None:
    if not context.exists():
        site = load_site()
        packages = conda.solve([f"python={python}"], Platform.AMD64, "2.36", site)
        conda.install(packages, context / "python", "/opt/python", site)
        shutil.copy(find_uv_bin(), context / "uv")
    write_atomically(context / "requirements.txt", "\n".join(["torch==2.8.0", "numpy", *pip]))
    write_atomically(context / "app/train.py", code)
