"""From a row's columns to what it means. Each that would change that is honoured or refused.

A row opens with a chat, a prompt, a text or a question. Its other columns add an answer, a passage,
a system text, tools and marks to that, or else must repeat what it holds already.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from treadle.base.errors import InputError, brief
from treadle.data.cells import as_flag, unpacked
from treadle.data.columns import IGNORE
from treadle.data.fields import Content, Fields, all_text, is_within
from treadle.data.forms import Conversation, Form, Message, Text, Tokens
from treadle.data.messages import read_messages
from treadle.data.token_rows import read_tokens
from treadle.data.tools import is_padded, read_tools, without_nulls
from treadle.recipe import columns
from treadle.recipe.columns import ANSWERS, CHATS, PASSAGES, QUESTIONS, SYSTEMS

_EXAMPLES = "text, messages, prompt with completion, or input_ids"
_PROMPTS = "prompt, messages or input_ids"
_AS_CHAT = "make a chat of the row with data.columns={user: prompt}"
_PARTS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](text|type)["']\s*:""")
_WORD = 20  # A shorter passage may be in its question by chance.


def read_example(row: Fields) -> Form:
    """A row with its answer."""
    if "input_ids" in row:
        return _tokens(row)
    if _is_implicit_pair(row):
        return _preferred_chat(row)
    for mask in row.present(columns.MASKS):
        row.doubt(f"{mask} needs input_ids; set data.columns.{mask}=null to leave it unread")
    starts = row.present((*CHATS, "prompt", "text", *QUESTIONS))
    if row.lenient and "text" in row and "prompt" in row and "completion" not in row:
        starts.remove("prompt")
    if not starts:
        raise row.lack(columns.STARTS, _EXAMPLES)
    name, opening = starts[0], _opening(row, starts, answered=True)
    if name == "text":
        return _document(row)
    answer = _answer(row, name, opening)
    if isinstance(opening, str):
        if isinstance(answer, str):
            return _continuation(row, opening, answer)
        if "chosen" not in row:
            raise InputError(f"completion should be a string, as the prompt is; or {_AS_CHAT}")
        opening = [Message("user", opening)]
    if isinstance(answer, str):
        reasoning = row.text("reasoning_content") if "reasoning_content" in row else None
        answer = [Message("assistant", answer, reasoning)]
    messages = _joined(opening, answer)
    is_whole = name in CHATS and not (answer and "chosen" in row)
    return _answered(row, name, messages, 0 if is_whole else len(messages) - len(answer))


def read_prompt(row: Fields) -> Form:
    """A row without its answer. Reward functions may read what it does not use."""
    if "input_ids" in row:
        if len(sequences := read_tokens(row)) > 1:
            raise InputError(f"it packs {len(sequences)} sequences, and a prompt is one")
        return sequences
    starts = row.present((*CHATS, "prompt", *QUESTIONS))
    if row.lenient and "prompt" in row:
        starts = ["prompt"]
    if not starts:
        raise row.lack((name for name in columns.STARTS if name != "text"), _PROMPTS)
    name, opening = starts[0], _opening(row, starts, answered=False)
    if name in CHATS and row.holds_chat("prompt"):  # Beside the whole chat, it says where to start.
        name, opening = "prompt", row.part("prompt")
    if isinstance(opening, str):
        row.require_within(SYSTEMS, name, opening, _AS_CHAT)
        _refuse_media(row)
        return Text(opening)
    while name in CHATS and opening and opening[-1].role == "assistant":
        opening.pop()
    if not opening:
        raise InputError(f"{name} holds no prompt, only the assistant's answer")
    return _conversation(row, name, opening, len(opening))


def _opening(row: Fields, starts: list[str], *, answered: bool) -> Content:
    """What the first of `starts` holds. The others must add nothing to it."""
    name, *others = starts
    if name in QUESTIONS:
        if rival := next((other for other in others if other != "query"), None):
            raise InputError(_two_forms(name, rival))
        return [*_history(row), Message("user", _question(row, name, answered=answered))]
    opening = row.part(name)
    for other in others:
        if not _is_copy(row, other, name, opening, answered=answered):
            row.doubt(_two_forms(name, other))
    return opening


def _two_forms(first: str, second: str) -> str:
    ways = " or ".join(f"data.columns.{name}={name}" for name in (first, second))
    return f"both {first} and {second} could be what the row means; choose one, with {ways}"


def _is_copy(row: Fields, other: str, name: str, opening: Content, *, answered: bool) -> bool:
    """Whether the second form `other` only repeats the row's first."""
    if other in ("user", "query") and set(row.present(ANSWERS)) <= {"completion"}:
        return True  # With no answer to it, it is a name or a search.
    # Beside a question, a string may be the whole exchange in some format, or something else.
    is_alpaca = other in QUESTIONS and "output" in row and "completion" not in row
    if name == "text" or (name == "prompt" and is_alpaca):
        return False
    answers = [row.part(column) for column in row.present(ANSWERS)] if answered else []
    if other == "text":
        return all(is_within(part, row.text(other)) for part in (opening, *answers))
    return is_within(row.part(other), all_text(opening, *answers))


def _question(row: Fields, name: str, *, answered: bool) -> str:
    """With its passage, as in Alpaca's and Dolly's rows."""
    question = row.text(name)
    for column in row.present(PASSAGES):
        passage, is_alpaca = row.text(column), (name, column) == ("instruction", "input")
        is_repeated = not is_alpaca and len(passage) > _WORD and passage.strip() in question
        if not passage.strip() or is_repeated:
            continue
        if answered or name == "instruction" or column in row.naming.mapped:
            question += f"\n\n{passage}"
        else:
            row.doubt(
                f"{column} may be for the model, or for rewards alone; set data.columns.{column}="
                f"{column} to join it to the question, or data.columns.{column}=null"
            )
    if not question.strip():
        raise row.lack([name], _PROMPTS)
    return question


def _history(row: Fields) -> list[Message]:
    pairs = unpacked(row.get("history"), "history") or []
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise InputError(f"history should be a list of [question, answer], not {brief(pairs)}")
    turns = [{"human": question, "assistant": answer} for question, answer in pairs]
    return read_messages(turns, "history") if turns else []


def _answer(row: Fields, name: str, opening: Content) -> Content:
    """Empty for a chat that holds its own."""
    given = row.present(ANSWERS)
    is_whole = name in CHATS and isinstance(opening, list) and opening[-1].role == "assistant"
    if is_whole or (name in CHATS and not given):
        row.require_within(given, name, opening)
        return []
    if not given:
        raise row.lack(ANSWERS, _EXAMPLES)
    answer = row.part(given[0])
    if isinstance(answer, str) and not answer.strip() and not row.lenient:
        raise row.lack(given, _EXAMPLES)
    if given[0] == "chosen" and isinstance(answer, list) and answer[0].role != "assistant":
        row.require_within([name], "chosen", answer)
        answer = answer[_prompt_length(answer) :]
    row.require_within(given[1:], given[0], answer)
    return answer


def _prompt_length(messages: list[Message]) -> int:
    """Up to the last answer."""
    return max(place for place, m in enumerate(messages, 1) if m.role != "assistant")


def _is_implicit_pair(row: Fields) -> bool:
    """Whether it is a preference pair whose `chosen` is a whole chat."""
    if row.present(CHATS) or not row.holds_chat("chosen"):
        return False
    chosen = row.part("chosen")
    return isinstance(chosen, list) and chosen[0].role != "assistant"


def _preferred_chat(row: Fields) -> Conversation:
    chosen = row.part("chosen")
    assert isinstance(chosen, list)
    row.require_within(("prompt", "instruction", *ANSWERS), "chosen", chosen)
    return _answered(row, "chosen", chosen, _prompt_length(chosen))


def _joined(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """A prompt that ends with the assistant's opening words is continued by the answer."""
    if not (answer and prompt[-1].role == answer[0].role == "assistant") or prompt[-1].calls:
        return prompt + answer
    begun, rest = prompt[-1].content, answer[0]
    later = (range(span.start + len(begun), span.stop + len(begun)) for span in rest.unlearned)
    whole = replace(rest, content=begun + rest.content, unlearned=(range(len(begun)), *later))
    return [*prompt[:-1], whole, *answer[1:]]


def _tokens(row: Fields) -> list[Tokens]:
    _refuse_media(row)
    sequences = read_tokens(row)
    if _is_learned(row, columns.MARKS):
        return sequences
    return [Tokens(sequence.ids, [IGNORE] * len(sequence.ids)) for sequence in sequences]


def _document(row: Fields) -> Text:
    if "completion" in row:
        raise InputError("a completion follows a prompt, not text; set data.columns={prompt: text}")
    if not (text := row.text("text")):
        raise row.lack(["text"], _EXAMPLES)
    row.require_within((*ANSWERS, *SYSTEMS), "text", text)
    _refuse_media(row)
    return Text(None, text, _is_learned(row, ["kto_tag"]))  # The label of a text is its class.


def _continuation(row: Fields, prompt: str, completion: str) -> Text:
    of_chats = (*SYSTEMS, "history", "tools", "functions", "reasoning_content")
    row.require_within(of_chats, "prompt", prompt + completion, _AS_CHAT)
    row.require_within(PASSAGES, "prompt", prompt + completion)
    _refuse_media(row)
    return Text(prompt, completion, _is_learned(row, columns.MARKS))


def _answered(row: Fields, name: str, messages: list[Message], prompt_length: int) -> Conversation:
    unused = () if name in QUESTIONS else (*PASSAGES, "history")
    row.require_within((*unused, "reasoning_content"), name, messages)
    if not _is_learned(row, columns.MARKS):
        messages = [replace(message, learned=False) for message in messages]
    return _conversation(row, name, messages, prompt_length)


def _conversation(
    row: Fields, name: str, messages: list[Message], prompt_length: int
) -> Conversation:
    _refuse_media(row)
    if system := _system(row, messages):
        messages, prompt_length = [system, *messages], prompt_length + bool(prompt_length)
    if "reasoning_content" in row.naming.ignored:
        messages = [replace(message, reasoning=None) for message in messages]
    listed = row.present(("tools", "functions", "toolconfig"))
    tools = [tool for key in listed for tool in read_tools(row[key])]
    if tools or any(message.calls for message in messages):
        lists = (row[key] for key in row.present((name, *ANSWERS)) if isinstance(row[key], list))
        if is_padded([given for listed in lists for given in listed], tools):
            tools = without_nulls(tools)
            messages = [replace(m, calls=without_nulls(m.calls)) for m in messages]
    variables = _variables(row) | ({"tools": tools} if tools else {})
    return Conversation(messages, prompt_length, variables)


def _variables(row: Fields) -> dict[str, Any]:
    given = row.get("chat_template_kwargs", {})
    if not isinstance(given, dict):
        raise InputError(f"chat_template_kwargs should be an object, not {brief(given)}")
    own = {"enable_thinking": as_flag(row.get("enable_thinking"))}
    own["documents"] = unpacked(row.get("documents"), "documents")
    return {key: value for key, value in (*own.items(), *given.items()) if value is not None}


def _system(row: Fields, messages: list[Message]) -> Message | None:
    """That of a column, unless the chat has it already."""
    if not (given := [name for name in row.present(SYSTEMS) if row[name] not in ("", "[]")]):
        return None
    name = given[0]
    has_parts = isinstance(row[name], list) or _PARTS_AS_TEXT.match(row.text(name))  # Bedrock's.
    content = unpacked(row[name], name) if has_parts else row.text(name)
    (system,) = read_messages([{"role": "system", "content": content}], name)
    row.require_within(given[1:], name, system.content)
    if messages[0].role != "system":
        return system
    if not is_within(system.content, messages[0].content):
        row.doubt(
            f"{row.naming.cell(given) or f'data.columns.{name}'} differs from the chat's own "
            f"system message; set data.columns.{name}=null to keep the chat's"
        )
    return None


def _is_learned(row: Fields, marks: Iterable[str]) -> bool:
    """By a weight for the whole row, and by the `marks` of KTO's data."""
    flags = []
    for name in row.present((*columns.WEIGHTS, *marks)):
        flag, is_number = as_flag(row[name]), re.fullmatch(r"-?[\d.,]+(e[-+]?\d+)?", str(row[name]))
        unread = f"data.columns.{name}=null to leave it unread"
        if is_number and flag is None and name in columns.WEIGHTS:
            row.doubt(f"{name} is {row[name]}, and only 0 or 1 can be honoured; set {unread}")
        elif flag is None and name == "kto_tag":
            row.doubt(f"kto_tag is {brief(row[name])}, and not true or false; set {unread}")
        elif is_number and flag is False and name == "label":
            row.doubt(
                "label is 0, which may be a class or a mark not to learn; "
                f"set data.columns.kto_tag=label if it is a mark, or {unread}"
            )
        else:
            flags.append(flag)
    return False not in flags


def _refuse_media(row: Fields) -> None:
    for name in row.present(columns.MEDIA):
        if row[name] not in ("", "[]"):
            row.doubt(
                f"it has {name}, and only text can be learned; "
                f"set data.columns.{name}=null to do without"
            )
