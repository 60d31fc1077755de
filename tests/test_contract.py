"""What all four scripts promise alike."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch

import scripts
from conftest import ROOT, assert_same_run, every_device, pendulum_rows, python, shared, tiny, train
from scripts import bdql

every_script = pytest.mark.parametrize("name", scripts.ALGORITHMS)


@every_script
def test_outputs_and_policy(name):
    module, before = scripts.script(name), torch.get_rng_state()
    summary = train(name, env="Short-v0")
    assert torch.equal(before, torch.get_rng_state())
    assert summary == json.loads(Path("run/summary.json").read_text())
    assert summary["script_sha256"] == bdql.file_sha256(Path(module.__file__))
    assert module.parse_config(["--config", "run/config.yaml"]) == module.TrainConfig(**summary["config"])
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert summary["policies"]["best"]["online_score"] == max(row["score"] for row in rows if "score" in row)
    assert summary["policies"]["last"]["online_score"] == rows[-1]["score"]
    for which, result in summary["policies"].items():
        seed, envs = bdql.subseed(0, "final"), [module.make_env("Short-v0") for _ in range(2)]
        assert (
            np.mean(module.rollout(module.load_policy("run", which, seed), envs, 2, seed)) == result["score"]
        )
    policy = module.load_policy("run")
    assert policy([0, 0, 0]).shape == (1,) and policy(torch.zeros(300, 3)).shape == (300, 1)
    assert abs(policy(100 * pendulum_rows()["observations"])).max() <= 2
    for bad in (np.zeros(4), [0, np.nan, 0]):
        with pytest.raises(ValueError):
            policy(bad)


@every_script
def test_runs_alone_with_no_simulator(name):
    shutil.copy(ROOT / "algorithms" / f"{name}.py", ".")
    for blocked in ("gymnasium", "mujoco", "wandb"):
        Path(f"{blocked}.py").write_text("raise ImportError")
    result = python(f"{name}.py", *scripts.flags(tiny(name)))
    assert result.returncode == 0, result.stderr
    assert "20 episodes, 10 terminals, 10 timeouts" in result.stdout and Path("run/policy.pt").exists()


@pytest.mark.filterwarnings("error:the fast")
@every_device
@every_script
def test_resuming_anywhere_is_bit_identical(name, device, monkeypatch):
    module, options = (
        scripts.script(name),
        {"env": "Short-v0", "checkpoint_seconds": 0, "final_episodes": 1, "device": device},
    )
    train(name, run_dir="whole", **options)
    store = module.Run.store

    def crash(run, progress):
        store(run, progress)
        if (point := (progress.stage.name, progress.step)) not in crashes and progress.step in (7, 10, 20):
            crashes.add(point)
            raise KeyboardInterrupt

    crashes = set()
    monkeypatch.setattr(module.Run, "store", crash)
    for _ in range(3 if name == "bcq" else 12):
        with pytest.raises(KeyboardInterrupt):
            train(name, **options)
    train(name, **options)
    assert_same_run("whole", "run")


def test_real_signals_lose_nothing():
    options = {"actor_steps": 400, "critic_steps": 300, "finetune_steps": 150}
    train(run_dir="whole", **options)
    command = [
        sys.executable,
        ROOT / "algorithms/bdql.py",
        *scripts.flags(tiny(**options, checkpoint_seconds=0.05)),
    ]
    for stage, number in [("actor", signal.SIGINT), ("critic", signal.SIGKILL), ("finetune", signal.SIGTERM)]:
        default_sigint = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=default_sigint) as child:
            path = Path(f"run/checkpoints/{stage}.pt")
            while not (path.exists() and bdql.load(path)["step"]) and child.poll() is None:
                time.sleep(0.005)
            child.send_signal(number)
            assert "Traceback" not in child.stderr.read() and child.wait() in (130, -signal.SIGKILL)
    train(**options)
    assert_same_run("whole", "run")


@every_script
def test_a_run_directory_is_protected(name):
    error = scripts.script(name).UserError
    with filelock.FileLock("run/.lock"), pytest.raises(error, match="run is in use"):
        train(name)
    summary = train(name)
    files = {path: path.stat().st_mtime_ns for path in Path("run").rglob("[a-z]*.*")}
    assert train(name) == summary
    with pytest.raises(error, match=r"discount was 0.99, now 0.5"):
        train(name, discount=0.5)
    other = "bdql" if name == "bcq" else "bcq"
    with pytest.raises(scripts.script(other).UserError, match=f"holds a run of {name}.py"):
        train(other)
    np.savez("data.npz", **pendulum_rows(440))
    with pytest.raises(error, match="dataset was"):
        train(name)
    assert files == {path: path.stat().st_mtime_ns for path in Path("run").rglob("[a-z]*.*")}
    bdql.write_text(Path("mine/config.yaml"), "seed: 1")
    with pytest.raises(error, match=r"already holds a config.yaml"):
        train(name, run_dir="mine")


@every_script
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.r_[np.zeros(399), np.nan]}, "'rewards' has a NaN or infinite value in row 399"),
        ({"actions": None}, "'actions' is missing"),
        ({"timeouts": None}, "'timeouts' is missing"),
        ({"rewards": np.zeros(399)}, "unequal lengths"),
        ({"terminals": np.zeros(400), "timeouts": np.zeros(400)}, "no episode boundaries"),
        ({"terminals": np.full(400, 0.5)}, "only 0 and 1"),
        ({"observations": np.zeros((400, 5))}, r"sizes \(5, 1\), the environment \(3, 1\)"),
        ({"actions": np.full(400, 3)}, "outside the environment's bounds"),
    ],
)
def test_bad_data_is_refused_before_anything_is_written(name, change, message):
    np.savez("data.npz", **{k: v for k, v in (pendulum_rows() | change).items() if v is not None})
    with pytest.raises(scripts.script(name).UserError, match=message):
        train(name, env="Short-v0")
    assert not Path("run").exists()


@every_script
def test_only_bcq_takes_unordered_transitions(name):
    np.savez("data.npz", **pendulum_rows(), next_observations=pendulum_rows()["observations"][::-1] + 1)
    if name == "bcq":
        assert train(name)["data"]["rows"] == 400
    else:
        with pytest.raises(scripts.script(name).UserError, match="not consecutive"):
            train(name)


@every_script
def test_evaluation_does_not_change_training(name):
    train(name, env="Short-v0", eval_every=0, run_dir="rare")
    train(name, env="Short-v0", eval_every=7, eval_episodes=2)
    rare, often = (bdql.load(Path(run, "policy.pt"))["policies"] for run in ("rare", "run"))
    for which in ("last", "selected"):
        torch.testing.assert_close(rare[which], often[which], rtol=0, atol=0)


@every_script
def test_divergence_keeps_the_last_good_checkpoint(name):
    with pytest.raises(scripts.script(name).UserError, match="diverged"):
        train(name, checkpoint_seconds=0, **{"lr" if name == "bcq" else "critic_lr": 1e15})
    saved = bdql.load(Path("run/checkpoints", "train.pt" if name == "bcq" else "critic.pt"))
    assert saved["step"] < 20 and all(tensor.isfinite().all() for tensor in saved["weights"].values())
    assert not Path("run/summary.json").exists()


def test_pretrained_stages_are_shared_only_when_they_match():
    def reused(name, run_dir, **options):
        stages = train(name, run_dir=run_dir, cache_dir="cache", **options)["stages"]
        return stages["actor"]["reused_steps"], stages["critic"]["reused_steps"]

    assert reused("bdql", "first") == (0, 0)
    assert reused("bdql", "rate", finetune_lr=1e-4) == (20, 20)
    assert reused("bdql_bc", "bc") == (20, 20)
    assert reused("bql_mlp", "mlp") == (0, 20)
    assert reused("bdql", "tau", tau=0.1) == (20, 0)
    assert reused("bdql", "seed", seed=1) == reused("bdql", "raw", normalize_states=False) == (0, 0)
    assert reused("bdql", "short", actor_steps=1000) == (0, 20)
    assert reused("bdql", "long", actor_steps=1010) == (1000, 20)
    train(run_dir="alone", actor_steps=1010)
    assert_same_run("alone", "long")


def test_a_short_run_does_not_wait_for_a_longer_one(monkeypatch):
    loop, finished = bdql.Run.loop, []
    short = threading.Thread(target=train, kwargs={"cache_dir": "cache", "run_dir": "short"}, daemon=True)

    def meanwhile(run, progress):
        if (progress.stage.name, progress.stage.steps) == ("critic", 30):
            short.start()
            short.join(30)
            finished.append(Path("short/summary.json").exists())
        loop(run, progress)

    monkeypatch.setattr(bdql.Run, "loop", meanwhile)
    train(cache_dir="cache", critic_steps=30)
    short.join()
    assert finished == [True]


def test_an_edited_loss_is_not_served_from_the_cache():
    train(cache_dir="cache", run_dir="first")
    source = (ROOT / "algorithms/bdql.py").read_text()
    Path("mine.py").write_text(source.replace("F.mse_loss(", "F.l1_loss("))
    output = python("mine.py", *scripts.flags(tiny(cache_dir="cache"))).stdout
    assert "critic: reusing" in output and "actor: reusing" not in output


def test_state_scales_do_not_matter():
    arrays, scales = pendulum_rows(), np.float32([2**20, 1, 2**-20])
    np.savez("wild.npz", **arrays | {"observations": arrays["observations"] * scales})
    train(run_dir="tame")
    train(dataset="wild.npz")
    tame, wild = (bdql.load_policy(run, "last") for run in ("tame", "run"))
    assert wild(arrays["observations"] * scales) == pytest.approx(tame(arrays["observations"]), abs=1e-4)


def test_stored_files_are_checked():
    train()
    path = Path("run/policy.pt")
    whole, saved = bytearray(path.read_bytes()), bdql.load(path)
    for contents, message in [
        (saved | {"format": 2}, "has format 2"),
        (saved | {"x": Path("x")}, "cannot be read"),
    ]:
        torch.save(contents, path)
        with pytest.raises(bdql.UserError, match=message):
            bdql.load_policy("run")
    whole[whole.index(saved["scaling"]["mean"].numpy().tobytes())] ^= 1
    path.write_bytes(whole)
    with pytest.raises(bdql.UserError, match="damaged"):
        bdql.load_policy("run")


@every_script
def test_format_1_still_opens(name):
    """tests/format1.zip holds runs stopped halfway through their last stage, and finished ones."""
    shutil.unpack_archive(ROOT / "tests/format1.zip")
    module, states = scripts.script(name), pendulum_rows()["observations"][:5]
    expected = np.load(f"{name}/actions.npy")
    assert module.load_policy(f"{name}/finished", "last")(states) == pytest.approx(expected, abs=1e-5)
    finished, halfway = (
        module.train(module.parse_config(["--config", f"{name}/{run}/config.yaml"]))
        for run in ("finished", "halfway")
    )
    assert finished["format"] == 1 and halfway["policies"].keys() == finished["policies"].keys()
    assert module.load_policy(f"{name}/halfway", "last")(states) == pytest.approx(expected, abs=1e-2)


@every_script
def test_minari_trains(name):
    pytest.importorskip("minari")
    train(name, dataset=str(shared("minari/D4RL/door/human-v2")))
    assert scripts.script(name).load_policy("run")(np.zeros(39)).shape == (28,)


def test_wandb_offline(monkeypatch):
    pytest.importorskip("wandb")
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": "c",
        "CONFIG_DIR": "c",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    result = python(ROOT / "algorithms/bdql.py", *scripts.flags(tiny(wandb_project="test")))
    assert result.returncode == 0, result.stderr
    assert b"finetune/swa_distance" in next(Path("run").rglob("*.wandb")).read_bytes()


needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux evaluates in parallel")


def hopper_options(**overrides):
    random = np.random.default_rng(0)
    arrays = {"observations": random.normal(size=(400, 11)), "actions": random.uniform(-1, 1, (400, 3))}
    np.savez("data.npz", **pendulum_rows() | arrays)
    return {"env": "hopper", "eval_every": 3, "eval_episodes": 2, "threads": 2} | overrides


@needs_linux
@every_device
@pytest.mark.parametrize("name", ["bdql", "bdql_bc", "bql_mlp"])
def test_parallel_evaluation_equals_serial(name, device, monkeypatch):
    module, options, before = scripts.script(name), hopper_options(device=device), torch.get_rng_state()
    rollout = module.rollout

    def traced(*args):
        Path(f"pid-{os.getpid()}").touch()
        with pytest.raises(filelock.Timeout):  # no earlier worker has freed the run's directory
            filelock.FileLock("run/.lock").acquire(timeout=0)
        return rollout(*args)

    def in_turn(function, items, workers):
        torch.set_num_threads(1)  # as in a worker: the count changes rounding
        results = list(map(function, items))
        torch.set_num_threads(2)
        return results

    monkeypatch.setattr(module, "rollout", traced)
    parallel = train(name, **options)
    assert len(list(Path().glob("pid-*"))) > 2 and torch.equal(before, torch.get_rng_state())
    monkeypatch.setattr(module, "rollout", rollout)
    monkeypatch.setattr(module, "forked_map", in_turn)
    monkeypatch.setattr(module.Run, "workers", lambda run, stage: 1)
    assert train(name, run_dir="serial", **options)["policies"] == parallel["policies"]
    assert_same_run("serial", "run")


@needs_linux
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_workers_too_loses_nothing(number, monkeypatch):
    options, rollout = hopper_options(), bdql.rollout
    train(run_dir="whole", **options)

    def signalled(*args):
        with contextlib.suppress(FileExistsError):
            Path("signalled").touch(exist_ok=False)
            os.kill(parent, number)
            os.kill(os.getpid(), number)
        return rollout(*args)

    parent, handler = os.getpid(), signal.signal(number, signal.default_int_handler)
    monkeypatch.setattr(bdql, "rollout", signalled)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(**options)
    finally:
        signal.signal(number, handler)
    assert bdql.load(Path("run/checkpoints/finetune.pt"))["step"] == 6
    train(**options)
    assert_same_run("whole", "run")
