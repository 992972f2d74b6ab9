"""Plays a run's episodes, each by itself: with tools and an environment, or through an agent."""

import asyncio
import itertools
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from treadle.agents.agent_session import AgentSession
from treadle.agents.chat_format import ChatFormat
from treadle.agents.endpoint import Endpoint
from treadle.agents.episode import Episode
from treadle.agents.generator import EventLoop, Generator
from treadle.agents.responses import answer_of
from treadle.base.errors import InputError, naming
from treadle.data.forms import Conversation, Message
from treadle.data.sets import Prompt
from treadle.model.distributed import Advance
from treadle.model.source import Source
from treadle.model.tokenizer import MAX_TOKENS
from treadle.recipe.sections import GrpoSettings
from treadle.rewards.local_host import LocalHost
from treadle.rewards.process import RewardProcess

_COMMON = ("temperature", "top_k", "top_p", "min_p", "stop_tokens", "seed", "step")


class Player:
    def __init__(
        self, settings: GrpoSettings, source: Source, process: RewardProcess | LocalHost
    ) -> None:
        """It refuses a template that cannot do what the settings need."""
        self._settings, self._source, self._process = settings, source, process
        self.format, self._limit = ChatFormat(source), source.info.position_limit or MAX_TOKENS
        if process.programs.tools:
            self._try_template(process.programs.tools)
        self._events, self._keys = EventLoop(), itertools.count()
        self._sessions: dict[str, AgentSession] = {}
        self._endpoint = Endpoint(source, self.format, lambda key, _: self._sessions.get(key))
        if settings.agent:
            port = self._events.start(self._endpoint.listen("127.0.0.1", 0)).result()
            self._address = f"http://127.0.0.1:{port}/v1"

    def _try_template(self, tools: list[dict[str, Any]]) -> None:
        with naming("grpo.tools" if self._settings.tools else "grpo.environment"):
            self.format.require_tools()
            self.format.prompt(
                Conversation([Message("user", str(tools))], 1, {"tools": tools}), MAX_TOKENS
            )

    def close(self) -> None:
        if self._settings.agent:
            self._events.start(self._endpoint.close()).result()
        self._events.close()

    def play(
        self,
        prompts: Sequence[Prompt],
        options: dict[str, Any],
        advance: Advance,
        check: Callable[[], None],
    ) -> Future[list[Episode]]:
        """Each prompt's, in turn. `options` are as for `Model.sample`.

        The sampler's errors are raised, and those of the user's code lie in the result.
        """
        generator, episodes = Generator(self._source, self._events), []
        for place, member in itertools.product(range(len(prompts)), range(options["n"])):
            own = {"index": options["first_index"] + place, "member": member, "affinity": place}
            request = {key: options[key] for key in _COMMON} | own
            episodes.append(Episode(next(self._keys), request=request, left=options["max_tokens"]))

        async def one(episode: Episode) -> None:
            prompt = prompts[episode.request["affinity"]]
            with naming(prompt.row.where):
                play = self._run_agent if self._settings.agent else self._use_tools
                await play(episode, prompt, generator)

        async def all_of_them() -> list[Episode]:
            tasks = [asyncio.create_task(one(episode)) for episode in episodes]
            try:
                await asyncio.gather(*tasks)
            except BaseException:
                for task in tasks:
                    task.cancel()
                self._process.ask_host("discard", [episode.key for episode in episodes])
                raise
            for start in () if self._settings.reward else range(0, len(episodes), options["n"]):
                _punish_overruns(episodes[start : start + options["n"]])
            return episodes

        return generator.run(all_of_them(), advance, check)

    def rehearse(self, prompt: Prompt) -> tuple[Episode, list[int]]:
        """An episode that has begun, and the ids that the model would be given."""
        episode = Episode(next(self._keys))
        if self._settings.agent:
            return episode, prompt.ids
        with naming(prompt.row.where):
            chat = self._events.start(self._begin(episode, prompt)).result()
            return episode, self.format.prompt(chat, self._limit)

    def release(self, episodes: Sequence[Episode]) -> None:
        """Once the rewards have seen their environments, others may use those."""
        self._process.ask_host("release", [episode.key for episode in episodes])

    async def _ask(self, who: str, method: str, episode: Episode, *arguments: Any) -> Any:
        seconds = self._settings.reward_timeout
        answer = asyncio.wrap_future(self._process.ask_host(method, episode.key, *arguments))
        limit = asyncio.create_task(episode.idle_for(seconds))
        try:
            await asyncio.wait([answer, limit], return_when=asyncio.FIRST_COMPLETED)
            with naming(who):
                if not answer.done():
                    raise InputError(f"timed out after {seconds:g} s (grpo.reward_timeout)")
                return answer.result()
        finally:
            answer.cancel()
            limit.cancel()

    async def _begin(self, episode: Episode, prompt: Prompt) -> Conversation:
        assert prompt.chat
        tools, text = await self._ask("grpo.environment", "begin", episode, prompt.row.columns)
        *earlier, last = prompt.chat.messages
        messages = [*earlier, replace(last, content=last.content + text)]
        if not messages[-1].content and len(messages) == 1:
            raise InputError("the row has no prompt, and the environment's reset returns no text")
        episode.prompt = [message.as_dict() for message in messages]
        variables = {key: value for key, value in prompt.chat.variables.items() if key != "tools"}
        return Conversation(
            messages, len(messages), variables | ({"tools": tools} if tools else {})
        )

    async def _use_tools(self, episode: Episode, prompt: Prompt, generator: Generator) -> None:
        chat, reply = await self._begin(episode, prompt), list[int]()
        ids = self.format.prompt(chat, self._limit)
        if len(ids) >= self._limit:
            raise InputError(
                f"with its tools, the prompt fills the model's {self._limit} positions"
            )
        episode.left = min(episode.left, self._limit - len(ids))
        for rounds in itertools.count():
            sample = await episode.sample(generator, ids, reply, episode.left)
            place = len(chat.messages)
            chat.messages.append(answer := answer_of(sample, chat, None, self._source, self.format))
            if not answer.calls or rounds == self._settings.max_tool_calling_iterations:
                break
            chat.messages.extend(
                await asyncio.gather(*(self._call(episode, c) for c in answer.calls))
            )
            reply = self.format.after(chat, place, sample.ids, MAX_TOKENS)
            if len(reply) >= episode.left:
                del chat.messages[place + 1 :]
                episode.finish = "length"
                break
            ids = sample.prompt + sample.ids + reply
        episode.tell(chat.messages)
        episode.reward = await self._ask("grpo.environment: get_reward", "reward", episode)

    async def _call(self, episode: Episode, call: dict[str, Any]) -> Message:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        text, failed = await self._ask(f"the tool {name}", "call", episode, name, arguments)
        episode.calls, episode.failures = episode.calls + 1, episode.failures + failed
        return Message("tool", text, extra={"name": name, "tool_call_id": call["id"]})

    async def _run_agent(self, episode: Episode, prompt: Prompt, generator: Generator) -> None:
        key = secrets.token_urlsafe()
        session = AgentSession(episode, generator, self._source, self.format, self._limit)
        self._sessions[key] = session
        try:
            given = (self._address, key, prompt.row.columns)
            episode.reward, failure = await self._ask("grpo.agent", "run_agent", episode, *given)
        finally:
            self._sessions.pop(key).close()
        # To run out of tokens is the model's doing, and few agents catch the error that says so.
        episode.overran = bool(failure and session.has_refused and episode.samples)
        if failure and not episode.overran:
            raise InputError(f"grpo.agent: {failure}")
        if not episode.samples:
            raise InputError("grpo.agent: it returned without a call to its base_url")


def _punish_overruns(group: Sequence[Episode]) -> None:
    """With no reward at all, they would fare better than wrong answers."""
    worst = min(0.0, *(episode.reward or 0.0 for episode in group))
    for episode in group:
        episode.reward = worst if episode.overran else episode.reward
