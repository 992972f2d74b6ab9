"""The devices that a plan is for, and the files that describe kinds of GPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from treadle.base.errors import InputError, naming
from treadle.base.files import read_text
from treadle.recipe import yaml_text
from treadle.recipe.sections import Count, Section, built_in_gpus

GIB = 2**30
_NVLINK_LATENCY, _NETWORK_LATENCY = 5e-6, 15e-6
_Amount = Annotated[float, Field(ge=1e-6, le=1e9)]
_Share = Annotated[float, Field(ge=1e-6, le=1)]


@dataclass(frozen=True)
class Hardware:
    """src/plan/hardware.h explains the numbers. Left alone, rates serve for memory only."""

    name: str
    dtype: str
    memory_bytes: float
    reserved_bytes: float = 0
    fragmentation: float = 0
    activation_dtype: str = "float32"
    matrix_rate: float = 1
    attention_rate: float = 1
    sparse_rate: float = 1
    memory_rate: float = 1
    op_seconds: float = 0
    domain: int = 1
    near_rate: float = 1
    near_latency: float = 0
    far_rate: float = 1
    far_latency: float = 0
    stages_messages: bool = False
    concurrent_ranks: int = 0
    gpus_per_node: int = 0


class _Efficiency(Section):
    matrix: _Share
    attention: _Share
    sparse: _Share
    memory: _Share
    links: _Share


class _Gpu(Section):
    tflops: dict[Literal["bfloat16", "float32"], _Amount]
    memory_gib: _Amount
    memory_gb_per_s: _Amount
    gpus_per_node: Count
    nvlink_domain: Count
    nvlink_gb_per_s: _Amount
    network_gb_per_s: _Amount
    efficiency: _Efficiency
    op_microseconds: Annotated[float, Field(ge=0, le=1e9)]
    reserved_gib: Annotated[float, Field(ge=0, le=1e9)]
    fragmentation: Annotated[float, Field(ge=0, le=1)]


def read_gpu(name: str, dtype: str) -> Hardware:
    """`name` is the recipe's cluster.gpu, and `dtype` its model.dtype."""
    path, dtype = built_in_gpus().get(name, Path(name)), "bfloat16" if dtype == "auto" else dtype
    with naming("cluster.gpu"):
        try:
            gpu = _Gpu.model_validate(yaml_text.parse(read_text(path), path))
        except ValidationError as errors:
            error = errors.errors()[0]
            if not error["loc"]:
                raise InputError(f"{path} should be a mapping with keys such as tflops") from None
            raise InputError(
                f"{path}: {'.'.join(map(str, error['loc']))}: {error['msg']}"
            ) from None
        peaks = {str(key): 1e12 * value for key, value in gpu.tflops.items()}
        if dtype not in peaks:
            raise InputError(f"{path} gives no tflops for model.dtype={dtype}")
    share = gpu.efficiency
    return Hardware(
        name=path.stem,
        dtype=dtype,
        memory_bytes=gpu.memory_gib * GIB,
        reserved_bytes=gpu.reserved_gib * GIB,
        fragmentation=gpu.fragmentation,
        activation_dtype=dtype,
        matrix_rate=peaks[dtype] * share.matrix,
        attention_rate=peaks[dtype] * share.attention,
        sparse_rate=peaks[dtype] * share.sparse,
        memory_rate=1e9 * gpu.memory_gb_per_s * share.memory,
        op_seconds=1e-6 * gpu.op_microseconds,
        domain=gpu.nvlink_domain,
        near_rate=1e9 * gpu.nvlink_gb_per_s * share.links,
        near_latency=_NVLINK_LATENCY,
        far_rate=1e9 * gpu.network_gb_per_s * share.links,
        far_latency=_NETWORK_LATENCY,
        gpus_per_node=gpu.gpus_per_node,
    )
