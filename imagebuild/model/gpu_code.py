"""The GPU architectures that a library was compiled for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuCode:
    """The targets of machine code and of PTX, in rising order and with no prefix: `80`, `90a`."""

    sass: tuple[str, ...] = ()
    ptx: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "GpuCode":
        """Parse text such as `sm_80 sm_90 compute_90`, which is what `str` returns."""
        words = text.split()
        return cls(
            sass=tuple(word.removeprefix("sm_") for word in words if word.startswith("sm_")),
            ptx=tuple(w.removeprefix("compute_") for w in words if w.startswith("compute_")),
        )

    def __str__(self) -> str:
        return " ".join([*(f"sm_{t}" for t in self.sass), *(f"compute_{t}" for t in self.ptx)])

    def __bool__(self) -> bool:
        return bool(self.sass or self.ptx)
