"""What a row means, whatever its dialect: a conversation, a plain text, or tokens."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str | None = None
    calls: list[dict[str, Any]] = field(default_factory=list)
    """In OpenAI's form, with the arguments as an object."""
    learned: bool = True
    """Of an assistant's message."""
    unlearned: tuple[range, ...] = ()
    """The characters of `content` that are no targets, though the rest are."""
    own_role: str | None = None
    """The row's word for the role, where some templates have a role of that name."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Other fields for the template, such as tool_call_id."""

    def as_dict(self) -> dict[str, Any]:
        """As chat templates and reward functions take it."""
        message = {"role": self.own_role or self.role, "content": self.content, **self.extra}
        if self.reasoning is not None:  # Templates know it by one of these names.
            message |= dict.fromkeys(("reasoning_content", "thinking"), self.reasoning)
        if self.calls:
            message["tool_calls"] = self.calls
        return message


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    prompt_length: int = 0
    """So many messages at its start are only there to be read."""
    variables: dict[str, Any] = field(default_factory=dict)
    """For the template, `tools` among them."""


@dataclass(frozen=True)
class Text:
    """It gets no chat template."""

    prompt: str | None
    completion: str = ""
    learned: bool = True


@dataclass(frozen=True)
class Tokens:
    """One sequence. The labels are as in transformers: unshifted, and IGNORE for no loss."""

    ids: list[int]
    labels: list[int]


Form = Conversation | Text | list[Tokens]


class Preference(NamedTuple):
    chosen: Form
    rejected: Form
