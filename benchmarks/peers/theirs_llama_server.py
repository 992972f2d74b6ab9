"""llama.cpp's side of `serve`: the `llama-server` on the path, with weights and cache in fp32."""

import os
import sys
from pathlib import Path

import clients
from to_gguf import convert
from turns import Turns

if __name__ == "__main__":
    _, folder, size = sys.argv[1:]
    threads = os.environ["OMP_NUM_THREADS"]
    # Its flash attention rounds keys and values to fp16.
    options = (
        f"-t {threads} -tb {threads} -np {size} -c {256 * int(size)} -ctk f32 -ctv f32 -fa off"
    )
    command = ["llama-server", "-m", str(convert(Path(folder))), *options.split()]
    clients.take_turns(Turns(), [*command, "--cache-ram", "0"], int(size))
