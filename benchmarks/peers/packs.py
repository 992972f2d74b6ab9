"""The steps on which layouts are compared: the rows of `sft`, in packs of up to 512 tokens."""

import itertools
from typing import Any

import workloads as w

PACK_TOKENS = 512
WARM_UP_PACKS = 2
Row = tuple[list[int], int]


def packs_of(step: int, count: int, vocab_size: int) -> list[list[Row]]:
    """Rows go to the first pack with room, until one fits nowhere. Step 0 is a short warm-up."""
    most = count * PACK_TOKENS // 32 + 1
    packs: list[list[Row]] = [[] for _ in range(count if step else WARM_UP_PACKS)]
    for ids, prompt in w.sft_rows((step + 1) * most)[step * most :]:
        row = [token % vocab_size for token in ids], prompt
        roomy = [pack for pack in packs if tokens([*pack, row]) <= PACK_TOKENS]
        if not roomy:
            break
        roomy[0].append(row)
    return packs


def evened(packs: list[list[Row]]) -> list[list[Row]]:
    """As many packs and tokens, in rows of one length. Two to a pack keep attention's share."""
    length = round(sum(map(tokens, packs)) / (2 * len(packs)))
    stream = itertools.cycle(token for pack in packs for ids, _ in pack for token in ids)
    rows = [(list(itertools.islice(stream, length)), length // 2) for _ in range(2 * len(packs))]
    return [rows[i : i + 2] for i in range(0, len(rows), 2)]


def tokens(rows: list[Row]) -> int:
    return sum(len(ids) for ids, _ in rows)


def flops(rows: list[Row], config: dict[str, Any]) -> float:
    """Of the matrix products in a Llama's forward and backward passes, without any padding."""
    pairs = sum(w.causal_pairs(len(ids)) for ids, _ in rows)
    targets = sum(len(ids) - prompt for ids, prompt in rows)
    return 3 * w.forward_flops(config, tokens(rows), pairs, targets)
