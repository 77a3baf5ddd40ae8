"""The schema of what a matrix or an add-on puts in an image."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from imagebuild.addons.files_schema import File
from imagebuild.model.cell import Addon, Content, FileCopy, ShellStep, SourcePackage
from imagebuild.model.dependencies import Dependencies, DirectReference, PackageIndex
from imagebuild.model.downloads import Download
from imagebuild.model.variables import extension_of
from imagebuild.projects import values
from imagebuild.projects.packages import read_project_file
from imagebuild.projects.packages.conda import parse_spec
from imagebuild.projects.packages.listing import (
    Listing,
    index_name,
    joined,
    login_notes,
    parse_index_place,
    parse_package,
)
from imagebuild.util.forms import (
    Many,
    Section,
    normalize_key,
    one_of,
    optional,
    read_with,
    read_words,
    text_of,
)

_read_switch = one_of(("true", "false", "yes", "no", "on", "off"), "true or false")


def _in_folder(reader: Callable[[str, Path], object]) -> PlainValidator:
    """Return a validator like `read_with`, for a reader that also needs the matrix's folder."""

    def validate(value: object, info: ValidationInfo) -> object:
        assert isinstance(info.context, Path)
        return reader(text_of(value), info.context)

    return PlainValidator(validate, json_schema_input_type=str)


def local_path(kind: values.PathKind) -> PlainValidator:
    """Return a validator for a path in the matrix's folder."""
    return _in_folder(partial(values.parse_local_path, kind=kind))


def _without_secret(text: str) -> str:
    if login_notes("", text):
        raise ValueError("credentials belong in the site settings' `netrc`, not in the matrix")
    return text


def _parse_package(text: str, folder: Path) -> str | DirectReference:
    return parse_package(_without_secret(text), folder)


def _parse_index(text: str, folder: Path) -> str:
    return parse_index_place(_without_secret(text), folder)


def variable_value(value: object) -> str:
    """Return the value as typed, with any spaces that quotes protect."""
    return values.one_line(value if isinstance(value, str) else text_of(value or ""))


def as_variables(given: object) -> object:
    """Return variables as a mapping, given `NAME: value` or Compose's `- NAME=value`."""
    if isinstance(given, dict):
        pairs = list(given.items())
    else:
        items = given if isinstance(given, list) else [given]
        pairs = [_assignment(item) for item in items]
    variables = {name.strip(): value for name, value in pairs}
    if any(variables[name.strip()] != value for name, value in pairs):
        raise ValueError("a variable is set twice; keep one value")
    return variables


def _assignment(item: object) -> tuple[str, str]:
    name, equals, value = text_of(item).partition("=")
    if not equals:
        raise ValueError("expected `NAME: value` entries")
    return name, value


def _check_extensions(variables: dict[str, str]) -> dict[str, str]:
    """Refuse a value that was meant to extend a variable, and would not."""
    for name, value in variables.items():
        extension = extension_of(name, value)
        if extension and "$" in "".join(extension.before + extension.after):
            raise ValueError(f"in {name}, only one ${name} is expanded; write the rest out")
        if name == "PATH" and not extension and not {"/bin", "/usr/bin"} & {*value.split(":")}:
            raise ValueError("this PATH would hide the image's programs; end it with :$PATH")
    return variables


Command = Annotated[str, read_with(values.parse_command)]
User = Annotated[str, read_with(values.parse_user)]
SystemPackageNames = Annotated[tuple[str, ...], read_words(values.parse_system_package)]
PackageNames = Annotated[tuple[str, ...], read_words(values.parse_package_name)]
Requirements = Many[Annotated[str, read_with(values.normalize_requirement)]]
Scripts = dict[
    Annotated[str, read_with(values.parse_script_name)],
    Annotated[str, read_with(values.parse_script)],
]
Switch = Annotated[
    bool,
    read_with(lambda text: _read_switch(text) in ("true", "yes", "on")),
    WithJsonSchema({"type": "boolean"}),
]
Variables = Annotated[
    dict[
        Annotated[str, read_with(values.parse_variable)],
        Annotated[str, PlainValidator(variable_value)],
    ],
    BeforeValidator(as_variables),
    AfterValidator(_check_extensions),
    WithJsonSchema({"type": ["object", "array", "string"]}),
]


class Source(Section):
    """A package that is compiled in a builder stage: from an index, a Git commit or a folder."""

    name: Annotated[str, read_with(values.normalize_requirement)] = Field(
        description="The package's name. For an index, with a version if you like: name==1.2."
    )
    git: Annotated[str, _in_folder(values.parse_git_address)] | None = optional(
        "A repository's address, without credentials.", None
    )
    commit: Annotated[str, read_with(values.parse_commit)] | None = optional("All 40 digits.", None)
    path: Annotated[str, local_path("folder")] | None = optional(
        "A folder, relative to this file.", None
    )
    cuda: Switch = optional("Whether compiling it needs nvcc.", True)
    env: Variables = optional("Variables set while it compiles.", {})
    imports: Annotated[tuple[str, ...], read_words(values.parse_module)] = optional(
        "Modules that verification imports. Default: its compiled extensions."
    )

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        named = values.parse_requirement(self.name)
        if bool(self.git) != bool(self.commit):
            raise ValueError("`git` and `commit` go together")
        if self.git and self.path:
            raise ValueError("give `git` or `path`, not both")
        if named.specifier and (self.git or self.path):
            raise ValueError("the code in `git` or `path` sets the version; give only the name")
        if named.extras or named.marker:
            raise ValueError("a source package has no extras or markers; list those under pip")
        return self

    def as_package(self) -> SourcePackage:
        """Return the package that this entry describes."""
        named = values.parse_requirement(self.name)
        return SourcePackage(
            name=named.name,
            specifier=str(named.specifier),
            git=self.git,
            commit=self.commit,
            path=self.path,
            cuda=self.cuda,
            env=tuple(sorted(self.env.items())),
            imports=self.imports,
        )


SourceEntry = Annotated[
    Source,
    BeforeValidator(
        lambda given: {"name": given} if isinstance(given, str) else given,
        json_schema_input_type=Source | str,
    ),
]


class RequirementsFile(Section):
    """A file in which a project lists its packages."""

    path: Annotated[str, read_with(str)] = Field(
        description="A requirements file, pyproject.toml, uv.lock, pylock.toml, poetry.lock,"
        " pixi.toml, pixi.lock or conda environment, relative to this file."
    )
    extras: PackageNames = optional("The project's extras to install.")
    groups: PackageNames = optional("The project's dependency groups, or pixi's environment.")


def _read_file(given: object, info: ValidationInfo) -> Listing:
    assert isinstance(info.context, Path)
    entry = RequirementsFile.model_validate(given if isinstance(given, dict) else {"path": given})
    return read_project_file(entry.path, info.context, entry.extras, entry.groups)


class Index(Section):
    """A package index, and the only packages that come from it."""

    name: Annotated[str, read_with(index_name)] | None = optional("For the site settings.", None)
    url: Annotated[str, _in_folder(_parse_index)] = Field(
        description="Its address, or a folder of wheels relative to this file."
    )
    packages: PackageNames = Field(description="The packages to take from it.")
    format: Annotated[str, read_with(one_of(("simple", "flat"), "a format"))] = optional(
        "simple, or flat for one page of links.", "simple"
    )

    def as_index(self) -> PackageIndex:
        """Return the index that this entry describes."""
        is_flat = self.format == "flat" or self.url.endswith(".html") or "://" not in self.url
        name = self.name or index_name(self.url)
        return PackageIndex(name, self.url, self.packages, is_flat=is_flat)


class Packages(Section):
    """The packages to install."""

    apt: SystemPackageNames = optional("System packages, for the base's own package manager.")
    pip: Many[Annotated[str | DirectReference, _in_folder(_parse_package)]] = optional(
        "Python requirements: by name, by address or by path."
    )
    requirements: Many[
        Annotated[
            Listing, PlainValidator(_read_file, json_schema_input_type=RequirementsFile | str)
        ]
    ] = optional("Files that list packages, relative to this file.")
    source: Many[SourceEntry] = optional("Packages to compile.")
    conda: Many[Annotated[str, read_with(lambda text: str(parse_spec(text)))]] = optional(
        "Packages from conda-forge, such as ffmpeg=6."
    )
    index: Many[Index] = optional("Other package indexes.")
    constraint_dependencies: Requirements = optional("Bounds that hold if a package is needed.")
    override_dependencies: Requirements = optional("These replace what other packages require.")
    exclude_dependencies: PackageNames = optional("Packages to leave out, whatever needs them.")
    exclude_newer: Annotated[str, read_with(values.parse_time)] | None = optional(
        "Resolve as of this date.", None
    )
    extra_build_dependencies: dict[
        Annotated[str, read_with(values.parse_package_name)], Requirements
    ] = optional("For a package that is compiled, more requirements of its build.", {})

    def as_dependencies(self) -> Dependencies:
        """Return all that these keys and their files say, apart from requirements by name."""
        build_requires = []
        for name, lines in sorted(self.extra_build_dependencies.items()):
            for line in lines:
                build_requires.append((name, line))
        own = Dependencies(
            references=tuple(each for each in self.pip if isinstance(each, DirectReference)),
            indexes=tuple(each.as_index() for each in self.index),
            constraints=self.constraint_dependencies,
            overrides=self.override_dependencies,
            excluded=self.exclude_dependencies,
            build_requires=tuple(build_requires),
            exclude_newer=(self.exclude_newer,) if self.exclude_newer else (),
            conda=tuple(sorted(self.conda)),
        )
        return own + joined(self.requirements).dependencies

    @field_validator("source")
    @classmethod
    def _each_once(cls, sources: tuple[Source, ...]) -> tuple[Source, ...]:
        by_name: dict[str, SourcePackage] = {}
        for source in sources:
            package = source.as_package()
            if by_name.setdefault(package.name, package) != package:
                raise ValueError(f"{package.name} is listed twice, in different ways; keep one")
        return sources


class Step(Section):
    """A shell command, with who runs it and when."""

    run: Command = Field(description="The command.")
    user: User = optional("Who runs it. Default: root.", "")
    before: Annotated[str, read_with(one_of(("project",), "a place for a step"))] = optional(
        "project: it runs before the code is copied, so no edit runs it again.", ""
    )


def _read_step(given: object) -> str | ShellStep:
    if not isinstance(given, dict) or not set(map(normalize_key, given)) & {*Step.model_fields}:
        return values.parse_command(text_of(given))
    step = Step.model_validate(given)
    return ShellStep(step.run, step.user, before_project=bool(step.before))


StepEntry = Annotated[
    str | ShellStep, PlainValidator(_read_step, json_schema_input_type=Step | str | float)
]


class Verification(Section):
    """What verification tests, beside the framework and each package that is named."""

    imports: Annotated[tuple[str, ...], read_words(values.parse_module)] = optional(
        "More modules that must import."
    )
    excuse: PackageNames = optional("Packages that are installed, and not judged or tested.")
    skip: Annotated[tuple[str, ...], read_words(values.parse_check_pattern)] = optional(
        "Checks to turn off: their names, or globs."
    )


class UserContent(Section):
    """The keys that add content to an image, in a matrix and in an add-on alike."""

    packages: Packages = Packages()
    env: Variables = optional(
        "Variables. `$` stays literal, but for `PATH: /x:$PATH` and the like.", {}
    )
    files: Many[File] = optional("Files, folders, downloads and models to put in the image.")
    steps: Many[StepEntry] = optional("Shell commands. By default root runs them, after the rest.")
    secrets: Annotated[tuple[str, ...], read_words(values.parse_secret_name)] = optional(
        "Variables of yours that steps and package builds get, and no layer keeps."
    )
    templates: Many[Annotated[str, local_path("file")]] = optional(
        "Jinja files that override blocks of the Dockerfile."
    )
    tests: Many[Command] = optional("Shell commands that verification runs.")
    verify: Verification = Verification()

    def as_content(self) -> Content:
        """Return the content, with requirements and variables sorted."""
        packages = self.packages
        files = joined(packages.requirements)
        named = {each for each in packages.pip if isinstance(each, str)}
        entries = [file.as_entry() for file in self.files]
        return Content(
            apt=packages.apt,
            pip=tuple(sorted({*named, *files.requirements})),
            sources=tuple(source.as_package() for source in packages.source),
            env=tuple(sorted(self.env.items())),
            files=tuple(each for each in entries if isinstance(each, FileCopy)),
            downloads=tuple(each for each in entries if isinstance(each, Download)),
            steps=self.steps,
            templates=self.templates,
            tests=self.tests,
            imports=self.verify.imports,
            excused=self.verify.excuse,
            skipped_checks=self.verify.skip,
            secrets=self.secrets,
            dependencies=packages.as_dependencies(),
            from_files=tuple(sorted({*files.requirements} - named)),
            stated_references=tuple(r for r in packages.pip if isinstance(r, DirectReference)),
            notes=tuple(dict.fromkeys(files.notes)),
        )


class PackagesByManager(Section):
    """System packages whose names differ between package managers."""

    apt: SystemPackageNames = optional("For Debian and Ubuntu bases.")
    dnf: SystemPackageNames = optional("For Rocky Linux and similar bases.")


class AddonDefinition(UserContent):
    """An add-on: a named set of content, with a command that proves that it works."""

    check: Command = Field(description="A shell command that verification runs.")
    frameworks: Annotated[tuple[str, ...], read_words(str.lower)] = ()
    system_packages: PackagesByManager = PackagesByManager()
    nvcc: Switch = optional("Whether nvcc stays in the final image.", False)
    exact_cuda: Switch = optional(
        "Whether CUDA must be the minor that compiled the framework.", False
    )
    scripts: Scripts = optional("Programs for /usr/local/bin: each name, with its text.", {})
    entrypoint: Command = optional("Shell text that the entry point runs before the command.", "")

    def as_addon(self, name: str) -> Addon:
        """Return the add-on. Its variables keep the order in which they were written."""
        return Addon(
            name=name,
            check=self.check,
            content=replace(self.as_content(), env=tuple(self.env.items())),
            system_packages={manager: names for manager, names in self.system_packages if names},
            frameworks=self.frameworks,
            keeps_nvcc=self.nvcc,
            exact_cuda=self.exact_cuda,
            scripts=tuple(sorted(self.scripts.items())),
            entrypoint=self.entrypoint,
        )
