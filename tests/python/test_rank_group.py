"""A leader and its followers, with methods that need no model."""

import math
import os
import random
import signal
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import rank_methods as methods
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import PATIENCE, children, is_running, job, listening_hosts
from treadle import engine
from treadle.base.errors import InputError, RankError
from treadle.distributed import child, cores, launcher, secret
from treadle.distributed.group import LeaderOnly, RankGroup
from treadle.recipe.sections import ParallelSettings

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@pytest.fixture(scope="class")
def rank_group():
    before = children(os.getpid()), engine.num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OMP_NUM_THREADS", raising=False)
        with RankGroup(ParallelSettings(dp=3), cores=7) as rank_group:
            yield rank_group
    assert (children(os.getpid()), engine.num_threads()) == before


class TestAGroupOfThree:
    def test_ranks_are_processes_that_share_the_cores(self, rank_group):
        assert len(set(rank_group.gather(methods.pid))) == 3
        assert rank_group.gather(methods.threads) == [2, 2, 2]

    def test_groups_hold_their_ranks_and_listen_on_loopback_alone(self, rank_group):
        needed = [[0, 1, 2], [0, 2], [1], [1, 2]]
        sums = rank_group.gather(methods.sum_of_ranks, rank_group.context, needed)
        assert sums == [[3, 2], [3, 1, 3], [3, 2, 3]]
        assert [listening_hosts(pid) for pid in rank_group.gather(methods.pid)] == [
            {"127.0.0.1"}
        ] * 3

    @settings(derandomize=True, deadline=None, database=None, max_examples=50)
    @given(JSON)
    def test_plain_values_arrive_unchanged(self, rank_group, value):
        assert rank_group.gather(methods.echo, value) == [value] * 3

    def test_every_field_of_a_row_arrives(self, rank_group):
        sample = engine.Completion(
            [4, 5],
            logprobs=[-0.1, -math.inf],
            advantage=1 / 3,
            ref_logprobs=[math.nan, -1e-30],
            finish_reason="length",
        )
        sample.entropy = [0.3, 0.7]
        groups = [
            engine.Group([1, 2], [sample, engine.Completion([6])], index=7, weight_version=3),
            engine.Group([3], [], routing=b"\0\xff"),
        ]
        for rows in (groups, [engine.Example([1, 2, 3], [-100, 2, 3])]):
            assert rank_group.gather(methods.fields, rows) == [methods.fields(rows)] * 3

    def test_a_buffer_may_change_once_its_method_returns(self, rank_group):
        data = bytearray(random.Random(0).randbytes(8 << 20))
        expected = zlib.crc32(data)
        assert rank_group.gather(methods.checksum, LeaderOnly(data)) == [expected, None, None]
        kept = rank_group.create(methods.checksum, data)
        data[-100:] = bytes(100)
        assert rank_group.gather(methods.echo, kept) == [expected] * 3

    def test_an_object_takes_calls_from_any_thread_and_ends_with_the_leaders(self, rank_group):
        first, second = rank_group.create(methods.make_tally), rank_group.create(methods.make_tally)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda amount, tally=first: tally.call("add", amount=amount), range(100)))
        second.call("add", 1)
        assert rank_group.gather(methods.totals) == [[1, 4950]] * 3
        del first
        assert rank_group.gather(methods.totals) == [[1]] * 3


def failure_of(action, kind=RankError, **parallel):
    before = children(os.getpid())
    with pytest.raises(kind) as caught, RankGroup(ParallelSettings(dp=2, **parallel)) as rank_group:
        action(rank_group, rank_group.gather(methods.pid)[1])
        time.sleep(PATIENCE)  # The leader is busy with something else.
    assert children(os.getpid()) == before
    return str(caught.value)


def test_a_mistake_that_only_a_follower_meets_is_the_users():
    message = failure_of(lambda t, _: t.call(methods.misbehave, t.context, 1, "input"), InputError)
    assert message == "actor rank 1: no such file here"


def test_a_followers_fault_is_reported_and_not_the_collective_that_it_breaks():
    def action(rank_group, _):
        rank_group.gather(methods.sum_of_ranks, rank_group.context, [[0, 1]])
        rank_group.call(methods.misbehave, rank_group.context, 1, "absent key")
        rank_group.call(methods.sum_of_ranks, rank_group.context, [[0, 1]])

    message = failure_of(action)
    assert message.startswith("actor rank 1: Traceback")
    assert message.endswith("KeyError: 'absent key'")


def test_a_rank_that_lives_but_never_comes_is_named(monkeypatch):
    def action(rank_group, _):
        monkeypatch.setattr(child, "SILENCE_SECONDS", 0.1)  # The wait for another cause.
        rank_group.call(methods.sum_of_ranks, rank_group.context, [[0, 1]], timeout=0.5, absent=1)

    assert failure_of(action).startswith("actor rank 1 seems stuck; actor rank 0: ")


def test_the_wait_for_an_answer_has_a_limit():
    message = failure_of(
        lambda t, _: t.gather(methods.misbehave, t.context, 1, "sleep"), timeout=1.0
    )
    assert message == "actor rank 1 seems stuck: no answer came within parallel.timeout"


def test_a_job_that_is_suspended_as_a_whole_goes_on():
    code = """if True:
        import rank_methods
        from treadle.distributed import child, group
        child.SILENCE_SECONDS = 2.0
        with group.RankGroup(group.ParallelSettings(dp=2)) as ranks:
            print(ranks.gather(rank_methods.pid)[1], flush=True)
            input()
            print(ranks.gather(rank_methods.echo, 5))
    """
    with job(sys.executable, "-c", code) as leader:
        follower = int(leader.stdout.readline())
        os.killpg(leader.pid, signal.SIGSTOP)
        time.sleep(2.5)
        os.killpg(leader.pid, signal.SIGCONT)
        time.sleep(0.5)
        assert leader.communicate("\n", PATIENCE) == ("[5, 5]\n", "")
        assert not is_running(follower)


def test_more_ranks_than_the_host_can_hold_are_never_started():
    before = children(os.getpid())
    with RankGroup(ParallelSettings(dp=1_000_000)) as rank_group:
        with pytest.raises(InputError, match="makes 1000000 ranks, more than this host's memory"):
            rank_group.call(methods.pid)
        assert children(os.getpid()) == before


@pytest.fixture
def environment(monkeypatch):
    def replace(text):
        monkeypatch.setattr(os, "environ", dict(word.split("=") for word in text.split()))

    return replace


LOOPBACK = "127.0.0.1"
SRUN = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=1"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        ("RANK=0", None),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=5", ("torchrun", 0, 2, "a", 5, True)),
        (
            f"{SRUN} RANK=0 WORLD_SIZE=8 MASTER_ADDR=a MASTER_PORT=5 "
            "TORCHELASTIC_USE_AGENT_STORE=True",
            ("torchrun", 0, 8, "a", 5, False),
        ),
        (f"{SRUN} SLURM_STEP_NODELIST=n[07-09,12],m1", ("srun", 3, 4, "n07", 20016, False)),
        (f"{SRUN} SLURM_JOB_NODELIST=r[1-2]n[3,4] MASTER_PORT=5", ("srun", 3, 4, "r1n3", 5, False)),
        (f"{SRUN} SLURM_STEP_NODELIST=n-7 MASTER_ADDR=n-7", ("srun", 3, 4, LOOPBACK, 20016, False)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 ENVIRONMENT=BATCH", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1", None),
    ],
)
def test_a_launchers_variables_give_the_rank(environment, variables, expected):
    environment(variables)
    assert launcher.find_launch() == (expected and launcher.LaunchInfo(*expected))


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=5", "does not set MASTER_ADDR"),
        ("RANK=one WORLD_SIZE=2", "RANK=one is not a whole number"),
        ("RANK=2 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=5", "rank 2 of 2"),
    ],
)
def test_broken_variables_are_named(environment, variables, complaint):
    environment(variables)
    with pytest.raises(InputError, match=complaint):
        launcher.find_launch()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 2.5),
        ("0::/a", {"a/cpu.max": "max 100000"}, math.inf),
        (
            "3:memory:/\n2:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "300", "cpu,cpuacct/a/cpu.cfs_period_us": "100"},
            3,
        ),
    ],
)
def test_a_containers_quota_bounds_the_cores(tmp_path, membership, files, expected):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.cpu_quota(tmp_path / "cgroup", tmp_path) == expected


def test_a_ticket_gives_the_secret_only_with_the_users_key(tmp_path, monkeypatch):
    monkeypatch.delenv("TREADLE_SECRET")
    monkeypatch.setenv("HOME", str(tmp_path))
    ticket = secret.new_ticket()
    shared = secret.secret_of(ticket)
    assert shared not in (secret.secret_of(secret.new_ticket()), *ticket.split(":"))
    assert (tmp_path / ".treadle/secret").stat().st_mode & 0o777 == 0o600
    monkeypatch.setenv("TREADLE_SECRET", "The key of another host.")
    with pytest.raises(InputError, match="not that of rank 0's"):
        secret.secret_of(ticket)
