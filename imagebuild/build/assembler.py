"""Turns a recipe's steps into an image. Each gives a layer, found by its inputs or else made."""

import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, takewhile
from pathlib import Path
from typing import Final, assert_never
from urllib.parse import quote

from imagebuild.build import downloads, files
from imagebuild.build.bytecode import plan_bytecode
from imagebuild.build.commands import CommandRunner, Job
from imagebuild.build.draft import Draft, Once, PlannedLayer
from imagebuild.build.failures import CommandError
from imagebuild.build.kept import KeptResults
from imagebuild.build.order import stack_order
from imagebuild.build.stack import LayerMaker, layer_key
from imagebuild.fetch.downloads import fetch_file
from imagebuild.fetch.git import check_out
from imagebuild.model.locked import LockedFile
from imagebuild.model.recipe import Recipe
from imagebuild.model.steps import (
    OUTPUT_FOLDER,
    SCRIPT_FOLDER,
    SOURCE_FOLDER,
    AddDownload,
    AddFiles,
    CheckOut,
    CompilePackage,
    Configure,
    CopyFiles,
    CopyFromImage,
    CopyProject,
    ExtendPath,
    GiveGitTags,
    InstallLayer,
    InstallStack,
    InstallSystemPackages,
    Layer,
    LayerKind,
    LinkBuiltFiles,
    RunCommand,
    SetVariables,
    SetWorkingFolder,
    Step,
)
from imagebuild.oci.changes import entries_in
from imagebuild.oci.image import Image, StoredLayer
from imagebuild.oci.outline import Outline, keep_entries, layer_outline, outline_of
from imagebuild.oci.store import Store, key_of, write_temporary
from imagebuild.oci.streams import file_chunks
from imagebuild.oci.tars import PLAIN_MODE, Entry, tree_tar
from imagebuild.probe.nvidia import library_of
from imagebuild.render.calls import compile_command
from imagebuild.render.context import digest
from imagebuild.site.settings import Site
from imagebuild.util.tasks import TaskGroup

ADDING_PACKAGES: Final = "adding the packages and files"  # the step between a build's commands
_ARCHIVE_FOLDER: Final = "wheels"
_LONGEST_TITLE: Final = 60


@dataclass(frozen=True)
class Assembler:
    """Plans the layers of one recipe's image on a base."""

    recipe: Recipe
    base: Image
    store: Store
    site: Site
    maker: LayerMaker
    runner: CommandRunner
    kept: KeptResults
    background: TaskGroup | None  # for the commands that can run while wheels arrive

    def plan(self, steps: Sequence[Step]) -> Draft:
        """Return the draft of the image that these steps make. No layer is made yet.

        System packages need nothing of the stack, so wherever their steps stand, they are
        installed on the base alone. Then no change of a wheel installs them again. Only
        those that follow one of the user's commands stay in their place, or that would run again.
        """
        position = next(n for n, step in enumerate(steps) if isinstance(step, InstallStack))
        later = list(takewhile(lambda step: not _is_users_command(step), steps[position:]))
        draft = Draft.on(self.base)
        for step in steps[:position]:
            draft = self._apply(step, draft)
        for step in later:
            if isinstance(step, InstallSystemPackages):
                draft = self._apply(step, draft)
        for step in later:
            if not isinstance(step, InstallSystemPackages):
                draft = self._apply(step, draft)
        for step in steps[position + len(later) :]:
            draft = self._apply(step, draft)
        return draft

    def _apply(self, step: Step, draft: Draft) -> Draft:  # noqa: C901 (a case for each step)
        match step:
            case SetVariables() | ExtendPath() | Configure():
                return draft.configured(step)
            case SetWorkingFolder():
                moved = draft.with_working_folder(step.folder)
                folder = files.folder_entry(moved.working_folder)
                return moved.with_layers(
                    self._files(draft, step.folder, folder, lambda _: [folder])
                )
            case InstallStack():
                return self._with_stack(step, draft)
            case InstallLayer():
                return draft.with_layers(self._downloaded(step.layer))
            case InstallSystemPackages():
                return draft.with_layers(self._system_packages(step, draft))
            case AddFiles() | CopyFiles() | CopyProject():
                return draft.with_layers(self._copy(step, draft))
            case AddDownload():
                return draft.with_layers(self._download(step, draft))
            case CopyFromImage():
                return draft.with_layers(self._from_image(step, draft))
            case CheckOut():
                return draft.with_layers(self._check_out(step))
            case RunCommand():
                as_user = draft.configured(Configure(user=step.user))
                return draft.with_layers(self._command(_job_of(step), as_user))
            case GiveGitTags():
                variables = ((step.variable, " ".join(step.tags)),)
                return draft.configured(SetVariables(variables, only_for_build=True))
            case CompilePackage():
                return draft.with_layers(self._compiled(step, draft))
            case LinkBuiltFiles():
                return draft.with_layers(self._links(step, draft))
            case _:
                assert_never(step)

    def _with_stack(self, step: InstallStack, system: Draft) -> Draft:
        """Lay the stack around the system's layers: the large ones below, and the rest above."""
        order = stack_order(step.layers)
        below = [self._downloaded(layer) for layer in order.below]
        above = [self._downloaded(layer) for layer in order.above]
        stack = replace(system, layers=(*below, *system.layers, *above))
        python = [layer for layer in order.layers if layer.kind is LayerKind.PYTHON]
        if not (self.runner.sandbox.mixes_layers and self.background):
            return stack.with_layers(
                *plan_bytecode(stack, python, order.bytecode, self.runner, self.kept)
            )
        # Each part needs only Python and its own wheels, so it is compiled while others arrive.
        large = [group for group in order.bytecode if set(group) <= set(order.below) - set(python)]
        small = [group for group in order.bytecode if group not in large]
        planned = {}
        for groups in filter(None, (small, large)):
            layers = dict.fromkeys([*python, *chain.from_iterable(groups)])
            image = replace(system, layers=tuple(map(self._downloaded, layers)))
            made = plan_bytecode(
                image.with_working_folder("/"), python, groups, self.runner, self.kept
            )
            start = Once(partial(self.background.start, made[0].get))
            for group, layer in zip(groups, made, strict=True):
                planned[group] = replace(layer, start=start)
        return stack.with_layers(*(planned[group] for group in order.bytecode))

    def _downloaded(self, layer: Layer) -> PlannedLayer:
        python = self.recipe.cell.python
        start = Once(partial(self.maker.start, layer, python))
        identity = partial(layer_key, layer, python)
        return PlannedLayer(layer.name, identity, lambda: start().result(), start=start)

    def _files(
        self, draft: Draft, title: str, inputs: object, entries: Callable[[Outline], list[Entry]]
    ) -> PlannedLayer:
        """Plan a layer of plain data. Its `entries` must follow from `inputs` and the outline."""
        identity = Once(lambda: digest(inputs))

        def make() -> StoredLayer | None:
            below = outline_of(draft.stored_layers(), self.store)
            placed = below.place(entries(below))
            if not placed:
                return None
            key = key_of("files", identity(), _places(placed))
            return self.store.find_layer(key) or keep_entries(placed, self.store, key)

        return PlannedLayer(title, identity, Once(make))

    def _copy(self, step: AddFiles | CopyFiles | CopyProject, draft: Draft) -> PlannedLayer:
        context, project = self.recipe.context, self.recipe.project
        if isinstance(step, AddFiles):
            inputs = [step, [context[file.source] for file in step.added]]
            title = " ".join(file.destination for file in step.added)
            return self._files(draft, title, inputs, lambda _: files.added_entries(step, context))
        if isinstance(step, CopyProject):
            entries = partial(files.project_entries, step, self.recipe)
            inputs = [step, project, *self.recipe.empty_folders]
            return self._files(draft, "the project", inputs, lambda _: entries())
        copied = files.copied_files(step, context)
        title = _shortened(" ".join(destination for _, destination in step.copies))
        return self._files(
            draft, title, [step, copied], partial(files.copied_entries, step, copied)
        )

    def _download(self, step: AddDownload, draft: Draft) -> PlannedLayer:
        """Plan a download's layer. It is kept, so only its first build needs its source."""
        title = _shortened(step.name or step.download.origin.name)
        fetched = Once(partial(self.maker.fetch, step.download))

        def place() -> list[Entry]:
            below = outline_of(draft.stored_layers(), self.store)
            return below.place(downloads.download_entries(step, below, fetched))

        def make() -> StoredLayer:
            self.runner.log.step(f"fetching {title}")
            return keep_entries(placed(), self.store)

        placed = Once(place)
        key = Once(lambda: key_of("download", digest(step), _places(placed())))
        get = Once(lambda: self.kept.result(key(), make, may_vary=False))
        return PlannedLayer(title, partial(digest, step), get, key)

    def _from_image(self, step: CopyFromImage, draft: Draft) -> PlannedLayer:
        platform = self.recipe.cell.platform
        title = _shortened(f"{step.source} of {step.image.partition('@')[0]}")
        below = Once(lambda: outline_of(draft.stored_layers(), self.store))
        into_folder = Once(lambda: downloads.is_folder(step.destination, below()))

        def make() -> StoredLayer:
            self.runner.log.step(f"fetching {title}")
            image = downloads.pull_source(step, platform, self.store, self.site)
            with downloads.image_entries(step, image, self.store, into_folder=into_folder()) as own:
                return keep_entries(below().place(own), self.store)

        def inputs() -> str:
            above = below().place([files.folder_entry(f"{step.destination}/-")])
            return key_of("from-image", digest(step), platform, into_folder(), _places(above))

        key = Once(inputs)
        get = Once(lambda: self._placed(self.kept.result(key(), make, may_vary=False), draft))
        return PlannedLayer(title, partial(digest, step), get, key)

    def _check_out(self, step: CheckOut) -> PlannedLayer:
        key = key_of("checkout", step.repository, step.commit)

        def make() -> StoredLayer:
            if layer := self.store.find_layer(key):
                return layer
            self.runner.log.step(f"fetching {step.package}")
            with self.store.scratch() as scratch:
                check_out(step.repository, step.commit, scratch / SOURCE_FOLDER[1:], self.site)
                return self.store.keep_tar(tree_tar(scratch), key)

        return PlannedLayer(f"the source of {step.package}", lambda: key, Once(make))

    def _system_packages(self, step: InstallSystemPackages, draft: Draft) -> PlannedLayer:
        job = Job(
            "installing system packages",
            (f"{SCRIPT_FOLDER}/{step.installer}", *step.names),
            scripts=(step.installer,),
            network=True,
            secrets=True,
            named_as=step.names,
        )
        planned = replace(self._command(job, draft), title=" ".join(step.names))
        if self.background is None:
            return planned

        def install() -> None:
            planned.get()
            self.runner.log.step(ADDING_PACKAGES)  # which may go on for minutes more

        return replace(planned, start=Once(partial(self.background.start, install)))

    def _command(self, job: Job, draft: Draft) -> PlannedLayer:
        key = Once(partial(job.key, draft))

        def run() -> StoredLayer:
            with self.runner.changes(draft, job) as entries:
                below = outline_of(draft.stored_layers(), self.store)
                return keep_entries(below.complete(entries), self.store)

        get = Once(lambda: self.kept.result(key(), run, may_vary=job.network))
        if job.network:  # what follows depends on the files that it gave this time
            return PlannedLayer(job.title, lambda: get().diff_id, get, key)
        return PlannedLayer(job.title, key, get, key)

    def _compiled(self, step: CompilePackage, draft: Draft) -> PlannedLayer:
        result = Once(partial(self._compile, step))
        get = Once(lambda: self._placed(result()[1], draft))
        return PlannedLayer(step.package, lambda: get().diff_id, get, lambda: result()[0])

    def _compile(self, step: CompilePackage) -> tuple[str, StoredLayer]:
        """Return the key and the result of compiling a package.

        It sees only the wheels that it declares, so that no other one makes it compile again. If
        it then misses something, it is given the whole image.
        """
        job = _compile_job(step)
        if step.is_in_project and (project := self.recipe.cell.project):
            job = replace(job, named_as=(project.path,))
        whole = self._image_to_compile_in(step, step.prepared)
        if step.sees is not None:
            narrow = self._image_to_compile_in(step, _with_only(step.sees, step.prepared))
            needs_whole = key_of("needs-whole", narrow_key := job.key(narrow))
            if layer := self.kept.find(narrow_key, may_vary=True):
                return narrow_key, layer
            is_settled = self.store.find_file(needs_whole) or self.kept.find(
                job.key(whole), may_vary=True
            )
            if not is_settled:
                try:
                    return self._compile_in(narrow, job, may_lack_packages=True)
                except CommandError as error:
                    if error.title != job.title or not error.output.may_lack_package:
                        raise
                self.store.put_record(needs_whole, needs_whole.encode())
                self.runner.log.line("It needs more than it declares, so it gets the whole image.")
        return self._compile_in(whole, job, may_lack_packages=False)

    def _compile_in(
        self, draft: Draft, job: Job, *, may_lack_packages: bool
    ) -> tuple[str, StoredLayer]:
        def run() -> StoredLayer:
            with self.runner.changes(draft, job, may_lack_packages=may_lack_packages) as entries:
                return keep_entries(Outline().complete(entries), self.store)

        key = job.key(draft)
        return key, self.kept.result(key, run, may_vary=True)

    def _image_to_compile_in(self, step: CompilePackage, prepared: Sequence[Step]) -> Draft:
        draft = self.plan([*prepared, *step.setup])
        if (archive := step.archive) is None:
            return draft

        def entries(_: Outline) -> list[Entry]:
            path = fetch_file(archive, self.site)
            size, content = path.stat().st_size, partial(file_chunks, path)
            name = f"{_ARCHIVE_FOLDER}/{path.name}"
            return [Entry(name, tarfile.REGTYPE, PLAIN_MODE, size=size, content=content)]

        return draft.with_layers(self._files(draft, archive.filename, archive.sha256, entries))

    def _placed(self, layer: StoredLayer, draft: Draft) -> StoredLayer:
        """Return a layer that was made elsewhere, written anew if it would spoil a folder here."""
        below = outline_of(draft.stored_layers(), self.store)
        for path, folder in layer_outline(layer, self.store).folders.items():
            if path in below.links or below.folders.get(path, folder) != folder:
                with self._entries_of(layer) as entries:
                    return keep_entries(below.place(entries), self.store)
        return layer

    def _links(self, step: LinkBuiltFiles, draft: Draft) -> PlannedLayer:
        compiled = next(layer for layer in reversed(draft.layers) if layer.title == step.package)
        project = self.recipe.cell.project
        assert project is not None
        copy = CopyProject(project.path, project.destination)

        def entries(_: Outline) -> list[Entry]:
            layer = compiled.get()
            assert layer is not None
            with self._entries_of(layer) as built:
                paths = [entry.path for entry in built if entry.kind == tarfile.REGTYPE]
            return files.link_entries(step, paths, files.project_entries(copy, self.recipe))

        return self._files(draft, f"links to what {step.package} built", step, entries)

    @contextmanager
    def _entries_of(self, layer: StoredLayer) -> Iterator[list[Entry]]:
        with self.store.scratch() as scratch:
            tar = write_temporary(scratch, self.store.tar_chunks(layer))
            with tarfile.open(tar.path) as archive:
                yield entries_in(archive)


def _places(entries: Sequence[Entry]) -> list[object]:
    return [(each.path, each.mode, each.uid, each.gid, each.target) for each in entries]


def _is_users_command(step: Step) -> bool:
    return isinstance(step, RunCommand) and step.is_users


def _job_of(step: RunCommand) -> Job:
    if not step.is_users:
        return Job(step.title, step.arguments, step.scripts)
    return Job(
        f"the step `{_shortened(step.title)}`",
        step.arguments,
        step.scripts,
        network=True,
        secrets=True,
        named_as=(step.title.strip(),),
        users_secrets=step.secrets,
    )


def _compile_job(step: CompilePackage) -> Job:
    for_archive = []
    if step.archive:
        for_archive = ["--no-index", _archive_address(step.archive, step.subdirectory)]
    command = compile_command(step, for_archive)
    return Job(
        command.title,
        command.arguments,
        command.scripts,
        network=True,
        secrets=step.archive is not None,
        folder=OUTPUT_FOLDER,
        named_as=(step.package,),
        users_secrets=command.secrets,
        compiles=step,
    )


def _archive_address(archive: LockedFile, subdirectory: str) -> str:
    address = f"file:///{_ARCHIVE_FOLDER}/{quote(Path(archive.filename).name)}"
    if subdirectory:
        return f"{address}#subdirectory={quote(subdirectory)}"
    return address


def _with_only(names: Sequence[str], steps: Sequence[Step]) -> list[Step]:
    """Return the steps with only these wheels, beside Python and all of NVIDIA's."""
    narrowed: list[Step] = []
    for step in steps:
        if isinstance(step, InstallStack):
            layers = (_layer_with_only(names, layer) for layer in step.layers)
            narrowed.append(InstallStack(tuple(layer for layer in layers if layer.files)))
        elif isinstance(step, InstallSystemPackages) and step.for_wheels:
            if set(step.for_wheels) & set(names):
                narrowed.append(step)
        else:
            narrowed.append(step)
    return narrowed


def _layer_with_only(names: Sequence[str], layer: Layer) -> Layer:
    if layer.kind is not LayerKind.PACKAGES:
        return layer
    wheels = []
    for wheel in layer.files:
        if wheel.name in names or wheel.name.startswith("nvidia-") or library_of(wheel.name):
            wheels.append(wheel)
    return replace(layer, files=tuple(wheels))


def _shortened(text: str) -> str:
    words = " ".join(text.split())
    if len(words) <= _LONGEST_TITLE:
        return words
    return words[: _LONGEST_TITLE - 3] + "..."
