"""Makes the command that starts an image, fitted to the host and its engine."""

import atexit
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NoReturn

from imagebuild.engine.abilities import GpuRoute
from imagebuild.engine.program import EngineProgram
from imagebuild.engine.reports import save_report
from imagebuild.launchers.launch import HOME, WORKSPACE, Launch, Mount, is_image_file
from imagebuild.model.errors import EngineError, FailedError, InputError, NetworkError
from imagebuild.model.finding import Cause, Finding, Severity, errors_among
from imagebuild.model.layout import LAUNCHED_VARIABLE
from imagebuild.model.needs import UNLIMITED, RuntimeNeeds
from imagebuild.model.sizes import flag_size, human_size
from imagebuild.registry.reference import Reference, is_loopback
from imagebuild.run.diagnosis import MEMLOCK_REMEDY, TOOLKIT_REMEDY
from imagebuild.run.host import Host, HostEngine
from imagebuild.run.options import Caller, RunOptions
from imagebuild.run.search import FoundImage, findings_on, from_local_image

Notify = Callable[[str], None]
Words = Iterator[str]


def with_chosen_gpus(host: Host, ids: tuple[str, ...]) -> Host:
    """The host as the container will see it. A UUID cannot be told apart, so then all count."""
    if not host.gpus or not ids or not all(id_[0].isdecimal() for id_ in ids):
        return host
    wanted, present = {int(id_.partition(":")[0]) for id_ in ids}, [gpu.index for gpu in host.gpus]
    if missing := wanted - set(present):
        raise InputError(
            f"This host has no GPU {min(missing)}.",
            f"--gpus takes indexes, not a count. Here they are: {', '.join(map(str, present))}.",
        )
    return replace(host, gpus=tuple(gpu for gpu in host.gpus if gpu.index in wanted))


def check_hardware(candidate: FoundImage, host: Host, warn: Notify, *, force: bool) -> None:
    findings = findings_on(host, candidate.claims.stack) if candidate.claims else ()
    if errors_among(findings) and not force:
        raise FailedError(
            f"{candidate.reference} cannot run on this host's GPUs.",
            "Add --gpus none to run on the CPU, or --force to try anyway.",
            errors_among(findings),
        )
    for finding in findings:
        if finding.severity is not Severity.NOTE:
            warn(f"{finding.message} {finding.remedy}")


def pull(candidate: FoundImage, program: EngineProgram) -> FoundImage:
    """The registry's report is kept, so that the image still counts as verified offline."""
    command = [program.name, "pull", candidate.reference]
    status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, check=False)
    image = program.find_image(candidate.reference)
    if status.returncode or image is None:
        raise NetworkError(
            f"{candidate.reference} could not be pulled.",
            "Check its name, the network, the disk, and `docker login`.",
        )
    if candidate.report and image.id in candidate.ids:
        save_report(replace(candidate.report, image=image.id))
    return from_local_image(candidate.reference, image)


@dataclass(frozen=True)
class RunCommand:
    image: str
    needs: RuntimeNeeds
    request: RunOptions
    host: Host
    engine: HostEngine
    warn: Notify
    dry_run: bool = False  # then a missing device is a warning: the command may be for elsewhere

    def command(self, program: str) -> list[str]:
        needs = replace(self.needs, memlock=self._memlock())
        if not self._has_gpus():
            needs = replace(needs, gpus="none")
        infiniband = self._infiniband()
        if self.engine.name == "apptainer":
            return self._through_apptainer(needs)
        if is_image_file(self.image):
            raise EngineError(f"Only Apptainer runs {self.image}.", "Add --engine apptainer.")
        if self.engine.init is False:
            self.warn("Podman has no init program, so signals may be ignored. Install catatonit.")
        request = self.request
        if shares_network(request, self.engine):
            self.warn("This engine has no usable bridge network: the container shares the host's.")
            request = self._without_ports()
        return [
            program,
            *engine_arguments(self.image, needs, request, self.engine, _caller(), infiniband),
        ]

    def _through_apptainer(self, needs: RuntimeNeeds) -> list[str]:
        request = self._without_ports()
        if request.detach or request.name or request.restart or request.user:
            raise InputError(
                "Apptainer has no --detach, --name, --restart or --user.",
                "Leave them out, and submit a batch job: imagebuild launcher IMAGE --for slurm",
            )
        if self.host.shm_size is not None and self.host.shm_size < needs.shm_size:
            self.warn(
                f"Apptainer uses the host's /dev/shm, which has {human_size(self.host.shm_size)}; "
                f"the image asks for {human_size(needs.shm_size)}."
            )
        stack_ceiling = resource.getrlimit(resource.RLIMIT_STACK)[1]
        if stack_ceiling != resource.RLIM_INFINITY:
            needs = replace(needs, stack=min(needs.stack, stack_ceiling))
        return apptainer_command(self.image, needs, request)

    def _without_ports(self) -> RunOptions:
        if self.request.ports:
            self.warn("Ports are not mapped: the program listens on the host itself.")
        return replace(self.request, ports=())

    def _memlock(self) -> int:
        wanted = self.needs.memlock
        ceiling = self.host.memlock if self.engine.name == "apptainer" else self.engine.memlock
        if ceiling is None or ceiling == UNLIMITED or 0 <= wanted <= ceiling:
            return wanted
        remedy = MEMLOCK_REMEDY if self.host.infiniband else "Only InfiniBand needs more."
        self.warn(f"memlock is held at {human_size(ceiling)} here, the most allowed. {remedy}")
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
            why, remedy = "The engine cannot give this host's GPUs to a container.", TOOLKIT_REMEDY
        else:
            why = f"No GPU was found: {self.host.driver_problem or 'there is no nvidia-smi'}."
            remedy = "`imagebuild doctor` says more."
        if required:
            finding = Finding(Cause.NO_GPU_ACCESS, Severity.ERROR, why, remedy)
            self._lacking(FailedError("GPUs were asked for, and there are none.", "", [finding]))
        else:
            self.warn(f"{why} Running on the CPU. {remedy}")
        return required

    def _infiniband(self) -> tuple[str, ...]:
        if self.needs.infiniband == "required" and not self.host.infiniband:
            message = "InfiniBand is required, and this host has no device for it."
            self._lacking(FailedError(message, "Add --infiniband auto to go on without."))
        return () if self.needs.infiniband == "none" else self.host.infiniband

    def _lacking(self, error: FailedError) -> None:
        if not self.dry_run:
            raise error
        self.warn(error.message)


def exec_command(command: list[str]) -> NoReturn:
    """Replace this process, so that signals, the terminal and the exit status are the engine's."""
    atexit._run_exitfuncs()  # exec would skip them, and leave temporary credentials behind
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(command[0], command)


def _caller() -> Caller:
    return Caller(
        uid=os.getuid(),
        gid=os.getgid(),
        groups=tuple(os.getgroups()),
        name=os.environ.get("USER") or "user",
        has_terminal=os.isatty(0) and os.isatty(1),
    )


def engine_arguments(
    image: str,
    needs: RuntimeNeeds,
    request: RunOptions,
    engine: HostEngine,
    caller: Caller,
    infiniband: tuple[str, ...],
) -> list[str]:
    """For Docker or Podman. `needs` is what will be granted: its GPUs are there, or "none"."""
    return [
        "run",
        *_lifetime(request, caller),
        *([] if engine.init is False else ["--init"]),
        *_memory(needs),
        *_gpus(needs, request, engine),
        *(_pairs("--device", *infiniband)),
        *(["--cap-add", "IPC_LOCK"] if infiniband else []),
        *_user(request, engine, caller),
        *_folders(request),
        *(["--network", "host"] if shares_network(request, engine) else []),
        *_pairs("--publish", *request.ports),
        *_pairs("--env", f"{LAUNCHED_VARIABLE}=1", *request.variables),
        *request.engine_flags,
        image,
        *request.command,
    ]


def shares_network(request: RunOptions, engine: HostEngine) -> bool:
    chosen = any(flag.startswith("--net") for flag in request.engine_flags)
    return engine.bridge is False and not chosen


def apptainer_command(image: str, needs: RuntimeNeeds, request: RunOptions) -> list[str]:
    """Its containers inherit the caller's limits, uid, folder and variables."""
    from imagebuild.launchers import apptainer

    variables = [f"{LAUNCHED_VARIABLE}=1", "PYTHONNOUSERSITE=1"]
    variables += [variable for variable in request.variables if "=" in variable]
    if request.gpu_ids:
        variables.append(f"CUDA_VISIBLE_DEVICES={','.join(request.gpu_ids)}")
    foreign = [name for name in ("PYTHONHOME", "PYTHONPATH") if name not in request.variables]
    plain_http = not is_image_file(image) and is_loopback(Reference.parse(image).registry)
    return [
        *("prlimit", f"--memlock={needs.memlock}:", f"--stack={needs.stack}:"),
        *("env", *_pairs("-u", *foreign), *(f"APPTAINERENV_{v}" for v in variables)),
        *("apptainer", "run", *apptainer.flags(Launch(image, "run", needs, mounts=request.mounts))),
        *(["--no-https"] if plain_http else []),
        *([] if request.workspace else ["--no-mount", "cwd"]),
        *request.engine_flags,
        apptainer.source(image),
        *request.command,
    ]


def _lifetime(request: RunOptions, caller: Caller) -> Words:
    yield from ("--restart", request.restart) if request.restart else ("--rm",)
    yield "--detach" if request.detach else "--interactive"
    if caller.has_terminal and not request.detach:
        yield "--tty"
    if request.name:
        yield from ("--name", request.name)


def _memory(needs: RuntimeNeeds) -> Words:
    yield from (
        ("--ipc", "host") if needs.ipc == "host" else ("--shm-size", flag_size(needs.shm_size))
    )
    yield from _pairs("--ulimit", f"memlock={needs.memlock}", f"stack={needs.stack}")


def _gpus(needs: RuntimeNeeds, request: RunOptions, engine: HostEngine) -> Words:
    if needs.gpus != "none":
        if engine.name == "docker" and engine.gpu_route is not GpuRoute.CDI:
            # Docker reads this value as CSV, and a bare number as a count.
            ids = ",".join(request.gpu_ids)
            yield from ("--gpus", f'"device={ids}"' if ids else "all")
            return
        yield from _pairs("--device", *(f"nvidia.com/gpu={n}" for n in request.gpu_ids or ["all"]))
    # The image sets this to `all`, which a default NVIDIA runtime would act on.
    yield from ("--env", "NVIDIA_VISIBLE_DEVICES=void")


def _user(request: RunOptions, engine: HostEngine, caller: Caller) -> Words:
    if engine.name == "podman":  # SELinux would hide the GPUs, and relabelling changes files
        yield from ("--security-opt", "label=disable")
    if request.user:
        yield from ("--user", request.user)
    elif not engine.rootless:
        yield from ("--user", f"{caller.uid}:{caller.gid}")
        yield from _pairs("--group-add", *(str(g) for g in caller.groups if g != caller.gid))
    elif engine.keep_id:
        yield from ("--userns", "keep-id")
    else:  # with a rootless engine, the container's root is the caller
        yield from ("--user", "0:0")
    yield from _pairs("--env", f"HOME={HOME}", f"USER={caller.name}")


def _folders(request: RunOptions) -> Words:
    mounts = request.mounts
    if request.workspace:
        yield from ("--workdir", WORKSPACE)
        if all(mount.target.rstrip("/") != WORKSPACE for mount in mounts):
            mounts = (Mount(request.workspace, WORKSPACE), *mounts)
    yield from _pairs("--mount", *(mount.option for mount in mounts))


def _pairs(flag: str, *values: str) -> Words:
    for value in values:
        yield from (flag, value)
