"""A `Host` in this process, for tools, environments and agents that share a program's state."""

import asyncio
import copy
import threading
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from treadle.base.errors import InputError, naming
from treadle.rewards.host import Host, Named
from treadle.rewards.lookup import describe_failure, describe_named


class LocalHost:
    """It is asked as a `RewardProcess` is."""

    def __init__(self, hosted: Named, modules: dict[str, ModuleType], seconds: float) -> None:
        self._host, self._loop = Host(hosted, modules), asyncio.new_event_loop()
        self.descriptions = [describe_named(name, modules) for name in hosted.all]
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        with naming("environment" if hosted.environment else "tools"):
            try:
                self.programs = self.ask_host("describe").result(seconds)
            except TimeoutError:
                raise InputError(f"timed out after {seconds:g} s (grpo.reward_timeout)") from None

    def ask_host(self, method: str, *arguments: Any) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(
            self._answer(method, copy.deepcopy(arguments)), self._loop
        )

    async def _answer(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return await getattr(self._host, method)(*arguments)
        except InputError:
            raise
        except Exception as error:
            raise InputError(describe_failure(error)) from error

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
