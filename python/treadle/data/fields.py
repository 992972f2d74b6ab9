"""Those of a row's columns that say what it means, as text or as messages."""

import re
from collections.abc import Iterable
from typing import Any

from treadle.base.errors import InputError, brief
from treadle.data.cells import embedded
from treadle.data.columns import Columns, Naming
from treadle.data.forms import Message
from treadle.data.messages import read_messages
from treadle.recipe.columns import CHATS

Content = str | list[Message]
_PREFERENCES = ("chosen", "rejected")
_MESSAGE_AS_TEXT = r"""\s*\{\s*["'](role|content|from)["']\s*:"""
_CHAT_AS_TEXT = re.compile(rf"\s*\[{_MESSAGE_AS_TEXT}")


class Fields(dict[str, Any]):
    """By treadle's names. If they are `lenient`, what cannot be honoured is passed over."""

    def __init__(self, values: Columns, names: list[str], naming: Naming, *, lenient: bool) -> None:
        """`names` are those of all the row's columns."""
        super().__init__((k, v) for k, v in values.items() if v != [] or k == "input_ids")
        self.names, self.naming, self.lenient = names, naming, lenient

    def with_values(self, values: Columns) -> "Fields":
        return Fields(values, self.names, self.naming, lenient=self.lenient)

    def present(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self]

    def text(self, name: str) -> str:
        """A number will do in a cell that people fill in."""
        value = self[name]
        if isinstance(value, str) or (
            type(value) in (int, float) and name not in ("text", "prompt")
        ):
            return str(value)
        raise InputError(f"{name} should be a string, not {brief(value)}")

    def holds_chat(self, name: str) -> bool:
        value = self.get(name)
        if name in CHATS or name not in ("prompt", "completion", "response", *_PREFERENCES):
            return name in CHATS and value is not None
        if not isinstance(value, str):
            return isinstance(value, list | dict)
        if name in _PREFERENCES and re.match(_MESSAGE_AS_TEXT, value):
            return True
        # After a prompt that is a string, such a text is an answer in JSON.
        may_be_chat = name in ("prompt", *_PREFERENCES) or self.holds_chat("prompt")
        return may_be_chat and bool(_CHAT_AS_TEXT.match(value))

    def part(self, name: str) -> Content:
        if not self.holds_chat(name):
            return self.text(name)
        value = self[name]
        if isinstance(value, str) and name not in CHATS:
            value = embedded(value, name)
            if isinstance(value, str):
                raise InputError(f"{name} starts as a list of messages, but is not valid JSON")
        is_one = isinstance(value, dict) and name not in CHATS
        return read_messages([value] if is_one else value, name)

    def doubt(self, problem: str) -> None:
        if not self.lenient:
            raise InputError(problem)

    def require_within(
        self, names: Iterable[str], holder: str, held: Content, way: str = ""
    ) -> None:
        """Refuses any of these columns that says something which the column `holder` does not."""
        for name in names:
            if (value := self.get(name)) in (None, "", "[]") or name == holder:
                continue
            said = self.part(name) if self.holds_chat(name) else str(value)
            # A preferred answer may be a part of the other, as "correct" is of "incorrect".
            is_rival = (
                name == "chosen" and holder != "text" and _last_text(said) != _last_text(held)
            )
            if is_rival or not is_within(said, held):
                self.doubt(
                    f"{self.naming.cell([name]) or name} would be lost beside {holder}; "
                    f"{way or 'join them with a pattern in data.columns'}, "
                    f"or set data.columns.{name}=null to leave it unread"
                )

    def lack(
        self,
        wanted: Iterable[str],
        forms: str,
        example: str = "{user: question, assistant: answer}",
    ) -> InputError:
        """`forms` are those that a row could have."""
        needs = f"a row needs {forms}; this one has {', '.join(self.names[:20]) or 'no values'}"
        if cell := self.naming.cell(list(wanted)):
            return InputError(f"the cell {cell} is empty, and {needs}")
        return InputError(f"{needs}. Other columns can be named, as in data.columns={example}")


def all_text(*parts: Content) -> str:
    return "\n".join(
        part
        if isinstance(part, str)
        else all_text(*(f"{m.reasoning or ''}\n{m.content}" for m in part))
        for part in parts
    )


def _last_text(part: Content) -> str:
    return (part if isinstance(part, str) else part[-1].content).strip()


def is_within(part: Content, whole: Content) -> bool:
    pieces, text = [part] if isinstance(part, str) else [m.content for m in part], all_text(whole)
    return all(piece.strip() in text for piece in pieces)
