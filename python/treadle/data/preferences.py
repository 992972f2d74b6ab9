"""A preference row as two rows for SFT, which have one prompt."""

import os
import re
from dataclasses import replace

from treadle.base.errors import InputError, naming
from treadle.data.columns import IGNORE, fold
from treadle.data.dialects import read_example
from treadle.data.encode import encode_example
from treadle.data.fields import Fields
from treadle.data.forms import Conversation, Message, Preference, Text, Tokens
from treadle.model.source import Source
from treadle.recipe.columns import ANSWERS, CHATS, REJECTED, STARTS

SIDES = ("chosen", "rejected")
_EXAMPLE = "{user: question, chosen: better, rejected: worse}"
_NO_PROMPT = re.compile(r"(.*_)?(id|idx|index|source|split|subset|score|rating|model|lang)s?")


def read_preference(row: Fields) -> Preference:
    if pair := _beside_whole_chat(row):
        return pair
    if missing := [side for side in SIDES if _is_blank(row.get(side))]:
        raise row.lack(missing, "chosen and rejected", _EXAMPLE)
    if row.holds_chat("chosen") != row.holds_chat("rejected"):
        raise InputError("chosen and rejected should both be text, or both be messages")
    values, chosen = dict(row), row.part("chosen")
    is_implicit = not isinstance(chosen, str) and chosen[0].role != "assistant"
    if is_implicit:  # A chat beside it must be a copy.
        row.require_within(CHATS, "chosen", chosen)
        values = {name: value for name, value in values.items() if name not in CHATS}
    elif isinstance(chosen, str) and not row.present(STARTS):
        values |= _split_texts(row)
    elif name := next(iter(row.present(("input_ids", "text"))), None):
        raise InputError(
            f"{name} has no place in a pair; set data.columns.{name}=null to leave it unread"
        )
    first = read_example(row.with_values(values))
    others = {name: value for name, value in values.items() if name not in ANSWERS}
    with naming("with rejected in the place of chosen"):
        second = read_example(row.with_values(others | {"chosen": values["rejected"]}))
    if is_implicit and isinstance(first, Conversation) and isinstance(second, Conversation):
        return _with_one_prompt(first, second)
    return Preference(first, second)


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _beside_whole_chat(row: Fields) -> Preference | None:
    """In ms-swift's rows the chat ends with the chosen answer, and the other stands beside it."""
    chats, others = row.present(CHATS), row.present(REJECTED)
    if not (chats and others) or row.holds_chat("chosen"):
        return None
    chat = row.part(chats[0])
    if isinstance(chat, str) or chat[-1].role != "assistant":
        return None
    rejected = row.with_values({"rejected": row[others[0]]}).part("rejected")
    row.require_within(others[1:], others[0], rejected)
    if _is_blank(rejected):
        raise row.lack(others, "a rejected answer", _EXAMPLE)
    first = read_example(row)
    assert isinstance(first, Conversation)
    answer = [Message("assistant", rejected)] if isinstance(rejected, str) else rejected
    if answer[0].role == "assistant":
        second = replace(first, messages=[*first.messages[:-1], *answer])
    else:
        values = {name: value for name, value in row.items() if name not in ANSWERS}
        other = read_example(row.with_values(values | {chats[0]: row[others[0]]}))
        assert isinstance(other, Conversation)
        second = other
    return _with_one_prompt(first, second)


def _split_texts(row: Fields) -> dict[str, str]:
    """The prompt is their common start, less a last space, which belongs to the next word."""
    if row.naming.cell(STARTS):
        raise row.lack(STARTS, "a prompt")
    for name in row.names:
        is_unknown = not (row.naming.is_read(name) or _NO_PROMPT.fullmatch(fold(name)))
        if (is_unknown or fold(name) in STARTS) and fold(name) not in row.naming.ignored:
            role = "messages" if fold(name) in CHATS else "user"
            raise InputError(
                f"{name} may be the prompt; set data.columns.{role}={name} if so, or else "
                f"data.columns.{name}=null"
            )
    texts = [row.text(side) for side in SIDES]
    prompt = os.path.commonprefix([text[:-1] for text in texts]).removesuffix(" ")  # noqa: RUF071
    if not prompt:
        forms = "a prompt, or a chosen and a rejected text that begin alike"
        raise row.lack(STARTS, forms, _EXAMPLE)
    return {
        "prompt": prompt,
        **{s: text[len(prompt) :] for s, text in zip(SIDES, texts, strict=True)},
    }


def _with_one_prompt(first: Conversation, second: Conversation) -> Preference:
    """Two whole chats have as their prompt the messages that they begin with alike."""
    pairs = zip(first.messages[:-1], second.messages[:-1], strict=False)
    common = next((place for place, (a, b) in enumerate(pairs) if a != b), None)
    common = min(len(first.messages), len(second.messages)) - 1 if common is None else common
    if not any(message.role == "user" for message in first.messages[:common]):
        raise InputError("chosen and rejected are chats that do not begin with the same question")
    return Preference(*(replace(chat, prompt_length=common) for chat in (first, second)))


def encode_preference(pair: Preference, source: Source, most: int) -> list[Tokens]:
    """As in TRL, an answer runs to the end of its rendering, and texts' answers start alike."""
    sequences = [encode_example(form, source, most=most)[0] for form in pair]
    places = [[at for at, x in enumerate(each.labels) if x != IGNORE] for each in sequences]
    if not all(places):
        return sequences
    for form, sequence, own in zip(pair, sequences, places, strict=True):
        if isinstance(form, Text):
            start = min(places[0][0], places[1][0])
            sequence.labels[start:] = sequence.ids[start:]
        elif isinstance(form, Conversation) and _ends_in_answer(form):
            sequence.labels[own[-1] + 1 :] = sequence.ids[own[-1] + 1 :]
    return sequences


def _ends_in_answer(chat: Conversation) -> bool:
    return chat.messages[-1].role == "assistant" and chat.messages[-1].learned
