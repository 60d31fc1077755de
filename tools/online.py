"""The online learner behind self-collected data: DDPG, optionally with TD3's twin critics."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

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
    learner: Learner, scaling: bdql.Scaling, seed: int, noise: float, uniform: float = 0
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


def learn(name: str, steps: int, noise: float, width: int, twin: bool, seed: int) -> History:
    """One update for each step in the environment, after a start of uniform actions."""
    env, judges = recording.Recorder(bdql.make_env(name)), [bdql.make_env(name) for _ in range(10)]
    if not env.action_space.is_bounded():
        raise bdql.UserError(f"{name} has unbounded actions, which the online learner cannot explore")
    sizes = env.env.observation_space.shape[0], env.action_space.low.size
    bdql.check_size(4 * steps * (2 * sizes[0] + sizes[1]))
    scaling, learner = bdql.Scaling(*sizes), Learner(*sizes, width, twin, seed)
    scaling.low[:], scaling.high[:] = (
        torch.tensor(x.ravel()) for x in (env.action_space.low, env.action_space.high)
    )
    states, actions, next_states = (torch.zeros(steps, n) for n in (*sizes, sizes[0]))
    data = bdql.Tensors(
        states, actions, torch.zeros(steps), torch.zeros(steps), torch.arange(steps), next_states
    )
    stage, random, cpu = learner.stage(data, steps), bdql.Random(seed, "online"), torch.device("cpu")
    update, _ = bdql.accelerate(stage, cpu, steps >= 10_000 and bdql.can_compile(cpu))
    warm_up = min(max(steps // 40, 1000), 25_000, steps // 2)
    start, explore = explorer(learner, scaling, seed, 0, 1), explorer(learner, scaling, seed + 1, noise)

    def snapshot(step: int) -> Snapshot:
        returns = bdql.rollout(explorer(learner, scaling, seed, 0), judges, len(judges), seed)
        return Snapshot(step, float(np.mean(returns)), copy.deepcopy(learner))

    episodes, snapshots = [], [snapshot(0)]
    env.reset(bdql.subseed(seed, "online 0"))
    for t in trange(steps, desc=f"online, noise {noise}", mininterval=1):
        states[t] = torch.as_tensor(env.observation)
        action = (start if t < warm_up else explore)(env.observation[None])[0]
        after, reward, terminal, timeout, _ = env.step(action.reshape(env.action_space.shape))
        actions[t], next_states[t] = scaling.unit(torch.from_numpy(action)), torch.as_tensor(after)
        data.rewards[t], data.continues[t] = float(reward), float(not terminal)
        if terminal or timeout or t + 1 == steps:
            episodes.append(env.episode())
            env.reset(bdql.subseed(seed, f"online {t + 1}"))
        if t >= warm_up:
            rows, target_noise = stage.draw(random)
            update(random.integers(t + 1, len(rows)), target_noise)
        if (t + 1) % max(steps // 50, 1) == 0 or t + 1 == steps:
            snapshots.append(snapshot(t + 1))
    return History(scaling, recording.join(episodes), snapshots)
