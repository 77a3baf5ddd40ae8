"""What an image takes over from its base, if imagebuild made that."""

from dataclasses import replace

from imagebuild.model import layout
from imagebuild.model.claims import PREFIX, Claims
from imagebuild.model.own_base import SYSTEM_LABEL, OwnBase


def with_claims_of(base: OwnBase, own: Claims) -> Claims:
    """Return an image's claims together with its base's, so that verification checks both.

    The base's `tests` are not among them, since they may rely on its folder or its command.
    """
    theirs = base.claims

    def joined(*groups: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(set().union(*groups)))

    stated = {*own.packages} - {*own.listed}
    return replace(
        own,
        libraries=dict(sorted({**theirs.libraries, **own.libraries}.items())),
        addons=joined(theirs.addons, own.addons),
        addon_checks={**theirs.addon_checks, **own.addon_checks},
        compiled={**theirs.compiled, **own.compiled},
        packages=joined(theirs.packages, own.packages),
        listed=tuple(name for name in joined(theirs.listed, own.listed) if name not in stated),
        modules=joined(theirs.modules, own.modules),
        excused=joined(theirs.excused, own.excused),
        skipped_checks=joined(theirs.skipped_checks, own.skipped_checks),
        code_folder=own.code_folder or theirs.code_folder,
        code_packages=own.code_packages if own.code_folder else theirs.code_packages,
    )


def labels_over(base: OwnBase) -> dict[str, str]:
    """Return the labels that go below an image's own, so that it inherits none that is untrue."""
    empty = {"tests": "[]", "code.packages": "", "packages.listed": "", "packages.left-out": ""}
    labels = {PREFIX + key: value for key, value in empty.items() if PREFIX + key in base.labels}
    return {**labels, SYSTEM_LABEL: base.system}


def kept_entrypoint(base: OwnBase | None) -> str:
    """Return where the base's entry point is kept, if its add-ons may have put something in it."""
    if base is None or not base.claims.addons:
        return ""
    return f"{layout.ENTRYPOINT}-{base.digest.removeprefix('sha256:')[:12]}"
