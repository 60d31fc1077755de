import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import hypothesis
import numpy as np
import pytest
import torch

import scripts

ROOT = Path(__file__).parent.parent
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads would starve pytest's other worker
torch.set_num_threads(1)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
gymnasium.register("Short-v0", gymnasium.spec("Pendulum-v1").entry_point, max_episode_steps=10)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def shared(name):
    """Real D4RL material, which is not part of the repository."""
    path = Path(os.environ.get("BDQL_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"needs real data: set BDQL_TEST_DATA to a folder that holds {name}")
    return path


def pendulum_rows(rows=400):
    """Random rows of Pendulum's sizes and bounds, in episodes of 20."""
    random = np.random.default_rng(0)
    return {
        "observations": random.normal(size=(rows, 3)).astype(np.float32),
        "actions": random.uniform(-2, 2, (rows, 1)).astype(np.float32),
        "rewards": random.normal(size=rows).astype(np.float32),
        "terminals": np.arange(rows) % 40 == 19,
        "timeouts": np.arange(rows) % 40 == 39,
    }


def tiny(algorithm="bdql", **overrides):
    """Settings for a run of well under a second, in the working directory."""
    values = {"dataset": "data.npz", "env": "none", "run_dir": "run", "cache_dir": "none", "device": "cpu"}
    values |= {"batch_size": 16, "eval_episodes": 1, "final_episodes": 2, "eval_every": 10, "threads": 1}
    if algorithm == "bcq":
        values |= {"steps": 20, "vae_dim": 16, "first_dim": 16, "second_dim": 8, "act_samples": 5}
    else:
        values |= {"actor_steps": 20, "critic_steps": 20, "finetune_steps": 20, "hidden_dim": 16}
        values |= {"swa_start": 5, "finetune_lr": 1e-3}
    return values | {"precision": "float32"} | overrides


def train(algorithm="bdql", **overrides):
    module = scripts.script(algorithm)
    return module.train(module.TrainConfig(**tiny(algorithm, **overrides)))


def python(*words, **options):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, **options)


def assert_same_run(first, second):
    assert Path(first, "metrics.jsonl").read_bytes() == Path(second, "metrics.jsonl").read_bytes()
    policies = [scripts.bdql.load(Path(run, "policy.pt"))["policies"] for run in (first, second)]
    torch.testing.assert_close(*policies, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """Each test runs in an empty folder with a small dataset, and has no D4RL server to reach."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path / "d4rl"))
    monkeypatch.setattr(scripts.bdql, "D4RL_SOURCES", [])
    np.savez("data.npz", **pendulum_rows())


@pytest.fixture
def tool(monkeypatch):
    """Call a tool's main() with command-line words."""

    def call(module, *words):
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, words)])
        module.main()

    return call
