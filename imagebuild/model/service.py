"""How an image starts as a service: its command, its ports and its health check."""

from dataclasses import dataclass
from typing import Final

PORT: Final = r"[1-9][0-9]{0,4}(/udp)?"


@dataclass(frozen=True)
class HealthCheck:
    """A command that tells whether a service is well. Times are in seconds, and 0 is a default."""

    test: tuple[str, ...]
    interval: int = 0
    timeout: int = 0
    start_period: int = 0
    retries: int = 0


@dataclass(frozen=True)
class Service:
    """How an image starts when it is given no command."""

    command: tuple[str, ...] = ()
    user: str = ""
    working_dir: str = ""
    ports: tuple[str, ...] = ()  # such as 8000 or 53/udp
    healthcheck: HealthCheck | None = None
    labels: tuple[tuple[str, str], ...] = ()
    entrypoint: tuple[str, ...] = ()  # ours starts it, with the command as its arguments

    @property
    def is_server(self) -> bool:
        """Whether it keeps running, unlike a job."""
        return bool(self.ports or self.healthcheck)
