"""treadle under one layout, with one core for each rank."""

import itertools
import json
import os
import sys
from pathlib import Path

import packs
import treadle
import workloads as w
from treadle.distributed.group import RankGroup, call_method
from treadle.model.distributed import DistributedModel
from treadle.recipe.sections import ParallelSettings
from turns import Turns


def main(turns: Turns, folder: str, count: str, shapes: str, layout: str) -> None:
    settings, source = ParallelSettings(**json.loads(layout)), treadle.Source(Path(folder))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: settings.ranks])
    with RankGroup(settings) as rank_group:
        rank_group.expect(packs.PACK_TOKENS // 2, 0.5)
        model = DistributedModel(rank_group, source.weights())
        trainer = model.make_trainer(micro_batch_tokens=packs.PACK_TOKENS)
        for step in itertools.count():
            batch = packs.packs_of(step, int(count), source.info.vocab_size)
            rows = list(itertools.chain(*(packs.evened(batch) if shapes == "equal" else batch)))
            examples = [treadle.Example(ids, [-100] * n + ids[n:]) for ids, n in rows]
            turns.begin()
            trainer.call("forward_backward", examples, last=True)
            stats = trainer.call("optim_step", w.LEARNING_RATE)
            # The gather also waits for every rank to have ended its step.
            optimizer_bytes = max(
                rank_group.gather(call_method, trainer, "__getattribute__", "optimizer_bytes")
            )
            turns.check = [stats.loss, optimizer_bytes, stats.idle_share or 0.0]
            turns.end(packs.flops(rows, source.config))


if __name__ == "__main__":
    main(Turns(), *sys.argv[1:])
