"""The online learner behind self-collected data: DDPG, optionally with TD3's twin critics."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import recording
from scripts import bdql


class Learner(nn.Module):
    """With `twin`, the target is the lower of two critics at a slightly noisy action."""

    noise_dim = 0

    def __init__(self, state_dim: int, action_dim: int, width: int, twin: bool, seed: int) -> None:
        super().__init__()
        self.twin, sizes = twin, [state_dim + action_dim, width, width, 1]
        with bdql.seeded(seed, "learner"):
            self.actor = bdql.MLP([state_dim, width, width, action_dim], F.relu)
            self.critics = nn.ModuleList(bdql.MLP(sizes, F.relu) for _ in range(1 + twin))

    def forward(self, state: Tensor, noise: Tensor | None = None) -> Tensor:
        return self.actor(state).tanh()

    def stage(self, data: bdql.Tensors, steps: int, batch_size: int = 100) -> bdql.Stage:
        target, next_states = copy.deepcopy(self), data.next_states
        assert next_states is not None
        actor_adam, critic_adam = bdql.Adam(self.actor, 1e-3), bdql.Adam(self.critics, 1e-3)

        def draw(random: bdql.Random) -> tuple[Tensor, ...]:
            rows = random.integers(len(data.states), batch_size)
            return rows, random.normal(batch_size, data.actions.shape[1])

        def update(rows: Tensor, noise: Tensor) -> dict[str, Tensor]:
            state, action, after = data.states[rows], data.actions[rows], next_states[rows]
            with torch.no_grad():
                next_action = (target(after) + self.twin * (0.2 * noise).clamp(-0.5, 0.5)).clamp(-1, 1)
                next_q = torch.cat([q(after, next_action) for q in target.critics], -1).amin(-1)
                y = data.rewards[rows] + 0.99 * data.continues[rows] * next_q
            errors = torch.cat([q(state, action) for q in self.critics], -1) - y[:, None]
            critic_adam.minimise(loss := errors.square().mean())
            actor_adam.minimise(-self.critics[0](state, self(state)).mean())
            bdql.follow(target, self, 0.005)
            return {"loss": loss}

        return bdql.Stage("online", steps, [self, target, actor_adam, critic_adam], draw, update)


@dataclass
class Snapshot:
    step: int
    mean_return: float
    learner: Learner


@dataclass
class History:
    scaling: bdql.Scaling
    buffer: recording.Arrays  # every step taken in training
    snapshots: list[Snapshot]  # from before the first update to after the last


def explorer(
    learner: Learner, scaling: bdql.Scaling, seed: int | np.random.Generator, noise: float, uniform: float = 0
) -> recording.Act:
    """The learner's action plus Gaussian noise or, with chance `uniform`, a uniform action."""
    random = np.random.default_rng(seed)

    @torch.no_grad()
    def act(observations: np.ndarray) -> np.ndarray:
        action = learner(torch.as_tensor(observations, dtype=torch.float32)).numpy()
        action = action + noise * random.standard_normal(action.shape)
        swap = random.random((len(action), 1)) < uniform
        action = np.where(swap, random.uniform(-1, 1, action.shape), action)
        return scaling.action(torch.from_numpy(action).float()).numpy()

    return act


class Training:
    """One update for each step in the environment, after a start of uniform actions."""

    def __init__(self, name: str, steps: int, noise: float, width: int, twin: bool, seed: int) -> None:
        self.env, self.steps, self.seed = recording.Recorder(bdql.make_env(name)), steps, seed
        self.judges, space = [bdql.make_env(name) for _ in range(10)], self.env.action_space
        if not space.is_bounded():
            raise bdql.UserError(f"{name} has unbounded actions, which the online learner cannot explore")
        sizes = self.env.env.observation_space.shape[0], space.low.size
        bdql.check_size(4 * steps * (2 * sizes[0] + sizes[1]))
        self.scaling, self.learner = bdql.Scaling(*sizes), Learner(*sizes, width, twin, seed)
        self.scaling.low[:], self.scaling.high[:] = (torch.tensor(x.ravel()) for x in (space.low, space.high))
        states, actions, self.next_states = (torch.zeros(steps, n) for n in (*sizes, sizes[0]))
        self.data = bdql.Tensors(
            states, actions, torch.zeros(steps), torch.zeros(steps), torch.arange(steps), self.next_states
        )
        self.stage, self.random = self.learner.stage(self.data, steps), bdql.Random(seed, "online")
        self.streams = [np.random.default_rng(seed + i) for i in range(2)]
        self.start = explorer(self.learner, self.scaling, self.streams[0], 0, 1)
        self.explore = explorer(self.learner, self.scaling, self.streams[1], noise)
        self.step, self.warm_up = 0, min(max(steps // 40, 1000), 25_000, steps // 2)
        self.episodes: list[recording.Arrays] = []
        self.snapshots = [self.snapshot()]

    def snapshot(self) -> Snapshot:
        act = explorer(self.learner, self.scaling, self.seed, 0)
        returns = bdql.rollout(act, self.judges, len(self.judges), self.seed)
        return Snapshot(self.step, float(np.mean(returns)), copy.deepcopy(self.learner))

    def episode(self, update: Callable[..., Tensor]) -> None:
        env, data, over = self.env, self.data, False
        env.reset(bdql.subseed(self.seed, f"online {self.step}"))
        while not over:
            t, self.step = self.step, self.step + 1
            data.states[t] = torch.as_tensor(env.observation)
            action = (self.start if t < self.warm_up else self.explore)(env.observation[None])[0]
            after, reward, terminal, timeout, _ = env.step(action.reshape(env.action_space.shape))
            data.actions[t] = self.scaling.unit(torch.from_numpy(action))
            self.next_states[t] = torch.as_tensor(after)
            data.rewards[t], data.continues[t] = float(reward), float(not terminal)
            if t >= self.warm_up:
                rows, target_noise = self.stage.draw(self.random)
                update(self.random.integers(self.step, len(rows)), target_noise)
            if self.step % max(self.steps // 50, 1) == 0 or self.step == self.steps:
                self.snapshots.append(self.snapshot())
            over = terminal or timeout or self.step == self.steps
        self.episodes.append(env.episode())

    def save(self, path: Path) -> None:
        """Between episodes, where the simulator has no state to keep."""
        contents = {
            "weights": nn.ModuleList(self.stage.modules).state_dict(),
            "data": list(self.data),
            "buffer": {key: torch.from_numpy(x) for key, x in recording.join(self.episodes).items()},
            "snapshots": [(x.step, x.mean_return, x.learner.state_dict()) for x in self.snapshots],
            "random": self.random.source.get_state(),
            "streams": json.dumps([stream.bit_generator.state for stream in self.streams]),
        }
        bdql.save(path, contents)

    def load(self, path: Path) -> None:
        saved = bdql.load(path)
        self.episodes = [{key: x.numpy() for key, x in saved["buffer"].items()}]
        self.step, self.snapshots = len(saved["buffer"]["rewards"]), []
        for step, mean_return, weights in saved["snapshots"]:
            self.learner.load_state_dict(weights)
            self.snapshots.append(Snapshot(step, mean_return, copy.deepcopy(self.learner)))
        nn.ModuleList(self.stage.modules).load_state_dict(saved["weights"])
        torch._foreach_copy_(list(self.data), saved["data"])  # type: ignore[arg-type]
        self.random.source.set_state(saved["random"])
        for stream, state in zip(self.streams, json.loads(saved["streams"]), strict=True):
            stream.bit_generator.state = state

    def run(self, checkpoint: Path | None = None) -> History:
        """Train to the last step. A checkpoint follows each snapshot, at the end of its episode."""
        if checkpoint and checkpoint.exists():
            self.load(checkpoint)
        cpu, repays = torch.device("cpu"), self.steps >= 10_000 and self.step < self.steps
        update, _ = bdql.accelerate(self.stage, cpu, repays and bdql.can_compile(cpu))
        with tqdm(desc="online", total=self.steps, initial=self.step, mininterval=1) as bar:
            while (before := self.step) < self.steps:
                self.episode(update)
                if checkpoint and self.snapshots[-1].step > before:
                    self.save(checkpoint)
                bar.set_postfix({"return": self.snapshots[-1].mean_return}, refresh=False)
                bar.update(self.step - before)
        return History(self.scaling, recording.join(self.episodes), self.snapshots)
