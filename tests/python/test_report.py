"""What a run shows of itself: trace.json, tensorboard/ and report.html."""

import json
import random
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import traces
from samples import LLAMA, grpo_recipe, read_jsonl, sft_recipe, write_jsonl
from selenium import webdriver
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from treadle.recipe.loading import load_recipe
from treadle.telemetry.report.bottleneck import find_bottleneck
from treadle.telemetry.report.curves import Series
from treadle.telemetry.report.page import Report

MARKUP = "</script></pre><script>document.title='x'</script><img src=x><b>&amp; \"é\" {{ 1 }}"


@pytest.fixture
def browser(tmp_path):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("the report's browser test needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in ("headless", "no-sandbox", "host-resolver-rules=MAP * ~NOTFOUND"):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def test_a_browser_shows_curves_timeline_and_samples_whose_markup_stays_text(cli, browser):
    rows = [{"prompt": [{"role": "user", "content": MARKUP}]}]
    cli.ok("train", grpo_recipe(rows, grpo={"beta": 0.1, "rollout_micro_batch": 2}), "output=<i>")
    samples = read_jsonl("<i>/samples.jsonl")
    write_jsonl("<i>/samples.jsonl", [s | {"completion": f"\n{MARKUP}"} for s in samples])
    assert cli.ok("report", "<i>").out == "<i>/report.html\n"
    browser.get(Path("<i>/report.html").absolute().as_uri())

    def each(selector, value="e.textContent"):
        found = "[...document.querySelectorAll(arguments[0])]"
        return browser.execute_script(f"return {found}.map(e => {value})", selector)

    assert (browser.title, each("script, img, b, i, link, a")) == ("<i> · treadle", [])
    assert each(".completion") == [f"\n{MARKUP}"] * 6
    assert each(".prompt") == [f"user: {MARKUP}"] * 6
    rewards = sorted(sample["reward"] for sample in samples if sample["step"] == 2)
    shown = list(map(float, each("article strong")))
    assert shown == pytest.approx(rewards[:-4:-1] + rewards[:3], abs=1e-3)
    titles = {title.strip() for title in each("figcaption", "e.firstChild.data")}
    assert {"Reward", "Loss", "KL", "Entropy", "Completion length", "Tokens a second"} < titles
    assert min(each("polyline", "e.getBoundingClientRect().width")) > 100
    assert each(".lanes > span") == ["rollout", "reward", "reference", "actor", "seconds"]
    assert len(each("rect[data-kind=sampling]")) == 2
    assert min(each("rect", "e.getBoundingClientRect().width")) > 0
    assert "% of a step" in each("#bottleneck")[0]
    browser.set_window_size(400, 800)
    assert each("html", "e.scrollWidth <= innerWidth") == [True]
    assert browser.get_log("browser") == []


def test_a_report_can_be_made_of_logs_that_are_half_written(cli):
    cli.ok("train", grpo_recipe())
    page = Path("run/report.html")
    assert "Timeline of step 2" in page.read_text()
    for log in map(Path("run").joinpath, ("metrics.jsonl", "samples.jsonl", "trace.json")):
        log.write_bytes(log.read_bytes()[:-30])
    cli.ok("report", "run")
    assert "Best samples of step 1" in page.read_text()
    assert "has steps 1 to 1" in cli.refused("report", "run", "--step", 2)
    assert "not a run's folder" in cli.refused("report", ".")
    Path("run/metrics.jsonl").unlink()
    assert "has not finished a step" in cli.refused("report", "run")


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


def test_a_long_runs_report_is_small_and_reads_only_the_newest_of_its_logs(cli):
    cli.ok("train", grpo_recipe())
    run, rng = Path("run"), random.Random(0)
    sample = read_jsonl(run / "samples.jsonl")[0]
    event = (run / "trace.json").read_text().splitlines()[-2].replace('"save"', '"sample"')

    def log(steps):
        values = ({"step": n} | dict.fromkeys(("loss", "eval_loss"), rng.random()) for n in steps)
        for name, lines in {
            "metrics.jsonl": map(json.dumps, values),
            "samples.jsonl": (json.dumps(sample | {"step": n, "prompt": f"p{n}."}) for n in steps),
            "trace.json": (event.replace('"step":2', f'"step":{n}') for n in steps),
        }.items():
            with (run / name).open("a") as file:
                file.writelines(line + "\n" for line in lines)

    log(range(3, 20_000))
    (report := Report(run)).write()
    log(range(20_000, 20_010))
    before = bytes_read()
    page = report.write().read_text()
    assert bytes_read() - before < (run / "metrics.jsonl").stat().st_size / 3
    assert len(page) < 30_000
    assert page == Report(run).write().read_text()
    for step in (3, 12_345, 20_009):
        page = report.write(step).read_text()
        assert f"p{step}." in page
        assert f"sample, step {step}:" in page


def test_a_curves_points_are_means_of_equal_runs_of_steps():
    series, values = Series(10), random.Random(0).choices(range(100), k=150)
    for step, value in enumerate(values):
        series.add(step, value)
    expected = [fmean(values[start : start + 16]) for start in range(0, 150, 16)]
    assert [mean.value for mean in series.means] == pytest.approx(expected)


def test_tensorboard_and_the_trace_hold_each_step_once_after_a_resume(cli):
    cli.ok("train", sft_recipe(train={"steps": 3, "save_every": 2}))
    for later in ("run/model", "run/checkpoints/step-000003"):
        shutil.rmtree(later)
    cli.ok("train", "recipe.yaml", "train.steps=4", "optimizer.lr=0.1")
    board, metrics = EventAccumulator("run/tensorboard").Reload(), read_jsonl("run/metrics.jsonl")
    assert set(board.Tags()["scalars"]) == metrics[0].keys() - {"step"}
    for key in board.Tags()["scalars"]:
        assert [event.step for event in board.Scalars(key)] == [1, 2, 3, 4]
        assert [e.value for e in board.Scalars(key)] == pytest.approx([m[key] for m in metrics])
    steps = traces.read_spans("run", "global_step")
    times = [line["step_time"] for line in metrics]
    assert [span.end - span.begin for span in steps] == pytest.approx(times, abs=2e-6)
    assert traces.tracks("run") == {("controller", 0), ("actor", 0)}


def test_the_trace_shows_each_pipeline_stage_and_its_idle_share_is_logged(cli):
    recipe = sft_recipe(model={"config": LLAMA | {"num_hidden_layers": 2}})
    cli.ok("train", recipe, "parallel.pp=2", "train.micro_batch_tokens=9")
    assert traces.tracks("run") == {("controller", 0), ("actor", 0), ("actor", 1)}
    for line in read_jsonl("run/metrics.jsonl"):
        forward, backward, waits = (
            traces.read_spans("run", name, line["step"]) for name in ("forward", "backward", "wait")
        )
        places = [
            {(s.args["stage"], s.args["micro_batch"]) for s in x} for x in (forward, backward)
        ]
        assert places[0] == places[1] > {(0, 0), (0, 1), (1, 0)}
        assert {(span.rank, span.args["stage"]) for span in forward} == {(0, 0), (1, 1)}
        assert fmean(span.end - span.begin for span in waits) > 0
        assert 0 < line["perf/pipeline_idle_share"] < 1
    assert "its pipeline stands idle" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "seconds", "finding", "setting"),
    [
        ("rollout_micro_batch=1", (7, 0, 0, 3), "Sampling takes 70%", "grpo.rollout_micro_batch"),
        ("beta=0", (1, 8, 0, 1), "Rewarding takes 80%", "grpo.placement=rollout_apart"),
        ("placement=rollout_apart", (6, 0, 0, 5), "wait for each other", "grpo.max_staleness=1"),
        ("placement=rollout_apart", (9, 0, 0, 2), "Sampling takes 90%", "rollout.replicas"),
        ("placement=rollout_apart", (2, 0, 5, 4), "The reference takes 50%", "=disaggregated"),
        ("placement=rollout_apart", (6, 0, 4, 5), "Training takes 50%", "parallel.dp"),
        ("placement=disaggregated", (2, 0, 5, 9), "Training takes 90%", "parallel.dp"),
    ],
)
def test_the_bottleneck_is_named_with_a_setting(cli, settings, seconds, finding, setting):
    names = ("rollout", "reward", "refer_inference", "actor_train")
    line = {f"perf/sum/{name}_time": value for name, value in zip(names, seconds, strict=True)}
    recipe = load_recipe(grpo_recipe(), [f"grpo.{settings}"])
    found = find_bottleneck(recipe, [{"step_time": 99}, line | {"step_time": 10}])
    assert finding in found.finding
    assert setting in found.remedy


def test_replicas_without_a_micro_batch_do_not_count_as_sampling(cli):
    apart = ["grpo.placement=rollout_apart", "rollout.replicas=4", "grpo.rollout_micro_batch=4"]
    line = {"step_time": 10, "perf/sum/rollout_time": 8, "perf/sum/actor_train_time": 2}
    found = find_bottleneck(load_recipe(grpo_recipe(), apart), [line])
    assert "Sampling takes 80%" in found.finding
    assert "Lower grpo.rollout_micro_batch" in found.remedy
