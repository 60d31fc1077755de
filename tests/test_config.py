from pathlib import Path

import pyrallis
import pytest

import bdql
import scripts
from conftest import ROOT, python


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--sampler_clamp flase", "true or false, not 'flase'"),
        ("--actor_steps -5", "actor_steps must be a whole number from 0"),
        ("--actor_steps 2.7", "whole number"),
        ("--actor_lr nan", "actor_lr must be a number"),
        ("--discount 1.5", "from 0 to 1"),
        ("--actor_stpes 5", "did you mean actor_steps"),
        ("--device tpu", "device must be one of"),
        ("--seed", "expected one argument"),
        ("seed 3", "unexpected"),
        ("--config missing.yaml", "missing.yaml cannot be read"),
    ],
)
def test_bad_flags(words, message):
    with pytest.raises(bdql.UserError, match=message):
        bdql.parse_config(words.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [("sede: 1", "did you mean seed"), ("seed: 1\nseed: 2", "'seed' is set twice"), ("- 1", "name: value"),
     ("seed: [1]", "single value"), ("seed: !!python/object/apply:os.getpid []", "single value")],
)  # fmt: skip
def test_bad_files(text, message):
    Path("config.yaml").write_text(text)
    with pytest.raises(bdql.UserError, match=message):
        bdql.parse_config(["--config", "config.yaml"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(encoding):
    text = "# é\r\nactor_steps: 1e6\r\nseed: 010\r\nactor_lr: 1e-4\r\nsampler_clamp: No\r\nrun_dir: 007\r\n"
    Path("config.yaml").write_bytes(text.encode(encoding))
    expected = bdql.TrainConfig(seed=10, actor_lr=1e-4, sampler_clamp=False, run_dir="007", tau=0.1)
    assert bdql.parse_config(["--tau", "0.1", "--config", "config.yaml"]) == expected


def test_words_for_nothing():
    config = bdql.make_config({"wandb_project": "null", "run_dir": None, "env": "None"})
    assert (config.wandb_project, config.run_dir, config.env) == ("", "", "none")


def test_an_error_is_one_line_and_a_failure():
    result = python(ROOT / "algorithms/bdql.py", "--dataset", "hoper-medium-v2")
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "did you mean hopper-medium-v2" in result.stderr


@pytest.mark.parametrize("name", scripts.ALGORITHMS)
def test_shipped_configs(name):
    module, paths = scripts.script(name), sorted((ROOT / "configs" / name).glob("*_*.yaml"))
    assert len(paths) == 9
    for path in paths:
        config = module.parse_config(["--config", str(path)])
        assert config == pyrallis.load(module.TrainConfig, path.read_text())
        assert config.dataset == config.env == path.stem.replace("_", "-") + "-v2"
        if name != "bcq":
            slow = path.stem in ("hopper_medium_expert", "halfcheetah_medium_expert")
            assert config.finetune_lr == (1e-7 if slow else 1e-5)
    assert Path(module.make_config(scripts.read_shipped_config(name, "quickstart")).dataset).exists()
