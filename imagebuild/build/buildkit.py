"""Has BuildKit or Podman build an image from its Dockerfile, in place of the assembler."""

import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from imagebuild.addons import content_of
from imagebuild.backends import Backend, uses_loopback
from imagebuild.build.failures import BuilderOutput, CommandError
from imagebuild.build.logs import BuildLog
from imagebuild.build.secrets import write_secret_files
from imagebuild.build.site_settings import (
    build_arguments,
    image_arguments,
    names_loopback,
    private_mirrors,
    write_hub_token,
    write_secrets,
)
from imagebuild.engine.abilities import has_bridge
from imagebuild.engine.buildx import BuildRequest, Buildx, find_buildx
from imagebuild.engine.client import Engine
from imagebuild.engine.ledger import temporary_repository
from imagebuild.engine.podman import Podman, PodmanBuilder
from imagebuild.fetch.conda import conda_tool
from imagebuild.model.errors import EngineError, FailedError, ImagebuildError, InputError
from imagebuild.model.recipe import Recipe
from imagebuild.model.steps import CompilePackage
from imagebuild.oci.archive import manifest_blob, write_layout
from imagebuild.oci.image import Image, ImageInfo
from imagebuild.render.context import write_file
from imagebuild.site.network import child_environment, hide_mirror_paths
from imagebuild.site.settings import Site
from imagebuild.util.files import scratch_folder
from imagebuild.util.locks import named_lock


@dataclass(frozen=True)
class DockerfileBuilder:
    """Builds Dockerfiles into an engine."""

    backend: Backend
    engine: Engine
    site: Site
    builder: str | None  # one of buildx's. None: the engine's own
    no_cache: bool

    def build(
        self, recipe: Recipe, base: Image, labels: Mapping[str, str], log: BuildLog
    ) -> ImageInfo:
        """Build a recipe's Dockerfile on a base, and return the image, which has no tag."""
        if not isinstance(self.engine, Podman):
            _refuse_undecodable([*recipe.context, *recipe.project, *recipe.empty_folders])
        program = self._find_program(log)
        log.step(f"building the Dockerfile on {self.builder or 'the engine'}")
        with ExitStack() as scope:
            scratch = scope.enter_context(scratch_folder())
            request = self._request(recipe, labels, scratch)
            if self.builder:
                request = self._with_base_as_context(request, base, scratch / "base")
            else:
                request = self._with_base_in_engine(request, base, scope, log)
            digests = self._run(program, request, recipe, log)
        for digest in digests:
            if image := self.engine.find_image(digest):
                return image
        raise EngineError(
            f"The builder {program.builder} did not hand its image to this engine.",
            "Use a builder with the remote, kubernetes or docker-container driver.",
        )

    def _run(
        self, program: Buildx | PodmanBuilder, request: BuildRequest, recipe: Recipe, log: BuildLog
    ) -> list[str]:
        """Run the builder. Raises CommandError if a package does not compile."""
        output = BuilderOutput()

        def on_line(line: str) -> None:
            output.add(line)
            log.line(line)

        try:
            return program.build(request, on_line, partial(hide_mirror_paths, site=self.site))
        except FailedError as error:
            for step in recipe.steps:
                if isinstance(step, CompilePackage) and output.has_failed_in(step):
                    title = f"compiling {step.package}"
                    raise CommandError(title, [step.package], output.failed, 1, step) from error
            raise

    def _request(self, recipe: Recipe, labels: Mapping[str, str], scratch: Path) -> BuildRequest:
        _write_context(recipe, scratch / "context")
        arguments = {**build_arguments(self.site), **recipe.git_tags}
        arguments |= image_arguments(recipe, self.site)
        # A user's template that declares a mirror gets it as an argument, since it reads no secret.
        for name, address in private_mirrors(self.site).items():
            if name in recipe.template_arguments:
                arguments[name] = address
        secret_files = write_secrets(self.site, scratch / "secrets")
        secret_files |= write_hub_token(recipe, self.site, scratch / "secrets")
        secret_files |= write_secret_files(content_of(recipe.cell).secrets, scratch / "secrets")
        return BuildRequest(
            context=scratch / "context",
            dockerfile=scratch / "context" / recipe.home / "Dockerfile",
            target="final",
            platform=recipe.cell.platform,
            arguments=arguments,
            labels=labels,
            secrets=secret_files,
            host_network=uses_loopback(self.site) or names_loopback(recipe, self.site),
            no_cache=self.no_cache,
            quick_gzip=self.engine.has_containerd_store,
        )

    def _with_base_as_context(
        self, request: BuildRequest, base: Image, folder: Path
    ) -> BuildRequest:
        """Hand the base over as a folder: the builder may not reach its registry, if it has one."""
        blobs = self.backend.store.in_gzip(base)
        write_layout(blobs, folder)
        return replace(
            request,
            arguments={**request.arguments, "BASE": "base"},
            named_contexts={"base": f"oci-layout://{folder}@{manifest_blob(blobs).digest}"},
        )

    def _with_base_in_engine(
        self, request: BuildRequest, base: Image, scope: ExitStack, log: BuildLog
    ) -> BuildRequest:
        tag = f"{temporary_repository()}:{secrets.token_hex(8)}"
        scope.callback(self._untag, tag)
        loaded = self.backend.images.write(base, [tag])
        if not request.host_network and not has_bridge(self.engine, loaded.id):
            log.line("The engine has no usable bridge network, so the build uses the host's.")
            request = replace(request, host_network=True)
        return replace(request, arguments={**request.arguments, "BASE": tag})

    def _untag(self, tag: str) -> None:
        with suppress(ImagebuildError):  # an engine that is gone must not hide the first error
            self.backend.images.remove(tag)

    def _find_program(self, log: BuildLog) -> Buildx | PodmanBuilder:
        if isinstance(self.engine, Podman):
            return PodmanBuilder(self.engine.program, child_environment(self.site))
        if self.engine.is_podman:
            raise EngineError("Building with Podman needs its command.", "Put `podman` on PATH.")
        with named_lock("buildx"):
            return site_buildx(self.site, self.builder, log.message)


def _refuse_undecodable(names: Iterable[str]) -> None:
    for name in names:
        shown = os.fsencode(name).decode(errors="backslashreplace")
        if shown != name:
            raise InputError(
                f"BuildKit cannot take a file whose name is not UTF-8: {shown}",
                "Rename it. Or build with no template, --builder or --no-splice, and it goes in.",
            )


def _write_context(recipe: Recipe, folder: Path) -> None:
    """Copy a build's files, so that the image matches its hash even if they change meanwhile."""
    files = {recipe.home + name: file for name, file in recipe.context.items()}
    files.pop(f"{recipe.home}Dockerfile.dockerignore", None)  # these are chosen already
    for name, file in {**files, **recipe.project}.items():
        write_file(folder / name, file)
    for name in recipe.empty_folders:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for parent, _, _ in os.walk(folder):  # or the user's umask would reach the image
        Path(parent).chmod(0o755)


def site_buildx(site: Site, builder: str | None, notify: Callable[[str], None]) -> Buildx:
    """Return buildx with the site's network settings, fetching it if this host has none."""
    return find_buildx(
        child_environment(site),
        builder,
        install=lambda: conda_tool("docker-buildx", site, notify) / "bin/docker-buildx",
    )
