"""Extrapolation error, exactly: batch-constrained against plain Q-learning in small random MDPs.

    python examples/tabular_bcq.py --out tabular_bcq.png

(1) Q-learning on a batch reaches the optimal values of the batch's MDP, not the real one's.
(2) In a deterministic MDP, a batch-constrained policy on a coherent batch has no error at all.
(3-5) The error's three causes, each alone: absent data, model bias and training mismatch.
"""

import argparse
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

STATES, ACTIONS, GAMMA, SWEEPS, MDPS = 20, 3, 0.9, 330, 20
GUESS = 10.0  # what Q holds for a pair until the batch says otherwise
EVERY = np.arange(STATES)


class MDP(NamedTuple):
    moves: np.ndarray  # (state, action, next state) probabilities; a row of zeros ends the episode
    rewards: np.ndarray  # (state, action)


def random_mdp(random: np.random.Generator, deterministic: bool) -> MDP:
    moves = random.dirichlet(np.full(STATES, 0.2), (STATES, ACTIONS))
    return MDP(np.eye(STATES)[moves.argmax(2)] if deterministic else moves, random.random((STATES, ACTIONS)))


def sample(mdp: MDP, visits: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A batch, as counts of (state, action, next state), with so many visits to each pair."""
    return random.multinomial(visits, mdp.moves)


def coherent_batch(mdp: MDP, share: float, random: np.random.Generator) -> np.ndarray:
    """About `share` of the pairs, and one in every state, so the batch leads nowhere new."""
    seen = random.random((STATES, ACTIONS)) < share
    seen[EVERY, random.integers(ACTIONS, size=STATES)] = True
    return sample(mdp, seen.astype(int), random)


def batch_mdp(mdp: MDP, batch: np.ndarray) -> MDP:
    """Moves follow the counts; an unseen pair ends the episode and pays the initial guess."""
    visits = batch.sum(2, keepdims=True)
    return MDP(batch / visits.clip(1), np.where(visits[..., 0] > 0, mdp.rewards, GUESS))


def evaluate(mdp: MDP, policy: np.ndarray) -> np.ndarray:
    values = np.linalg.solve(np.eye(STATES) - GAMMA * mdp.moves[EVERY, policy], mdp.rewards[EVERY, policy])
    return mdp.rewards + GAMMA * mdp.moves @ values


def solve(mdp: MDP) -> np.ndarray:
    """The optimal Q, by policy iteration."""
    q = mdp.rewards
    for _ in range(50):
        q = evaluate(mdp, q.argmax(1))
    return q


def q_learning(
    mdp: MDP, batch: np.ndarray, allowed: np.ndarray, cells: np.ndarray = EVERY
) -> list[np.ndarray]:
    """Q after each sweep of the batch, maximising over the `allowed` pairs.

    A sweep moves each entry to the mean of its transitions' targets, as step sizes 1/n would.
    States with the same number in `cells` share their entries, as under function approximation.
    """
    s, a, after = np.nonzero(batch)
    entries, counts = cells[s] * ACTIONS + a, batch[s, a, after]
    totals, history = np.bincount(entries, counts, STATES * ACTIONS), [np.full((STATES, ACTIONS), GUESS)]
    for _ in range(SWEEPS):
        targets = mdp.rewards[s, a] + GAMMA * np.where(allowed, history[-1], -np.inf).max(1)[after]
        means = np.bincount(entries, counts * targets, STATES * ACTIONS) / totals.clip(1)
        history.append(np.where(totals > 0, means, GUESS).reshape(STATES, ACTIONS)[cells])
    return history


def outcome(mdp: MDP, batch: np.ndarray, constrained: bool) -> tuple[float, float]:
    """The learned policy's mean extrapolation error over the states, and its mean true value."""
    allowed = (batch.sum(2) > 0) | (not constrained)
    q = q_learning(mdp, batch, allowed)[-1]
    policy = np.where(allowed, q, -np.inf).argmax(1)
    true = evaluate(mdp, policy)[EVERY, policy]
    return abs(q[EVERY, policy] - true).mean(), true.mean()


def fixed_point(seed: int) -> np.ndarray:
    """After each sweep, the largest gap to the batch MDP's optimal Q, and to the real one's."""
    mdp = random_mdp(random := np.random.default_rng(seed), deterministic=False)
    batch = sample(mdp, random.poisson(4, (STATES, ACTIONS)), random)
    history = np.array(q_learning(mdp, batch, np.ones((STATES, ACTIONS), bool)))
    return np.array([abs(history - solve(each)).max((1, 2)) for each in (batch_mdp(mdp, batch), mdp)])


def absent_data(seed: int, share: float) -> list[tuple[float, float]]:
    """Plain, then batch-constrained, outcomes on part of a deterministic MDP."""
    mdp = random_mdp(random := np.random.default_rng(seed), deterministic=True)
    batch = coherent_batch(mdp, share, random)
    return [outcome(mdp, batch, constrained) for constrained in (False, True)]


def model_bias(seed: int, visits: int) -> float:
    """Every pair is present, but its random next state is known only from a few samples."""
    mdp = random_mdp(random := np.random.default_rng(seed), deterministic=False)
    return outcome(mdp, sample(mdp, np.full((STATES, ACTIONS), visits), random), constrained=True)[0]


def mismatch(seed: int, repeats: int) -> float:
    """Every pair is present and exact, but states on the policy's path share entries with others.

    The batch holds each step of the path `repeats` times and every other pair once.
    """
    mdp = random_mdp(random := np.random.default_rng(seed), deterministic=True)
    policy, path = solve(mdp).argmax(1), [0]
    while (state := mdp.moves[path[-1], policy[path[-1]]].argmax()) not in path:
        path.append(state)
    cells, visits = random.choice(path, STATES), np.ones((STATES, ACTIONS), int)
    cells[path], visits[path, policy[path]] = path, repeats
    q = q_learning(mdp, sample(mdp, visits, random), np.eye(ACTIONS, dtype=bool)[policy], cells)[-1]
    return abs(q - evaluate(mdp, policy))[path, policy[path]].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", default="tabular_bcq.png")
    out, figure = parser.parse_args().out, Figure((13, 7), layout="constrained")
    (fixed, zero, value), (absent, bias, skew) = figure.subplots(2, 3)
    seeds, shares, amounts = range(MDPS), np.linspace(0, 1, 6), [1, 3, 10, 30, 100, 1000]
    names = ["Q-learning", "batch-constrained"]

    gaps = np.mean([fixed_point(seed) for seed in seeds], 0)
    fixed.semilogy(gaps.T, label=["to the batch MDP's Q*", "to the real MDP's Q*"])
    fixed.set(title="(1) The fixed point is the batch's", xlabel="sweeps", ylabel="largest gap")
    results = np.array([[absent_data(seed, share) for seed in seeds] for share in shares])
    errors, missing = results[1, :, :, 0], (1 - shares) * (1 - 1 / ACTIONS)
    zero.semilogy(errors.clip(1e-17), "o", label=names)
    zero.set(title="(2) Coherent batch, deterministic MDP", xlabel="MDP", ylabel="error", xticks=seeds[::5])
    value.plot(missing, results[..., 1].mean(1), "o-", label=names)
    value.set(title="(2) The policy's true value", xlabel="share of pairs absent", ylabel="value")
    absent.plot(missing, results[..., 0].mean(1), "o-", label=names)
    absent.set(title="(3) Absent data", xlabel="share of pairs absent", ylabel="error")
    bias.loglog(amounts, [np.mean([model_bias(seed, n) for seed in seeds]) for n in amounts], "o-")
    bias.set(title="(4) Model bias", xlabel="samples of each pair", ylabel="error")
    skew.loglog(amounts, [np.mean([mismatch(seed, n) for seed in seeds]) for n in amounts], "o-")
    skew.set(title="(5) Training mismatch", xlabel="weight of the policy's own steps", ylabel="error")
    for axes in (fixed, zero, value, absent):
        axes.legend()
    figure.savefig(out, dpi=80)
    print(f"gap to the batch MDP's Q*: {gaps[0, -1]:.1e}; to the real MDP's: {gaps[1, -1]:.2f}")
    print(
        f"mean error, Q-learning: {errors[:, 0].mean():.2f}; largest, constrained: {errors[:, 1].max():.1e}"
    )


if __name__ == "__main__":
    main()
