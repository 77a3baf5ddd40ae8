"""An image as a testcontainers container. Only `imagebuild.container` imports this."""

from typing import Any, Self

from testcontainers.core.container import DockerContainer

from imagebuild.engine.interface import VISIBLE_GPUS
from imagebuild.model.layout import LAUNCHED_VARIABLE
from imagebuild.run.command import RunCommand, shares_network


class NeedsContainer(DockerContainer):
    """A container with its image's runtime needs."""

    def __init__(self, start: RunCommand) -> None:
        needs, infiniband = start.granted()
        limits = {"memlock": needs.memlock, "stack": needs.stack}
        if start.engine.nofile:
            limits["nofile"] = start.engine.nofile
        route = None if needs.gpus == "none" else start.engine.gpu_route
        self._needs: dict[str, Any] = {
            "ulimits": [{"name": name, "soft": n, "hard": n} for name, n in limits.items()],
            "init": start.engine.init is not False,
            "stdin_open": True,  # so that the image's shell waits, where no command is given
        }
        if needs.ipc == "host":
            self._needs["ipc_mode"] = "host"
        else:
            self._needs["shm_size"] = needs.shm_size
        if route:
            self._needs |= route.host_settings()
        if infiniband:
            self._needs |= {"devices": list(infiniband), "cap_add": ["IPC_LOCK"]}
        if shares_network(start.options, start.engine):
            self._needs["network_mode"] = "host"
        variables = {LAUNCHED_VARIABLE: "1"}
        if route:
            variables |= route.variables()
        else:  # or a default NVIDIA runtime would give it every GPU
            variables[VISIBLE_GPUS] = "void"
        super().__init__(start.image, env=variables, **self._needs)

    def with_kwargs(self, **kwargs: Any) -> Self:
        """Set further options of the Docker SDK, keeping those that meet the needs."""
        super().with_kwargs(**self._needs | kwargs)
        return self
