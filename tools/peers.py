"""Other implementations for the benchmark: d3rlpy's BCQ, and BDQL's updates in JAX.

Each function returns calls that do the work, or nothing if its library is not installed.
"""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

SCAN = 50  # updates in each call of a JAX function


def d3rlpy_bcq(config: Any, data: Any) -> dict[str, Callable[[], Any]]:
    """The author's sizes and settings, with as many candidates as ours in the target and in acting."""
    if importlib.util.find_spec("d3rlpy") is None:
        return {}
    import d3rlpy

    arrays = data.observations, data.actions, data.rewards, data.terminals, data.timeouts
    buffer = d3rlpy.dataset.MDPDataset(*(array.astype(np.float32) for array in arrays))

    def build(samples: int) -> Any:
        encoder = d3rlpy.models.VectorEncoderFactory
        learner = d3rlpy.algos.BCQConfig(
            actor_encoder_factory=encoder([config.first_dim, config.second_dim]),
            critic_encoder_factory=encoder([config.first_dim, config.second_dim]),
            imitator_encoder_factory=encoder([config.vae_dim] * 2),
            batch_size=config.batch_size, lam=config.min_weight, action_flexibility=config.phi,
            n_action_samples=samples,
        ).create(device="cpu:0")  # fmt: skip
        learner.build_with_dataset(buffer)
        return learner

    learner, actor = build(config.target_samples), build(config.act_samples)
    return {
        "update": lambda: learner.update(buffer.sample_transition_batch(config.batch_size)),
        "act": lambda: actor.predict(data.observations[:1]),
    }


def jax_bdql(config: Any, data: Any, agent: Any) -> dict[str, Callable[[], Any]]:
    """jit + scan over SCAN updates, in float32, from the agent's weights."""
    if importlib.util.find_spec("optax") is None:
        return {}
    import jax
    import jax.numpy as jnp
    import optax

    def weights(mlp: Any) -> Any:
        layers = [
            (x.weight.T, x.bias, *norm.parameters()) for x, norm in zip(mlp.layers, mlp.norms, strict=True)
        ]
        return jax.tree.map(lambda w: jnp.array(w.detach()), [*layers, (mlp.head.weight.T, mlp.head.bias)])

    def mlp(layers: Any, *inputs: Any) -> Any:
        x = jnp.concatenate(inputs, -1)
        for weight, bias, *norm in layers[:-1]:
            x = x @ weight + bias
            x = jax.nn.mish(jax.nn.standardize(x) * norm[0] + norm[1] if norm else x)
        return x @ layers[-1][0] + layers[-1][1]

    actor, critics = (
        (weights(agent.actor.time), weights(agent.actor.net)),
        list(map(weights, agent.critic.nets)),
    )
    features, abar = jnp.array(agent.actor.features), jnp.array(agent.actor.abar)
    states, actions, rewards, continues, usable = (jnp.array(tensor) for tensor in data[:5])
    size, shape = config.batch_size, (config.batch_size, actions.shape[1])

    def values(nets: Any, state: Any, action: Any) -> Any:
        return jnp.concatenate([mlp(net, state, action) for net in nets], -1)

    def cloning(net: Any, slow: Any, rows: Any, key: Any) -> Any:
        first, second = jax.random.split(key)
        n, noise = jax.random.randint(first, (size,), 0, len(abar)), jax.random.normal(second, shape)
        noisy = jnp.sqrt(abar[n, None]) * actions[rows] + jnp.sqrt(1 - abar[n, None]) * noise
        return jnp.mean((mlp(net[1], noisy, mlp(net[0], features)[n], states[rows]) - noise) ** 2)

    def sarsa(nets: Any, slow: Any, rows: Any, key: Any) -> Any:
        next_q = values(slow, states[rows + 1], actions[rows + 1]).min(-1)
        y = rewards[rows] + config.discount * continues[rows] * next_q
        return ((values(nets, states[rows], actions[rows]) - y[:, None]) ** 2).mean(0).sum()

    def finetuning(net: Any, slow: Any, rows: Any, key: Any) -> Any:
        noises, times = jax.random.normal(key, (len(abar), *shape)), mlp(net[0], features)
        action = noises[0]
        for n, (level, clean_share, noisy_share, std) in reversed(list(enumerate(agent.actor.schedule))):
            epsilon = mlp(net[1], action, jnp.tile(times[n], (size, 1)), states[rows])
            clean = jnp.clip((action - (1 - level) ** 0.5 * epsilon) / level**0.5, -1, 1)
            action = clean_share * clean + noisy_share * action + std * noises[n]
        return -values(critics, states[rows], jnp.clip(action, -1, 1)).min(-1).mean()

    def scanned(loss: Any, start: Any, lr: float) -> Callable[[], Any]:
        adam = optax.chain(optax.clip_by_global_norm(config.max_grad_norm), optax.adam(lr))

        def step(carry: Any, key: Any) -> Any:
            (net, slow, moments), (first, second) = carry, jax.random.split(key)
            value, grads = jax.value_and_grad(loss)(
                net, slow, jax.random.choice(first, usable, (size,)), second
            )
            change, moments = adam.update(grads, moments)
            net = optax.apply_updates(net, change)
            # The target critics, or in fine-tuning the cost of a weight average.
            slow = slow if loss is cloning else optax.incremental_update(net, slow, config.tau)
            return (net, slow, moments), value

        run = jax.jit(lambda carry, keys: jax.lax.scan(step, carry, keys))
        carry, keys = (start, start, adam.init(start)), jax.random.split(jax.random.key(0), SCAN)
        return lambda: jax.block_until_ready(run(carry, keys))

    return {
        "cloning": scanned(cloning, actor, config.actor_lr),
        "sarsa": scanned(sarsa, critics, config.critic_lr),
        "finetuning": scanned(finetuning, actor, config.finetune_lr),
    }
