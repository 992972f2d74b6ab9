"""The tokens with which a chat template opens and ends turns, found by rendering short chats."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from treadle.base.errors import InputError
from treadle.model.template import Chat, ChatTemplate, Message
from treadle.model.tokenizer import Tokenizer

_SYSTEM: Message = {"role": "system", "content": "s"}
_QUESTION: Message = {"role": "user", "content": "q"}
_ANSWER: Message = {"role": "assistant", "content": "a"}
_THOUGHT = "ZqthoughtqZ"
_ID = "a" * 9  # The length that Mistral's templates insist on.
_CALL: Message = _ANSWER | {
    "content": "",
    "tool_calls": [{"id": _ID, "type": "function", "function": {"name": "f", "arguments": {}}}],
}
_RESULT: Message = {"role": "tool", "content": "r", "name": "f", "tool_call_id": _ID}


@dataclass
class TurnMarks:
    enders: list[int] = field(default_factory=list)
    """The tokens that close an answer or a tool call."""
    inner_closer: int | None = None
    """The token that closes earlier answers, where the last one has another."""
    after_answer: int | None = None
    """Under a template that closes no turn, the stop token that opens the user's next one."""
    after_call: int | None = None
    """The same for a tool's turn."""
    framing: set[int] = field(default_factory=set)
    """The special tokens that stand around messages, such as those of the roles."""


def find_turn_marks(
    template: ChatTemplate, tokenizer: Tokenizer, stops: Collection[int]
) -> TurnMarks:
    """`stops` are the declared stop tokens. What the template refuses to render shows nothing."""

    def ids(text: str) -> list[int]:
        return tokenizer.split(text)[0]

    def rendered(*messages: Message, prompt: bool = False) -> list[int]:
        return ids(template.render(Chat(list(messages)), prompt=prompt))

    def ender(closer: list[int]) -> list[int]:
        added = [token for token in closer if tokenizer.added.get(token, "").strip()]
        return [token for token in closer if token in stops][:1] or added[-1:]

    def opener(following: list[int]) -> int | None:
        return following[0] if following and following[0] in stops else None

    marks = TurnMarks()
    try:
        last, inner = (
            ids(template.after_answer([_QUESTION], later)) for later in ([], [_QUESTION])
        )
    except InputError:
        return marks
    closer = list(os.path.commonprefix([last, inner]))  # noqa: RUF071
    marks.enders = ender(closer) or ender(last)
    if last and inner and not closer and inner[0] in tokenizer.added:
        marks.inner_closer = inner[0]
    if not last:
        marks.after_answer = opener(inner)
    with suppress(InputError):
        call = rendered(_QUESTION, _CALL)
        if marks.enders and marks.enders[0] not in call[-len(last) - 1 :]:
            marks.enders += ender(call[-len(last) :])
        if not last:
            marks.after_call = opener(rendered(_QUESTION, _CALL, _RESULT)[len(call) :])
    for chat in (
        [_QUESTION, _ANSWER, _QUESTION],
        [_SYSTEM, _QUESTION],
        [_QUESTION, _ANSWER, _RESULT],
    ):
        with suppress(InputError):
            marks.framing.update(rendered(*chat, prompt=True))
    marks.framing &= tokenizer.special_ids
    with suppress(InputError):
        # Some templates set the reasoning apart with the tokens that they also frame turns with.
        thought = _ANSWER | dict.fromkeys(("reasoning_content", "thinking"), _THOUGHT)
        within = template.render(Chat([_QUESTION, thought | {"content": _THOUGHT}])).split(_THOUGHT)
        if len(within) == 3 and marks.framing.intersection(ids(within[1])):
            opened = set(ids(within[0])) - set(rendered(_QUESTION))
            marks.framing -= {*ids(within[1]), *opened}
    marks.framing -= {token for token in marks.framing if _is_paired(token, tokenizer)}
    return marks


def _is_paired(token: int, tokenizer: Tokenizer) -> bool:
    """Whether it is one of two such as <think> and </think>, which an answer may hold."""
    text = tokenizer.added[token]
    other = text[0] + (text[2:] if text[1:2] == "/" else f"/{text[1:]}")
    return other in tokenizer.added.values()
