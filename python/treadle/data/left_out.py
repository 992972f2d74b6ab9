"""What a row holds that seems meant for the model, and does not reach it."""

from collections.abc import Iterator
from contextlib import suppress

from treadle.data.columns import Columns, fold
from treadle.data.encode import chat_of, render_chat
from treadle.data.messages import read_messages
from treadle.errors import InputError
from treadle.model.source import Source
from treadle.model.template import Chat

_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython", "observation"}


def left_out(row: Columns, source: Source, *, learns: bool) -> Iterator[str]:
    """Remarks on a row that has been encoded. Unless it `learns`, rewards may read its columns."""
    if "input_ids" in row:
        return
    if learns:
        pair = ("prompt", "completion")
        form = ("messages",) if "messages" in row else pair if {*pair} <= {*row} else ("text",)
        for name in ("text", *pair, "labels"):
            if name in row and name not in form:
                yield f"have a column {name} that is not read beside {' and '.join(form)}"
    chats = [name for name in ("prompt", "completion") if isinstance(row.get(name), list)]
    chats = ["messages"] if "messages" in row else chats
    messages = [message for name in chats for message in read_messages(row, name)]
    roles = {message["role"] for message in messages}
    if "system" not in roles and any(fold(name) == "system" and row[name] for name in row):
        yield "have a column system that is not read (a chat takes it through data.columns)"
    if roles - _ROLES:
        yield "have a message whose role is not system, user, assistant or tool"
    if messages and (lost := _unrendered(row, chat_of(row, messages), source)):
        yield f"have {lost} that the chat template leaves out"


def _unrendered(row: Columns, chat: Chat, source: Source) -> str | None:
    """What a row has about tools that makes no difference to the template's text."""
    others = {}
    if any("tool_calls" in message for message in chat.messages):
        bare = [{k: v for k, v in m.items() if k != "tool_calls"} for m in chat.messages]
        others["tool calls"] = chat.having(bare)
    if row.get("tools"):
        others["tools"] = Chat(chat.messages, chat.variables | {"tools": None})
    for what, other in others.items():
        with suppress(InputError):  # A template that fails without them reads them.
            if render_chat(other, source)[1] == render_chat(chat, source)[1]:
                return what
    return None
