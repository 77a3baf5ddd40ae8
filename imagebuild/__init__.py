"""Build, verify, publish and run GPU container images from a version matrix.

Each command is a call to one of the names here. They print nothing: pass a `Reporter` to see
progress. A name is imported at its first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from imagebuild.api.advice import check, doctor, explain
    from imagebuild.api.images import clean, export, verify, write_probe
    from imagebuild.api.inspecting import diff, size
    from imagebuild.api.launching import launcher
    from imagebuild.api.project import Project
    from imagebuild.api.releasing import promote, sbom
    from imagebuild.api.running import container, run_command
    from imagebuild.model.errors import ImagebuildError
    from imagebuild.model.progress import Reporter
    from imagebuild.run.options import NeedOverrides, RunOptions

__all__ = [
    "ImagebuildError",
    "NeedOverrides",
    "Project",
    "Reporter",
    "RunOptions",
    "check",
    "clean",
    "container",
    "diff",
    "doctor",
    "explain",
    "export",
    "launcher",
    "promote",
    "run_command",
    "sbom",
    "size",
    "verify",
    "write_probe",
]
_MODULES = {
    "api.advice": ("check", "doctor", "explain"),
    "api.images": ("clean", "export", "verify", "write_probe"),
    "api.inspecting": ("diff", "size"),
    "api.launching": ("launcher",),
    "api.project": ("Project",),
    "api.releasing": ("promote", "sbom"),
    "api.running": ("container", "run_command"),
    "model.errors": ("ImagebuildError",),
    "model.progress": ("Reporter",),
    "run.options": ("NeedOverrides", "RunOptions"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
