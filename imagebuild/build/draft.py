"""An image while it is being assembled: its settings, and layers that are made on demand.

A draft can be hashed before its layers exist. So an image in which to compile a package is never
made if the package's result is kept.
"""

import json
import posixpath
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Final, Generic, Self, TypeVar

from imagebuild.model.claims import MADE_LABEL
from imagebuild.model.service import HealthCheck
from imagebuild.model.steps import Configure, ExtendPath, SetVariables
from imagebuild.model.variables import Extension, extended
from imagebuild.oci.image import Image, StoredLayer, variables_of
from imagebuild.oci.tars import MTIME

DEFAULT_PATH: Final = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
NO_TIME: Final = datetime.fromtimestamp(MTIME, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
_NANOSECONDS: Final = 10**9
_Value = TypeVar("_Value")


class Once(Generic[_Value]):
    """A function of no arguments that runs at most once, whichever threads call it."""

    def __init__(self, function: Callable[[], _Value]) -> None:
        self._function = function
        self._guard = threading.Lock()
        self._results: list[_Value] = []
        self._error: BaseException | None = None

    def __call__(self) -> _Value:
        with self._guard:
            if self._error:
                raise self._error
            if not self._results:
                try:
                    self._results.append(self._function())
                except BaseException as error:
                    self._error = error
                    raise
            return self._results[0]


@dataclass(frozen=True)
class PlannedLayer:
    """A layer that an image is to have."""

    title: str
    identity: Callable[[], object]  # equal where the layer's files will be. It may have to make it
    get: Callable[[], StoredLayer | None]  # None if it proves to have nothing to add
    # The key of a command's result. The image's history names it, for other machines to find.
    key: Callable[[], str] | None = None
    start: Callable[[], Future[Any]] | None = None  # begins to make it in the background


@dataclass(frozen=True)
class Draft:
    """A base, the layers that are planned on it, and the settings so far."""

    base: Image
    settings: Mapping[str, Any]  # the `config` part of its configuration
    layers: tuple[PlannedLayer, ...] = ()
    build_variables: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def on(cls, base: Image) -> Self:
        """Start a draft with a base's layers and settings."""
        settings = dict(json.loads(base.config).get("config") or {})
        settings.pop("Image", None)  # the id of whatever the base was built from
        draft = cls(base, settings)
        return draft._with_variables({"PATH": draft.variables.get("PATH", DEFAULT_PATH)})

    @property
    def variables(self) -> dict[str, str]:
        """The variables that the image keeps."""
        return variables_of(self.settings)

    @property
    def working_folder(self) -> str:
        """The folder in which commands start."""
        return str(self.settings.get("WorkingDir") or "/")

    def with_layers(self, *layers: PlannedLayer) -> Self:
        """Return the draft with further layers on top."""
        return replace(self, layers=self.layers + layers)

    def with_working_folder(self, folder: str) -> Self:
        """Return the draft with another working folder, which may be relative to this one."""
        return self._with(
            WorkingDir=posixpath.normpath(posixpath.join(self.working_folder, folder))
        )

    def configured(self, step: SetVariables | ExtendPath | Configure) -> Self:
        """Return the draft with a step's settings."""
        match step:
            case SetVariables(only_for_build=True):
                return replace(
                    self, build_variables={**self.build_variables, **dict(step.variables)}
                )
            case SetVariables():
                return self._with_variables(dict(step.variables))
            case ExtendPath():
                name = step.variable or "PATH"
                value = extended(self.variables.get(name, ""), Extension(step.before, step.after))
                return self._with_variables({name: value})
        return self._with(**_settings_of(step, self.settings))

    def _with_variables(self, variables: Mapping[str, str]) -> Self:
        merged = {**self.variables, **variables}
        return self._with(Env=[f"{name}={value}" for name, value in merged.items()])

    def _with(self, **settings: object) -> Self:
        return replace(self, settings={**self.settings, **settings})

    def identity(self) -> list[object]:
        """Return all that a command in this image could depend on."""
        return [
            [layer.diff_id for layer in self.base.layers],
            [layer.identity() for layer in self.layers],
            {**self.build_variables, **self.variables},
            self.settings.get("User") or "",
            self.working_folder,
        ]

    def stored_layers(self) -> list[StoredLayer]:
        """Make all the layers, and return them with the base's."""
        return list(self.image().layers)

    def image(
        self,
        labels: Mapping[str, str] | None = None,
        created: str = NO_TIME,
        on_growth: Callable[[Image], None] | None = None,
    ) -> Image:
        """Make all the layers, and return the image.

        `on_growth` is given the image so far, after each layer that is made in the background.
        """
        started = [planned.start() for planned in self.layers if planned.start]
        layers, history = list(self.base.layers), _history_of(self.base)
        for planned in self.layers:
            if planned.start:
                _await(planned.start(), started)
            layer = planned.get()
            if layer is None:
                continue
            layers.append(layer)
            history.append({"created": NO_TIME, "created_by": f"imagebuild: {planned.title}"})
            if planned.key:
                history[-1]["comment"] = planned.key()
            if planned.start and on_growth:
                on_growth(self._image_of(layers, history, {}, NO_TIME))
        return self._image_of(layers, history, labels or {}, created)

    def _image_of(
        self, layers: list[StoredLayer], history: list[Any], labels: Mapping[str, str], created: str
    ) -> Image:
        base = json.loads(self.base.config)
        inherited = self.settings.get("Labels") or {}
        config = {
            **{key: base[key] for key in ("architecture", "os", "variant") if key in base},
            "created": created,
            "config": {**self.settings, "Labels": {**inherited, MADE_LABEL: "stack", **labels}},
            "rootfs": {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]},
            "history": history,
        }
        text = json.dumps(config, separators=(",", ":"), sort_keys=True)
        return Image(text.encode(), tuple(layers))


def _await(wanted: Future[Any], started: Iterable[Future[Any]]) -> None:
    """Wait for one task, but raise at once if any of those that were started fails."""
    pending = set(started)
    while not wanted.done():
        done, pending = wait(pending, return_when=FIRST_COMPLETED)
        for task in done:
            task.result()


def _history_of(base: Image) -> list[Any]:
    """Return a base's history, with an entry for each of its layers, as engines demand."""
    history = list(json.loads(base.config).get("history") or ())
    described = sum(not entry.get("empty_layer") for entry in history)
    if described != len(base.layers):
        return [{"created": NO_TIME} for _ in base.layers]
    return history


def _settings_of(step: Configure, earlier: Mapping[str, Any]) -> dict[str, object]:
    settings: dict[str, object] = {}
    if step.user:
        settings["User"] = step.user
    if step.entrypoint:
        settings["Entrypoint"] = list(step.entrypoint)
        settings["Cmd"] = None
    if step.command:
        settings["Cmd"] = list(step.command)
    if step.ports:
        ports = dict(earlier.get("ExposedPorts") or {})
        for port in step.ports:
            ports[port if "/" in port else f"{port}/tcp"] = {}
        settings["ExposedPorts"] = ports
    if step.healthcheck:
        settings["Healthcheck"] = _health_check(step.healthcheck)
    if step.for_later_builds:
        settings["OnBuild"] = [f'ARG {name}="{value}"' for name, value in step.for_later_builds]
    return settings


def _health_check(check: HealthCheck) -> dict[str, object]:
    numbers = {
        "Interval": check.interval * _NANOSECONDS,
        "Timeout": check.timeout * _NANOSECONDS,
        "StartPeriod": check.start_period * _NANOSECONDS,
        "Retries": check.retries,
    }
    return {"Test": ["CMD", *check.test], **{key: n for key, n in numbers.items() if n}}
