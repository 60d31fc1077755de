"""The same maths in plain eager PyTorch, written as research code usually is.

It is the benchmark's baseline and the tests' oracle. Each class copies its starting weights from a
script's agent and shares no other code with it.
"""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def sequential(mlp: Any, activation: type[nn.Module]) -> nn.Sequential:
    hidden = [part for pair in zip(mlp.layers, mlp.norms, strict=True) for part in (*pair, activation())]
    layers = [layer for layer in (*hidden, mlp.head) if not isinstance(layer, nn.Identity)]
    return copy.deepcopy(nn.Sequential(*layers)).requires_grad_()


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float = 0) -> Tensor:
    optimizer.zero_grad()
    loss.backward()
    if max_norm:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
    optimizer.step()
    return loss.detach()


def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.data.copy_(tau * new.data + (1 - tau) * old.data)


class Diffusion(nn.Module):
    def __init__(self, config: Any, actor: Any) -> None:
        super().__init__()
        self.config, self.steps = config, (steps := config.diffusion_steps)
        self.time, self.net = sequential(actor.time, nn.Mish), sequential(actor.net, nn.Mish)
        alphas = [math.exp(-0.1 / steps - 4.95 * (2 * n - 1) / steps**2) for n in range(1, steps + 1)]
        self.alpha = nn.Buffer(torch.tensor(alphas, device=actor.abar.device))
        self.abar = nn.Buffer(self.alpha.cumprod(0))
        self.abar_before = nn.Buffer(F.pad(self.abar[:-1], (1, 0), value=1))

    def epsilon(self, noisy: Tensor, n: Tensor, state: Tensor) -> Tensor:
        angles = n[:, None] * torch.exp(-math.log(10_000) / 7 * torch.arange(8, device=n.device))
        return self.net(torch.cat([noisy, self.time(torch.cat([angles.sin(), angles.cos()], 1)), state], 1))

    def loss(self, state: Tensor, action: Tensor, n: Tensor, noise: Tensor) -> Tensor:
        noisy = self.abar[n, None].sqrt() * action + (1 - self.abar[n, None]).sqrt() * noise
        return F.mse_loss(self.epsilon(noisy, n, state), noise)

    def forward(self, state: Tensor, noise: Tensor) -> Tensor:
        action, *noises = noise.chunk(self.steps, 1)
        for i in reversed(range(self.steps)):
            n = torch.full((len(state),), i, device=state.device)
            alpha, abar, before = self.alpha[n, None], self.abar[n, None], self.abar_before[n, None]
            beta, epsilon = 1 - alpha, self.epsilon(action, n, state)
            if self.config.sampler_clamp:
                clean = ((action - (1 - abar).sqrt() * epsilon) / abar.sqrt()).clamp(-1, 1)
                action = (beta * before.sqrt() * clean + (1 - before) * alpha.sqrt() * action) / (1 - abar)
            else:  # eq. 5 as printed
                action = action / alpha.sqrt() - beta / (alpha * (1 - abar)).sqrt() * epsilon
            if i > 0:
                variance = beta if self.config.sampler_noise == "beta" else beta * (1 - before) / (1 - abar)
                action = action + variance.sqrt() * noises[i - 1]
        return action.clamp(-1, 1)


class BDQL:
    """Each update method takes its stage's draws and returns the loss."""

    def __init__(self, config: Any, data: Any, agent: Any) -> None:
        self.config, self.data, self.actor = config, data, Diffusion(config, agent.actor)
        self.critics = nn.ModuleList(sequential(net, nn.Mish) for net in agent.critic.nets)
        self.targets = copy.deepcopy(self.critics)
        self.actor_adam = torch.optim.Adam(self.actor.parameters(), config.actor_lr)
        self.critic_adam = torch.optim.Adam(self.critics.parameters(), config.critic_lr)
        self.finetune_adam = torch.optim.Adam(self.actor.parameters(), config.finetune_lr)
        self.swa, self.finetuned = torch.optim.swa_utils.AveragedModel(self.actor), 0

    def cloning(self, rows: Tensor, n: Tensor, noise: Tensor) -> Tensor:
        loss = self.actor.loss(self.data.states[rows], self.data.actions[rows], n, noise)
        return descend(self.actor_adam, loss, self.config.max_grad_norm)

    def sarsa(self, rows: Tensor) -> Tensor:
        data, after = self.data, (rows + 1) % len(self.data.states)
        with torch.no_grad():
            pair = torch.cat([data.states[after], data.actions[after]], 1)
            next_q = torch.stack([q(pair)[:, 0] for q in self.targets]).min(0).values
            y = data.rewards[rows] + self.config.discount * data.continues[rows] * next_q
        pair = torch.cat([data.states[rows], data.actions[rows]], 1)
        loss = torch.stack([F.mse_loss(q(pair)[:, 0], y) for q in self.critics]).sum()
        loss = descend(self.critic_adam, loss, self.config.max_grad_norm)
        soft_update(self.targets, self.critics, self.config.tau)
        return loss

    def finetuning(self, rows: Tensor, noise: Tensor, *cloning_draws: Tensor) -> Tensor:
        """With the cloning term's draws too, this is BDQL+BC."""
        self.critics.requires_grad_(False)
        state = self.data.states[rows]
        pair = torch.cat([state, self.actor(state, noise)], 1)
        q = torch.stack([q(pair) for q in self.critics]).min(0).values
        loss = -q.mean()
        if cloning_draws:
            cloning = self.actor.loss(state, self.data.actions[rows], *cloning_draws)
            loss = cloning + self.config.eta * loss / q.abs().mean().detach()
        loss = descend(self.finetune_adam, loss, self.config.max_grad_norm)
        self.finetuned += 1
        if self.finetuned >= self.config.swa_start:
            self.swa.update_parameters(self.actor)
        return loss


class BCQ:
    def __init__(self, config: Any, data: Any, agent: Any) -> None:
        self.config, self.data = config, data
        self.vae = nn.ModuleList(sequential(net, nn.ReLU) for net in (agent.vae.encoder, agent.vae.decoder))
        self.actor = sequential(agent.perturbation.net, nn.ReLU)
        self.critics = nn.ModuleList(sequential(net, nn.ReLU) for net in agent.critics)
        self.target_actor, self.targets = copy.deepcopy(self.actor), copy.deepcopy(self.critics)
        self.adams = [
            torch.optim.Adam(net.parameters(), config.lr) for net in (self.vae, self.critics, self.actor)
        ]

    def propose(self, actor: nn.Module, state: Tensor, noise: Tensor) -> Tensor:
        action = torch.tanh(self.vae[1](torch.cat([state, noise.clamp(-0.5, 0.5)], 1)))
        return (action + self.config.phi * torch.tanh(actor(torch.cat([state, action], 1)))).clamp(-1, 1)

    @torch.no_grad()
    def act(self, state: Tensor, noise: Tensor) -> Tensor:
        state = state.repeat(len(noise), 1)
        actions = self.propose(self.actor, state, noise)
        return actions[self.critics[0](torch.cat([state, actions], 1)).argmax()]

    def training(self, rows: Tensor, vae_noise: Tensor, target_noise: Tensor, actor_noise: Tensor) -> Tensor:
        """Returns the VAE's, the critics' and the perturbation net's losses."""
        config, data = self.config, self.data
        state, action = data.states[rows], data.actions[rows]
        mean, log_std = self.vae[0](torch.cat([state, action], 1)).chunk(2, 1)
        std = log_std.clamp(-4, 15).exp()
        rebuilt = torch.tanh(self.vae[1](torch.cat([state, mean + std * vae_noise], 1)))
        kl = -0.5 * (1 + torch.log(std**2) - mean**2 - std**2).mean()
        losses = [descend(self.adams[0], F.mse_loss(rebuilt, action) + 0.5 * kl)]

        with torch.no_grad():
            after = data.next_states[rows].repeat_interleave(config.target_samples, 0)
            pair = torch.cat([after, self.propose(self.target_actor, after, target_noise)], 1)
            q1, q2 = (q(pair) for q in self.targets)
            soft = config.min_weight * torch.min(q1, q2) + (1 - config.min_weight) * torch.max(q1, q2)
            y = (
                data.rewards[rows]
                + config.discount * data.continues[rows] * soft.view(len(rows), -1).max(1).values
            )
        q1, q2 = (q(torch.cat([state, action], 1))[:, 0] for q in self.critics)
        losses.append(descend(self.adams[1], F.mse_loss(q1, y) + F.mse_loss(q2, y)))

        value = self.critics[0](torch.cat([state, self.propose(self.actor, state, actor_noise)], 1))
        losses.append(descend(self.adams[2], -value.mean()))
        soft_update(self.targets, self.critics, config.tau)
        soft_update(self.target_actor, self.actor, config.tau)
        return torch.stack(losses)
