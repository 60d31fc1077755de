import gymnasium
import numpy as np
import pytest

import bdql
from conftest import pendulum_rows, shared, train


@pytest.mark.parametrize("name", ["HalfCheetah", "Hopper", "Walker2d"])
def test_physics_match_the_simulator_that_recorded_d4rl(name):
    steps, env = dict(np.load(shared(f"legacy_steps/{name}-v2.npz"))), bdql.make_env(name.lower()).unwrapped
    for i, action in enumerate(steps["action"]):
        env.reset(seed=0)
        env.set_state(steps["qpos"][i], steps["qvel"][i])
        observation, reward, terminal, _, _ = env.step(action)
        assert abs(observation - steps["next_obs"][i]).max() < 1e-5
        assert abs(reward - steps["reward"][i]) < 1e-5 and terminal == steps["done"][i]


@pytest.mark.parametrize("task", bdql.D4RL_TASKS)
def test_the_original_simulator_gives_the_same_episode(task):
    pytest.importorskip("mujoco_py")
    old, new = (bdql.make_env(task, simulator) for simulator in ("d4rl", "gymnasium"))
    assert old.reset(seed=0)[0] == pytest.approx(new.reset(seed=0)[0])
    for action in np.random.default_rng(0).uniform(-1, 1, (10, *new.action_space.shape)):
        assert old.step(action)[0] == pytest.approx(new.step(action)[0], abs=1e-5)


def test_scores():
    assert bdql.score("hopper-medium-v2", 3234.3) == pytest.approx(100)
    assert bdql.score("walker2d", 1.629008) == 0
    assert bdql.score("Hopper-v5", 7) == 7


def test_episodes_that_step_together_equal_episodes_played_alone():
    envs = [bdql.make_env("hopper") for _ in range(3)]
    together, alone = (bdql.rollout(lambda x: np.tanh(x[:, :3]), group, 5, 0) for group in (envs, envs[:1]))
    assert together == alone and len(set(alone)) == 5


def test_lopsided_action_bounds():
    low, high = np.float32([10]), np.float32([14])
    gymnasium.register(
        "Lopsided-v0", lambda: gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), low, high)
    )
    np.savez("shifted.npz", **pendulum_rows() | {"actions": pendulum_rows()["actions"] + 12})
    train(dataset="shifted.npz", env="Lopsided-v0", eval_every=0)
    actions = bdql.load_policy("run")(pendulum_rows()["observations"])
    assert 10 <= actions.min() < 11 and 13 < actions.max() <= 14
