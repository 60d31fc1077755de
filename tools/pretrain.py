"""Pretrain several seeds at once on a GPU, into the cache where their runs will look.

    python tools/pretrain.py bdql --seeds 0 1 2 --config configs/bdql/hopper_medium.yaml

Any other option is one of the script's. Each seed keeps its own weights and random draws.
"""

import copy
import dataclasses
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from tqdm import tqdm

from scripts import bdql, command_line, make_stage, natural, script

STAGES = {"actor": "cloning", "critic": "sarsa", "model": "modelling"}
# vmap would run these once for each seed, so they are rewritten with simpler operations.
UNBATCHED = "lerp lerp_ mish mish_backward smooth_l1_loss smooth_l1_loss_backward"


def trace(function: Callable[..., Any], *inputs: Any) -> torch.fx.GraphModule:
    """The function, backward pass included, as a graph."""
    rewrites: Any = get_decompositions([getattr(torch.ops.aten, name) for name in UNBATCHED.split()])
    return make_fx(function, rewrites, "fake", _allow_non_fake_inputs=True)(*inputs)


class Stack(nn.Module):
    """One stage of several seeds. Every tensor but the dataset gains a first dimension, the seed."""

    def __init__(self, stages: list[bdql.Stage], data: bdql.Tensors) -> None:
        super().__init__()
        self.stages, random = stages, bdql.Random(0, "trace", data.states.device)
        modules = nn.ModuleList(module for stage in stages for module in stage.modules)
        before = copy.deepcopy(modules.state_dict())
        graphs = [trace(stage.update, *stage.draw(random)) for stage in stages]
        modules.load_state_dict(before)  # tracing runs operations on one number, such as Adam's count
        if len({graph.code for graph in graphs}) > 1:
            raise bdql.UserError(f"the seeds' {stages[0].name} updates differ in more than their tensors")
        names = [k for k, v in graphs[0].state_dict(keep_vars=True).items() if all(v is not x for x in data)]
        self.sources = {name: [getattr(graph, name) for graph in graphs] for name in names}
        for name, tensors in self.sources.items():
            self.register_buffer(name, torch.stack(tensors).detach())
        state = dict(self.named_buffers())
        every = torch.vmap(lambda own, draws: torch.func.functional_call(graphs[0], own, draws))
        flat = trace(lambda own, draws: every(own, draws), state, self.draw([random] * len(stages)))
        self.stage = dataclasses.replace(
            stages[0], modules=[self], draw=lambda random: self.draw([random] * len(stages)),
            update=lambda *draws: flat(state, draws),
        )  # fmt: skip

    def draw(self, randoms: list[bdql.Random]) -> tuple[Tensor, ...]:
        draws = [stage.draw(random) for stage, random in zip(self.stages, randoms, strict=True)]
        return tuple(map(torch.stack, zip(*draws, strict=True)))

    @torch.no_grad()
    def hand_back(self) -> None:
        for name, stacked in self.named_buffers():
            torch._foreach_copy_(self.sources[name], stacked.unbind())


def unfinished(result: Path) -> Path:
    return result.with_name(f"unfinished-{result.name}")


def advance(run: bdql.Run, group: list[bdql.Progress], until: int) -> None:
    """Bring seeds that stand at the same step to a later one, with checkpoints."""
    first, stored_at = group[0], time.perf_counter()
    for each in group:
        script(run.settings["algorithm"]).set_precision(each.state, getattr(torch, run.precision(each.stage)))
    stack, randoms = Stack([each.stage for each in group], run.tensors), [each.random for each in group]
    update, names = bdql.accelerate(stack.stage, run.device, run.compiles(first.stage))
    bar = tqdm(desc=f"{first.stage.name} x{len(group)}", total=until, initial=first.step, mininterval=1)
    with bdql.deferred_signals() as caught, bar:
        while first.step < until and not caught:
            steps = min(first.stage.log_every, until - first.step)
            totals = sum(update(*stack.draw(randoms)) for _ in range(steps))
            for each, total in zip(group, torch.unbind(totals, 1), strict=True):  # type: ignore[arg-type]
                each.step, each.total = each.step + steps, total
                means = dict(zip(names, each.take_means(), strict=True))
                each.rows.append({"stage": each.stage.name, "step": each.step} | means)
            bar.update(steps)
            seconds = time.perf_counter() - stored_at
            if seconds >= run.config.checkpoint_seconds or first.step == until or caught:
                stack.hand_back()
                stored_at += seconds
                for each in group:
                    each.seconds += seconds
                    result = run.shared(each)
                    each.save(result if each.step == each.stage.steps else unfinished(result))


def pretrain(run: bdql.Run, name: str, seeds: list[int]) -> None:
    module, data, every = script(run.settings["algorithm"]), run.tensors, []
    with ExitStack() as locks:
        for seed in seeds:
            config = dataclasses.replace(run.config, seed=seed)
            agent = module.Agent(config, data.states.shape[1], data.actions.shape[1]).to(run.device)
            every.append(progress := run.begin(make_stage(module, STAGES[name], config, data, agent), seed))
            locks.enter_context(bdql.take_turn(result := run.shared(progress), name))
            if unfinished(result).exists():
                progress.load(unfinished(result))
            progress.reuse(result.parent)
        # The seeds that are furthest behind go first, until they meet the next.
        while len(marks := sorted({each.step for each in every} | {progress.stage.steps})) > 1:
            advance(run, [each for each in every if each.step == marks[0]], marks[1])
        for each in every:
            unfinished(run.shared(each)).unlink(missing_ok=True)


def main() -> None:
    parser = command_line(__doc__)
    parser.allow_abbrev = False
    parser.add_argument("algorithm", choices=["bdql", "bdql_bc", "bql_mlp"])
    parser.add_argument("--seeds", nargs="+", type=natural, required=True)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="default: all")
    args, others = parser.parse_known_args()
    module = script(args.algorithm)
    config = module.parse_config(others)
    if config.cache_dir in ("", "none"):
        raise bdql.UserError("the stages go to the cache, so --cache_dir must be a folder")
    run = module.Run(config, needs_next_action=True)
    torch.set_num_threads(run.threads)
    with torch.cuda.device(run.device if run.device.type == "cuda" else -1):
        for name in args.stages:
            pretrain(run, name, sorted(set(args.seeds)))
    print(f"runs with these settings and --cache_dir {config.cache_dir} now reuse {', '.join(args.stages)}")


if __name__ == "__main__":
    bdql.run_command(main)
