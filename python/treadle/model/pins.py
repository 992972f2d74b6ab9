"""What a run fixes when it begins, so that a resumed run reads its inputs in the same way."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field


class Pins(BaseModel):
    hub_commits: dict[str, str] = {}
    """By hub id. That of a data set has datasets/ before it."""
    began: datetime = Field(default_factory=datetime.now)
    """The time that a chat template is told."""
    adapter_config: dict[str, Any] = {}
    """The changes to the model's config that the first adapter brought."""
    began_in_format_2: bool = False
    """Such a run keeps the rows and the config that it had: see docs/internals/checkpoints.md."""
