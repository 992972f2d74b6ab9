"""One row as tokens: an example with labels, or a prompt."""

import bisect
import itertools
import os
from contextlib import suppress

from treadle.data.columns import IGNORE, Columns
from treadle.data.messages import read_messages, with_arguments_as_text
from treadle.errors import InputError, brief
from treadle.model.source import Source
from treadle.model.template import Chat, Message, Turn


def encode_example(
    row: Columns, source: Source, assistant_only: bool = True
) -> tuple[list[int], list[int]]:
    """Ids, and labels as in transformers: unshifted, and IGNORE where there is no loss."""
    if "input_ids" in row:
        ids = _integers(row, "input_ids", source)
        return ids, _integers(row, "labels", source) if "labels" in row else ids
    if "messages" in row:
        ids, targets = _conversation(
            row, [], read_messages(row, "messages"), source, assistant_only
        )
    elif "prompt" in row and "completion" in row and not isinstance(row["prompt"], str):
        if isinstance(row["completion"], str):
            row = row | {"completion": [{"role": "assistant", "content": row["completion"]}]}
        prompt, completion = read_messages(row, "prompt"), read_messages(row, "completion")
        ids, targets = _conversation(row, prompt, completion, source, assistant_only)
    elif "prompt" in row and "completion" in row:
        ids = _closed(source, row["prompt"] + _text(row, "completion"))
        shared = _shared(source.tokenizer.encode(row["prompt"]), ids)
        targets = set(range(shared, len(ids)))
    elif "text" in row:
        if "completion" in row:
            raise InputError(
                "a completion follows a prompt, not text; set data.columns={prompt: text}"
            )
        ids = _closed(source, _text(row, "text"))
        targets = set(range(len(ids)))
    else:
        raise _missing(row, "text, messages, prompt with completion, or input_ids")
    _check_vocabulary(ids, source)
    return ids, [token if place in targets else IGNORE for place, token in enumerate(ids)]


def encode_prompt(row: Columns, source: Source) -> list[int]:
    if "input_ids" in row:
        return _integers(row, "input_ids", source)
    if isinstance(prompt := read_prompt(row), str):
        ids = source.tokenizer.encode(prompt)
    else:
        ids = source.tokenizer.split(render_chat(chat_of(row, prompt), source, prompt=True)[1])[0]
    _check_vocabulary(ids, source)
    return ids


def read_prompt(row: Columns) -> str | list[Message]:
    """A whole conversation gives the prompt of its last answer."""
    if isinstance(text := row.get("prompt"), str):
        return text
    if "prompt" in row:
        return read_messages(row, "prompt")
    if "messages" not in row:
        raise _missing(row, "prompt, messages or input_ids")
    messages = read_messages(row, "messages")
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise InputError("messages holds no prompt, only the assistant's answer")
    return messages


def _missing(row: Columns, wanted: str) -> InputError:
    return InputError(
        f"a row needs {wanted}; this one has {', '.join(list(row)[:20]) or 'no values'}. "
        "Other columns can be named, as in data.columns={user: question, assistant: answer}"
    )


def _shared(first: list[int], second: list[int]) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _text(row: Columns, column: str) -> str:
    if not isinstance(value := row[column], str):
        raise InputError(f"{column} should be a string here, not {brief(value)}")
    return value


def _closed(source: Source, text: str) -> list[int]:
    """The text with one closing stop token, so that the model learns to stop."""
    ids, stops = source.tokenizer.encode(text), source.stop_tokens
    return ids if ids and ids[-1] in stops else ids + stops[:1]


def _check_vocabulary(ids: list[int], source: Source, column: str = "the tokenized text") -> None:
    if not ids:
        raise InputError(f"{column} is empty")
    size = source.info.vocab_size
    if min(ids) >= 0 and max(ids) < size:
        return
    for token in ids:
        if not 0 <= token < size and (token != IGNORE or column != "labels"):
            raise InputError(
                f"{column} holds the id {token}, outside the model's vocabulary of {size}"
            )


def _integers(row: Columns, column: str, source: Source) -> list[int]:
    values = row[column]
    if not isinstance(values, list) or any(type(value) is not int for value in values):
        raise InputError(f"{column} should be a list of integers, not {brief(values)}")
    if len(values) != len(row["input_ids"]):
        raise InputError(f"{len(values)} {column} for {len(row['input_ids'])} input_ids")
    if (mask := row.get("attention_mask")) is not None:
        if not isinstance(mask, list) or len(mask) != len(values):
            raise InputError("attention_mask should be a list as long as input_ids")
        values = [value for value, kept in zip(values, mask, strict=True) if kept]
    _check_vocabulary(values, source, column)
    return values


def chat_of(row: Columns, messages: list[Message]) -> Chat:
    tools, variables = row.get("tools", []), row.get("chat_template_kwargs", {})
    if not isinstance(tools, list):
        raise InputError(f"tools should be a list, not {brief(tools)}")
    if not isinstance(variables, dict):
        raise InputError(f"chat_template_kwargs should be an object, not {brief(variables)}")
    return Chat(messages, variables | ({"tools": tools} if tools else {}))


def render_chat(chat: Chat, source: Source, *, prompt: bool = False) -> tuple[Chat, str]:
    """The chat in the form that the template takes, and its text."""
    template = source.template
    try:
        return chat, template.render(chat, prompt=prompt)
    except InputError:
        other = chat.having(with_arguments_as_text(chat.messages))
        with suppress(InputError):
            return other, template.render(other, prompt=prompt)
        raise


def _conversation(
    row: Columns, prompt: list[Message], rest: list[Message], source: Source, assistant_only: bool
) -> tuple[list[int], set[int]]:
    chat, text = render_chat(chat_of(row, prompt + rest), source)
    ids, offsets = source.tokenizer.split(text)
    if not (assistant_only or prompt):
        return ids, set(range(len(ids)))
    turns = source.template.assistant_turns(chat, text)
    learned = [m.get("weight") != 0 for m in rest if m["role"] == "assistant"]
    if prompt:
        turns = turns[max(0, len(turns) - len(learned)) :]
    if not all(learned):
        if len(turns) != len(learned):
            raise InputError("a weight of 0 needs a template with one generation block a turn")
        turns = list(itertools.compress(turns, learned))
    starts, ends = sorted(start for start, _ in offsets), sorted(end for _, end in offsets)
    targets = {place for turn in turns for place in _turn_tokens(turn, ids, starts, ends, source)}
    return ids, targets if assistant_only else set(range(min(targets, default=len(ids)), len(ids)))


def _turn_tokens(
    turn: Turn, ids: list[int], starts: list[int], ends: list[int], source: Source
) -> range:
    """The places of a turn's text and of the tokens that end it, up to the one that stops it."""
    first = bisect.bisect_right(ends, turn.start)
    stop = bisect.bisect_left(starts, turn.end)
    if turn.closer_end is None or (stop > first and ids[stop - 1] in source.stop_tokens):
        return range(first, stop)
    closed = bisect.bisect_left(starts, turn.closer_end)
    # Some models stop by opening the next turn, hence the one token past the closer.
    for enders, reach in ((source.stop_tokens, closed + 1), (source.tokenizer.added_ids, closed)):
        for place in range(stop, min(reach, len(ids))):
            if ids[place] in enders:
                return range(first, place + 1)
    return range(first, closed)
