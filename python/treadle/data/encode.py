"""What a row means, as tokens: sequences with labels, or a prompt."""

import bisect
import os
import re
from collections.abc import Iterable

from treadle.base.errors import InputError
from treadle.data.columns import IGNORE
from treadle.data.forms import Conversation, Form, Message, Text, Tokens
from treadle.data.rendering import render_example, render_past_answer, render_prompt
from treadle.model.source import Source
from treadle.model.template import Turn
from treadle.model.tokenizer import MAX_TOKENS

_REASONING_TAG = r"(?:<(?:think|thinking|thought|reasoning)>|\[THINK\])\s*"
_TAIL_TOKENS = 16
APART = "\ufdd6"
"""In a prompt's message, it parts two characters that must not lie in one token."""


def encode_example(
    form: Form, source: Source, assistant_only: bool = True, most: int = MAX_TOKENS
) -> list[Tokens]:
    """Of a text with far more than `most` tokens, only a start that has more than that."""
    if isinstance(form, Conversation):
        sequences = [_conversation(form, source, assistant_only, most)]
    else:
        sequences = [_text(form, source, most)] if isinstance(form, Text) else form
    for sequence in sequences:
        _check_vocabulary(sequence.ids, source, form)
        labels = [label for label in sequence.labels if label != IGNORE]
        _check_vocabulary(labels or [0], source, form, "labels")
    return sequences


def encode_prompt(form: Form, source: Source, most: int = MAX_TOKENS) -> list[int]:
    if isinstance(form, Conversation):
        ids = _in_parts(render_prompt(form, source), source, most)
    else:
        ids = (
            source.tokenizer.encode(form.prompt or "", most)
            if isinstance(form, Text)
            else form[0].ids
        )
    _check_vocabulary(ids, source, form)
    return ids


def _in_parts(text: str, source: Source, most: int) -> list[int]:
    ids: list[int] = []
    for part in text.split(APART):
        ids += source.tokenizer.split(part, most)[0] if len(ids) <= most else []
    return ids


def encode_after_answer(
    conversation: Conversation, source: Source, most: int, *, has_stopped: bool
) -> list[int]:
    """What follows the first answer in a prompt. One that has not stopped is closed first."""
    text, turn = render_past_answer(conversation, source)
    text, _, rest = text.partition(APART)
    tokens = _Labels(text, source, most)
    ending = tokens.ending(turn)
    ids = tokens.ids[ending.stop if has_stopped else ending.start :] + _in_parts(rest, source, most)
    _check_vocabulary(ids, source, conversation)
    return ids


def opened_block(form: Form, ids: list[int], source: Source) -> str:
    """The tag with which a prompt has opened the model's reasoning, such as <think>, if any."""
    if not source.has_tokenizer:
        return ""
    if isinstance(form, Conversation) and (last := form.messages[-1]).role == "assistant":
        found = re.match(rf"\s*({_REASONING_TAG})(?!.*(</|\[/))", last.content, re.DOTALL)
        return found[1] if found else ""
    tail = source.tokenizer.decode(ids[-_TAIL_TOKENS:], special=True)
    found = re.search(f"{_REASONING_TAG}$", tail)
    return found[0] if found else ""


def _check_vocabulary(
    ids: list[int], source: Source, form: Form, column: str = "input_ids"
) -> None:
    name, size = column if isinstance(form, list) else "the tokenized text", source.info.vocab_size
    if not ids:
        raise InputError(f"{name} is empty")
    for token in (min(ids), max(ids)):
        if not 0 <= token < size:
            raise InputError(
                f"{name} holds the id {token}, outside the model's vocabulary of {size}"
            )


def _stop_token(source: Source) -> int:
    if not source.stop_tokens:
        raise InputError(
            f"{source.name} names no token that ends a text, so it could not learn to stop; "
            "set model.config.eos_token_id"
        )
    return source.stop_tokens[0]


def _text(text: Text, source: Source, most: int) -> Tokens:
    ids = source.tokenizer.encode((text.prompt or "") + text.completion, most)
    if not ids or ids[-1] not in source.stop_tokens:
        ids.append(_stop_token(source))
    own = [] if text.prompt is None else source.tokenizer.encode(text.prompt, most)
    first = len(os.path.commonprefix([own, ids])) if text.learned else len(ids)  # noqa: RUF071
    return Tokens(ids, [IGNORE] * first + ids[first:])


class _Labels:
    """A rendered chat's tokens, and which of them are learned."""

    def __init__(self, text: str, source: Source, most: int) -> None:
        self._text, self._source = text, source
        self.ids, offsets = source.tokenizer.split(text, most)
        self._starts, self._ends = (
            sorted(edges) for edges in zip(*offsets or [(0, 0)], strict=True)
        )
        self.labels = [IGNORE] * len(self.ids)

    def within(self, start: int, end: int) -> range:
        """The tokens that reach into these characters."""
        return range(bisect.bisect_right(self._ends, start), bisect.bisect_left(self._starts, end))

    def learn(self, places: range) -> None:
        self.labels[places.start : places.stop] = self.ids[places.start : places.stop]

    def forget(self, places: range) -> None:
        for place in places[: max(0, len(self.ids) - places.start)]:
            self.labels[place] = IGNORE

    def ending(self, turn: Turn) -> range:
        """From the end of a turn's text to its stop token, or else to the end of its closer."""
        own = self.within(turn.start, turn.end)
        closed = bisect.bisect_left(self._starts, turn.closer_end)
        # Some models stop by opening the next turn, hence the one token past the closer.
        for place in range(max(own.start, own.stop - 1), min(closed + 1, len(self.ids))):
            if self.ids[place] in self._source.stop_tokens:
                return range(min(place, own.stop), place + 1)
        return range(own.stop, closed)

    def teach_to_stop(self, ending: range, message: Message, *, is_last: bool) -> None:
        """Within a chat the ids stay the template's, and only the label is the stop token."""
        if ending and self.ids[ending.stop - 1] in self._source.stop_tokens:
            return
        marks, place = self._source.turn_marks, ending.stop
        follower = marks.after_call if message.calls else marks.after_answer
        stop = follower if is_last and follower is not None else _stop_token(self._source)
        if marks.enders and ending and self.ids[ending.stop - 1] == marks.inner_closer:
            self.labels[ending.stop - 1] = marks.enders[0]
            return
        if place < len(self.ids) and self._text[self._starts[place] :].strip():
            self.labels[place] = stop
        else:
            self.ids[place:] = self.labels[place:] = [stop]

    def forget_spans(self, message: Message, turn: Turn) -> None:
        """A token goes with its last character."""
        content = message.content
        for span in message.unlearned:
            # Templates trim a message, and may rewrite its reasoning, so it is found by its end.
            rest = content[span.start :].strip()
            if (start := self._text.rfind(rest, turn.start, turn.end)) < 0:
                raise InputError(
                    "the chat template rewrites a message of which only parts are to be learned"
                )
            end = start + len(content[span.start : span.stop].lstrip())
            first = bisect.bisect_right(self._ends, start)
            self.forget(range(first, bisect.bisect_right(self._ends, min(end, start + len(rest)))))


def _conversation(
    conversation: Conversation, source: Source, assistant_only: bool, most: int
) -> Tokens:
    text, turns, generations = render_example(conversation, source)
    tokens = _Labels(text, source, most)
    messages, first = conversation.messages, conversation.prompt_length
    places = [place for place, message in enumerate(messages) if message.role == "assistant"]
    own = [(place, turn) for place, turn in zip(places, turns, strict=True) if place >= first]
    if not assistant_only and (own or not first):
        start = tokens.within(own[0][1].start, 0).start if first else 0
        tokens.learn(range(start, len(tokens.ids)))
    begins = dict(zip(places, [0, *(turn.closer_end for turn in turns)], strict=False))
    for place, turn in own:
        message, ending = messages[place], tokens.ending(turn)
        spans = _spans(turn, begins[place], generations)
        if not message.learned or not spans:
            tokens.forget(range(tokens.within(turn.start, turn.end).start, ending.stop))
            continue
        for span in spans:
            tokens.learn(tokens.within(span.start, span.stop))
        tokens.learn(ending)
        tokens.forget_spans(message, turn)
        tokens.teach_to_stop(ending, message, is_last=place == len(messages) - 1)
    return Tokens(tokens.ids, tokens.labels)


def _spans(turn: Turn, previous_end: int, generations: Iterable[range] | None) -> list[range]:
    """The characters that the assistant writes in a turn."""
    if generations is None:
        return [range(turn.start, turn.end)]
    own = (span for span in generations if previous_end <= span.start <= turn.end)
    return [span for span in own if span.stop >= turn.start]
