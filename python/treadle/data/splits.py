"""A recipe's rows to train on, and those that it holds out."""

from treadle.base.errors import naming
from treadle.base.progress import note
from treadle.data.rows import Rows
from treadle.model.pins import Pins
from treadle.recipe.sections import DataSettings


def open_rows(
    data: DataSettings, path: str, split: str, pins: Pins, held_out: Rows | None = None
) -> Rows:
    columns, skip = data.model_dump()["columns"], data.skip_bad_rows
    return Rows(path, split, columns, skip_bad_rows=skip, held_out=held_out, pins=pins)


def open_splits(data: DataSettings, pins: Pins) -> tuple[Rows, Rows | None]:
    with naming("data.eval_path"):
        held_out = open_rows(data, data.eval_path, "test", pins) if data.eval_path else None
    with naming("data.path"):
        rows = open_rows(data, data.path, "train", pins, held_out)
    if rows.is_all_held_out:
        note("data.eval_path has every row of data.path, so it measures the training data")
    return rows, held_out
