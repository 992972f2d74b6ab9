"""A choice of OpenAI's responses, whole or in pieces."""

import json
from typing import Any

from treadle.agents.chat_format import ChatFormat
from treadle.agents.generator import Sample
from treadle.agents.requests import ChatRequest, TextRequest
from treadle.data.encode import opened_block
from treadle.data.forms import Conversation, Message
from treadle.model.source import Source

Json = dict[str, Any]


def answer_of(
    sample: Sample, chat: Conversation, asked: ChatRequest | None, source: Source, form: ChatFormat
) -> Message:
    tools = [] if asked and asked.tool_choice == "none" else chat.variables.get("tools", [])
    text = opened_block(chat, sample.prompt, source) + sample.text
    message = form.read(text, sample.ids, tools, is_whole=sample.finish == "stop")
    if asked and not asked.parallel_tool_calls:
        del message.calls[1:]
    return message


class TextChoice:
    kinds = ("text_completion", "text_completion")
    """The `object` of a whole response, and of a piece."""

    def __init__(self, asked: TextRequest, source: Source) -> None:
        self._asked, self._tokenizer = asked, source.tokenizer
        self._sent = self._tokens = self._offset = 0

    def piece(self, sample: Sample) -> Json:
        """What is new since the last call."""
        first, self._tokens = self._tokens, len(sample.ids)
        text, self._sent = sample.text[self._sent :], len(sample.text)
        piece: Json = {"text": text, "logprobs": None, "finish_reason": sample.finish or None}
        if (count := self._asked.logprobs) is not None:
            spell, offsets = self._tokenizer.spelling, []
            for token in sample.ids[first:]:
                offsets.append(self._offset)
                self._offset += len(spell(token))
            piece["logprobs"] = {
                "tokens": list(map(spell, sample.ids[first:])),
                "token_logprobs": sample.logprobs[first:],
                "top_logprobs": [
                    {spell(x): p for x, p in top[:count][::-1]} for top in sample.top[first:]
                ],
                "text_offset": offsets,
            }
        return piece | ({"token_ids": sample.ids[first:]} if self._asked.return_token_ids else {})


class ChatChoice:
    kinds = ("chat.completion", "chat.completion.chunk")

    def __init__(
        self, asked: ChatRequest, chat: Conversation, source: Source, form: ChatFormat
    ) -> None:
        self._asked, self._chat, self._source, self._form = asked, chat, source, form
        self._tokens, self._opened = 0, ""
        self._sent = {"reasoning_content": 0, "content": 0}

    def piece(self, sample: Sample) -> Json:
        """What is new since the last call."""
        asked, first, self._tokens = self._asked, self._tokens, len(sample.ids)
        message: Json = {} if first else {"role": "assistant", "content": ""}
        finish = sample.finish or None
        if finish:
            whole = answer_of(sample, self._chat, asked, self._source, self._form)
            texts = (whole.reasoning or "", whole.content)
            if whole.calls:
                finish, message["tool_calls"] = "tool_calls", self._calls(whole)
                message |= {} if first else {"content": None}
        else:
            if not first:
                self._opened = opened_block(self._chat, sample.prompt, self._source)
            tools = self._chat.variables.get("tools", []) if asked.tool_choice == "auto" else []
            texts = self._form.read_start(self._opened + sample.text, tools)
        for (key, sent), text in zip(list(self._sent.items()), texts, strict=True):
            if len(text) > sent:
                message[key], self._sent[key] = text[sent:], len(text)
        piece: Json = {"delta" if asked.stream else "message": message, "finish_reason": finish}
        piece["logprobs"] = {"content": self._logprobs(sample, first)} if asked.logprobs else None
        return piece | ({"token_ids": sample.ids[first:]} if asked.return_token_ids else {})

    def _calls(self, message: Message) -> list[Json]:
        calls = []
        for index, call in enumerate(message.calls):
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            spelt = call | {"function": call["function"] | {"arguments": arguments}}
            calls.append(spelt | {"index": index} if self._asked.stream else spelt)
        return calls

    def _logprobs(self, sample: Sample, first: int) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            text = self._source.tokenizer.spelling(token)
            data = None if "\ufffd" in text else list(text.encode())
            return {"token": text, "logprob": logprob, "bytes": data}

        count = self._asked.top_logprobs
        return [
            entry(sample.ids[at], sample.logprobs[at])
            | {"top_logprobs": [entry(*pair) for pair in sample.top[at][:count]]}
            for at in range(first, len(sample.ids))
        ]
