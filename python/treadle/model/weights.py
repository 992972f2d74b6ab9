"""A model to load, in plain values that another process can be sent."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle import engine


@dataclass(frozen=True)
class Weights:
    config: str
    folder: str | None
    """Absolute. Without one, the weights are drawn from `seed`."""
    device: str
    """Plain "cuda" leaves the choice of a GPU to the rank."""
    dtype: str
    seed: int
    tuning: dict[str, Any]
    """The arguments of `engine.Tuning`, with those of `engine.Lora` under "lora"."""
    is_teacher: bool = False

    def fitted(self, layout: dict[str, Any] | None) -> dict[str, Any] | None:
        """`parallel.layout` is of the student's layers, so a teacher's stages are balanced anew."""
        return layout | {"layout": None} if layout and self.is_teacher else layout

    def engine_tuning(self) -> "engine.Tuning":
        from treadle import engine

        values = dict(self.tuning)
        if values.get("lora"):
            values["lora"] = engine.Lora(**values["lora"])
        return engine.Tuning(**values)

    def process_groups(self, layout: dict[str, Any] | None) -> list[list[int]]:
        """Those needed under `engine.Parallel(**layout)`. Refuses a layout that does not fit."""
        from treadle import engine

        if (layout := self.fitted(layout)) is None:
            return []
        return engine.process_groups(self.config, self.engine_tuning(), engine.Parallel(**layout))

    def check(self) -> None:
        """Refuses files that lack a tensor or are cut short, without reading a weight."""
        from treadle import engine

        if self.folder:
            engine.check_files(self.folder, self.config, self.engine_tuning())

    def load(self, **placement: Any) -> "engine.Model":
        from treadle import engine

        options: dict[str, Any] = {"device": self.device} | placement
        options.update(seed=self.seed, dtype=self.dtype, tuning=self.engine_tuning())
        if self.folder:
            return engine.Model.load(self.folder, self.config, **options)
        return engine.Model.random(self.config, **options)
