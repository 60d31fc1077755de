import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

import bdql
import sweep
from conftest import ROOT, assert_same_run, tiny, train

SETTINGS = {key: value for key, value in tiny().items() if key not in ("run_dir", "cache_dir")}


def write(**spec):
    Path("sweep.yaml").write_text(yaml.dump({"out": "out", "seeds": [0], "settings": SETTINGS} | spec))
    return "sweep.yaml"


def test_a_sweep_shares_stages_carries_on_and_skips(tool, capsys):
    path = write(algorithms=["bdql", "bdql_bc"], tasks={"good": {}, "bad": {"dataset": "missing.npz"}})
    with pytest.raises(bdql.UserError, match=r"2 of 4 runs failed.*bdql/bad/default/seed0"):
        tool(sweep, path, "--workers", 2)
    assert "FAILED: error: dataset missing.npz" in capsys.readouterr().out
    summaries = [bdql.load(each) for each in Path("out").rglob("summary.json")]
    assert sorted(summary["stages"]["critic"]["reused_steps"] for summary in summaries) == [0, 20]
    tool(sweep, write(algorithms=["bdql", "bdql_bc"], tasks=["good"]))
    assert "2 runs, 2 already finished" in capsys.readouterr().err
    assert not sweep.plan(Path(write(algorithms="bdql", tasks={"good": {"tau": 0.5}})))[0].finished()


def test_slurm_script_runs_and_keeps_text_as_text(tool, capsys):
    tool(sweep, write(algorithms="bdql", tasks="mine", seeds=[4, 5], out="a $(b) 'c'"), "--slurm")
    subprocess.run(
        ["bash", "-c", capsys.readouterr().out], env=os.environ | {"SLURM_ARRAY_TASK_ID": "1"}, check=True
    )
    assert Path("a $(b) 'c'/bdql/mine/default/seed5/summary.json").exists()


def test_plans_are_checked_before_anything_runs():
    assert len(sweep.plan(ROOT / "configs/sweeps/paper.yaml")) == 180
    with pytest.raises(bdql.UserError, match="did you mean seeds"):
        sweep.plan(Path(write(algorithms="bdql", tasks="mine", sedes=[1])))
    with pytest.raises(bdql.UserError, match="did you mean tau"):
        sweep.plan(Path(write(algorithms="bdql", tasks={"mine": {"taux": 1}})))


def test_ray_finishes_a_run_whose_node_is_killed(monkeypatch):
    for name, value in {"USAGE_STATS_ENABLED": "0", "ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}.items():
        monkeypatch.setenv(f"RAY_{name}", value)  # no telemetry; every address is loopback
    cluster_utils = pytest.importorskip("ray.cluster_utils")
    # Even with telemetry off, Ray's API server asks cloud metadata addresses where it runs.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *args, **options: None)
    node = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
    cluster = cluster_utils.Cluster(True, head_node_args=node | {"num_cpus": 0, "include_dashboard": False})
    options = {"actor_steps": 1500, "checkpoint_seconds": 0.1}
    path = write(algorithms="bdql", tasks={"mine": options})
    run, command = Path("out/bdql/mine/default/seed0"), [sys.executable, ROOT / "tools/sweep.py", path]
    try:
        doomed = cluster.add_node(num_cpus=1, num_gpus=1, **node)
        child = subprocess.Popen([*command, "--ray", cluster.address, "--gpus", "0.5"])
        try:
            deadline = time.monotonic() + 120
            path = run / "checkpoints/actor.pt"
            while not (path.exists() and bdql.load(path)["step"]) and child.poll() is None:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            cluster.remove_node(doomed, allow_graceful=False)
            assert not (run / "summary.json").exists()
            cluster.add_node(num_cpus=1, num_gpus=1, **node)
            assert child.wait(120) == 0
        finally:
            child.kill()
    finally:
        cluster.shutdown()
    assert (run / "log.txt").read_text().count("run directory") == 2
    train(**options)
    assert_same_run("run", run)
