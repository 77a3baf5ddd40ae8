"""Makes the command that starts an image, fitted to the host and its engine."""

import os
import re
import resource
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from imagebuild.engine.apptainer import find_apptainer, must_unpack
from imagebuild.engine.interface import VISIBLE_GPUS, GpuRoute
from imagebuild.engine.ledger import save_report
from imagebuild.engine.program import EngineProgram
from imagebuild.launchers.launch import (
    HOME,
    HOST_ONLY_VARIABLES,
    SNAP_FOLDERS,
    WORKSPACE,
    Launch,
    Mount,
    apptainer_flags,
    apptainer_source,
    is_image_file,
    memory_flags,
    parents_in_home,
)
from imagebuild.model.errors import EngineError, FailedError, InputError, NetworkError
from imagebuild.model.finding import Cause, Finding, Severity, errors_among
from imagebuild.model.layout import LAUNCHED_VARIABLE, PORTS_VARIABLE
from imagebuild.model.needs import OPEN_FILES, UNLIMITED, RuntimeNeeds
from imagebuild.model.sizes import human_size
from imagebuild.oci.reference import Reference, is_loopback
from imagebuild.run.diagnosis import (
    IGZIP_MESSAGE,
    IGZIP_REMEDY,
    MEMLOCK_REMEDY,
    SNAP_REMEDY,
    TOOLKIT_REMEDY,
    ZSTD_REMEDY,
)
from imagebuild.run.host import Host, HostEngine
from imagebuild.run.options import Caller, RunOptions
from imagebuild.run.search import FoundImage, findings_on, from_local_image
from imagebuild.util.programs import fetched_program

Notify = Callable[[str], None]
Words = Iterator[str]


def with_chosen_gpus(host: Host, ids: tuple[str, ...]) -> Host:
    """Return the host with only the chosen GPUs. If any is chosen by UUID, all stay."""
    if not host.gpus or not ids or not all(id_[0].isdecimal() for id_ in ids):
        return host
    wanted = {int(id_.partition(":")[0]) for id_ in ids}
    present = [gpu.index for gpu in host.gpus]
    if missing := wanted - set(present):
        raise InputError(
            f"This host has no GPU {min(missing)}.",
            f"--gpus takes indexes, not a count. Here they are: {', '.join(map(str, present))}.",
        )
    return replace(host, gpus=tuple(gpu for gpu in host.gpus if gpu.index in wanted))


def check_hardware(image: FoundImage, host: Host, warn: Notify, *, force: bool) -> None:
    """Warn of what speaks against an image on this host, and raise FailedError if it cannot run."""
    findings = findings_on(host, image.claims.stack) if image.claims else ()
    if errors_among(findings) and not force:
        raise FailedError(
            f"{image.reference} cannot run on this host's GPUs.",
            "Add --gpus none to run on the CPU, or --force to try anyway.",
            errors_among(findings),
        )
    for finding in findings:
        if finding.severity is not Severity.NOTE:
            warn(f"{finding.message} {finding.remedy}")


def pull(
    image: FoundImage, engine: EngineProgram, notify: Notify, *, show_progress: bool
) -> FoundImage:
    """Pull an image, and keep the registry's report so that it counts as verified offline."""
    described = HostEngine("podman" if engine.is_podman else "docker", engine.version)
    if image.needs_zstd and not described.pulls_zstd:
        raise FailedError(
            f"{image.reference} uses zstd, which Docker {engine.version} cannot pull.",
            ZSTD_REMEDY,
        )
    if engine.lacks_igzip and not image.needs_zstd:
        notify(f"{IGZIP_MESSAGE} {IGZIP_REMEDY}")
    pulled = engine.pull(image.reference, show_progress=show_progress)
    if pulled is None:
        raise NetworkError(
            f"{image.reference} could not be pulled.",
            "Check its name, the network, the disk, and `docker login`.",
        )
    if image.report and pulled.id in image.ids:
        with suppress(OSError):  # a read-only home
            save_report(replace(image.report, image=pulled.id))
    return from_local_image(image.reference, pulled)


@dataclass(frozen=True)
class RunCommand:
    """One start of an image on one host."""

    image: str
    needs: RuntimeNeeds
    options: RunOptions
    host: Host
    engine: HostEngine
    warn: Notify
    dry_run: bool = False  # then a missing device is a warning: the command may be for elsewhere
    program: str | None = None  # Podman may be installed as `docker`
    image_user: str = ""
    # Whether the user has yet to hear a fact about this host. By default, each is told every time.
    is_news: Callable[[str], bool] = field(default=lambda _: True, repr=False)

    def granted(self) -> tuple[RuntimeNeeds, tuple[str, ...]]:
        """Return the needs as far as the host can meet them, and the InfiniBand devices to add."""
        needs = replace(self.needs, memlock=self._memlock())
        return needs if self._has_gpus() else replace(needs, gpus="none"), self._infiniband()

    def arguments(self) -> list[str]:
        """Return the command line, warning of each need that it cannot meet."""
        needs, infiniband = self.granted()
        if self.engine.name == "apptainer":
            return self._through_apptainer(needs)
        if is_image_file(self.image):
            raise EngineError(f"Only Apptainer runs {self.image}.", "Add --engine apptainer.")
        if self.engine.init is False:
            self._tell_once(
                "init", "Podman has no init program, so signals may be ignored. Install catatonit."
            )
        options = self.options
        if shares_network(options, self.engine):
            self._tell_once(
                "bridge",
                "This engine has no usable bridge network, so containers share the host's.",
            )
            options = self._without_ports()
        if self.engine.snap:
            self._warn_of_unseen_folders()
        return [
            self.program or self.engine.name,
            *engine_arguments(
                self.image,
                needs,
                options,
                self.engine,
                Caller.current(),
                infiniband,
                self.image_user,
            ),
        ]

    def _through_apptainer(self, needs: RuntimeNeeds) -> list[str]:
        options = self._without_ports()
        if options.detach or options.name or options.restart or options.user:
            raise InputError(
                "Apptainer has no --detach, --name, --restart or --user.",
                "Leave them out, and submit a batch job: imagebuild launcher IMAGE --for slurm",
            )
        for volume in options.mounts:
            if volume.is_volume:
                raise InputError(
                    f"There is no {volume.source} to mount, and Apptainer has no named volumes.",
                    "Mount a folder.",
                )
        if self.host.shm_size is not None and self.host.shm_size < needs.shm_size:
            self.warn(
                f"Apptainer uses the host's /dev/shm, which has {human_size(self.host.shm_size)}; "
                f"the image asks for {human_size(needs.shm_size)}."
            )
        stack_ceiling = resource.getrlimit(resource.RLIMIT_STACK)[1]
        if stack_ceiling != resource.RLIM_INFINITY:
            needs = replace(needs, stack=min(needs.stack, stack_ceiling))
        if must_unpack(find_apptainer()):
            self._tell_once(
                "fuse", "This user may not use /dev/fuse, so Apptainer unpacks the image first."
            )
            options = replace(options, engine_flags=("--unsquash", *options.engine_flags))
        return apptainer_command(self.image, needs, options)

    def _tell_once(self, fact: str, message: str) -> None:
        if self.is_news(f"{self.engine.name}-{fact}"):
            self.warn(message)

    def _warn_of_unseen_folders(self) -> None:
        """Warn if the snap would mount a folder of its own, or none, in place of one of ours."""
        sources = [mount.source for mount in self.options.mounts if not mount.is_volume]
        if self.options.workspace:
            sources.insert(0, self.options.workspace)
        for source in sources:
            if not any(map(Path(source).resolve().is_relative_to, SNAP_FOLDERS)):
                self.warn(f"Docker's snap cannot see {source}. {SNAP_REMEDY}")
                return

    def _without_ports(self) -> RunOptions:
        if self.options.ports:
            self.warn("Ports are not mapped: the program listens on the host itself.")
        return replace(self.options, ports=())

    def _memlock(self) -> int:
        wanted = self.needs.memlock
        ceiling = self.host.memlock if self.engine.name == "apptainer" else self.engine.memlock
        if ceiling is None or ceiling == UNLIMITED or 0 <= wanted <= ceiling:
            return wanted
        fact = f"memlock is held at {human_size(ceiling)} here, the most allowed."
        if self.host.infiniband:
            self.warn(f"{fact} {MEMLOCK_REMEDY}")
        else:
            self._tell_once(f"memlock{ceiling}", f"{fact} Only InfiniBand needs more.")
        return ceiling

    def _has_gpus(self) -> bool:
        if self.needs.gpus == "none":
            return False
        required = self.needs.gpus == "required"
        if self.engine.name == "apptainer":
            available = bool(self.host.gpus)
        else:  # a remote engine's GPUs do not show here, so on the user's word it is asked
            available = bool(self.engine.gpu_route and (self.host.gpus or required))
        if available:
            return True
        if self.host.gpus:
            why = "The engine cannot give this host's GPUs to a container."
            if self.engine.gpu_refusal:
                why += f" It said: {self.engine.gpu_refusal.rstrip('.')}."
            remedy = TOOLKIT_REMEDY
        else:
            why = f"No GPU was found: {self.host.driver_problem or 'there is no nvidia-smi'}."
            remedy = "`imagebuild doctor` says more."
        if required:
            finding = Finding(Cause.NO_GPU_ACCESS, Severity.ERROR, why, remedy)
            self._fail_unless_dry_run(
                FailedError("GPUs were asked for, and there are none.", "", [finding])
            )
        else:
            self.warn(f"{why} Running on the CPU. {remedy}")
        return required

    def _infiniband(self) -> tuple[str, ...]:
        if self.needs.infiniband == "required" and not self.host.infiniband:
            message = "InfiniBand is required, and this host has no device for it."
            self._fail_unless_dry_run(
                FailedError(message, "Add --infiniband auto to go on without.")
            )
        if self.needs.infiniband == "none":
            return ()
        return self.host.infiniband

    def _fail_unless_dry_run(self, error: FailedError) -> None:
        if not self.dry_run:
            raise error
        self.warn(error.message)


def engine_arguments(
    image: str,
    needs: RuntimeNeeds,
    options: RunOptions,
    engine: HostEngine,
    caller: Caller,
    infiniband: tuple[str, ...],
    image_user: str = "",
) -> list[str]:
    """Return the arguments for Docker or Podman. `needs` are those that were granted."""
    arguments = ["run", *_lifetime(options, caller)]
    if engine.init is not False:
        arguments.append("--init")
    arguments += memory_flags(needs)
    if engine.nofile:
        arguments += ["--ulimit", f"nofile={engine.nofile}"]
    arguments += _gpus(needs, options, engine)
    if infiniband:
        arguments += _pairs("--device", *infiniband)
        arguments += ["--cap-add", "IPC_LOCK"]
    arguments += _user(options, engine, caller, image_user)
    arguments += _folders(options)
    if shares_network(options, engine):
        arguments += ["--network", "host"]
    arguments += _pairs("--publish", *options.ports)
    arguments += _pairs("--env", f"{LAUNCHED_VARIABLE}=1", *_published(options), *options.variables)
    if options.entrypoint is not None:
        arguments.append(f"--entrypoint={options.entrypoint}")
    return [*arguments, *options.engine_flags, image, *options.command]


def shares_network(options: RunOptions, engine: HostEngine) -> bool:
    """Return True if the container must use the host's network, as the engine has no bridge."""
    chosen = any(flag.startswith("--net") for flag in options.engine_flags)
    return engine.bridge is False and not chosen


def apptainer_command(image: str, needs: RuntimeNeeds, options: RunOptions) -> list[str]:
    """Return the command for Apptainer, whose containers inherit the caller's limits."""
    variables = [f"{LAUNCHED_VARIABLE}=1", "PYTHONNOUSERSITE=1"]
    variables += [variable for variable in options.variables if "=" in variable]
    if options.gpu_ids:
        variables.append(f"CUDA_VISIBLE_DEVICES={','.join(options.gpu_ids)}")
    unset = [name for name in HOST_ONLY_VARIABLES if name not in options.variables]
    command = ["prlimit", f"--memlock={needs.memlock}:", f"--stack={needs.stack}:"]
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < min(hard, OPEN_FILES):
        command.append(f"--nofile={min(hard, OPEN_FILES)}:")
    command += ["env", *_pairs("-u", *unset)]
    if not shutil.which("apptainer"):
        fetched = fetched_program("apptainer", "apptainer")
        if fetched:
            command.append(f"PATH={os.environ.get('PATH', os.defpath)}:{fetched.parent}")
    command += [f"APPTAINERENV_{variable}" for variable in variables]
    plain_http = not is_image_file(image) and is_loopback(Reference.parse(image).registry)
    command += ["apptainer", "run" if options.entrypoint is None else "exec"]
    command += apptainer_flags(Launch(image, "run", needs, mounts=options.mounts))
    if plain_http:
        command.append("--no-https")
    if not options.workspace:
        command += ["--no-mount", "cwd"]
    command += [*options.engine_flags, apptainer_source(image)]
    if options.entrypoint:
        command.append(options.entrypoint)
    return [*command, *options.command]


def _published(options: RunOptions) -> Words:
    if options.ports and not re.search(r"--net\S*[ =]host", " ".join(options.engine_flags)):
        yield f"{PORTS_VARIABLE}={' '.join(options.ports)}"


def _lifetime(options: RunOptions, caller: Caller) -> Words:
    yield from ("--restart", options.restart) if options.restart else ("--rm",)
    yield "--detach" if options.detach else "--interactive"
    if caller.has_terminal and not options.detach:
        yield "--tty"
    if options.name:
        yield from ("--name", options.name)


def _gpus(needs: RuntimeNeeds, options: RunOptions, engine: HostEngine) -> list[str]:
    if needs.gpus == "none":  # the image says `all`, which a default NVIDIA runtime would act on
        return ["--env", f"{VISIBLE_GPUS}=void"]
    usual = GpuRoute.HOOK if engine.name == "docker" else GpuRoute.CDI  # for a dry run
    return (engine.gpu_route or usual).flags(options.gpu_ids)


def _user(options: RunOptions, engine: HostEngine, caller: Caller, image_user: str) -> Words:
    if engine.name == "podman":  # SELinux would hide the GPUs, and relabelling changes files
        yield from ("--security-opt", "label=disable")
    if options.user:
        yield from ("--user", options.user)
    elif caller.uid == 0 and not engine.rootless:  # root leaves the image its own user
        if image_user:
            yield from ("--env", f"HOME={HOME}")
            return
    elif not engine.rootless:
        yield from ("--user", f"{caller.uid}:{caller.gid}")
        yield from _pairs("--group-add", *(str(g) for g in caller.groups if g != caller.gid))
    elif engine.keep_id:
        yield from ("--userns", "keep-id")
    else:  # with a rootless engine, the container's root is the caller
        yield from ("--user", "0:0")
    yield from _pairs("--env", f"HOME={HOME}", f"USER={caller.name}")


def _folders(options: RunOptions) -> Words:
    mounts = options.mounts
    if options.workspace:
        yield from ("--workdir", options.workdir or WORKSPACE)
        if all(mount.target.rstrip("/") != WORKSPACE for mount in mounts):
            mounts = (Mount(options.workspace, WORKSPACE), *mounts)
    yield from _pairs("--mount", *(mount.option for mount in mounts))
    yield from _pairs("--tmpfs", *(f"{each}:exec,mode=1777" for each in parents_in_home(mounts)))


def _pairs(flag: str, *values: str) -> Words:
    for value in values:
        yield from (flag, value)
