"""llama.cpp's side of `decode`, through its C interface."""

import os
import sys
import time
from pathlib import Path

import llama_cpp as ll
import numpy as np
import workloads as w
from to_gguf import convert
from turns import Turns


class Decoder:
    def __init__(self, path: Path, sequences: int) -> None:
        ll.llama_backend_init()
        print(ll.llama_print_system_info().decode(), file=sys.stderr)
        model = ll.llama_model_load_from_file(bytes(path), ll.llama_model_default_params())
        settings = ll.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = int(os.environ["OMP_NUM_THREADS"])
        settings.n_seq_max, settings.n_batch = sequences, sequences * w.DECODE_PROMPT
        settings.n_ctx = sequences * 256
        if w.DTYPE == "float32":
            settings.type_k = settings.type_v = ll.GGML_TYPE_F32
            # Its flash attention rounds keys and values to fp16.
            settings.flash_attn_type = ll.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self._context = ll.llama_init_from_model(model, settings)
        self._batch = ll.llama_batch_init(settings.n_batch, 0, 1)

    def clear(self) -> None:
        ll.llama_memory_clear(ll.llama_get_memory(self._context), False)

    def next_tokens(self, rows: list[list[int]], position: int) -> list[list[int]]:
        batch, length = self._batch, len(rows[0])
        batch.n_tokens = len(rows) * length
        for i in range(batch.n_tokens):
            row, place = divmod(i, length)
            batch.token[i], batch.pos[i] = rows[row][place], position + place
            batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = 1, row, place == length - 1
        if status := ll.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        shape = len(rows), w.SMOLLM2_135M["vocab_size"]
        self.logits = np.ctypeslib.as_array(ll.llama_get_logits(self._context), shape)
        return self.logits.argmax(1)[:, None].tolist()

    def best_logprobs(self) -> list[float]:
        logits = self.logits.astype(float)
        return list(logits.max(1) - np.log(np.exp(logits).sum(1)))


def decode(turns: Turns, folder: Path, batch: int) -> None:
    decoder = Decoder(convert(folder), batch)
    while True:
        turns.begin()
        decoder.clear()
        drawn = [decoder.next_tokens(w.decode_prompts(batch), 0)]
        first = decoder.best_logprobs()
        began = time.perf_counter()
        for step in range(w.DECODE_TOKENS):
            drawn.append(decoder.next_tokens(drawn[-1], w.DECODE_PROMPT + step))
        seconds = time.perf_counter() - began
        tokens = np.concatenate(drawn, 1).tolist()
        turns.check = w.decode_check(tokens, first, decoder.best_logprobs())
        turns.end(batch * w.DECODE_TOKENS, seconds)


if __name__ == "__main__":
    _, folder, size = sys.argv[1:]
    decode(Turns(), Path(folder), int(size))
