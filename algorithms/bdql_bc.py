"""BDQL+BC: BDQL with a cloning term in fine-tuning, the paper's policy-constraint ablation.

    python bdql_bc.py --dataset hopper-medium-v2

Paper: "BDQL: Offline RL via Behavior Diffusion Q-Learning without Policy Constraint".

    eq. 3-5  reverse diffusion     Actor.forward
    eq. 6    cloning               cloning_loss, cloning
    eq. 7    SARSA critic          sarsa_loss, sarsa
    eq. 8+6  fine-tuning           finetuning_loss, finetuning
    eq. 14   weight averaging      WeightAverage

Departures, each a config field: the sampler clamps and adds noise as Diffusion-QL does (the paper
builds on its code). The algorithm ends at `train`. Beyond the paper, `Selector` then picks the
policy to hand over from the dataset alone; the rest is data, simulator and upkeep.
"""

# region imports
import argparse
import ast
import collections
import contextlib
import copy
import dataclasses
import difflib
import functools
import gc
import hashlib
import http.client
import importlib.metadata
import importlib.util
import inspect
import io
import itertools
import json
import math
import multiprocessing
import os
import platform
import re
import shutil
import signal
import statistics
import sys
import sysconfig
import threading
import time
import urllib.request
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock
import h5py
import numpy as np
import pyrallis
import torch
import torch.nn.functional as F
import yaml
from torch import Tensor, nn
from tqdm import tqdm

# endregion

ALGORITHM = "bdql_bc"


# region run-config
@dataclass
class RunConfig:
    dataset: str = ""  # D4RL name (hopper-medium-v2), .hdf5 or .npz file, Minari id or folder
    env: str = ""  # D4RL task, gymnasium id, or none; empty: the one the dataset names
    simulator: str = "gymnasium"  # gymnasium (with D4RL's physics restored) or d4rl (mujoco-py)
    normalize_states: bool = True  # standardise states; the policy keeps the statistics
    seed: int = 0  # fixes weights, batches and evaluation episodes
    eval_episodes: int = 10  # episodes in each evaluation during training
    final_episodes: int = 100  # fresh episodes for each policy at the end
    run_dir: str = ""  # empty: a folder under runs/, named after these settings
    cache_dir: str = "runs/pretrained"  # where runs share pretrained stages, or none
    checkpoint_seconds: float = 30.0  # time between checkpoints
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    precision: str = "auto"  # hidden layers: float32, bfloat16, or auto (bfloat16 where it is built in)
    compile: str = "auto"  # true, false, or auto (stages long enough to repay it)
    threads: int = 0  # CPU threads, and evaluations at once; 0: PyTorch's count, up to 8
    wandb_project: str = ""  # also log to this Weights & Biases project

    def __post_init__(self) -> None:
        check_config(self)


# endregion


@dataclass
class TrainConfig(RunConfig):
    """The paper's Table 2, then what the paper leaves open, then how `Selector` chooses."""

    # region paper-settings
    actor_steps: int = 1_000_000  # cloning updates
    critic_steps: int = 1_000_000  # SARSA updates
    finetune_steps: int = 50_000  # updates against the frozen critic
    eval_every: int = 100  # fine-tuning updates between evaluations; 0: only at the end
    batch_size: int = 256  # rows in each update
    hidden_dim: int = 256  # width of the three hidden layers
    discount: float = 0.99  # gamma
    actor_lr: float = 3e-4  # Adam's rate in cloning
    critic_lr: float = 3e-4  # Adam's rate in SARSA
    finetune_lr: float = 1e-5  # Adam's rate in fine-tuning
    swa_start: int = 100  # K in eq. 14
    swa_every: int = 1  # c in eq. 14

    # endregion
    # region sampler-settings
    diffusion_steps: int = 5  # N
    sampler_noise: str = "posterior"  # posterior (Diffusion-QL) or beta (eq. 5)
    sampler_clamp: bool = True  # clamp the predicted clean action at each step; eq. 5 does not

    # endregion
    # region open-settings
    act_samples: int = 1  # above 1, act with one of this many samples, by a softmax over Q
    actor_layer_norm: bool = True  # LayerNorm before each of the actor's activations
    critic_layer_norm: bool = True  # LayerNorm before each of the critics' activations
    num_critics: int = 2  # the SARSA target is their minimum
    tau: float = 0.005  # rate at which the target critics follow
    finetune_q: str = "min"  # climb the critics' min or mean
    finetune_on_target: bool = True  # climb the target critics, a running average of the trained ones
    max_grad_norm: float = 5.0  # gradient clip in every stage; 0: none

    # endregion
    # region selector-settings
    model_steps: int = 100_000  # updates of the model that rates policies; at most the longer stage's
    max_distance_ratio: float = 2.0  # choose no policy beyond this multiple of the clone's distance

    # endregion
    eta: float = 1.0  # weight of the scale-free Q term against the cloning term


# region mlp
class MLP(nn.Module):
    """Hidden-to-hidden products run in `self.precision`; everything else stays in float32."""

    precision = torch.float32

    def __init__(
        self, sizes: Sequence[int], activation: Callable[[Tensor], Tensor], norm: bool = False
    ) -> None:
        super().__init__()
        self.activation = activation
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in itertools.pairwise(sizes[:-1]))
        self.norms = nn.ModuleList(nn.LayerNorm(n) if norm else nn.Identity() for n in sizes[1:-1])
        self.head = nn.Linear(sizes[-2], sizes[-1])

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, -1)
        for i, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            dtype = self.precision if i else x.dtype
            x = self.activation(norm(F.linear(x.to(dtype), layer.weight.to(dtype)) + layer.bias))  # type: ignore
        return self.head(x)


# endregion
# region critic
def mish(x: Tensor) -> Tensor:
    """x tanh(softplus(x)), with one exponential in place of three transcendentals."""
    if not torch.compiler.is_compiling() and x.numel() < 4096:  # here the count of calls decides
        return F.mish(x)
    e = x.clamp(-20, 20).exp()
    return x * (1 - 2 / (e * (e + 2) + 2))


class Critic(nn.Module):
    def __init__(self, config: TrainConfig, state_dim: int, action_dim: int) -> None:
        super().__init__()
        sizes = [state_dim + action_dim, *[config.hidden_dim] * 3, 1]
        self.nets = nn.ModuleList(
            MLP(sizes, mish, config.critic_layer_norm) for _ in range(config.num_critics)
        )

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """Each critic's value: (batch, critics)."""
        return torch.cat([net(state, action) for net in self.nets], -1)


# endregion
# region diffusion
class Actor(nn.Module):
    """A diffusion model of actions in [-1, 1]. Index n = 0 here is the paper's step 1."""

    def __init__(self, config: TrainConfig, state_dim: int, action_dim: int) -> None:
        super().__init__()
        self.steps, self.clamp = config.diffusion_steps, config.sampler_clamp
        self.noise_dim = self.steps * action_dim
        self.time = MLP([16, 32, 16], mish)
        sizes = [action_dim + 16 + state_dim, *[config.hidden_dim] * 3, action_dim]
        self.net = MLP(sizes, mish, config.actor_layer_norm)

        n = torch.arange(self.steps, dtype=torch.float64)
        beta = 1 - torch.exp(-0.1 / self.steps - 0.5 * (10 - 0.1) * (2 * n + 1) / self.steps**2)
        abar = (1 - beta).cumprod(0)
        before = abar / (1 - beta)
        variance = beta if config.sampler_noise == "beta" else beta * (1 - before) / (1 - abar)
        # Eq. 5's mean, split into shares of the predicted clean action and of the noisy one.
        shares = beta * before.sqrt() / (1 - abar), (1 - before) * (1 - beta).sqrt() / (1 - abar)
        self.schedule = torch.stack([abar, *shares, variance.sqrt()], 1).tolist()
        angles = n[:, None] * 10_000 ** -torch.linspace(0, 1, 8)
        self.features = nn.Buffer(torch.cat([angles.sin(), angles.cos()], 1).float())
        self.abar = nn.Buffer(abar.float())

    def forward(self, state: Tensor, noise: Tensor) -> Tensor:
        """Eq. 3-5. `noise` is (batch, noise_dim), standard normal: all the chain's randomness."""
        times, noises = self.time(self.features), noise.chunk(self.steps, -1)
        action = noises[0]
        for n in reversed(range(self.steps)):
            abar, clean_share, noisy_share, std = self.schedule[n]
            epsilon = self.net(action, times[n].expand(state.shape[0], -1), state)
            clean = (action - (1 - abar) ** 0.5 * epsilon) / abar**0.5
            action = clean_share * (clean.clamp(-1, 1) if self.clamp else clean) + noisy_share * action
            if n > 0:
                action = action + std * noises[n]
        return action.clamp(-1, 1)


def cloning_loss(actor: Actor, state: Tensor, action: Tensor, n: Tensor, noise: Tensor) -> Tensor:
    """Eq. 6: predict the noise added to a dataset action at diffusion step n."""
    abar = actor.abar[n, None]
    noisy = abar.sqrt() * action + (1 - abar).sqrt() * noise
    # A one-hot product, because the backward pass of indexing is slow and unordered.
    times = F.one_hot(n, actor.steps).to(noise.dtype) @ actor.time(actor.features)
    return F.mse_loss(actor.net(noisy, times, state), noise)


def cloning(config: TrainConfig, data: Tensors, actor: Actor) -> Stage:
    adam = Adam(actor, config.actor_lr, config.max_grad_norm)
    size, action_dim = config.batch_size, data.actions.shape[1]

    def draw(random: Random) -> tuple[Tensor, ...]:
        rows = random.integers(len(data.states), size)
        return rows, random.integers(actor.steps, size), random.normal(size, action_dim)

    def update(rows: Tensor, n: Tensor, noise: Tensor) -> dict[str, Tensor]:
        loss = cloning_loss(actor, data.states[rows], data.actions[rows], n, noise)
        adam.minimise(loss)
        return {"loss": loss}

    settings = "actor_lr actor_layer_norm diffusion_steps hidden_dim batch_size max_grad_norm"
    recipe = describe(config, settings, cloning, cloning_loss, Actor, MLP, mish, Adam)
    return Stage("actor", config.actor_steps, [actor, adam], draw, update, recipe=recipe)


# endregion
# region sarsa
def sarsa_loss(
    critic: Critic, target: Critic, data: Tensors, rows: Tensor, discount: float
) -> tuple[Tensor, Tensor]:
    """Eq. 7 and the mean Q. Each row is terminal or is followed by its episode's next step."""
    with torch.no_grad():
        after = (rows + 1).clamp(max=len(data.states) - 1)
        next_q = target(data.states[after], data.actions[after]).amin(-1)
        y = data.rewards[rows] + discount * data.continues[rows] * next_q
    q = critic(data.states[rows], data.actions[rows])
    return (q - y[:, None]).square().mean(0).sum(), q.mean()


def sarsa(config: TrainConfig, data: Tensors, critic: Critic, target: Critic) -> Stage:
    adam = Adam(critic, config.critic_lr, config.max_grad_norm)

    def draw(random: Random) -> tuple[Tensor, ...]:
        return (data.usable[random.integers(len(data.usable), config.batch_size)],)

    def update(rows: Tensor) -> dict[str, Tensor]:
        loss, q = sarsa_loss(critic, target, data, rows, config.discount)
        adam.minimise(loss)
        follow(target, critic, config.tau)
        return {"loss": loss, "q": q}

    settings = "critic_lr critic_layer_norm num_critics discount tau"
    settings += " hidden_dim batch_size max_grad_norm"
    recipe = describe(config, settings, sarsa, sarsa_loss, Critic, MLP, mish, Adam, follow)
    return Stage("critic", config.critic_steps, [critic, target, adam], draw, update, recipe=recipe)


class Agent(nn.Module):
    """Acts with one sample of the actor or, as Diffusion-QL does, re-ranks several by Q."""

    def __init__(self, config: TrainConfig, state_dim: int, action_dim: int) -> None:
        super().__init__()
        with seeded(config.seed, "actor"):
            self.actor = Actor(config, state_dim, action_dim)
        with seeded(config.seed, "critic"):
            self.critic = Critic(config, state_dim, action_dim)
        self.samples = config.act_samples
        self.noise_dim = self.samples * (self.actor.noise_dim + 1)

    def forward(self, state: Tensor, noise: Tensor) -> Tensor:
        if self.samples == 1:
            return self.actor(state, noise[:, 1:])
        state, noise = repeat(state, self.samples), noise.reshape(-1, self.actor.noise_dim + 1)
        action = self.actor(state, noise[:, 1:])
        uniform = (0.5 + 0.5 * torch.erf(noise[:, 0] / 2**0.5)).clamp(1e-7, 1 - 1e-7)
        gumbel = -torch.log(-torch.log(uniform))  # argmax(Q + Gumbel) samples softmax(Q)
        return pick_best(action, self.critic(state, action).amin(-1) + gumbel, self.samples)


class WeightAverage(nn.Module):
    """Eq. 14, accumulated in float64: at rate 1e-7 the mean's increments vanish in float32."""

    def __init__(self, actor: nn.Module, start: int, every: int) -> None:
        super().__init__()
        self.mean, self.start, self.every = copy.deepcopy(actor).double(), start, every

    @torch.no_grad()
    def update(self, actor: nn.Module, step: Tensor, out: nn.Module) -> None:
        since = (step - self.start).clamp(min=0).double()
        share = (since % self.every == 0) / (since / self.every + 1)
        for mean, new, result in zip(
            self.mean.parameters(), actor.parameters(), out.parameters(), strict=True
        ):
            result.copy_(mean.add_(share * (new - mean)))


# endregion


def finetuning_draw(random: Random, data: Tensors, actor: Actor, size: int) -> tuple[Tensor, ...]:
    for_eq_8 = random.integers(len(data.states), size), random.normal(size, actor.noise_dim)
    return *for_eq_8, random.integers(actor.steps, size), random.normal(size, data.actions.shape[1])


def finetuning_loss(config: TrainConfig, agent: Agent, data: Tensors, *draws: Tensor) -> dict[str, Tensor]:
    """Eq. 6 plus eq. 8, with Q divided by its own size as in Diffusion-QL."""
    rows, noise, n, added_noise = draws
    q = policy_values(config, agent, data.states[rows], noise)
    cloning = cloning_loss(agent.actor, data.states[rows], data.actions[rows], n, added_noise)
    loss = cloning - config.eta * q.mean() / q.abs().mean().detach()
    return {"loss": loss, "q": q.mean(), "cloning_loss": cloning}


# region finetuning
def policy_values(config: TrainConfig, agent: Agent, state: Tensor, noise: Tensor) -> Tensor:
    q = agent.critic(state, agent.actor(state, noise))
    return q.amin(-1) if config.finetune_q == "min" else q.mean(-1)


def finetuning(config: TrainConfig, data: Tensors, agent: Agent, world: World) -> Stage:
    agent.critic.requires_grad_(False)
    adam = Adam(agent.actor, config.finetune_lr, config.max_grad_norm)
    average = WeightAverage(agent.actor, config.swa_start, config.swa_every)
    swa, selector = copy.deepcopy(agent), Selector(config, data, agent, world)

    def draw(random: Random) -> tuple[Tensor, ...]:
        return finetuning_draw(random, data, agent.actor, config.batch_size)

    def update(*draws: Tensor) -> dict[str, Tensor]:
        values = finetuning_loss(config, agent, data, *draws)
        adam.minimise(values["loss"])
        average.update(agent.actor, adam.steps, out=swa.actor)
        return values

    return Stage(
        "finetune", config.finetune_steps, [agent, adam, average, swa, selector], draw, update,
        log_every=selector.every, watch=lambda step: selector.watch(step, agent, swa),
        evaluated={"": agent, "swa_": swa}, eval_every=config.eval_every,
        kept={"cloning": copy.deepcopy(agent), "selected": selector.choice}, notes=selector.notes,
        sensitive=True, cost=6, forks=True,
    )  # fmt: skip


def train(config: TrainConfig) -> dict[str, Any]:
    """Run Algorithm 1, or resume it, and return the contents of summary.json."""
    with open_run(config, needs_next_action=True) as run:
        if not run.finished:
            data = run.tensors
            agent = Agent(config, data.states.shape[1], data.actions.shape[1]).to(run.device)
            target = copy.deepcopy(agent.critic)
            run.fit(cloning(config, data, agent.actor))
            run.fit(sarsa(config, data, agent.critic, target))
            run.fit(modelling(config, data, world := World(config, data)))
            if config.finetune_on_target:
                agent.critic = target
            run.fit(finetuning(config, data, agent, world))
        return run.finish()


# ---------------------------------------------------------------------------------------------
# Beyond the paper: choosing a policy without a simulator. None of this affects training.
# ---------------------------------------------------------------------------------------------


class World(nn.Module):
    """A one-step model of the dataset, which knows the states it can speak for."""

    def __init__(self, config: TrainConfig, data: Tensors) -> None:
        super().__init__()
        (count, size), device = data.states.shape, data.states.device
        with seeded(config.seed, "world"):
            sizes = [size + data.actions.shape[1], *[config.hidden_dim] * 3, size + 2]
            self.net = MLP(sizes, mish).to(device)
        # Rollouts begin where the dataset's episodes do, and every 1000 steps into longer ones.
        goes_on = torch.zeros_like(data.continues).index_copy_(0, data.usable, data.continues[data.usable])
        firsts = (goes_on.roll(1) == 0).nonzero()[:, 0].tolist()
        starts = [row for a, b in itertools.pairwise([*firsts, count]) for row in range(a, b, 1000)]
        self.starts = torch.tensor(starts, device=device)
        self.horizon = max(b - a for a, b in itertools.pairwise([*starts, count]))
        self.endless, self.rewards = data.continues.all(), data.rewards.aminmax()

        rows = Random(config.seed, "world", device).integers(count, min(count, 16384))
        states, after = data.states[rows], data.states[rows + goes_on[rows].long()]
        spreads = (x.std(0, correction=0) for x in (states, after - states, data.rewards))
        self.std, self.move_std, self.reward_std = (torch.where(x > 0, x, 1) for x in spreads)
        self.mean, self.reward_mean = states.mean(0), data.rewards.mean()
        self.known = (states - self.mean) / self.std
        self.norms = self.known.square().sum(1)
        # `reach`: the farthest that any of these states lies from those of other episodes.
        episodes = torch.bucketize(rows, self.starts, right=True)
        parts = zip(states.split(256), episodes[:, None].split(256), strict=True)
        gaps = [self.gaps(some).masked_fill_(theirs == episodes, 1e30).amin(1) for some, theirs in parts]
        self.reach = torch.cat(gaps).max() + 1e-4  # the margin covers rounding
        self.graphs: dict[tuple[Actor, int], Callable[..., Any]] = {}  # `advance`, recorded on CUDA

    def gaps(self, state: Tensor) -> Tensor:
        """Squared distances to each known state."""
        state = (state - self.mean) / self.std
        return torch.addmm(self.norms, state, self.known.T, alpha=-2).add_(state.square().sum(1, True))

    def forward(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next state, the reward, and the log-odds that the episode goes on."""
        out = self.net((state - self.mean) / self.std, action)
        return state + out[:, 2:] * self.move_std, self.reward_mean + out[:, 0] * self.reward_std, out[:, 1]

    def advance(self, actor: Actor, noise: Tensor, *rollouts: Tensor) -> tuple[Tensor, ...]:
        """One step. Once out of reach, a rollout gets the worst reward (at most 0) to its end."""
        (state, total, alive, lost), (low, high) = rollouts, self.rewards
        lost = lost | (self.gaps(state).amin(1) > self.reach)
        after, reward, odds = self(state, actor(state, noise))
        total = total + alive * torch.where(lost, low.clamp(max=0), reward.clamp(low, high))
        alive = alive * odds.sigmoid().masked_fill(lost | self.endless, 1)
        return torch.where(lost[:, None], state, after), total, alive, lost

    @torch.no_grad()
    def value(self, actor: Actor, state: Tensor, random: Random) -> float:
        """Mean return of rollouts from these states."""
        ones, key = torch.ones_like(state[:, 0]), (actor, len(state))
        rollouts = state, 0 * ones, ones, ones == 0
        advance = functools.partial(self.advance, actor)
        if state.is_cuda and key not in self.graphs:
            noise = state.new_zeros(len(state), actor.noise_dim)
            self.graphs[key] = capture(advance, (noise, *map(torch.clone, rollouts)))
        for _ in range(self.horizon):
            rollouts = self.graphs.get(key, advance)(random.normal(len(state), actor.noise_dim), *rollouts)
        return rollouts[1].mean().item()


def modelling(config: TrainConfig, data: Tensors, world: World) -> Stage:
    """Leaves in `world` a running average of the trained weights."""
    learner = copy.deepcopy(world)
    adam = Adam(learner, 2e-3, 1.0)

    def draw(random: Random) -> tuple[Tensor, ...]:
        return (data.usable[random.integers(len(data.usable), config.batch_size)],)

    def update(rows: Tensor) -> dict[str, Tensor]:
        (after, reward, odds), goes_on = learner(data.states[rows], data.actions[rows]), data.continues[rows]
        moved = (after - data.states[(rows + 1).clamp(max=len(data.states) - 1)]) / world.move_std
        errors = torch.column_stack(
            [moved * goes_on[:, None], (reward - data.rewards[rows]) / world.reward_std]
        )
        loss = F.smooth_l1_loss(errors, torch.zeros_like(errors), beta=0.05)
        adam.minimise(loss := loss + F.binary_cross_entropy_with_logits(odds, goes_on))
        follow(world, learner, 0.003)
        return {"loss": loss}

    steps = min(config.model_steps, max(config.actor_steps, config.critic_steps))
    recipe = describe(config, "hidden_dim batch_size", modelling, World, MLP, mish, Adam, follow)
    return Stage("model", steps, [world, learner, adam], draw, update, recipe=recipe)


class Selector(nn.Module):
    """Climbing a frozen critic helps first and ruins the policy later; a poor critic only ruins it.

    So the choice is the clone, until a weight average earns a higher return in the `World`.
    """

    every = 100  # updates between log rows, each of which calls `watch`

    def __init__(self, config: TrainConfig, data: Tensors, clone: Agent, world: World) -> None:
        super().__init__()
        random = Random(config.seed, "probe", data.states.device)
        rows = random.integers(len(data.states), 2048)
        self.states, self.actions = data.states[rows], data.actions[rows]
        self.noise = random.normal(len(rows), clone.actor.noise_dim)
        starts = data.states[world.starts[random.integers(len(world.starts), 64)]]
        self.value = lambda agent: world.value(
            agent.actor, starts, Random(config.seed, "value", starts.device)
        )
        self.choice, self.step = copy.deepcopy(clone), nn.Buffer(torch.tensor(0))
        self.cloned, self.open = self.distances(clone), nn.Buffer(torch.tensor(True))
        self.budget = config.max_distance_ratio * self.cloned.mean().item()
        self.turns = {self.every * math.ceil(1.2**n) for n in range(200)} | {config.finetune_steps}
        self.best: float | None = None  # found again after a resumption

    @torch.no_grad()
    def distances(self, agent: Agent) -> Tensor:
        """Half the mean absolute gap to the dataset's action: the stand-in for total variation."""
        return (agent.actor(self.states, self.noise) - self.actions).abs().mean(-1) / 2

    def watch(self, step: int, agent: Agent, swa: Agent) -> dict[str, float]:
        row = {"distance": self.distances(agent).mean().item()}
        row["swa_distance"] = self.distances(swa).mean().item()
        if step in self.turns and row["swa_distance"] > self.budget:
            self.open.fill_(False)
        if step in self.turns and self.open:
            self.best = self.value(self.choice) if self.best is None else self.best
            row["swa_model_return"] = self.value(swa)
            if row["swa_model_return"] > self.best:
                self.best = row["swa_model_return"]
                self.choice.load_state_dict(swa.state_dict())
                self.step.fill_(step)
            row["selected_model_return"] = self.best
        return row

    def notes(self) -> dict[str, Any]:
        return {
            "selected_step": int(self.step),
            "cloning_distance": self.cloned.mean().item(),
            "cloning_distance_counts": self.cloned.histc(100, 0, 1).int().tolist(),
        }


# endregion
# region plumbing
# ---------------------------------------------------------------------------------------------
# Updates. Each is a function of its random draws alone, so it compiles to a single graph.
# ---------------------------------------------------------------------------------------------

FORMAT = 1  # of checkpoints, policies, run.json and summary.json


class UserError(Exception):
    """A problem that the user can fix; the command line shows it as one line."""


class Adam(nn.Module):
    """Backward pass, gradient clip and torch.optim.Adam's default step, traceable as one graph."""

    def __init__(self, net: nn.Module, lr: float, max_norm: float = 0.0) -> None:
        super().__init__()
        self.weights, self.lr, self.max_norm = list(net.parameters()), lr, max_norm
        self.steps = nn.Buffer(self.weights[0].new_zeros(1, dtype=torch.int64))
        self.first = nn.ParameterList(torch.zeros_like(w) for w in self.weights)
        self.second = nn.ParameterList(torch.zeros_like(w) for w in self.weights)

    def minimise(self, loss: Tensor) -> None:
        grads = torch.autograd.grad(loss, self.weights)
        with torch.no_grad():
            if self.max_norm:
                norm = torch.stack([g.square().sum() for g in grads]).sum().sqrt()
                scale = (self.max_norm / (norm + 1e-6)).clamp(max=1)
                grads = tuple(g * scale for g in grads)
            steps = self.steps.add_(1).double()
            first_bias, second_bias = (
                (1 - 0.9**steps).to(loss.dtype),
                (1 - 0.999**steps).sqrt().to(loss.dtype),
            )
            rate, epsilon = self.lr * second_bias / first_bias, 1e-8 * second_bias
            for w, g, m, v in zip(self.weights, grads, self.first, self.second, strict=True):
                m.lerp_(g, 0.1)
                v.lerp_(g * g, 0.001)
                w.sub_(rate * m / (v.sqrt() + epsilon))


@torch.no_grad()
def follow(target: nn.Module, online: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.lerp_(new, tau)


def repeat(state: Tensor, times: int) -> Tensor:
    return state[:, None].expand(-1, times, -1).flatten(0, 1)


def pick_best(actions: Tensor, values: Tensor, among: int) -> Tensor:
    """From each group of `among` consecutive actions, the one of highest value."""
    index = values.reshape(-1, among, 1).argmax(1, keepdim=True).expand(-1, 1, actions.shape[1])
    return actions.reshape(-1, among, actions.shape[1]).gather(1, index)[:, 0]


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def subseed(seed: int, purpose: str) -> int:
    return int(digest(seed, purpose)[:15], 16)


@contextlib.contextmanager
def seeded(seed: int, purpose: str) -> Iterator[None]:
    """Seed weight initialisation, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(subseed(seed, purpose))
        yield


class Random:
    """A private random stream, so that no stage or evaluation can disturb another."""

    def __init__(self, seed: int, purpose: str, device: torch.device | str = "cpu") -> None:
        self.source, self.device = torch.Generator(device), device
        self.source.manual_seed(subseed(seed, purpose))

    def integers(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self.source, device=self.device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.source, device=self.device)


@functools.cache
def definitions(path: str) -> dict[str, ast.AST]:
    """A script's functions and classes, read once: the file may be edited while a run goes on."""
    return {getattr(node, "name", ""): node for node in ast.parse(Path(path).read_bytes()).body}


def describe(config: RunConfig, settings: str, *code: Any) -> list[Any]:
    """What decides a stage's result, code included: an edited loss never meets stale weights."""
    sources = [ast.unparse(definitions(inspect.getfile(inspect.unwrap(x)))[x.__name__]) for x in code]
    return [{name: getattr(config, name) for name in settings.split()}, sources]


@dataclass
class Stage:
    """A loop of `update(*draw(random))`."""

    name: str
    steps: int
    modules: list[nn.Module]  # everything the loop changes
    draw: Callable[[Random], tuple[Tensor, ...]]
    update: Callable[..., dict[str, Tensor]]  # returns scalars, logged as means
    recipe: list[Any] | None = None  # given, the result is shared between runs
    log_every: int = 1000
    watch: Callable[[int], dict[str, float]] = lambda step: {}  # more values for each log row
    evaluated: dict[str, Agent] = field(default_factory=dict)  # kept as <key>last and <key>best
    eval_every: int = 0
    kept: dict[str, Agent] = field(default_factory=dict)  # other policies to keep and score
    notes: Callable[[], dict[str, Any]] = dict  # for summary.json
    sensitive: bool = False  # stays in float32 under `precision: auto`
    cost: int = 1  # of one update, roughly, in cloning updates
    forks: bool = False  # its agents are too small to gain from threads, so evaluate several at once


def set_precision(module: nn.Module, precision: torch.dtype) -> None:
    for net in module.modules():
        if isinstance(net, MLP):
            net.precision = precision


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def can_compile(device: torch.device) -> bool:
    compiler = shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    kernels = device.type == "cpu" or importlib.util.find_spec("triton") is not None
    return bool(compiler) and headers and kernels


def prefers_onednn(device: torch.device) -> bool:
    """On AMD's AVX-512 CPUs, oneDNN's float32 products are much faster than MKL's."""
    return device.type == "cpu" and "AMD" in device_name(device) and torch.cpu.get_capabilities()["avx512_f"]


@torch.library.custom_op(
    f"{ALGORITHM}::onednn_mm", mutates_args=(), tags=[torch.Tag.needs_contiguous_strides]
)
def onednn_mm(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


def compiler_options(device: torch.device) -> dict[str, Any]:
    from torch._inductor.custom_graph_pass import CustomGraphPass  # takes a second to import

    def size(node: Any) -> int:
        return value.numel() if torch.is_tensor(value := node.meta.get("val")) else 0

    class TuneForCPU(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            for node in graph.nodes:
                # Store what is broadcast, such as Adam's rate: inlined, it is recomputed for every vector.
                pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
                if pointwise and any(size(user) > size(node) for user in node.users):
                    node.meta["inductor_realize_to_strides"] = True
                if onednn and node.target == torch.ops.aten.mm.default:
                    a, b = (arg.meta["val"] for arg in node.args)
                    if a.dtype == torch.float32 and len(a) * b.numel() >= 2**21:
                        node.target = getattr(torch.ops, ALGORITHM).onednn_mm.default

        def uuid(self) -> str:
            return f"{ALGORITHM} {onednn} {ast.unparse(definitions(__file__)['compiler_options'])}"

    # A stage's tensors and shapes never change, so its calls need no checks.
    options = {"guard_filter_fn": torch.compiler.skip_all_guards_unsafe, "size_asserts": False}
    if device.type == "cuda":  # fewer launches, and no choice of kernels by timing, which changes rounding
        return options | {"combo_kernels": True, "deterministic": True}
    if onednn := prefers_onednn(device):
        onednn_mm.register_fake(torch.mm)
    # exp_u20 is an inline exponential, within two units in the last place.
    return options | {"post_grad_custom_pre_pass": TuneForCPU(), "cpp.vec_exp_u20": True}


def capture(update: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
    """Record `update` as one CUDA graph, which each call replays on new inputs."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            update(*inputs)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        output = update(*inputs)

    def replay(*draws: Tensor) -> Any:
        torch._foreach_copy_(inputs, draws)
        graph.replay()
        return output

    return replay


def accelerate(stage: Stage, device: torch.device, compiled: bool) -> tuple[Callable[..., Tensor], list[str]]:
    """The update as one compiled (on CUDA, captured) graph, and the names of what it returns."""

    def plain(*draws: Tensor) -> Tensor:
        return torch.stack(list(stage.update(*draws).values())).detach()

    def changes(update: Callable[..., Any]) -> tuple[Any, list[Tensor]]:
        state.load_state_dict(before)
        result = update(*stage.draw(Random(0, "trial", device)))
        moved = [
            (now - before[k]).double() for k, now in state.state_dict().items() if now.dtype != torch.bool
        ]
        state.load_state_dict(before)
        return result, moved

    state = nn.ModuleList(stage.modules)
    before, fast = copy.deepcopy(state.state_dict()), plain
    values, expected = changes(stage.update)
    names = list(values)
    del values  # a live autograd graph would tie the weights to this CUDA stream
    # Compilers fail, and have bugs: a trial update must move each tensor much as the plain code does.
    try:
        with contextlib.ExitStack() as stack:
            if compiled:
                options: dict[str, Any] = {"fullgraph": True, "dynamic": False, "isolate_recompiles": True}
                fast = torch.compile(plain, **options, options=compiler_options(device))
                stack.enter_context(torch._dynamo.config.patch(trace_autograd_ops=True))
            if device.type == "cuda":
                fast = capture(fast, stage.draw(Random(0, "capture", device)))
            pairs = zip(changes(fast)[1], expected, strict=True) if fast is not plain else []
        if not all((found - wanted).norm() <= 0.75 * wanted.norm() + 1e-6 for found, wanted in pairs):
            raise RuntimeError("its result differs")
    except Exception as error:
        warnings.warn(
            f"the fast {stage.name} update failed, using the plain one: {error!s:.200}", stacklevel=2
        )
        state.load_state_dict(before)
        fast = accelerate(stage, device, compiled=False)[0] if compiled else plain
    return fast, names


# ---------------------------------------------------------------------------------------------
# Data
# ---------------------------------------------------------------------------------------------

D4RL_SOURCES = [
    "http://rail.eecs.berkeley.edu/datasets/offline_rl/gym_mujoco_v2/",
    "https://huggingface.co/datasets/imone/D4RL/resolve/main/",
]
D4RL_SHA256 = {
    "halfcheetah-medium-v2": "41324e8487a9556d8cfa4538827f8937f4d63dae3030825ebc9f3a726ed08ca0",
    "halfcheetah-medium-replay-v2": "48d494a4770c11f48260736dec090b78bdca8375647ed4d24bfa5b6610c7f683",
    "halfcheetah-medium-expert-v2": "015db75dae5bbe8e94029b71fa0bafc2073365df0c94744e71031189f3f79c06",
    "halfcheetah-expert-v2": "d9fe53bb994eb1e20a99b4fa3412cd76a1bb7966a7ff55e0fcbdd6081bd2965f",
    "hopper-medium-v2": "5bdf1bc4a713c82941de44633df669b36c89850b652a25985166796d25cf71a0",
    "hopper-medium-replay-v2": "e121c5f7c9857a307baa9edc6a2c3b48e85fedb9ac316ecddd0f48ca7ef4e39b",
    "hopper-medium-expert-v2": "9d51ad87f8c905be3880d84c6140bcdb7fbf39a19e046a237f238ba34fec9e26",
    "hopper-expert-v2": "01aa219a5f8eea5e639eccdc636ec2bf40e317159a95cf4bf6e985f16909941b",
    "walker2d-medium-v2": "cf00f43add04c17fdfc2958dd581dea0851b2e5bedbe6fda073758a8f841aeda",
    "walker2d-medium-replay-v2": "e75de96a4f77acf7d4e0d6fdf0d7ccb177c26c44bb4388e4fd99f543ccfa18db",
    "walker2d-medium-expert-v2": "6b8d7f868c45bbaedf460be797fb7271b46dee6ebe45fe7a64319f2005b59a04",
    "walker2d-expert-v2": "2985dc3d436a8baa10e8f43f946fe1d7c6337a4e4fbc65def70618093b18c59a",
}
KEYS = ["observations", "actions", "rewards", "terminals", "timeouts", "next_observations"]
MAX_DATASET_BYTES = 32 * 2**30
FACTS_LINE = (
    "{label}: {rows} rows, {episodes} episodes, {terminals} terminals, {timeouts} timeouts, "
    "mean return {mean_return:.1f}"
)


@dataclass
class Dataset:
    """Checked float32 arrays, a row per step. `timeouts` marks every other end of an episode."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray
    next_observations: np.ndarray | None
    flagged: bool  # the source marks at least one episode's end
    unmarked_ends: int  # ends that only `next_observations` reveals
    label: str = ""  # where the data comes from, for reports
    env: str = ""  # the environment the source names, if any

    def returns(self) -> np.ndarray:
        starts = np.flatnonzero(self.terminals | self.timeouts)[:-1] + 1
        return np.add.reduceat(self.rewards, np.r_[0, starts], dtype=np.float64)

    def facts(self) -> dict[str, Any]:
        checksum, returns = hashlib.sha256(), self.returns()
        for array in (getattr(self, key) for key in KEYS):
            if array is not None:
                checksum.update(str(array.shape).encode())
                checksum.update(array.data)
        return {
            "label": self.label,
            "sha256": checksum.hexdigest(),
            "rows": len(self.rewards),
            "episodes": len(returns),
            "terminals": int(self.terminals.sum()),
            "timeouts": int(self.timeouts.sum()),
            "mean_return": float(returns.mean()),
        }


def check_array(key: str, values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or array.size == 0 or array.ndim not in (1, 2):
        raise UserError(f"'{key}' must be rows of numbers, not {array.dtype} of shape {array.shape}")
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array.reshape(len(array), -1), np.float32)
    if not np.isfinite([array.min(), array.max()]).all():
        row = np.isfinite(array).all(1).argmin()
        raise UserError(f"'{key}' has a NaN or infinite value in row {row}")
    if key not in ("rewards", "terminals", "timeouts"):
        return array
    if array.shape[1] != 1:
        raise UserError(f"'{key}' must have one value a row, not {array.shape[1]}")
    if key != "rewards" and (odd := array[(array != 0) & (array != 1)]).size:
        raise UserError(f"'{key}' must hold only 0 and 1, not {odd[0]:g}")
    return array[:, 0] if key == "rewards" else array[:, 0] == 1


def make_dataset(source: Any, label: str = "", env: str = "") -> Dataset:
    """Check a mapping of D4RL's keys to arrays, and find where its episodes end."""
    for key in KEYS[:4] if "next_observations" in source else KEYS[:5]:
        if key not in source:
            raise UserError(f"the array '{key}' is missing (found: {', '.join(source) or 'none'})")
    arrays = {key: check_array(key, source[key]) for key in KEYS if key in source}
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{key} {len(array)}" for key, array in arrays.items())
        raise UserError(f"the arrays have unequal lengths: {lengths}")
    states, actions, rewards, terminals = (arrays[key] for key in KEYS[:4])
    marked = terminals | arrays.get("timeouts", False)
    ends, after = marked.copy(), arrays.get("next_observations")
    if after is not None:
        if after.shape != states.shape:
            raise UserError(f"'next_observations' is {after.shape}, 'observations' {states.shape}")
        # Joined files, such as D4RL's medium-expert, can change episode with neither flag set.
        rows = np.flatnonzero((after[:-1] != states[1:]).any(1) & ~marked[:-1])
        for part in np.array_split(rows, len(rows) // 100_000 + 1):
            ends[part] = ~np.isclose(after[part], states[part + 1], 1e-5, 1e-7).all(1)
    unmarked, ends[-1] = int(ends.sum() - marked.sum()), True
    flags = terminals, ends & ~terminals
    return Dataset(states, actions, rewards, *flags, after, bool(marked.any()), unmarked, label, env)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def d4rl_path(name: str) -> Path:
    folder = Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser()
    return folder / f"{name.removesuffix('-v2').replace('-', '_')}-v2.hdf5"


def fetch_d4rl(name: str) -> Path:
    """The file in D4RL's own cache, downloaded if need be, and checked either way."""
    path = d4rl_path(name)
    if path.exists():
        if file_sha256(path) != D4RL_SHA256[name]:
            raise UserError(
                f"{path} is not D4RL's file (wrong checksum): delete it to download it again, "
                "or give its path as --dataset to use it as it is"
            )
        return path
    failures = []
    for url in (source + path.name for source in D4RL_SOURCES):
        try:
            with urllib.request.urlopen(url, timeout=5) as reply, replacing(path) as file:
                checksum, size = hashlib.sha256(), reply.length
                with tqdm(desc=path.name, total=size, unit="B", unit_scale=True) as bar:
                    while block := reply.read(2**16):
                        checksum.update(block)
                        bar.update(file.write(block))
                        if bar.n > 2**30:
                            raise OSError("larger than any D4RL file")
                if checksum.hexdigest() != D4RL_SHA256[name]:
                    raise OSError("wrong checksum")
            return path
        except (OSError, http.client.HTTPException) as error:
            failures.append(f"{url} ({error})")
    raise UserError(
        f"could not download {' or '.join(failures)}. Put the file at {path}, or run the quick "
        f"start, which needs no download: --config configs/{ALGORITHM}/quickstart.yaml"
    )


def check_size(size: int) -> None:
    if size > MAX_DATASET_BYTES:
        raise UserError(f"its arrays take {size / 2**30:.0f} GiB; the limit is 32 GiB")


def read_file(path: Path, label: str) -> Dataset:
    with contextlib.ExitStack() as stack:
        if path.suffix.lower() == ".npz":
            source: Any = stack.enter_context(np.lib.npyio.NpzFile(stack.enter_context(path.open("rb"))))
            check_size(sum(entry.file_size for entry in source.zip.infolist()))
        else:
            source = stack.enter_context(h5py.File(path))
            check_size(sum(source[key].nbytes for key in KEYS if key in source))
        label, env = (
            bytes(source[key][()]).rstrip(b"\0").decode() if key in source else default
            for key, default in [("metadata/label", label), ("metadata/env", "")]
        )
        return make_dataset(source, label, env)


def read_minari(name: str) -> Dataset:
    minari, spaces = need("minari"), need("gymnasium.spaces")
    if (folder := Path(name).expanduser()).is_dir():
        source = minari.MinariDataset(folder / "data" if (folder / "data").is_dir() else folder)
    else:
        try:
            source = minari.load_dataset(name, download=True)
        except Exception as error:
            raise UserError(f"no such folder, and Minari could not find or download it: {error}") from error
    width = 2 * spaces.flatdim(source.observation_space) + spaces.flatdim(source.action_space)
    check_size(4 * width * source.total_steps)
    if not isinstance(source.action_space, spaces.Box):
        raise UserError(f"its actions are {source.action_space}; only Box actions are supported")

    def flatten(space: Any, values: Any) -> np.ndarray:
        if isinstance(space, spaces.Dict):
            return np.hstack([flatten(part, values[key]) for key, part in space.items()])
        return np.reshape(values, (len(values), -1))

    episodes = []
    for episode in source.iterate_episodes():
        states, actions = flatten(source.observation_space, episode.observations), episode.actions
        last = np.arange(len(actions)) == len(actions) - 1
        flags = episode.terminations, episode.truncations | last
        episodes.append([states[:-1], flatten(None, actions), episode.rewards, *flags, states[1:]])
    arrays = dict(zip(KEYS, map(np.concatenate, zip(*episodes, strict=True)), strict=True))
    return make_dataset(arrays, f"Minari {source.id}", getattr(source.env_spec, "id", ""))


def load_dataset(name: str) -> Dataset:
    """A D4RL name, an HDF5 or .npz file with D4RL's keys, or a Minari id or folder."""
    path = Path(name).expanduser()
    if not name:
        raise UserError("no dataset: give --dataset or --config (see --help)")
    try:
        if name in D4RL_SHA256:
            return dataclasses.replace(read_file(fetch_d4rl(name), ""), label=f"D4RL {name}", env=name)
        if path.is_file():
            return read_file(path, path.name)
        # A bare id must be no D4RL name, nor a slip for one.
        hint = "" if "/" in name else suggest(name, D4RL_SHA256)
        if path.is_dir() or (re.fullmatch(r"[\w/-]+-v\d+", name) and not hint):
            return read_minari(name)
        raise UserError(f"no such file, D4RL name or Minari id{hint}")
    except UserError as error:
        raise UserError(f"dataset {name}: {error}") from None
    except Exception as error:  # h5py, zipfile, zlib and minari each have errors of their own
        raise UserError(f"dataset {name} cannot be read (damaged or truncated?): {error}") from error


class Scaling(nn.Module):
    """Maps observations to the networks' states, and their actions in [-1, 1] to the bounds."""

    def __init__(self, state_dim: int, action_dim: int) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(torch.zeros(state_dim)), nn.Buffer(torch.ones(state_dim))
        self.low, self.high = nn.Buffer(-torch.ones(action_dim)), nn.Buffer(torch.ones(action_dim))

    def state(self, observation: Tensor) -> Tensor:
        return (observation - self.mean).div_(self.std)

    def action(self, unit: Tensor) -> Tensor:
        action = (self.high + self.low) / 2 + unit * (self.high - self.low) / 2
        return action.clamp(self.low, self.high)

    def unit(self, action: Tensor) -> Tensor:
        radius = ((self.high - self.low) / 2).clamp(min=1e-30)
        return (action - (self.high + self.low) / 2).div_(radius).clamp_(-1, 1)


def fit_scaling(data: Dataset, env: Any, normalize: bool) -> Scaling:
    """Bounds come from the environment; where it has none, from the data's own range."""
    states, low, high = data.observations, data.actions.min(0), data.actions.max(0)
    scaling = Scaling(states.shape[1], len(low))
    if env is not None:
        check_sizes(scaling, env, "the dataset")
        floor, ceiling = env.action_space.low.ravel(), env.action_space.high.ravel()
        slack = 1e-4 * (1 + np.maximum(abs(low), abs(high)))
        if (outside := (low < floor - slack) | (high > ceiling + slack)).any():
            i = outside.argmax()
            raise UserError(
                f"action {i} spans [{low[i]:g}, {high[i]:g}] in the dataset, outside the "
                f"environment's bounds [{floor[i]:g}, {ceiling[i]:g}]"
            )
        low, high = np.where(floor > -1e30, floor, low), np.where(ceiling < 1e30, ceiling, high)
    scaling.low[:], scaling.high[:] = torch.tensor(low), torch.tensor(high)
    if normalize:
        mean = states.mean(0, dtype=np.float64)
        parts = np.array_split(states, len(states) // 100_000 + 1)
        std = np.sqrt(sum(np.square(part - mean).sum(0) for part in parts) / len(states))
        scaling.mean[:] = torch.tensor(mean)
        scaling.std[:] = torch.tensor(np.where(std > 1e-7 * abs(mean) + 1e-30, std, 1))
    return scaling


class Tensors(NamedTuple):
    """The dataset as the networks see it, on their device."""

    states: Tensor
    actions: Tensor
    rewards: Tensor
    continues: Tensor  # 0 after a terminal step, else 1
    usable: Tensor  # the rows that have a temporal-difference target
    next_states: Tensor | None  # None: the next state is the next row's


def make_tensors(
    data: Dataset, scaling: Scaling, needs_next_action: bool, device: torch.device | str = "cpu"
) -> Tensors:
    usable, next_states = ~data.timeouts, None
    if data.next_observations is not None and not needs_next_action:
        usable = np.ones_like(usable)
        next_states = scaling.state(torch.from_numpy(data.next_observations)).to(device)
    elif not data.flagged:
        raise UserError("the dataset has no episode boundaries: mark them in terminals or timeouts")
    elif data.unmarked_ends > len(usable) / 2 or not usable.any():
        raise UserError("the dataset's rows are not consecutive steps, so next steps are unknown")
    states, actions = torch.from_numpy(data.observations), torch.from_numpy(data.actions)
    others = data.rewards, (~data.terminals).astype(np.float32), np.flatnonzero(usable)
    rewards, continues, rows = (torch.from_numpy(array).to(device) for array in others)
    states, actions = scaling.state(states).to(device), scaling.unit(actions).to(device)
    return Tensors(states, actions, rewards, continues, rows, next_states)


# ---------------------------------------------------------------------------------------------
# Simulator
# ---------------------------------------------------------------------------------------------

D4RL_TASKS = {  # gymnasium's model, and the returns that score 0 and 100
    "halfcheetah": ("HalfCheetah-v4", -280.178953, 12135.0),
    "hopper": ("Hopper-v4", -20.272305, 3234.3),
    "walker2d": ("Walker2d-v4", 1.629008, 4592.3),
}
MAX_ENVS = 50  # episodes that step together
MAX_EPISODE_STEPS = 100_000  # ends episodes in environments that have no time limit


def d4rl_task(name: str) -> str | None:
    match = re.fullmatch(rf"({'|'.join(D4RL_TASKS)})(-[a-z-]+-v[012])?", name)
    return match[1] if match else None


def score(env: str, episode_return: float) -> float:
    """D4RL's normalised score on its tasks; the return itself on any other."""
    if (task := d4rl_task(env)) is None:
        return episode_return
    _, low, high = D4RL_TASKS[task]
    return 100 * (episode_return - low) / (high - low)


def summarise_returns(env: str, returns: list[float]) -> dict[str, Any]:
    scores, n = np.array([score(env, value) for value in returns]), len(returns)
    error = scores.std() / max(n - 1, 1) ** 0.5
    return {"score": scores.mean(), "standard_error": error, "return": np.mean(returns), "episodes": n}


def restore_d4rl_physics(env: Any) -> None:
    """Make a current MuJoCo step as version 2.1 did when it recorded D4RL."""
    mujoco, model = need("mujoco"), env.model
    # MuJoCo 2.1 gave a capsule the inertia of a cylinder longer by half a radius at each end.
    spec = mujoco.MjSpec.from_file(env.fullpath)
    for geom, compiled in zip(spec.geoms, map(model.geom, range(model.ngeom)), strict=True):
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            radius, half_length, _ = compiled.size
            geom.type, geom.size = mujoco.mjtGeom.mjGEOM_CYLINDER, [radius, half_length + radius / 2, 0]
            if not np.isnan(geom.fromto[0]):
                start, end = geom.fromto[:3].copy(), geom.fromto[3:].copy()
                extra = (end - start) * radius / (4 * half_length)
                geom.fromto = np.r_[start - extra, end + extra]
    twin = spec.compile()
    for name in ("body_mass", "body_inertia", "body_ipos", "body_iquat"):
        getattr(model, name)[:] = getattr(twin, name)
    if tuple(map(int, mujoco.__version__.split(".")[:2])) >= (3, 5):
        model.geom_margin[:] /= 2  # 2.1 took the larger of two geoms' margins; 3.5 adds them
    mujoco.mj_setConst(model, env.data)


def make_d4rl_env(task: str, **options: Any) -> Any:
    mujoco = need("mujoco")
    # Silence the notices that -v4 is old and that HalfCheetah's `settotalmass` is deprecated.
    # MuJoCo would also write the second to a log file in the working directory.
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        with warnings.catch_warnings(action="ignore"):
            env = need("gymnasium").make(D4RL_TASKS[task][0], **options)
            restore_d4rl_physics(env.unwrapped)
    finally:
        mujoco.set_mju_user_warning(handler)
    return env


class LegacyEnv:
    """D4RL's own environment (gym and mujoco-py) behind gymnasium's reset and step."""

    def __init__(self, task: str) -> None:
        need("d4rl.gym_mujoco")
        self.env = need("gym").make(f"{task}-medium-v2")
        self.observation_space, self.action_space = self.env.observation_space, self.env.action_space
        self.close = self.env.close

    def reset(self, seed: int) -> tuple[np.ndarray, dict[str, Any]]:
        self.env.seed(seed)
        return self.env.reset(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, reward, done, info = self.env.step(action)
        timeout = info.get("TimeLimit.truncated", False)
        return observation, reward, done and not timeout, timeout, info


def make_env(name: str, simulator: str = "gymnasium", **options: Any) -> Any:
    """A D4RL task (`hopper`, `hopper-medium-v2`) in D4RL's physics, or any gymnasium id."""
    task = d4rl_task(name)
    if simulator == "d4rl":
        if task is None:
            raise UserError(f"--simulator d4rl runs only {', '.join(D4RL_TASKS)}, not {name}")
        return LegacyEnv(task)
    gymnasium = need("gymnasium")
    try:
        env = make_d4rl_env(task, **options) if task else gymnasium.make(name, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise UserError(f"env {name}: {error} (--env none trains without a simulator)") from error
    if not isinstance(env.action_space, gymnasium.spaces.Box):
        raise UserError(f"env {name} has actions {env.action_space}; only Box actions are supported")
    flat = len(env.observation_space.shape or ()) == 1
    return env if flat else gymnasium.wrappers.FlattenObservation(env)


def check_sizes(scaling: Scaling, env: Any, what: str) -> None:
    found = len(scaling.mean), len(scaling.low)
    expected = env.observation_space.shape[0], env.action_space.low.size
    if found != expected:
        raise UserError(f"{what} has (observation, action) sizes {found}, the environment {expected}")


def choose_env(asked: str, named: str) -> str:
    """The environment asked for, else the one that a file names."""
    if not asked and (not named or ":" in named):  # gymnasium would import the module before ":"
        raise UserError("give --env: a D4RL task, a gymnasium id, or none to train without one")
    if len({d4rl_task(asked), d4rl_task(named)} - {None}) > 1:
        raise UserError(f"the data comes from {named}, which does not fit env {asked}")
    return asked or named


class Policy(nn.Module):
    """Call it with one observation or a batch; it returns NumPy actions within the bounds."""

    def __init__(self, agent: Agent, scaling: Scaling, seed: int = 0) -> None:
        super().__init__()
        self.agent, self.scaling, self.random = agent, scaling, Random(seed, "policy")

    def act(self, observations: Tensor, noise: Tensor) -> Tensor:
        return self.scaling.action(self.agent(self.scaling.state(observations), noise))

    @torch.inference_mode()
    def forward(self, observation: Any) -> np.ndarray:
        size, device = len(self.scaling.mean), self.scaling.mean.device
        batch = torch.as_tensor(observation if torch.is_tensor(observation) else np.array(observation))
        if batch.ndim not in (1, 2) or batch.shape[-1] != size:
            raise ValueError(f"expected shape ({size},) or (batch, {size}), not {tuple(batch.shape)}")
        actions = [
            self.act(part, self.random.normal(len(part), self.agent.noise_dim).to(device))
            for part in batch.to(device, torch.float32).reshape(-1, size).split(256)
        ]
        result = torch.cat(actions).cpu().numpy()
        if np.isnan(result).any():
            raise ValueError("no action: an observation is NaN, infinite or far too large")
        return result[0] if batch.ndim == 1 else result


def rollout(
    act: Callable[[np.ndarray], np.ndarray], envs: list[Any], episodes: int, seed: int
) -> list[float]:
    """Episode returns. The environments step together, so the policy sees them as one batch."""
    returns, shape = [0.0] * episodes, envs[0].action_space.shape
    for first in range(0, episodes, len(envs)):
        group = dict(zip(range(first, episodes), envs, strict=False))
        live = {i: env.reset(seed=subseed(seed, f"episode {i}"))[0] for i, env in group.items()}
        for _ in range(MAX_EPISODE_STEPS):
            for i, action in zip(list(live), act(np.array(list(live.values()))), strict=True):
                live[i], reward, terminal, timeout, _ = group[i].step(action.reshape(shape))
                returns[i] += float(reward)
                if terminal or timeout:
                    del live[i]
            if not live:
                break
    return returns


def cpu_copy(agent: Agent) -> Agent:
    """Evaluation is in float32 and on the CPU, where small batches are fastest."""
    set_precision(agent := copy.deepcopy(agent).cpu(), torch.float32)
    return agent


def forked_map(function: Callable[[Any], Any], items: list[Any], workers: int) -> list[Any]:
    """`map` in forked processes of one thread each. Only the results are pickled."""
    if workers == 1:
        return list(map(function, items))

    def start(worker: int) -> None:
        gc.freeze()  # a child must not free its parent's CUDA tensors
        # PyTorch's own handler would exit, where the parent's lets the checkpoint finish.
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)

    loader = torch.utils.data.DataLoader(
        items, None, num_workers=min(workers, len(items)), collate_fn=function, worker_init_fn=start,  # type: ignore
        multiprocessing_context="fork", generator=torch.Generator(),
    )  # fmt: skip
    return list(loader)


# ---------------------------------------------------------------------------------------------
# The run directory
# ---------------------------------------------------------------------------------------------

# Settings that may change between a run's start and its resumption. The data's hash stands in
# for `dataset`, so the file may move.
FREE = "dataset run_dir cache_dir checkpoint_seconds device compile threads wandb_project".split()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def save(path: Path, contents: dict[str, Any]) -> None:
    contents = {"format": FORMAT, **contents}
    with replacing(path) as file:
        if path.suffix == ".json":
            file.write(json.dumps(contents, indent=1).encode())
        else:
            torch.save(contents, file)


def load(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".json":
            contents = json.loads(path.read_bytes())
        elif damaged := zipfile.ZipFile(io.BytesIO(data := path.read_bytes())).testzip():
            raise ValueError(f"{damaged} is damaged")
        else:
            contents = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        version = int(contents["format"])
    except Exception as error:  # unpickling raises nearly anything
        raise UserError(f"{path} cannot be read: {str(error).splitlines()[0]}") from error
    if version > FORMAT:
        raise UserError(f"{path} has format {version}; upgrade this script, which reads {FORMAT}")
    return contents


def load_policy(run_dir: str | Path, which: str = "selected", seed: int = 0) -> Policy:
    """A run's policy, on the CPU. `which` is a name under "policies" in its summary.json."""
    saved = load(Path(run_dir).expanduser() / "policy.pt")
    if saved["algorithm"] != ALGORITHM:
        raise UserError(f"{run_dir} was trained by {saved['algorithm']}.py: use its load_policy")
    if which not in saved["policies"]:
        raise UserError(f"{run_dir} has no policy '{which}', only {', '.join(saved['policies'])}")
    sizes = len(saved["scaling"]["mean"]), len(saved["scaling"]["low"])
    agent, scaling = Agent(TrainConfig(**saved["config"]), *sizes), Scaling(*sizes)
    agent.load_state_dict(saved["policies"][which])
    scaling.load_state_dict(saved["scaling"])
    return Policy(agent, scaling, seed).requires_grad_(False)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Hold Ctrl-C and SIGTERM back until the block ends, so that no update is left half made."""
    caught: list[int] = []
    with contextlib.ExitStack() as handlers:

        def catch(number: int, frame: Any) -> None:
            caught.append(number)
            if len(caught) > 2:  # the user insists; the last checkpoint still stands
                raise KeyboardInterrupt

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                handlers.callback(signal.signal, number, signal.signal(number, catch))
        yield caught
    if caught:
        signal.raise_signal(caught[0])
        raise KeyboardInterrupt  # the caller's handler returned, but the stage is unfinished


def take_turn(result: Path, name: str) -> contextlib.AbstractContextManager[Any]:
    lock = filelock.FileLock(result.with_suffix(".lock"))
    with contextlib.suppress(filelock.Timeout):
        return lock.acquire(timeout=0)
    print(f"{name}: waiting for another run that is training it", flush=True)
    return lock


class Progress:
    """How far a stage has come: everything its checkpoint holds."""

    def __init__(self, stage: Stage, random: Random, key: str | None) -> None:
        self.stage, self.random, self.key = stage, random, key
        self.best = nn.ModuleDict({f"{k}best": copy.deepcopy(a) for k, a in stage.evaluated.items()})
        self.state = nn.ModuleList([*stage.modules, self.best])
        self.step, self.reused_steps, self.seconds, self.eval_seconds = 0, 0, 0.0, 0.0
        self.total = torch.zeros((), device=random.device)  # of the scalars since the last log row
        self.rows: list[dict[str, Any]] = []

    def save(self, path: Path) -> None:
        weights = self.state.state_dict()
        self.check(self.total, *weights.values())
        names = ("key", "step", "reused_steps", "seconds", "eval_seconds", "total")
        contents = {name: getattr(self, name) for name in names} | {"rows": json.dumps(self.rows)}
        save(path, contents | {"weights": weights, "random": self.random.source.get_state()})

    def load(self, path: Path) -> None:
        saved = load(path)
        self.state.load_state_dict(saved["weights"])
        self.random.source.set_state(saved["random"])
        self.step, self.reused_steps = saved["step"], saved["reused_steps"]
        self.seconds, self.eval_seconds = saved["seconds"], saved["eval_seconds"]
        self.total, self.rows = saved["total"].to(self.random.device), json.loads(saved["rows"])
        if saved["key"] != self.key:  # begun by other code: finish it, but do not share it
            self.key = None

    def reuse(self, shelf: Path) -> None:
        """Rates are constant, so another run's shorter stage is the start of this one."""
        stage, done = self.stage, [int(path.stem) for path in shelf.glob("[0-9]*.pt")]
        starts = [n for n in done if n == stage.steps or (n < stage.steps and n % stage.log_every == 0)]
        if (step := max(starts, default=0)) > self.step:
            self.load(shelf / f"{step}.pt")
            self.reused_steps = step
            print(f"{stage.name}: reusing {step} updates from {shelf}", flush=True)

    def take_means(self) -> list[float]:
        self.check(self.total)
        means = self.total / ((self.step - 1) % self.stage.log_every + 1)
        self.total = torch.zeros_like(means)
        return means.tolist()

    def check(self, *tensors: Tensor) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise UserError(
                f"the {self.stage.name} stage diverged (NaN or infinity) by update {self.step}; "
                "its last good checkpoint is kept. Try a lower learning rate or smaller rewards"
            )


class Run:
    """Checks the inputs, runs stages with checkpoints, and writes the results."""

    def __init__(self, config: TrainConfig, needs_next_action: bool) -> None:
        self.began, self.device = time.perf_counter(), choose_device(config.device)
        data = load_dataset(config.dataset)
        self.config = config = dataclasses.replace(config, env=choose_env(config.env, data.env))
        self.envs = [] if config.env == "none" else [make_env(config.env, config.simulator)]
        self.scaling = fit_scaling(data, next(iter(self.envs), None), config.normalize_states)
        self.tensors = make_tensors(data, self.scaling, needs_next_action, self.device)
        self.facts = data.facts()
        print(FACTS_LINE.format(**self.facts), flush=True)

        self.settings = {k: v for k, v in dataclasses.asdict(config).items() if k not in FREE}
        self.settings |= {"algorithm": ALGORITHM, "dataset": self.facts["sha256"]}
        self.record: dict[str, Any] = {"settings": self.settings, "device": self.device.type}
        self.record["bfloat16"] = has_bfloat16(self.device)
        name = f"{ALGORITHM}-{Path(config.dataset).stem}-seed{config.seed}-{digest(self.settings)[:6]}"
        self.dir = Path(config.run_dir or f"runs/{name}").expanduser()
        self.finished, self.compile_seconds = False, 0.0
        self.threads = config.threads or min(torch.get_num_threads(), 8)
        self.waiting: list[tuple[dict[str, Any], dict[str, Agent]]] = []  # log rows and their unscored agents
        self.progress: list[Progress] = []
        self.wandb: Any = None if config.wandb_project in ("", "none") else need("wandb")

    def claim(self) -> None:
        """Make the directory this run's, or find that it already is."""
        if (path := self.dir / "run.json").exists():
            self.record, self.finished = load(path), (self.dir / "summary.json").exists()
            self.check_same_run()
            if self.finished:
                return print(f"{self.dir} is already finished")
        elif taken := [n for n in OUTPUTS if (self.dir / n).exists()]:
            raise UserError(f"{self.dir} already holds a {taken[0]} of no known run: give a new --run_dir")
        for partial in [*self.dir.glob(".*.partial"), *self.dir.glob("checkpoints/.*.partial")]:
            partial.unlink()
        self.scripts = list(dict.fromkeys([*self.record.get("scripts", []), file_sha256(Path(__file__))]))
        save(path, self.record | {"scripts": self.scripts})
        write_text(self.dir / "config.yaml", pyrallis.dump(self.config, sort_keys=False))
        print(f"run directory: {self.dir}", flush=True)

    def check_same_run(self) -> None:
        # A field that a later release adds had, in effect, its default.
        old = dataclasses.asdict(TrainConfig()) | self.record["settings"]
        if old["algorithm"] != ALGORITHM:
            raise UserError(f"{self.dir} holds a run of {old['algorithm']}.py: give a new --run_dir")
        if changes := [f"{k} was {old[k]}, now {v}" for k, v in self.settings.items() if old[k] != v]:
            raise UserError(f"{self.dir} holds another run ({'; '.join(changes)}): give a new --run_dir")
        if self.record["device"] != self.device.type and not self.finished:
            raise UserError(f"{self.dir} was begun with --device {self.record['device']}")

    def start_wandb(self) -> Any:
        self.wandb = self.wandb.init(
            project=self.config.wandb_project, name=self.dir.name, config=dataclasses.asdict(self.config),
            dir=self.dir, id=digest(str(self.dir.resolve()), self.settings)[:16], resume="allow",
        )  # fmt: skip
        return self.wandb

    def precision(self, stage: Stage) -> str:
        if self.config.precision != "auto":
            return self.config.precision
        return "bfloat16" if self.record["bfloat16"] and not stage.sensitive else "float32"

    def compiles(self, stage: Stage) -> bool:
        if self.config.compile == "true" and not can_compile(self.device):
            raise UserError("--compile true needs a C++ compiler, Python's headers and, on CUDA, Triton")
        repays = stage.steps * stage.cost >= 20_000 and can_compile(self.device)
        return repays if self.config.compile == "auto" else self.config.compile == "true"

    def workers(self, stage: Stage) -> int:
        """Only D4RL's tasks fork: another environment may hold a socket, which the copies would share."""
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        return self.threads if stage.forks and can_fork and d4rl_task(self.config.env) else 1

    def begin(self, stage: Stage, seed: int) -> Progress:
        scaling = [tensor.tolist() for tensor in self.scaling.buffers()]
        inputs = self.facts["sha256"], scaling, seed, self.device.type, self.precision(stage)
        key = digest(FORMAT, stage.recipe, inputs)[:24] if stage.recipe else None
        return Progress(stage, Random(seed, f"{stage.name} draws", self.device), key)

    def shared(self, progress: Progress) -> Path:
        """Where the finished stage lies in the cache."""
        stage = progress.stage
        return Path(self.config.cache_dir).expanduser() / f"{stage.name}-{progress.key}/{stage.steps}.pt"

    def fit(self, stage: Stage) -> None:
        """Bring a stage to its last step, from its checkpoint or from another run's result."""
        self.progress.append(progress := self.begin(stage, self.config.seed))
        if self.checkpoint(stage).exists():
            progress.load(self.checkpoint(stage))
        if progress.key is None or self.config.cache_dir in ("", "none"):
            return self.loop(progress)
        result = self.shared(progress)
        with contextlib.nullcontext() if result.exists() else take_turn(result, stage.name):
            progress.reuse(result.parent)
            self.loop(progress)
            if not result.exists():
                progress.save(result)

    def checkpoint(self, stage: Stage) -> Path:
        return self.dir / "checkpoints" / f"{stage.name}.pt"

    def loop(self, progress: Progress) -> None:
        stage, self.stored_at = progress.stage, time.perf_counter()
        self.store(progress)
        if progress.step == stage.steps:
            return
        set_precision(progress.state, getattr(torch, self.precision(stage)))
        if self.compiles(stage):
            print(f"{stage.name}: compiling (about half a minute the first time)", flush=True)
        update, names = accelerate(stage, self.device, self.compiles(stage))
        self.compile_seconds += time.perf_counter() - self.stored_at
        if self.wandb:
            self.wandb.define_metric(f"{stage.name}/*", step_metric=f"{stage.name}/step")
        bar = tqdm(desc=stage.name, total=stage.steps, initial=progress.step, mininterval=1, smoothing=0)
        with deferred_signals() as caught, bar:
            while progress.step < stage.steps and not caught:
                progress.total = progress.total + update(*stage.draw(progress.random))
                progress.step += 1
                if self.log(progress, names):
                    shown = collections.ChainMap(*progress.rows[: -self.workers(stage) - 1 : -1]).items()
                    bar.set_postfix({k: v for k, v in shown if re.search("loss|score", k)}, False)
                bar.update()
                if time.perf_counter() - self.stored_at >= self.config.checkpoint_seconds:
                    self.store(progress)
            self.store(progress)
        set_precision(progress.state, torch.float32)

    def log(self, progress: Progress, names: list[str]) -> bool:
        """Add the log row of the update just made, if one is due. Its scores may come later."""
        stage, step, row = progress.stage, progress.step, {}
        if step == stage.steps or step % stage.log_every == 0:
            row = dict(zip(names, progress.take_means(), strict=True))
        due = step == stage.steps or (stage.eval_every and step % stage.eval_every == 0)
        agents = stage.evaluated if due and self.envs else {}
        if not row and not agents:
            return False
        progress.check(*nn.ModuleList(agents.values()).parameters())
        row |= stage.watch(step)
        progress.rows.append({"stage": stage.name, "step": step} | row)
        self.send(progress.rows[-1], row)
        if agents:
            self.waiting.append((progress.rows[-1], {k: cpu_copy(agent) for k, agent in agents.items()}))
        if len(self.waiting) == self.workers(stage):
            self.evaluate(progress)
        return True

    def send(self, row: dict[str, Any], values: dict[str, float]) -> None:
        if self.wandb:
            self.wandb.log({f"{row['stage']}/{k}": v for k, v in (values | {"step": row["step"]}).items()})

    def store(self, progress: Progress) -> None:
        self.evaluate(progress)
        now = time.perf_counter()
        progress.seconds, self.stored_at = progress.seconds + now - self.stored_at, now
        progress.save(self.checkpoint(progress.stage))
        lines = [json.dumps(row) + "\n" for each in self.progress for row in each.rows]
        write_text(self.dir / "metrics.jsonl", "".join(lines))

    def play(self, games: list[tuple[Agent, str]], episodes: int) -> list[list[float]]:
        """Each agent's returns, on the episodes that the word beside it seeds."""
        while len(self.envs) < min(episodes, MAX_ENVS):
            self.envs.append(make_env(self.config.env, self.config.simulator))

        def returns(game: tuple[Agent, str]) -> list[float]:
            seed = subseed(self.config.seed, game[1])
            return rollout(Policy(game[0], self.scaling, seed), self.envs, episodes, seed)

        return forked_map(returns, games, self.workers(self.progress[-1].stage))

    def evaluate(self, progress: Progress) -> None:
        """Score the waiting agents. Training never reads a score, so several can wait and run at once."""
        if not self.waiting:
            return
        began = time.perf_counter()
        # In this order each worker plays every kind of agent, so they end together.
        turns = [(k, row, agents[k]) for k in progress.stage.evaluated for row, agents in self.waiting]
        games = [(agent, f"eval {row['step']}") for _, row, agent in turns]
        played = self.play(games, self.config.eval_episodes)
        for (prefix, row, agent), mean in zip(turns, map(statistics.fmean, played), strict=True):
            name, value = f"{prefix}score", score(self.config.env, mean)
            if all(value > earlier.get(name, -math.inf) for earlier in progress.rows):
                progress.best[f"{prefix}best"].load_state_dict(agent.state_dict())
            row |= (scores := {f"{prefix}return": mean, name: value})
            self.send(row, scores)
        self.waiting.clear()
        progress.eval_seconds += time.perf_counter() - began

    def finish(self) -> dict[str, Any]:
        """Save the policies, score each on fresh episodes, and print and return the summary."""
        if not self.finished:
            save(self.dir / "summary.json", self.summarise())
        summary = load(self.dir / "summary.json")
        for name, result in summary["policies"].items():
            if "score" in result:
                line = f"{name:>9}: {result['score']:7.1f} +- {result['standard_error']:.1f}"
                online = (
                    f"  ({result['online_score']:.1f} during training)" if "online_score" in result else ""
                )
                print(line + online)
        print(f"load_policy({str(self.dir)!r}) returns the selected policy")
        return summary

    def summarise(self) -> dict[str, Any]:
        config, progress, began = self.config, self.progress[-1], time.perf_counter()
        agents: dict[str, Any] = dict(progress.stage.kept)
        results: dict[str, dict[str, Any]] = {name: {} for name in agents}
        for prefix, agent in progress.stage.evaluated.items():
            agents[f"{prefix}last"], results[f"{prefix}last"] = agent, {"step": progress.step}
            if curve := [(row[k], row["step"]) for row in progress.rows if (k := f"{prefix}score") in row]:
                best, step = max(curve, key=lambda point: point[0])
                agents[f"{prefix}best"] = progress.best[f"{prefix}best"]
                results[f"{prefix}best"] = {"step": step, "online_score": best}
                results[f"{prefix}last"]["online_score"] = curve[-1][0]
        about = {"algorithm": ALGORITHM, "config": dataclasses.asdict(config)}
        weights = {name: agent.state_dict() for name, agent in agents.items()}
        save(self.dir / "policy.pt", about | {"scaling": self.scaling.state_dict(), "policies": weights})
        if self.envs:
            print(f"final evaluation: {config.final_episodes} episodes for each policy", flush=True)
            games = {agent: (cpu_copy(agent), "final") for agent in agents.values()}
            played = dict(zip(games, self.play([*games.values()], config.final_episodes), strict=True))
            for name, agent in agents.items():
                results[name] |= summarise_returns(config.env, played[agent])
        if self.wandb:
            self.wandb.summary.update(results)
        stages = {
            p.stage.name: {
                "seconds": p.seconds,
                "eval_seconds": p.eval_seconds,
                "reused_steps": p.reused_steps,
            }
            | {"precision": self.precision(p.stage), "compiled": self.compiles(p.stage)}
            for p in self.progress
        }
        return about | {
            "policies": results,
            "score_unit": "D4RL normalised" if d4rl_task(config.env) else "return",
            "notes": progress.stage.notes(),
            "data": self.facts,
            "simulator": config.simulator if self.envs else "none",
            "script_sha256": self.scripts[-1],
            "earlier_script_sha256": self.scripts[:-1],
            "versions": versions(),
            "hardware": {"device": device_name(self.device), "threads": self.threads},
            "stages": stages | {"final_evaluation": {"seconds": time.perf_counter() - began}},
            "last_process": {"seconds": time.perf_counter() - self.began, "compiling": self.compile_seconds},
        }


OUTPUTS = ["config.yaml", "metrics.jsonl", "policy.pt", "summary.json", "checkpoints"]


@contextlib.contextmanager
def open_run(config: TrainConfig, needs_next_action: bool) -> Iterator[Run]:
    run = Run(config, needs_next_action)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(lambda: [env.close() for env in run.envs])
        torch.set_num_threads(run.threads)
        if run.device.type == "cuda":
            stack.enter_context(torch.cuda.device(run.device))
        try:
            stack.enter_context(filelock.FileLock(run.dir / ".lock", timeout=0))
        except filelock.Timeout:
            raise UserError(f"{run.dir} is in use by another process") from None
        run.claim()
        if run.wandb and not run.finished:
            stack.enter_context(run.start_wandb())
        yield run


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"device {name} is not available: PyTorch sees {torch.cuda.device_count()} GPUs")
    return device


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name", platform.machine()))


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("torch", "numpy", "gymnasium", "mujoco", "gym", "d4rl", "mujoco-py"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


# ---------------------------------------------------------------------------------------------
# Configuration and the command line
# ---------------------------------------------------------------------------------------------

PATTERNS = {
    "simulator": "gymnasium|d4rl",
    "device": r"auto|cpu|cuda|cuda:\d+",
    "precision": "auto|float32|bfloat16",
    "compile": "auto|true|false",
    "sampler_noise": "posterior|beta",
    "finetune_q": "min|mean",
}
RANGES = {  # for the numeric fields whose names match; any other is from 0 to 1e15
    "discount|tau|min_weight": (0, 1),
    "diffusion_steps|num_critics": (1, 100),
    r"\w+_dim|\w+_samples": (1, 8192),
    r"batch_size|swa_every|\w+_episodes": (1, 1_000_000),
    "threads": (0, 1024),
}


def need(module: str) -> Any:
    """Import a package that only some runs need."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # mujoco-py raises a bare Exception when MuJoCo 2.1 is missing
        raise UserError(f"this needs {module}, which failed to import: {error}") from error


def suggest(word: str, known: Any) -> str:
    return "".join(f" (did you mean {x}?)" for x in difflib.get_close_matches(word, known, 1))


def convert(name: str, kind: Any, value: Any) -> Any:
    """One field's value, from text or from Python. Nothing is rounded or guessed."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if kind is bool:
        if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
            raise UserError(f"{name} must be true or false, not '{text}'")
        return text.lower() in ("true", "yes", "on", "1")
    if kind is str:
        if name in PATTERNS and not re.fullmatch(PATTERNS[name], text := text.lower()):
            raise UserError(f"{name} must be one of {PATTERNS[name]}, not '{text}'")
        return "" if value is None or text == "null" else "none" if text == "None" else text
    low, high = next((v for k, v in RANGES.items() if re.fullmatch(k, name)), (0, 1e15))
    with contextlib.suppress(ValueError):
        if low <= (number := float(text)) <= high and kind(number) == number:
            return kind(number)
    what = "a whole number" if kind is int else "a number"
    raise UserError(f"{name} must be {what} from {low:g} to {high:g}, not '{text}'")


def check_config(config: RunConfig) -> None:
    for each in dataclasses.fields(config):
        setattr(config, each.name, convert(each.name, each.type, getattr(config, each.name)))


class TextLoader(yaml.BaseLoader):
    """Reads every YAML value as text, so `010` and `no` wait for their field's type."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value) for key, _ in node.value]
        if len(set(keys)) < len(keys):
            raise yaml.YAMLError(f"'{statistics.mode(keys)}' is set twice")
        return super().construct_mapping(node, deep)


def read_yaml(path: str | Path) -> dict[str, Any]:
    try:
        with Path(path).expanduser().open("rb") as file:
            if len(text := file.read(2**20 + 1)) > 2**20:
                raise UserError(f"{path} is over 1 MiB, too large for a config")
        values = yaml.load(text, TextLoader) or {}
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `name: value` lines")
    return values


def make_config(values: dict[str, Any]) -> TrainConfig:
    known = [each.name for each in dataclasses.fields(TrainConfig)]
    for name, value in values.items():
        if name not in known:
            raise UserError(f"unknown setting '{name}'{suggest(name, known)}")
        if isinstance(value, list | dict):
            raise UserError(f"{name} takes a single value")
    return TrainConfig(**values)


def parse_config(args: Sequence[str] | None = None) -> TrainConfig:
    """Defaults, then --config, then flags."""
    args = sys.argv[1:] if args is None else args
    if {"-h", "--help"} & set(args):  # pyrallis reads the fields' comments, which takes seconds
        usage, about = "%(prog)s [--config FILE] [--FIELD VALUE ...]", (__doc__ or "").partition("\n")[0]
        pyrallis.argparsing.ArgumentParser(TrainConfig, usage=usage, description=about).parse_args(["--help"])
    # Values stay text until `convert`: pyrallis's own decoding reads `flase` as true and 2.7 as 2.
    parser = argparse.ArgumentParser(allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config_path", "--config")
    for name in TrainConfig.__dataclass_fields__:
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS)
    try:
        given, unknown = parser.parse_known_args(args)
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from None
    if unknown:
        word = unknown[0].partition("=")[0]
        raise UserError(f"unexpected {word}{suggest(word.lstrip('-'), TrainConfig.__dataclass_fields__)}")
    values = vars(given)
    path = values.pop("config_path")
    return make_config((read_yaml(path) if path else {}) | values)


def run_command(command: Callable[[], Any]) -> None:
    """Turn a user's error, Ctrl-C or SIGTERM into one line and an exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        command()
    except Exception as error:
        if type(error).__name__ != "UserError" and not isinstance(error, OSError | MemoryError):
            raise
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        print("\ninterrupted; the same command goes on from here", file=sys.stderr)
        sys.exit(130)


def main(args: Sequence[str] | None = None) -> None:
    run_command(lambda: train(parse_config(args)))


# endregion

if __name__ == "__main__":
    main()
