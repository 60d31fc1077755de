"""Seeds that pretrain together get what each would get alone."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import pretrain
from conftest import every_device, needs_gpu, tiny, train
from scripts import bdql, flags, make_stage

pytestmark = pytest.mark.filterwarnings("error:the fast", "error:There is a performance drop")


def together(tool, algorithm, seeds, *words, **settings):
    tool(
        pretrain, algorithm, "--seeds", *seeds, *words, *flags(tiny(algorithm, cache_dir="both", **settings))
    )


def cached(folder):
    """Each stage's weights and random state, by its path in the cache."""
    saved = {str(path.relative_to(folder)): bdql.load(path) for path in Path(folder).glob("*/*.pt")}
    return {path: (each["weights"], each["random"]) for path, each in saved.items()}


@every_device
@pytest.mark.parametrize("algorithm", ["bdql", "bql_mlp"])
def test_each_seed_learns_what_it_would_alone_and_its_run_reuses_it(tool, algorithm, device):
    together(tool, algorithm, [3, 5], device=device)
    for seed in (3, 5):
        train(algorithm, seed=seed, device=device, cache_dir="alone", run_dir=f"alone{seed}")
    assert len(cached("both")) == 6
    assert_close(cached("both"), cached("alone"), atol=1e-4, rtol=1e-3)
    stages = train(algorithm, seed=5, device=device, cache_dir="both")["stages"]
    assert [stages[name]["reused_steps"] for name in pretrain.STAGES] == [20] * 3
    rows = [Path(run, "metrics.jsonl").read_text().splitlines()[:3] for run in ("run", "alone5")]
    for found, wanted in zip(*(map(json.loads, lines) for lines in rows), strict=True):
        assert found.pop("stage") == wanted.pop("stage") and found == pytest.approx(wanted, rel=1e-4)


@needs_gpu
def test_the_compiled_stack_equals_the_captured_one_on_cuda(tool):
    if not bdql.can_compile(torch.device("cuda")):
        pytest.skip("needs a C++ compiler and Triton")
    together(tool, "bdql", [0, 1], "--stages", "critic", device="cuda", compile=False)
    shutil.move("both", "plain")
    together(tool, "bdql", [0, 1], "--stages", "critic", device="cuda", compile=True)
    assert len(cached("both")) == 2
    assert_close(cached("both"), cached("plain"), atol=1e-4, rtol=1e-3)


def test_seeds_go_on_from_wherever_each_stands(tool, monkeypatch):
    def run(*seeds):
        together(tool, "bql_mlp", seeds, "--stages", "actor", actor_steps=25, checkpoint_seconds=0)

    def save_then_die(progress, path):
        save(progress, path)
        raise KeyboardInterrupt

    monkeypatch.setattr(pretrain, "make_stage", lambda *words: replace(make_stage(*words), log_every=10))
    run(0, 1)
    shutil.move("both", "unbroken")
    save = bdql.Progress.save
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pretrain.script("bql_mlp").Progress, "save", save_then_die)
        run(0, 1)
    assert [Path(path).name for path in cached("both")] == ["unfinished-25.pt"]
    sizes, stack = [], pretrain.Stack
    monkeypatch.setattr(
        pretrain, "Stack", lambda stages, data: sizes.append(len(stages)) or stack(stages, data)
    )
    run(0, 1)
    run(0, 1)
    assert sizes == [1, 2]  # one seed catches up, both finish, and then nothing is left to do
    assert_close(cached("both"), cached("unbroken"), atol=1e-4, rtol=1e-3)


@every_device
def test_runs_find_what_was_pretrained_at_the_default_precision(tool, device):
    together(tool, "bql_mlp", [0], "--stages", "actor", device=device, precision="auto")
    stages = train("bql_mlp", device=device, precision="auto", cache_dir="both")["stages"]
    assert (stages["actor"]["reused_steps"], stages["critic"]["reused_steps"]) == (20, 0)


def test_it_needs_a_cache(tool):
    with pytest.raises(bdql.UserError, match="must be a folder"):
        tool(pretrain, "bdql", "--seeds", 0, *flags(tiny()))
