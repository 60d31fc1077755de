import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import archive
import batches
import bdql
import collect
import convert
import evaluate
import export
import extrapolation_error
import hopper_falls
import inspect_data
import online
import report
import runs
import scripts
import sync
import tabular_bcq
from conftest import ROOT, pendulum_rows, python, shared, tiny, train


def test_sync_finds_and_mends_drift():
    folder = Path(shutil.copytree(ROOT / "algorithms", "algorithms"))
    assert sync.sync(folder, write=False) == []
    original = (path := folder / "bcq.py").read_text()
    path.write_text(original.replace("FORMAT = 1", "FORMAT = 2"))
    assert sync.sync(folder, write=False) == sync.sync(folder, write=True) == [path]
    assert path.read_text() == original


def test_rollout_rebuilds_the_behaviour_of_a_d4rl_file(tool):
    words = "rollout", "--policy", shared("d4rl_files/hopper_medium-v2.hdf5"), "--env", "hopper"
    tool(collect, *words, "--rows", 10_000, "--out", "hopper.hdf5")
    data = bdql.load_dataset("hopper.hdf5")
    assert data.returns()[:-1].mean() == pytest.approx(1422, rel=0.15)
    assert data.label.startswith("rebuilt") and len(data.rewards) == 10_000 and data.unmarked_ends == 0
    with pytest.raises(bdql.UserError, match="exists"):
        tool(collect, *words, "--out", "hopper.hdf5")


def test_rollout_gives_the_same_data_on_any_number_of_threads(tool):
    random, sizes = np.random.default_rng(0), [(256, 11), (256, 256), (3, 256), (3, 256)]
    weights = {}
    for layer, size in zip(collect.LAYERS, sizes, strict=True):
        weights[f"{layer}/weight"] = random.standard_normal(size, np.float32) / 16
        weights[f"{layer}/bias"] = np.zeros(size[0], np.float32)
    np.savez("policy.npz", **weights)
    words = "rollout", "--policy", "policy.npz", "--env", "hopper", "--rows", 15_000
    for threads in (1, 2):
        with threadpool_limits(threads):
            tool(collect, *words, "--out", f"{threads}.hdf5")
    assert bdql.load_dataset("1.hdf5").facts() == bdql.load_dataset("2.hdf5").facts()


def test_collect_writes_every_set(tool):
    options = "--steps", 40, "--rows", 300, "--hidden_dim", 8, "--out", "sets"
    tool(collect, "train", "--env", "InvertedPendulum-v5", *options)
    sets = {name: bdql.load_dataset(f"sets/{name}.hdf5") for name in batches.SETS}
    assert np.array_equal(
        sets["medium-expert"].actions, np.r_[sets["medium"].actions, sets["expert"].actions]
    )
    replay = sets["medium-replay"].actions
    assert np.array_equal(replay, sets["concurrent"].actions[: len(replay)])
    assert sets["imperfect"].actions.std() > sets["imitation"].actions.std()
    assert all(data.unmarked_ends == 0 and data.label.startswith("self-collected") for data in sets.values())


def test_an_interrupted_collection_resumes_exactly(tool, monkeypatch):
    words = "train --env Short-v0 --steps 60 --rows 20 --hidden_dim 8 --sets concurrent expert --out".split()
    tool(collect, *words, "whole")
    episode, begun = online.Training.episode, []

    def interrupted_once(self, update):
        begun.append(self.step)
        episode(self, update)
        if begun == [0, 10, 20, 30, 40]:
            raise KeyboardInterrupt

    monkeypatch.setattr(online.Training, "episode", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        tool(collect, *words, "broken")
    tool(collect, *words, "broken")
    assert begun[5:] == [40, 50]
    for name in ("concurrent", "expert"):
        whole, broken = (bdql.load_dataset(f"{folder}/{name}.hdf5").facts() for folder in ("whole", "broken"))
        assert whole == broken


LOG = """episode,t,obs_x,obs_y,torque,reward,done
a,1,0.3,4,0.5,2,true
b,0,0.5,6,-0.5,3,false
a,0,0.1,2,0.25,1,false
b,1,0.7,8,0,4,false
"""
COLUMNS = "--observations obs_* --actions torque --reward reward --episode episode --step t --terminal done"


@pytest.mark.parametrize("form", ["plain", "spreadsheet", "parquet"])
def test_convert(tool, form):
    pandas, log, extra = pytest.importorskip("pandas"), Path("log.csv"), []
    log.write_text(LOG)
    if form == "spreadsheet":
        text = "\ufeffMy robot\r\n\r\n" + LOG.replace(",", ";").replace(".", ",").upper() + ";;;;;;\r\n"
        log.write_bytes(text.encode())
        with pytest.raises(bdql.UserError, match=r"line 4, column 'OBS_X': found '0,3'.*--decimal"):
            tool(convert, log, "log.npz", *COLUMNS.split())
        extra = ["--decimal", ","]
    if form == "parquet":
        pandas.read_csv(log).iloc[:, ::-1].to_parquet(log := Path("log.parquet"))
    tool(convert, log, "log.npz", *COLUMNS.split(), *extra)
    data = bdql.load_dataset("log.npz")
    assert data.observations == pytest.approx(np.array([[0.1, 2], [0.3, 4], [0.5, 6], [0.7, 8]]))
    assert data.terminals.tolist() == [0, 1, 0, 0] and data.timeouts.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("0.7", "", "line 5, column 'obs_x': found nothing"), ("torque", "force", "no column matches 'torque'"),
     ("b,1", "b,0", "line 5 repeats"), ("obs_y", "obs_x", "two columns"), ("0.3,", "0,3,", "more values")],
)  # fmt: skip
def test_convert_names_the_fault(tool, old, new, message):
    pytest.importorskip("pandas")
    Path("log.csv").write_text(LOG.replace(old, new))
    with pytest.raises(bdql.UserError, match=message):
        tool(convert, "log.csv", "log.npz", *COLUMNS.split())


def test_inspect_lists_problems(tool, capsys):
    np.savez("odd.npz", **pendulum_rows() | {"observations": pendulum_rows()["observations"] * [1e5, 1, 0]})
    tool(inspect_data, "odd.npz", "--env", "Reacher-v5", "--plot", "odd.png")
    output = capsys.readouterr().out
    assert all(words in output for words in ("never change: 2", "1000-fold", "would refuse it"))
    assert Path("odd.png").stat().st_size > 10_000


def test_evaluate_scores_the_chosen_policy(tool, capsys):
    train("bcq", env="Short-v0")
    policy, envs = scripts.script("bcq").load_policy("run", "best", 3), [bdql.make_env("Short-v0")]
    tool(evaluate, "run", "--policy", "best", "--episodes", 1, "--seed", 3)
    assert f"score {bdql.rollout(policy, envs, 1, 3)[0]:.1f}" in capsys.readouterr().out


def test_evaluate_films_an_episode_or_says_at_once_that_it_cannot(tool, capsys, monkeypatch):
    ffmpeg, pendulum = pytest.importorskip("imageio_ffmpeg"), type(bdql.make_env("Short-v0").unwrapped)
    train("bcq", env="Short-v0")
    monkeypatch.setenv("MUJOCO_GL", "disable")
    monkeypatch.setattr(pendulum, "render", lambda env: np.zeros((32, 32, 3), np.uint8))
    tool(evaluate, "run", "--episodes", 1, "--video", "policy.mp4")
    assert ffmpeg.count_frames_and_secs("policy.mp4")[0] == 10
    capsys.readouterr()
    monkeypatch.setattr(pendulum, "render", lambda env: 1 / 0)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    with pytest.raises(bdql.UserError, match="cannot render Short-v0"):
        tool(evaluate, "run", "--video", "other.mp4")
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "options", "noise_input"),
    [("bdql", {"act_samples": 3, "diffusion_steps": 2}, False), ("bql_mlp", {}, False), ("bcq", {}, True)],
)
def test_onnx_equals_pytorch(tool, name, options, noise_input):
    pytest.importorskip("onnxruntime")
    train(name, **options)
    tool(export, "run", "policy.onnx", *["--noise_input"] * noise_input)
    model = Path("policy.onnx").read_bytes()
    assert export.differences(scripts.script(name).load_policy("run"), model).max() < 1e-4
    assert str(ROOT).encode() not in model
    if not noise_input:
        session, one = export.open_session(model), {"observation": np.zeros((1, 3), np.float32)}
        assert (len({session.run(["action"], one)[0].item() for _ in range(20)}) > 1) == (name == "bdql")


def test_report_pools_seeds_and_nothing_else(tool):
    np.savez("<b>|other.npz", **pendulum_rows(440))
    cases = {"a": {}, "b": {"seed": 1}, "budget": {"critic_steps": 10}, "data": {"dataset": "<b>|other.npz"}}
    summaries = {k: train(env="Short-v0", run_dir=f"runs/{k}", eval_every=0, **v) for k, v in cases.items()}
    train("bql_mlp", env="Short-v0", run_dir="runs/mlp", eval_every=0)
    tool(archive, "runs", "results")
    assert sorted(len(group.runs) for group in runs.group(runs.find([Path("results")]))) == [1, 1, 3]
    tool(report, "results")
    text, scores = (
        Path("report/report.md").read_text(),
        [summaries[k]["policies"]["last"]["score"] for k in "ab"],
    )
    assert f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f} (2)" in text and "<b>" not in text
    assert len(list(Path("report").glob("*.png"))) == 4
    with pytest.raises(bdql.UserError, match="same seed"):
        tool(report, "results", "runs")


def test_iqm_weighs_tasks_equally():
    low, high = np.array([10.0, 20]), np.array([70.0, 80, 90, 100])
    assert report.iqm(np.tile(low, 2), high) == pytest.approx((20 + 20 + 70 + 80) / 4)
    assert report.iqm_interval([[40], [100] * 7]) == report.iqm_interval([[40], [100]]) == "70.0"


def test_iqm_and_published_means():
    assert report.iqm(np.array([100, 1, 2, 3, 4, 5, 6, -100])) == 3.5
    point, low, high = map(float, re.findall(r"[\d.]+", report.iqm_interval([[1, 2, 3], [11, 12, 13]])))
    assert 6 <= low < point == 7 < high <= 8
    assert report.published("best").endswith("| 91.82 | 90.76 |")


def test_console_command():
    words = scripts.flags({k: v for k, v in tiny("bcq").items() if k not in ("dataset", "env")})
    result = python(ROOT / "tools/cli.py", "quickstart", "bcq", *words)
    assert result.returncode == 0, result.stderr
    assert bdql.load(Path("run/summary.json"))["config"]["env"] == "Reacher-v5"


def test_tabular_study():
    for seed in range(3):
        to_batch, to_real = tabular_bcq.fixed_point(seed)[:, -1]
        (plain, _), (constrained, _) = tabular_bcq.absent_data(seed, 0.3)
        assert to_batch < 1e-12 and to_real > 0.1 and constrained < 1e-12 and plain > 1
        assert tabular_bcq.model_bias(seed, 1) > 5 * tabular_bcq.model_bias(seed, 1000) > 0
        assert tabular_bcq.mismatch(seed, 1) > 5 * tabular_bcq.mismatch(seed, 1000) > 0


def test_deep_study(tool):
    tool(
        extrapolation_error,
        "--env",
        "InvertedPendulum-v5",
        "--steps",
        2,
        "--seeds",
        1,
        "--width",
        8,
        "--out",
        ".",
    )
    assert set(bdql.load(Path("curves.json"))["imitation DQN 0"][-1]) == {
        "step",
        "return",
        "estimate",
        "true",
    }
    assert Path("extrapolation_error.png").exists()


def test_hopper_falls(tool, capsys):
    after, last = np.ones((80, 11)), np.arange(80) % 20 == 19
    after[last, :2] = [[0.6, 0], [1, -0.3], [0.6, 0], [1, 0.3]]
    arrays = {"observations": np.roll(after, 1, 0), "actions": np.zeros((80, 3)), "rewards": np.ones(80)}
    np.savez("data.npz", **arrays, next_observations=after, terminals=last)
    train(env="hopper", discount=0.5)
    capsys.readouterr()
    tool(hopper_falls, "run", "--rows", 50)
    lines = capsys.readouterr().out.splitlines()
    assert (
        len(lines) == 7 and lines[2].startswith("| the data | 0 | 2 | 1 | 1 |") and lines[2].endswith("| 2 |")
    )
    train(run_dir="other")
    with pytest.raises(bdql.UserError, match="on hopper"):
        tool(hopper_falls, "other")
