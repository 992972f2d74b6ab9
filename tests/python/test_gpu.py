"""Whole commands on GPUs, and the choice of a GPU for each rank."""

import json
import os
import subprocess
import sys
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import treadle
from gpus import PRETEND, needs_gpus, pretend_device
from samples import GLM, LLAMA, REWARDS, ROOT, read_jsonl
from treadle import engine
from treadle.distributed import gpus
from treadle.distributed.context import RankContext
from treadle.distributed.group import RankGroup
from treadle.model.distributed import DistributedModel
from treadle.recipe.sections import ParallelSettings
from treadle.roles import messages, weight_sync
from treadle.roles.worker import Worker

RECIPE = {
    "task": "sft",
    "model": {"config": GLM, "dtype": "bfloat16"},
    "data": {"path": "task:reverse/train"},
    "train": {"steps": 4, "batch_size": 8, "micro_batch_tokens": 48},
    "optimizer": {"lr": 1e-2},
}
GRPO = ["task=grpo", "grpo.reward=[rewards.py:evens]", "grpo.max_completion_length=6"]
GRPO += ["grpo.logprob_gap_every=1"]


def on(count, *values):
    return pytest.param("cuda", *values, marks=needs_gpus(count))


@pytest.fixture
def run(cli, monkeypatch):
    """On the CPU it takes a GPU's kernels and precision."""

    def train(device, name, *overrides):
        if device == "cpu":
            monkeypatch.setenv("TREADLE_KERNELS", "aten")
        Path("recipe.yaml").write_text(json.dumps(RECIPE))
        Path("rewards.py").write_text(REWARDS)
        cli.ok("train", "recipe.yaml", f"train.device={device}", f"output={name}", *overrides)
        return read_jsonl(f"{name}/metrics.jsonl")

    return train


@pytest.mark.parametrize("device", ["cpu", on(1)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_kernel_for_a_gpu_agrees_with_its_reference(device, dtype):
    kernels = "aten" if device == "cpu" else "auto"
    checks = engine.check_kernels(device=device, dtype=dtype, kernels=kernels, seed=3)
    assert [check for check in checks if not check["passed"]] == []
    ours = {"cuda"} if device == "cuda" and engine.cuda_kernels_built() else set()
    assert {check["kernels"] for check in checks} == {"aten"} | (
        {"cudnn"} if device == "cuda" else set()
    ) | ours
    if device == "cuda" and not ours:
        pytest.skip("treadle's own kernels were not built: nvcc was not found")


@pytest.mark.parametrize("device", ["cpu", on(1)])
def test_auto_takes_a_gpu_if_there_is_one(device):
    if device == "cpu" and torch.cuda.device_count():
        pytest.skip("this machine has a GPU")
    source = treadle.Source(config=LLAMA)
    assert source.weights().dtype == {"cpu": "float32", "cuda": "bfloat16"}[device]
    assert source.load().device.startswith(device)


@pytest.mark.parametrize(
    ("device", "layout"),
    [
        ("cpu", "recompute"),
        on(1, "recompute"),
        *(on(2, axis) for axis in ("dp", "tp", "pp", "cp", "ep")),
    ],
)
def test_sft_learns_alike_under_any_layout(run, device, layout):
    overrides = {"recompute": ["train.recompute=full"], "ep": ["parallel.dp=2", "parallel.ep=2"]}
    expected = [row["loss"] for row in run(device, "one")]
    other = run(device, "other", *overrides.get(layout, [f"parallel.{layout}=2"]))
    assert expected[-1] < expected[0] - 0.5
    assert [row["loss"] for row in other] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("device", "placement"), [("cpu", "colocated"), on(1, "colocated"), on(1, "disaggregated")]
)
def test_grpo_samples_what_it_trains(run, device, placement):
    rows = run(device, "grpo", *GRPO, "grpo.beta=0.1", f"grpo.placement={placement}")
    assert len(rows) == 4
    assert all(row["logprob_gap/mean"] < 0.02 and row["grad_norm"] > 0 for row in rows)


@pytest.mark.parametrize(("device", "config"), [on(1, LLAMA), on(1, GLM)])
def test_decoding_replays_cuda_graphs_and_draws_the_same(device, config, monkeypatch):
    model = treadle.Source(config=config, device=device).load()

    def draw():
        rollout = model.sample([[5, 6, 7], [8] * 20], n=3, max_tokens=12)
        drawn = [(c.ids, c.logprobs) for group in rollout for c in group.completions]
        return drawn, rollout._replayed_steps

    replayed, steps = draw()
    assert steps == 11
    monkeypatch.setenv("TREADLE_CUDA_GRAPHS", "0")
    assert draw() == (replayed, 0)


class WorkerInThread:
    """As a `WorkerConnection`, since only this process has the pretend device."""

    def __init__(self, held):
        self.held, self.host, self.is_local, self.lost = held, None, True, None
        self.spec, self.requests, self._replies = SimpleNamespace(name="rollout 0"), [], deque()
        self.worker = Worker(held.enter_context(RankGroup(ParallelSettings())), None, None)
        self._thread = held.enter_context(ThreadPoolExecutor(1))

    def post(self, request):
        self.requests.append(type(request))
        self._replies.append(self._thread.submit(self.worker.handle, request))

    def reply(self):
        return self._replies.popleft().result()

    def ask(self, request):
        self.post(request)
        return self.reply()


def test_only_a_sampler_on_another_device_gets_its_weights_without_the_host(monkeypatch):
    pretend_device()
    monkeypatch.setattr(weight_sync, "BUCKET_BYTES", 4096)
    weights, rows = treadle.Source(config=LLAMA).weights(dtype="bfloat16"), [[5, 6, 7, 8]]
    with ExitStack() as held:
        own = replace(weights, device=f"{PRETEND}:0", seed=1)
        model = DistributedModel(held.enter_context(RankGroup(ParallelSettings())), own)
        sender, workers = weight_sync.WeightSender(model), [WorkerInThread(held) for _ in range(2)]
        for index, worker in enumerate(workers):
            described = json.dumps(vars(replace(weights, device=f"{PRETEND}:{index}")))
            sender.connect(worker, worker.ask(messages.Load(described, "")).devices)
            assert worker.worker._model.score(rows) != model.score(rows)
        assert [messages.MapRing in worker.requests for worker in workers] == [True, False]

        with monkeypatch.context() as patch:
            patch.delattr(DistributedModel, "read_weights")
            sender.send(workers[1:])
        assert workers[1].worker._model.score(rows) == model.score(rows)
        sender.send(workers)
        assert all(worker.worker._model.score(rows) == model.score(rows) for worker in workers)


NCCL_ALONE = """
import torch
from treadle.distributed.context import RankContext
place = RankContext(0)
place.gpu = "cuda:0"
place.make_groups([(0,)], timeout=3)
(group,) = place._groups.values()
x = torch.ones(4, device="cuda")
group.allreduce([x]).wait()
print(x.sum().item(), flush=True)
torch.cuda._sleep(40 * 10**9)
group.allreduce([x]).wait()
torch.cuda.synchronize()
"""


@pytest.mark.parametrize("device", [on(1)])
def test_a_collective_that_outlasts_the_timeout_ends_the_process_with_status_1(device):
    ended = subprocess.run([sys.executable, "-c", NCCL_ALONE], capture_output=True, text=True)
    assert ended.stdout.split()[-1:] == ["4.0"], ended.stderr
    assert ended.returncode == 1
    assert "treadle: error: a transfer between GPUs failed or outlasted" in ended.stderr


def test_a_missing_gpu_is_named(cli):
    with pytest.raises(treadle.InputError, match=r"device=cuda:99, but torch finds \d+ GPUs"):
        treadle.Source(config=LLAMA, device="cuda:99").load()
    with pytest.raises(treadle.InputError, match="device=tpu is not one of"):
        treadle.Source(config=LLAMA, device="tpu").load()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 11),
        ({"RANK": "11", "WORLD_SIZE": "16", "LOCAL_RANK": "3"}, 3),
        ({"SLURM_STEP_NUM_TASKS": "16", "SLURM_LOCALID": "3"}, 3),
        ({"SLURM_STEP_NUM_TASKS": "1", "SLURM_LOCALID": "0"}, 11),
        ({"SLURM_LOCALID": "0"}, 11),
    ],
)
def test_a_launcher_says_which_gpu_a_rank_takes(monkeypatch, variables, expected):
    monkeypatch.setattr(gpus.os, "environ", variables)
    assert gpus.local_rank(11) == expected


def test_a_role_takes_the_gpu_after_those_of_the_roles_before_it(monkeypatch):
    taken = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 100)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=i))
    weights = replace(treadle.Source(config=LLAMA).weights(), device="cuda")
    with (
        pytest.raises(treadle.InputError, match="device=cuda:99"),  # The engine is not deceived.
        RankGroup(ParallelSettings(), first_rank=199) as rank_group,
    ):
        DistributedModel(rank_group, weights)
    assert taken == [99]


def test_the_members_of_a_group_give_nccl_one_name_and_other_groups_another(monkeypatch):
    def join(rank):
        context = RankContext(rank, store)
        context.gpu = f"cuda:{rank}"
        context.make_groups([(0, 1), (0, 2), (0, 1, 2)], timeout=60)
        return context

    def nccl(store, rank, size, options, *device):
        names.append((options.group_name, size))
        return SimpleNamespace(abort=lambda: None)

    c10d, names, store = torch._C._distributed_c10d, [], torch.distributed.HashStore()
    nccl.Options = SimpleNamespace
    for name in ("ProcessGroupNCCL", "ProcessGroupNCCLLazy"):
        monkeypatch.setattr(c10d, name, nccl, raising=False)
    register = c10d.ProcessGroup._register_backend
    monkeypatch.setattr(
        c10d.ProcessGroup,
        "_register_backend",
        lambda group, device, *rest: device.type == "cpu" and register(group, device, *rest),
    )
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with ThreadPoolExecutor(3) as pool:
        for context in list(pool.map(join, range(3))):
            context.close()
    assert sorted((size, count) for (_, size), count in Counter(names).items()) == [
        (2, 2),
        (2, 2),
        (3, 3),
    ]


def test_two_ranks_of_a_role_cannot_share_a_gpu():
    gpus.require_apart("actor", ["a", "b"])
    with pytest.raises(treadle.InputError, match="3 ranks, which need a GPU each, and found 2"):
        gpus.require_apart("actor", ["a", "b", "a"])


def test_the_gpu_benchmark_runs_at_a_tiny_size():
    command = [sys.executable, ROOT / "benchmarks/gpu/run.py", "--tiny"]
    table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    names = [line.split()[0] for line in table.splitlines()[2:]]
    assert names == ["sft", "lora", "decode", "grpo", "glm"]
