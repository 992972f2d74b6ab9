"""The Llama of `workloads.write_model`, for llama.cpp."""

import json
from pathlib import Path

import gguf
import workloads as w
from safetensors.numpy import load_file


def convert(folder: Path) -> Path:
    if (path := folder / f"{w.DTYPE}.gguf").exists():
        return path
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    out = gguf.GGUFWriter(path, "llama")
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    out.add_vocab_size(config["vocab_size"])
    out.add_tokenizer_model("llama")
    out.add_token_list([f"▁t{token}" for token in range(config["vocab_size"])])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            # Its rope turns neighbouring channels, where transformers' turns a head's two halves.
            halves = tensor.reshape(count, 2, -1, tensor.shape[1])
            tensor = halves.transpose(0, 2, 1, 3).reshape(tensor.shape)
        is_rounded = w.DTYPE == "bfloat16" and tensor.ndim > 1
        dtype = gguf.GGMLQuantizationType["BF16" if is_rounded else "F32"]
        own = names.get_name(name, try_suffixes=[".weight"])
        out.add_tensor(own, gguf.quantize(tensor, dtype), raw_dtype=dtype)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path
