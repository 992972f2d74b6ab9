import argparse
import json

from treadle import _plan
from treadle.base.errors import InputError
from treadle.base.progress import note
from treadle.commands import add_overrides
from treadle.plan import local, pricing, text
from treadle.plan.hardware import Hardware, read_gpu
from treadle.plan.inputs import PlanInputs
from treadle.plan.slurm import batch_script
from treadle.recipe.loading import load_recipe
from treadle.recipe.roles import world_size

_MOST_RANKS = 2**16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file or a built-in name")
    add_overrides(parser, "cluster.gpu=h100")
    parser.add_argument("--json", action="store_true", help="print JSON, not text")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--search", action="store_true", help="find the best layouts that fit")
    modes.add_argument("--graph", action="store_true", help="print a rank's training graph")
    modes.add_argument("--slurm", action="store_true", help="print a batch script")
    parser.add_argument("--gpus", type=int, metavar="N", help="for --search; the recipe's count")
    parser.add_argument("--rank", type=int, metavar="R", help="for --graph; 0 by default")
    parser.add_argument("--measure", action="store_true", help="measure this machine again")


def run(args: argparse.Namespace) -> None:
    recipe = load_recipe(args.recipe, args.overrides)
    _check(args, recipe.cluster.gpu)
    if args.slurm and recipe.cluster.gpu and recipe.train.device == "cpu":
        raise InputError("--slurm would book GPUs for train.device=cpu; set cluster.gpu=null")
    inputs, gpu, dtype = PlanInputs.of(recipe), recipe.cluster.gpu, recipe.model.dtype
    ranks = world_size(recipe)
    # A layout that the model refuses is refused before the machine is measured.
    outline = read_gpu(gpu, dtype) if gpu else local.unmeasured(min(ranks, _MOST_RANKS), dtype)
    inputs.check_roles(outline)
    if args.graph or not gpu:
        graph, before, after = _plan.rank_graph(inputs.request(outline), args.rank or 0)
        if args.graph and not args.json:
            print(text.graph_text(graph, before, after))
            return

    def hardware(ranks: int, *, anew: bool = False) -> Hardware:
        return outline if gpu else local.measured(ranks, dtype, anew=anew)

    own = hardware(ranks, anew=args.measure)
    plan = pricing.price(inputs, own)
    if args.graph:
        plan["graph"] = graph
    if args.search:
        ranks = args.gpus or ranks
        plan["search"] = pricing.search(inputs, hardware(ranks), plan, ranks)
    if args.slurm:
        plan["slurm"] = batch_script(recipe, [args.recipe, *args.overrides], plan, own)
        if not plan["fits"]:
            note("warning: the plan does not fit in memory; without --slurm it says what to change")

    if args.json:
        print(json.dumps(plan, indent=2))
    elif args.search:
        print(text.search_text(plan, plan["search"], ranks))
    else:
        print(plan.get("slurm") or text.plan_text(plan, inputs))


def _check(args: argparse.Namespace, gpu: str | None) -> None:
    for option, mode, least in (("gpus", "search", 1), ("rank", "graph", 0)):
        if (value := getattr(args, option)) is None:
            continue
        if not getattr(args, mode):
            raise InputError(f"--{option} needs --{mode}")
        if not least <= value <= _MOST_RANKS:
            raise InputError(f"--{option}={value} must be from {least} to {_MOST_RANKS}")
    if args.measure and gpu:
        raise InputError(f"--measure is for this machine, but cluster.gpu={gpu}; set it to null")
