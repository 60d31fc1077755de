"""Time the scripts beside plain eager PyTorch and any installed peers, on synthetic data.

    taskset -c 0 python tools/bench.py updates acting --out bench.json
    python tools/bench.py evaluating run --threads 2 --out bench.json

updates     each stage's update
acting      one observation, and a whole evaluation
evaluating  several evaluations, at once and in turn
run         a scaled-down BDQL run
loading     time and peak memory on 2M and 20M rows
"""

import copy
import functools
import importlib.util
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import eager
import export
import peers
import recording
from scripts import ROOT, bdql, command_line, count, make_stage, script

ENV, STATE_DIM, ACTION_DIM = "halfcheetah", 17, 6  # its episodes last 1000 steps for any policy
TARGETS = {"eager": 5, "jax": 2, "d3rlpy": 2}  # how many times faster we aim to be
Rows = Iterator[tuple[str, dict[str, float]]]


def synthetic(rows: int) -> recording.Arrays:
    random = np.random.default_rng(0)
    states = random.standard_normal((rows + 1, STATE_DIM), np.float32)
    actions, rewards = 2 * random.random((rows, ACTION_DIM), np.float32) - 1, random.random(rows, np.float32)
    columns = states[:-1], actions, rewards, np.zeros(rows, bool), np.arange(rows) % 1000 == 999, states[1:]
    return dict(zip(bdql.KEYS, columns, strict=True))


def milliseconds(
    calls: dict[str, Callable[[], Any]], device: torch.device, rounds: int = 5
) -> dict[str, float]:
    """The median of several rounds, in which the contestants take turns."""

    def once(call: Callable[[], Any], seconds: float) -> float:
        began = time.perf_counter()
        for n in itertools.count(1):
            call()
            if n % 20 == 0 or time.perf_counter() - began > seconds:
                torch.get_device_module(device).synchronize()
                if (spent := time.perf_counter() - began) > seconds:
                    return 1000 * spent / n
        raise AssertionError

    times = [{name: once(call, 0.4 * bool(i)) for name, call in calls.items()} for i in range(rounds + 1)]
    return {name: statistics.median(each[name] for each in times[1:]) for name in calls}


def stepper(stage: bdql.Stage, update: Callable[..., Any], device: torch.device) -> Callable[[], Any]:
    random = bdql.Random(0, "bench", device)
    return lambda: update(*stage.draw(random))


def updates(device: torch.device, args: Any) -> Rows:
    """`floor` is the update's matrix products alone, at the rate of a large one."""
    dataset, cpu = bdql.make_dataset(synthetic(1_000_000)), device.type == "cpu"
    stages = [("bdql", "cloning"), ("bdql", "sarsa"), ("bdql", "finetuning"), ("bdql_bc", "finetuning")]
    for algorithm, name in [*stages, ("bcq", "training")]:
        module = script(algorithm)
        config = module.TrainConfig()
        data = bdql.make_tensors(dataset, bdql.Scaling(STATE_DIM, ACTION_DIM), algorithm != "bcq", device)
        agent = module.Agent(config, STATE_DIM, ACTION_DIM).to(device)
        oracle = (eager.BCQ if algorithm == "bcq" else eager.BDQL)(config, data, agent)
        stage = make_stage(module, name, config, data, agent)
        dtype = torch.bfloat16 if bdql.has_bfloat16(device) and not stage.sensitive else torch.float32
        module.set_precision(torch.nn.ModuleList(stage.modules), dtype)
        with FlopCounterMode(display=False) as flops:
            stepper(stage, stage.update, device)()
        side = 512 if cpu else 4096
        square = torch.randn(side, side, dtype=dtype, device=device)
        calls: dict[str, Any] = {
            "ours": stepper(stage, module.accelerate(stage, device, module.can_compile(device))[0], device),
            "no compiler": stepper(stage, module.accelerate(stage, device, False)[0], device),
            "eager": stepper(stage, getattr(oracle, name), device),
            "floor": functools.partial(torch.mm, square, square),
        }
        if dtype == torch.float32 and bdql.prefers_onednn(device):
            calls["floor"] = functools.partial(bdql.onednn_mm, square, square)
        if cpu and algorithm == "bdql" and (jax := peers.jax_bdql(config, data, agent)):
            calls["jax"] = jax[name]
        if cpu and algorithm == "bcq" and (d3rlpy := peers.d3rlpy_bcq(config, dataset)):
            calls["d3rlpy"] = d3rlpy["update"]
        scale = {"floor": flops.get_total_flops() / (2 * side**3), "jax": 1 / peers.SCAN}
        yield (
            f"{algorithm} {name}, ms",
            {k: v * scale.get(k, 1) for k, v in milliseconds(calls, device).items()},
        )


def eager_policy(
    oracle: Any, noise: tuple[int, ...], device: torch.device
) -> Callable[[np.ndarray], np.ndarray]:
    @torch.no_grad()
    def act(observation: np.ndarray) -> np.ndarray:
        state = torch.tensor(observation, dtype=torch.float32, device=device).reshape(1, -1)
        return oracle(state, torch.randn(noise, device=device)).cpu().numpy().reshape(1, -1)

    return act


def acting(device: torch.device, args: Any) -> Rows:
    dataset, envs = bdql.make_dataset(synthetic(2000)), [bdql.make_env(ENV) for _ in range(10)]
    for algorithm in ("bdql", "bcq"):
        module = script(algorithm)
        config = module.TrainConfig()
        agent = module.Agent(config, STATE_DIM, ACTION_DIM)
        policy = module.Policy(agent, module.Scaling(STATE_DIM, ACTION_DIM)).requires_grad_(False)
        if algorithm == "bdql":
            oracle = eager.Diffusion(config, agent.actor).to(device)
            plain = eager_policy(oracle, (1, agent.actor.noise_dim), device)
        else:
            bcq = eager.BCQ(config, None, copy.deepcopy(agent).to(device))
            plain = eager_policy(bcq.act, (config.act_samples, agent.vae.latent_dim), device)
        one = dataset.observations[:1]
        calls: dict[str, Any] = {
            "ours": functools.partial(policy, one),
            "eager": functools.partial(plain, one),
        }
        if importlib.util.find_spec("onnxruntime"):
            session = export.open_session(export.export(policy))
            calls["onnx"] = functools.partial(session.run, ["action"], {"observation": one})
        if algorithm == "bcq" and (d3rlpy := peers.d3rlpy_bcq(config, dataset)):
            calls["d3rlpy"] = d3rlpy["act"]
        yield f"{algorithm} one action, ms", milliseconds(calls, device)
        if algorithm == "bdql":
            seconds = {"ours": timed(bdql.rollout, policy, envs, 10, 0)}
            yield "bdql 10 episodes, s", seconds | {"eager": timed(bdql.rollout, plain, envs[:1], 10, 0)}


def timed(call: Callable[..., Any], *args: Any) -> float:
    began = time.perf_counter()
    call(*args)
    return time.perf_counter() - began


def eager_run(config: bdql.TrainConfig, device: torch.device) -> None:
    dataset, agent = bdql.load_dataset(config.dataset), bdql.Agent(config, STATE_DIM, ACTION_DIM).to(device)
    data, env = (
        bdql.make_tensors(dataset, bdql.Scaling(STATE_DIM, ACTION_DIM), True, device),
        bdql.make_env(ENV),
    )
    oracle = eager.BDQL(config, data, agent)
    for name in ("cloning", "sarsa", "finetuning"):
        stage = make_stage(bdql, name, config, data, agent)
        step = stepper(stage, getattr(oracle, name), device)
        for n in range(1, stage.steps + 1):
            step()
            for actor in (oracle.actor, oracle.swa) if stage.eval_every and n % stage.eval_every == 0 else ():
                act = eager_policy(actor, (1, agent.actor.noise_dim), device)
                bdql.rollout(act, [env], config.eval_episodes, n)


def run(device: torch.device, args: Any) -> Rows:
    """The paper's protocol with every budget divided by --shrink. Ours pays for compiling."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/data.npz", **synthetic(1_000_000))  # type: ignore[arg-type]
        budgets = {"actor_steps": 1_000_000, "critic_steps": 1_000_000, "finetune_steps": 50_000}
        budgets["model_steps"] = bdql.TrainConfig.model_steps
        values = {name: max(steps // args.shrink, 100) for name, steps in budgets.items()}
        paths = {"dataset": f"{folder}/data.npz", "run_dir": f"{folder}/run", "cache_dir": "none"}
        machine = {"device": str(device), "threads": args.threads, "compile": bdql.can_compile(device)}
        config = bdql.make_config({**values, **paths, **machine, "env": ENV, "final_episodes": 1})
        ours = bdql.train(config)["last_process"]
        seconds = {"ours": ours["seconds"], "of which compiling": ours["compiling"]}
        seconds["eager"] = timed(eager_run, config, device)
    yield f"bdql run at 1/{args.shrink} of the budget, s", seconds


def evaluating(device: torch.device, args: Any) -> Rows:
    """Ten episodes each, as in fine-tuning. Both ways have --threads cores."""
    agent = bdql.Agent(bdql.TrainConfig(), STATE_DIM, ACTION_DIM)
    policy, envs = (
        bdql.Policy(agent, bdql.Scaling(STATE_DIM, ACTION_DIM)),
        [bdql.make_env(ENV) for _ in range(10)],
    )
    play, seeds = functools.partial(bdql.rollout, policy, envs, 10), list(range(2 * args.threads))
    ways = {"ours": args.threads, "in turn": 1}
    calls: dict[str, Any] = {k: functools.partial(bdql.forked_map, play, seeds, n) for k, n in ways.items()}
    yield f"{len(seeds)} evaluations, s", {k: ms / 1000 for k, ms in milliseconds(calls, device, 3).items()}


def loading(device: torch.device, args: Any) -> Rows:
    """A whole process: start, load, check, and a few updates of each stage."""

    maker = "import bench, pathlib, sys; bench.recording.write(pathlib.Path(sys.argv[1]), "
    maker += "bench.synthetic(int(sys.argv[2])), '', '')"
    for rows in (2_000_000, 20_000_000):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(
                [sys.executable, "-c", maker, f"{folder}/d.hdf5", str(rows)], cwd=ROOT / "tools", check=True
            )
            words = "--dataset d.hdf5 --env none --actor_steps 5 --critic_steps 5 --finetune_steps 5".split()
            began = time.perf_counter()
            child = subprocess.Popen([sys.executable, ROOT / "algorithms/bdql.py", *words], cwd=folder)
            _, status, usage = os.wait4(child.pid, 0)
            if status:
                raise bdql.UserError(f"the run on {rows} rows failed")
        yield f"{rows // 10**6}M rows", {"s": time.perf_counter() - began, "peak GB": usage.ru_maxrss / 1e6}


def describe(row: dict[str, float]) -> str:
    def ratio(name: str) -> str:
        if name == "onnx":
            return f" ({row['eager'] / row[name]:.1f}x eager, target {TARGETS['eager']}x)"
        return f" ({row[name] / row['ours']:.1f}x, target {TARGETS[name]}x)" if name in TARGETS else ""

    return ", ".join(f"{name} {value:.3g}{ratio(name)}" for name, value in row.items())


def main() -> None:
    parts = {part.__name__: part for part in (updates, acting, evaluating, run, loading)}
    parser = command_line(__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=count, default=1)
    parser.add_argument("--shrink", type=count, default=100, help="divides the budgets in `run`")
    parser.add_argument("--out", type=Path, help=".json file to add the results to")
    args = parser.parse_args()
    if args.out and args.out.suffix != ".json":
        raise bdql.UserError("--out must end in .json")
    device = bdql.choose_device(bdql.convert("device", str, args.device))
    torch.set_num_threads(args.threads)
    about = {
        "device": bdql.device_name(device),
        "bfloat16": bdql.has_bfloat16(device),
        "threads": args.threads,
    }
    results = bdql.load(args.out) if args.out and args.out.exists() else {}
    for part in args.parts:
        results[part] = about | {"versions": bdql.versions(), "rows": {}}
        for name, row in parts[part](device, args):
            results[part]["rows"][name] = {key: round(value, 4) for key, value in row.items()}
            print(f"{name}: {describe(row)}", flush=True)
        if args.out:
            bdql.save(args.out, results)


if __name__ == "__main__":
    bdql.run_command(main)
