"""A conversation through the chat template, checked: what the template leaves out is refused."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from treadle.base.errors import InputError, brief, suggest
from treadle.data.forms import ROLES, Conversation, Message
from treadle.data.tools import flattened, with_arguments_as_text
from treadle.model.source import Source
from treadle.model.template import Chat, ChatTemplate, Turn

_OPEN, _CLOSE = "<think>", "</think>"
_OTHER_TEMPLATE = "set data.chat_template to one that has a place for it"
_Spelling = Callable[[dict[str, Any]], dict[str, Any]]
_SPELLINGS: tuple[_Spelling, ...] = (dict, with_arguments_as_text, flattened)
_ID = "a" * 9  # The length that Mistral's templates insist on.
_MARK = "Zq{}qZ"  # Letters and digits pass through any filter.


def render_prompt(conversation: Conversation, source: Source) -> str:
    """Up to where the model goes on: in a new turn, or in one that the assistant has begun."""
    last = conversation.messages[-1]
    is_begun = last.role == "assistant" and not last.calls
    chat = _checked_chat(conversation, source, prompt=not is_begun)
    template = source.template
    text = template.render_unfinished(chat) if is_begun else template.render(chat, prompt=True)
    _require_contents(conversation, text, template)
    return text


def render_past_answer(conversation: Conversation, source: Source) -> tuple[str, Turn]:
    """The prompt, and the first of the assistant's turns in it."""
    template, chat = source.template, _checked_chat(conversation, source, prompt=True)
    return template.render(chat, prompt=True), template.assistant_turns(
        chat, template.render(chat)
    )[0]


def render_example(
    conversation: Conversation, source: Source
) -> tuple[str, list[Turn], list[range] | None]:
    """The text, each of the assistant's turns in it, and what generation tags enclose, if any."""
    template, messages = source.template, conversation.messages
    chat = _checked_chat(conversation, source, prompt=False)
    text = template.render(chat)
    _require_contents(conversation, text, template)
    turns = template.assistant_turns(chat, text)
    generations = template.generations(chat, text)
    answers = (at for at, message in enumerate(messages) if message.role == "assistant")
    place = max(answers, default=-1)
    last = messages[place]
    if place < conversation.prompt_length or not last.learned:
        return text, turns, generations
    tagged = _split_thought(last.content)[0]
    thought = last.reasoning or tagged.removesuffix(_CLOSE).lstrip().removeprefix(_OPEN)
    if _holds(text[turns[-1].start :], thought, template):
        return text, turns, generations
    if last.reasoning:
        inline = messages.copy()
        inline[place] = _with_thought_inline(last, source, place)
        return render_example(replace(conversation, messages=inline), source)
    return _with_thought_restored(chat, place, text, turns, generations, template)


def _split_thought(content: str) -> tuple[str, str]:
    """The reasoning that a message's text opens with, tags and all, and the answer after it."""
    thought, close, answer = content.partition(_CLOSE)
    return (thought + close, answer) if close else ("", content)


def _with_thought_inline(message: Message, source: Source, place: int) -> Message:
    """For a template that does not read reasoning_content, of a model that knows <think>."""
    written = source.template.text
    if _OPEN not in written and _CLOSE not in written and source.tokenizer.token_id(_CLOSE) is None:
        raise InputError(
            f"the chat template leaves out the reasoning of message {place + 1}; write it into the "
            f"content, {_OTHER_TEMPLATE}, or set data.columns.reasoning_content=null to do without"
        )
    thought, on_lines = (message.reasoning or "").strip(), re.search(r"<think>(\n|\\n)", written)
    block = f"{_OPEN}\n{thought}\n{_CLOSE}\n\n" if on_lines else f"{_OPEN}{thought}{_CLOSE}"
    spans = tuple(range(s.start + len(block), s.stop + len(block)) for s in message.unlearned)
    return replace(message, content=block + message.content, reasoning=None, unlearned=spans)


def _with_thought_restored(
    chat: Chat,
    place: int,
    text: str,
    turns: list[Turn],
    generations: list[range] | None,
    template: ChatTemplate,
) -> tuple[str, list[Turn], list[range] | None]:
    """Some templates drop the reasoning of every turn, though the model is to write it."""
    turn, block = turns[-1], _split_thought(chat.messages[place]["content"])[0].lstrip()
    before = text[: turn.start]
    prompt = template.render(chat.having(chat.messages[:place]), prompt=True)
    if (
        not prompt.startswith(before)
        or _CLOSE in prompt[len(before) - len(_CLOSE) :] + text[turn.start : turn.end]
    ):
        raise InputError(
            f"the chat template leaves out the reasoning of message {place + 1}; {_OTHER_TEMPLATE}"
        )
    if _OPEN in (opened := prompt[len(before) :]):
        block = block.removeprefix(_OPEN).removeprefix(opened.rpartition(_OPEN)[2])
    start, more = len(prompt), len(opened) + len(block)
    restored = Turn(start, turn.end + more, turn.closer_end + more)
    if generations:
        earlier = [span for span in generations if span.stop <= turn.start]
        generations = [*earlier, range(start, restored.closer_end)]
    return prompt + block + text[turn.start :], [*turns[:-1], restored], generations


def _checked_chat(conversation: Conversation, source: Source, *, prompt: bool) -> Chat:
    """The conversation in the first spelling of which the template leaves nothing out."""
    messages = [_with_known_role(m, n, source) for n, m in enumerate(conversation.messages, 1)]
    variables = conversation.variables
    outline = json.dumps(
        [[_outline(message) for message in messages], _outlined(variables)], default=str
    )
    spell = _find_spelling(source.template, outline, prompt)
    return Chat([_spelt(message.as_dict(), spell) for message in messages], variables)


def _with_known_role(message: Message, number: int, source: Source) -> Message:
    def is_known(role: str) -> bool:
        is_named = re.search(f"['\"]{re.escape(role)}['\"]", source.template.text)
        return bool(is_named) or source.tokenizer.token_id(f"<|{role}|>") is not None

    if message.role not in ROLES and not is_known(message.role):
        problem = f"message {number} has the role {brief(message.role)}"
        raise InputError(f"{problem}, which the chat template lacks{suggest(message.role, ROLES)}")
    if message.own_role and (
        not is_known(message.own_role) or (message.role == "tool" and is_known("tool"))
    ):
        return replace(message, own_role=None)
    return message


def _spelt(message: dict[str, Any], spell: _Spelling) -> dict[str, Any]:
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(spell, calls))} if calls else message


def _outline(message: Message) -> dict[str, Any]:
    """With no text of its own, so that rows of one shape are checked once."""
    calls = [
        call
        | {"function": {"name": "", "arguments": bool(call["function"].get("arguments"))}}
        | ({"id": _ID} if "id" in call else {})
        for call in message.calls
    ]
    extra = {
        key: _ID if key == "tool_call_id" else value
        for key, value in message.extra.items()
        if key in ("name", "tool_call_id")
    }
    content = "x" * bool(message.content.strip())
    return replace(message, content=content, reasoning=None, calls=calls, extra=extra).as_dict()


def _outlined(variables: dict[str, Any]) -> dict[str, Any]:
    return variables | {
        key: len(variables[key]) if isinstance(variables[key], list) else 1
        for key in ("tools", "documents")
        if variables.get(key)
    }


@lru_cache(4096)
def _find_spelling(template: ChatTemplate, outline: str, prompt: bool) -> _Spelling:
    """Renders the outline with a mark in every place that must show."""
    messages, variables = json.loads(outline)
    marks: dict[str, str] = {}

    def mark(what: str) -> str:
        marks[text := _MARK.format(len(marks))] = what
        return text

    for number, message in enumerate(messages, 1):
        if message["content"]:
            message["content"] = mark(f"message {number}, of the role {message['role']}")
        for call in message.get("tool_calls", []):
            arguments = {}
            if call["function"]["arguments"]:
                arguments[mark(f"the arguments in message {number}")] = 1
            name = mark(f"the tool call of message {number}")
            call["function"] = {"name": name, "arguments": arguments}
    if count := variables.get("tools"):
        variables["tools"] = [_stand_in_tool(mark("the tools")) for _ in range(count)]
    if count := variables.get("documents"):
        variables["documents"] = [
            {"title": "", "text": mark("the documents")} for _ in range(count)
        ]

    problems = []
    for spell in _SPELLINGS[: None if any("tool_calls" in m for m in messages) else 1]:
        try:
            chat = Chat([_spelt(message, spell) for message in messages], variables)
            text = template.render(chat, prompt=prompt)
        except InputError:
            continue
        # Printed as it is, an object would come out in Python's quotes.
        lost = [
            what
            for shown, what in marks.items()
            if shown.lower() not in text.lower() or f"{{'{shown}" in text
        ]
        if not lost:
            return spell
        problems.append(lost[0])
    if not problems:
        return dict  # The template objects. The real conversation may pass, or will say to what.
    unread = {"the tools": "tools", "the documents": "documents"}.get(problems[0])
    way = f", or data.columns.{unread}=null to do without" if unread else ""
    raise InputError(f"the chat template leaves out {problems[0]}; {_OTHER_TEMPLATE}{way}")


def _stand_in_tool(name: str) -> dict[str, Any]:
    properties = {"a": {"type": "string", "description": "a"}}
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    function = {"name": name, "description": "a", "parameters": parameters}
    return {"type": "function", "function": function}


def _require_contents(conversation: Conversation, text: str, template: ChatTemplate) -> None:
    """For what a template drops of one message because of what that says."""
    for number, message in enumerate(conversation.messages, 1):
        is_answer = message.role == "assistant"
        content = _split_thought(message.content)[1] if is_answer else message.content
        if not _holds(text, content, template):
            raise InputError(
                f"the chat template leaves out part of message {number}; {_OTHER_TEMPLATE}"
            )


def _holds(text: str, content: str, template: ChatTemplate) -> bool:
    """Whether the content is there, but for spacing, case, escapes and the template's tags."""
    if content.strip() in text:
        return True

    def bare(words: str) -> str:
        for tag in template.markup:
            words = words.replace(tag, "")
        return "".join(words.casefold().split())

    def spellings() -> Iterator[str]:
        yield content
        for plain in (False, True):
            yield json.dumps(content.strip(), ensure_ascii=plain)[1:-1]

    whole = bare(text)
    return any(bare(spelling) in whole for spelling in spellings())
