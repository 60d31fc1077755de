"""Extrapolation error in deep RL: BCQ, DDPG, discretised DQN and cloning on the BCQ paper's batches.

    python examples/extrapolation_error.py --env Pendulum-v1 --out runs/extrapolation

A DDPG agent makes the batches. Each learner's return is plotted, and its own estimate of its value
in the start states against the Monte Carlo value there. Finished curves are kept, so it resumes.
"""

import copy
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tools"))
import batches
import figures
import online
import recording
from scripts import bdql, command_line, count, script

LEARNERS = ["BCQ", "DDPG", "DQN", "cloning"]
GAMMA, BATCH_SIZE, BINS, POINTS, EPISODES = 0.99, 100, 10, 10, 10
HORIZON = 500  # of the Monte Carlo value: GAMMA**500 is under 1%


class DQN(nn.Module):
    """Each action dimension is cut into bins and has a head of its own."""

    noise_dim = 0

    def __init__(self, state_dim: int, action_dim: int, width: int) -> None:
        super().__init__()
        self.net = bdql.MLP([state_dim, width, width, action_dim * BINS], F.relu)

    def values(self, state: Tensor) -> Tensor:
        return self.net(state).unflatten(1, (-1, BINS))

    def forward(self, state: Tensor, noise: Tensor) -> Tensor:
        return (2 * self.values(state).argmax(2) + 1) / BINS - 1


def build(name: str, data: bdql.Tensors, width: int, seed: int) -> tuple[Any, bdql.Stage, Any]:
    """The learner, its update, and its estimate of Q(state, action) if it has one."""
    sizes, next_states = (data.states.shape[1], data.actions.shape[1]), data.next_states
    assert next_states is not None
    if name == "BCQ":
        bcq = script("bcq")
        config = bcq.TrainConfig(seed=seed, vae_dim=2 * width, first_dim=width, second_dim=width)
        agent = bcq.Agent(config, *sizes)
        return agent, bcq.training(config, data, agent), agent.critics[0]
    learner = online.Learner(*sizes, width, twin=False, seed=seed + 1000)
    if name == "DDPG":
        return learner, learner.stage(data, 0), learner.critics[0]
    with bdql.seeded(seed, "dqn"):
        dqn = DQN(*sizes, width)
    net: nn.Module = dqn if name == "DQN" else learner.actor
    target, adam = copy.deepcopy(dqn), bdql.Adam(net, 1e-3)

    def update(rows: Tensor) -> dict[str, Tensor]:
        state, action = data.states[rows], data.actions[rows]
        if name == "DQN":
            next_q = target.values(next_states[rows]).amax(2).mean(1).detach()
            y = data.rewards[rows] + GAMMA * data.continues[rows] * next_q
            chosen = ((action + 1) * BINS / 2).long().clamp(max=BINS - 1)
            loss = (dqn.values(state).gather(2, chosen[..., None]) - y[:, None, None]).square().mean()
        else:
            loss = F.mse_loss(learner(state), action)
        adam.minimise(loss)
        if name == "DQN":
            bdql.follow(target, dqn, 0.005)
        return {"loss": loss}

    stage = bdql.Stage(
        name, 0, [net, target, adam], lambda r: (r.integers(len(data.states), BATCH_SIZE),), update
    )
    return (dqn, stage, lambda s, a: dqn.values(s).amax(2)) if name == "DQN" else (learner, stage, None)


def measure(policy: bdql.Policy, q: Any, envs: list[Any], limit: int) -> dict[str, float]:
    """Episodes run on past their time limit, because the critics value an endless task."""
    bdql.rollout(policy, envs, len(envs), seed=0)
    episodes = [env.episode() for env in envs]
    result = {"return": np.mean([each["rewards"][:limit].sum() for each in episodes])}
    if q is not None:
        state, action = (torch.tensor(np.array([e[key][0] for e in episodes])) for key in bdql.KEYS[:2])
        result["estimate"] = q(state, policy.scaling.unit(action)).mean().item()
        result["true"] = np.mean([e["rewards"] @ GAMMA ** np.arange(len(e["rewards"])) for e in episodes])
    return {key: round(float(value), 2) for key, value in result.items()}


def learn(name: str, batch: str, dataset: bdql.Dataset, args: Any, seed: int) -> list[dict[str, float]]:
    env, cpu = bdql.make_env(args.env), torch.device("cpu")
    scaling, limit = bdql.fit_scaling(dataset, env, normalize=False), env.spec.max_episode_steps or HORIZON
    data = bdql.make_tensors(dataset, scaling, needs_next_action=False)
    agent, stage, q = build(name, data, args.width, seed)
    update, _ = bdql.accelerate(stage, cpu, args.steps >= 10_000 and bdql.can_compile(cpu))
    longer: dict[str, Any] = {"max_episode_steps": max(limit, HORIZON)}
    envs = [recording.Recorder(bdql.make_env(args.env, **longer)) for _ in range(EPISODES)]
    random, curve = bdql.Random(seed, name), []
    for step in range(1, args.steps + 1):
        rows, *noises = stage.draw(random)
        if batch == "concurrent":  # only the rows that the behaviour agent had at this step
            rows = random.integers(max(step, min(1000, args.steps)), BATCH_SIZE)
        update(rows, *noises)
        if step % max(args.steps // POINTS, 1) == 0:
            curve.append({"step": step} | measure(bdql.Policy(agent, scaling), q, envs, limit))
    return curve


def draw(results: dict[str, Any], seeds: int, path: Path) -> None:
    figure, panels = figures.grid(8, 4)
    for top, bottom, batch in zip(panels[:4], panels[4:], batches.BCQ_BATCHES, strict=True):
        for i, name in enumerate(LEARNERS):
            curves = [results[f"{batch} {name} {seed}"] for seed in range(seeds)]
            steps = [point["step"] for point in curves[0]]
            lines = [(top, "return", "-"), (bottom, "estimate", "-"), (bottom, "true", ":")]
            for axes, key, style in lines[: 1 if name == "cloning" else 3]:
                values = [[point[key] for point in curve] for curve in curves]
                label = name if key == "return" else f"{name} {key}"
                figures.band(axes, steps, values, color=f"C{i}", ls=style, label=label)
        top.axhline(
            np.mean([results[f"{batch} {s}"] for s in range(seeds)]), c="k", ls="--", label="the batch"
        )
        top.set(title=batch, ylabel="return")
        bottom.set(xlabel="updates", ylabel="value of the start states")
    panels[0].legend(fontsize=8)
    panels[4].legend(fontsize=8)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--env", default="Pendulum-v1", help="a gymnasium id or D4RL task")
    parser.add_argument("--steps", type=count, default=20_000, help="rows of each batch, and updates")
    parser.add_argument("--width", type=count, default=64, help="of the hidden layers")
    parser.add_argument("--seeds", type=count, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/extrapolation"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    path, settings = args.out / "curves.json", [args.env, args.steps, args.width]
    results: dict[str, Any] = bdql.load(path) if path.exists() else {"format": 1, "settings": settings}
    if results["settings"] != settings:
        raise bdql.UserError(f"{path} holds a study of {results['settings']}; give another --out")
    for seed in range(args.seeds):
        behaviour = batches.Behaviour(args.env, args.steps, args.steps, args.width, twin=False, seed=seed)
        for batch, name in itertools.product(batches.BCQ_BATCHES, LEARNERS):
            if (key := f"{batch} {name} {seed}") not in results:
                dataset = bdql.make_dataset(behaviour.make(batch))
                results[f"{batch} {seed}"] = float(dataset.returns().mean())
                results[key] = learn(name, batch, dataset, args, seed)
                bdql.write_text(path, json.dumps(results) + "\n")
                print(key, results[key][-1], flush=True)
    draw(results, args.seeds, args.out / "extrapolation_error.png")


if __name__ == "__main__":
    bdql.run_command(main)
