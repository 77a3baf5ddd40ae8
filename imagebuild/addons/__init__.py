"""The add-ons of a cell: the built-in ones of `builtin.yaml`, and those that its matrix defines."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Final

from imagebuild.model.cell import Addon, Cell, Content


class _BuiltinAddons(Mapping[str, Addon]):
    """Reads the data on first use, since importing pydantic would slow `check` and `run`."""

    @cached_property
    def _by_name(self) -> Mapping[str, Addon]:
        from imagebuild.addons.schema import AddonDefinition
        from imagebuild.util.forms import Section, read_form

        class AddonFile(Section):
            define_addons: dict[str, AddonDefinition]

        file = read_form(Path(__file__).with_name("builtin.yaml"), AddonFile).content
        return {name: each.as_addon(name) for name, each in file.define_addons.items()}

    def __getitem__(self, name: str) -> Addon:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)


ADDONS: Final[Mapping[str, Addon]] = _BuiltinAddons()


def addons_of(cell: Cell) -> tuple[Addon, ...]:
    """Return the cell's add-ons, built-in and user-defined, without those of its base."""
    defined = {addon.name: addon for addon in cell.defined_addons}
    present = cell.own_base.claims.addons if cell.own_base else ()
    return tuple(defined.get(name) or ADDONS[name] for name in cell.addons if name not in present)


def content_of(cell: Cell) -> Content:
    """Return the content of the cell's add-ons, followed by the cell's own."""
    return sum((addon.content for addon in addons_of(cell)), Content()) + cell.content


def keeps_nvcc(cell: Cell) -> bool:
    """Return True if an add-on keeps nvcc in the final image."""
    return any(addon.keeps_nvcc for addon in addons_of(cell))


def needs_nvcc(cell: Cell) -> bool:
    """Return True if the final image or one of its builder stages needs nvcc."""
    compiles = cell.compiles_cuda or any(source.cuda for source in content_of(cell).sources)
    return compiles or keeps_nvcc(cell)
