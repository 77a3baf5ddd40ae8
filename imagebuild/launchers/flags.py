"""The flags of `docker run` and `podman run` that give a container its memory and limits."""

from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.sizes import flag_size


def memory_flags(needs: RuntimeNeeds) -> list[str]:
    """Return the flags for shared memory, locked memory and the stack."""
    shared = ["--ipc", "host"] if needs.ipc == "host" else ["--shm-size", flag_size(needs.shm_size)]
    return [*shared, "--ulimit", f"memlock={needs.memlock}", "--ulimit", f"stack={needs.stack}"]
