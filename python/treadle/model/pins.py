"""What a run fixes when it begins, so that a resumed run reads its inputs in the same way."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field


class Pins(BaseModel):
    hub_commits: dict[str, str] = {}
    """By hub id. That of a data set has datasets/ before it."""
    began: datetime = Field(default_factory=datetime.now)
    """The time that a chat template is told."""
    adapter_config: dict[str, Any] = {}
    """The changes to the model's config that the first adapter brought."""
    adapter_quantize: Literal["nf4"] | None = None
    """How the base was quantised when that adapter was trained."""
    adapter_tokens: list[str] = []
    """Those that it added to the tokenizer."""
    began_in_format_2: bool = False
    """Such a run keeps the rows and the config that it had: see docs/internals/checkpoints.md."""
