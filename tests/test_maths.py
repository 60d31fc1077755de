"""The equations, against known values and against the plain version in tools/eager.py."""

import copy

import numpy as np
import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

import bcq
import bdql
import bdql_bc
import bql_mlp
import eager
from conftest import every_device, needs_gpu, pendulum_rows
from scripts import make_stage

CPU = torch.device("cpu")
SMALL_BCQ = {"vae_dim": 32, "first_dim": 24, "second_dim": 16, "batch_size": 32}


def tensors(arrays=None, needs_next_action=True, device="cpu"):
    arrays = arrays or pendulum_rows()
    data = bdql.make_dataset(arrays)
    scaling = bdql.Scaling(data.observations.shape[1], data.actions.shape[1])
    return bdql.make_tensors(data, scaling, needs_next_action, device)


def fit(stage, steps):
    random = bdql.Random(0, "test")
    for _ in range(steps):
        stage.update(*stage.draw(random))


def test_schedule():
    abar, _, _, posterior = np.array(bdql.Actor(bdql.TrainConfig(), 3, 1).schedule).T
    beta = np.array(bdql.Actor(bdql.TrainConfig(sampler_noise="beta"), 3, 1).schedule)[:, 3]
    assert abar == pytest.approx([0.80413, 0.43518, 0.15850, 0.03885, 0.00641], abs=1e-5)
    assert posterior == pytest.approx([0, 0.399, 0.653, 0.813, 0.899], abs=1e-3)
    assert beta[1:] == pytest.approx([0.677, 0.797, 0.869, 0.914], abs=1e-3)


def test_mish_and_its_gradient():
    x = torch.cat([torch.linspace(-30, 30, 5001), torch.tensor([-1e4, 1e4])]).requires_grad_()
    ours, theirs = bdql.mish(x), torch.nn.functional.mish(x)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(theirs.sum(), x))


@pytest.mark.parametrize("options", [{}, {"sampler_noise": "beta", "sampler_clamp": False}])
def test_sampler_is_eq_5(options):
    config, random = (
        bdql.TrainConfig(hidden_dim=32, actor_layer_norm=False, **options),
        bdql.Random(0, "test"),
    )
    actor, state, noise = bdql.Agent(config, 3, 2).actor, random.normal(500, 3), random.normal(500, 10) / 20
    actions = actor(state, noise)
    assert (actions.abs() < 1).float().mean() > 0.2
    assert_close(actions, eager.Diffusion(config, actor)(state, noise), atol=1e-4, rtol=0)


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize(
    ("script", "name"), [(bdql, "cloning"), (bdql, "sarsa"), (bdql, "finetuning"), (bdql_bc, "finetuning")]
)
def test_losses_gradients_and_weights_follow_the_oracle(script, name, norm):
    options = {"actor_layer_norm": norm, "critic_layer_norm": norm, "max_grad_norm": 0.1, "tau": 0.3}
    config, data = script.TrainConfig(hidden_dim=32, finetune_lr=3e-4, **options), tensors()
    agent = script.Agent(config, 3, 1)
    oracle, random = eager.BDQL(config, data, agent), bdql.Random(0, "test")
    stage = make_stage(script, name, config, data, agent)
    adam = next(module for module in stage.modules if isinstance(module, script.Adam))
    theirs = list((oracle.critics if name == "sarsa" else oracle.actor).parameters())

    def flat(values):  # the two versions list their LayerNorm weights in different orders
        return torch.cat([value.detach().flatten() for value in values]).sort().values

    for step in range(5):
        draws = stage.draw(random)
        assert_close(stage.update(*draws)["loss"], getattr(oracle, name)(*draws), atol=1e-5, rtol=1e-4)
        if step == 0:  # Adam's first moment is now a tenth of the clipped gradient
            assert_close(10 * flat(adam.first), flat(w.grad for w in theirs), atol=1e-7, rtol=1e-3)
    assert_close(flat(adam.weights), flat(theirs), atol=2e-5, rtol=0)


def test_bcq_follows_the_oracle():
    arrays = pendulum_rows() | {"next_observations": pendulum_rows()["observations"][::-1]}
    config, data = bcq.TrainConfig(**SMALL_BCQ, tau=0.3), tensors(arrays, needs_next_action=False)
    agent, random = bcq.Agent(config, 3, 1), bdql.Random(0, "test")
    oracle, stage = eager.BCQ(config, data, agent), bcq.training(config, data, agent)
    for _ in range(5):
        draws = stage.draw(random)
        assert_close(torch.stack(list(stage.update(*draws).values())[:3]), oracle.training(*draws))
    theirs = [w for net in (oracle.vae, oracle.actor, oracle.critics) for w in net.parameters()]
    assert_close(list(agent.parameters()), theirs, atol=2e-5, rtol=0)
    state, noise = random.normal(4, 3), random.normal(4, 100, 2)
    assert_close(
        agent(state, noise.flatten(1)), torch.stack(list(map(oracle.act, state, noise, strict=True)))
    )


def test_flushing_rids_bcq_of_subnormal_moments_and_moves_no_weight(monkeypatch):
    def trained():
        config = bcq.TrainConfig(**SMALL_BCQ)
        agent = bcq.Agent(config, 3, 1)
        fit(stage := bcq.training(config, tensors(), agent), 900)
        state = torch.cat([w.flatten() for w in torch.nn.ModuleList(stage.modules).parameters()])
        return agent.state_dict(), int(((state != 0) & (state.abs() < torch.finfo().tiny)).sum())

    flushed, left = trained()
    monkeypatch.setattr(bcq, "flush_moments", lambda adams: None)
    plain, subnormal = trained()
    assert left == 0 < subnormal
    assert_close(flushed, plain, atol=0, rtol=0)


@pytest.mark.parametrize("every", [1, 7])
def test_swa_is_the_mean_of_checkpoints_at_rate_1e_7(every):
    net = torch.nn.Linear(1, 1, bias=False)
    average, out, seen = bdql.WeightAverage(net, 100, every), copy.deepcopy(net), []
    for step in range(1, 5001):
        net.weight.data.fill_(0.5 + 1e-7 * step)
        average.update(net, torch.tensor([step]), out)
        if step <= 100:
            assert out.weight == net.weight
        if step >= 100 and (step - 100) % every == 0:
            seen.append(net.weight.item())
    assert out.weight.item() == pytest.approx(np.mean(seen), abs=6e-8)


def test_sarsa_finds_the_known_q_of_a_chain():
    """Four steps that each pay 1. Cut-off episodes come between, and must not leak into Q."""
    steps = np.tile([0, 1, 2, 3, 0, 1], 20)
    ends = np.arange(120) % 6 == 5
    arrays = {"observations": np.eye(4)[steps], "actions": np.zeros(120), "rewards": np.ones(120)}
    config = bdql.TrainConfig(hidden_dim=32, discount=0.5, tau=0.1, critic_lr=3e-3, batch_size=32)
    critic, data = (
        bdql.Agent(config, 4, 1).critic,
        tensors(arrays | {"terminals": steps == 3, "timeouts": ends}),
    )
    fit(bdql.sarsa(config, data, critic, copy.deepcopy(critic)), 400)
    expected = torch.tensor([1.875, 1.75, 1.5, 1.0])[:, None].expand(-1, 2)
    assert_close(critic(torch.eye(4), torch.zeros(4, 1)), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("script", [bdql, bql_mlp])
def test_diffusion_keeps_two_modes_and_the_mlp_averages_them(script):
    data = tensors(pendulum_rows() | {"observations": np.zeros(400), "actions": np.tile([-0.6, 0.6], 200)})
    finer = {"diffusion_steps": 20} if script is bdql else {}  # five steps blur modes this close
    config = script.TrainConfig(hidden_dim=48, actor_lr=3e-3, batch_size=128, **finer)
    actor = script.Agent(config, 1, 1).actor
    fit(script.cloning(config, data, actor), 2000 if script is bdql else 100)
    actions = actor(torch.zeros(1000, 1), bdql.Random(0, "test").normal(1000, actor.noise_dim))
    low, middle, high = (((actions - mode).abs() < 0.2).float().mean() for mode in (-0.6, 0, 0.6))
    assert (min(low, high) > 0.35 and middle < 0.05) if script is bdql else middle == 1, (low, middle, high)


def test_bcq_spans_cloning_to_q_learning():
    """The data acts at 0.5 x state, give or take; reward rises with the action."""
    random = np.random.default_rng(0)
    states = random.uniform(-1, 1, 400)
    actions = 0.5 * states + random.normal(0, 0.1, 400)
    arrays = {
        "observations": states,
        "actions": actions,
        "terminals": np.ones(400),
        "timeouts": np.zeros(400),
    }

    def policy(sign, **options):
        config = bcq.TrainConfig(**SMALL_BCQ, lr=3e-3, **options)
        agent = bcq.Agent(config, 1, 1)
        fit(bcq.training(config, tensors(arrays | {"rewards": sign * actions}), agent), 250)
        return agent(torch.linspace(-0.8, 0.8, 9)[:, None], bdql.Random(0, "test").normal(9, agent.noise_dim))

    cloning = {"phi": 0, "act_samples": 1, "target_samples": 1}
    assert_close(clone := policy(1, **cloning), torch.linspace(-0.4, 0.4, 9)[:, None], atol=0.08, rtol=0)
    assert torch.equal(clone, policy(-1, **cloning))  # rewards play no part
    assert policy(1, phi=2).min() > 0.9


def test_reranking_samples_a_softmax_over_q():
    agent = bdql.Agent(bdql.TrainConfig(hidden_dim=8, act_samples=2), 1, 1)
    agent.actor.forward = lambda state, noise: torch.tensor([[0.0], [1.0]]).repeat(len(state) // 2, 1)
    agent.critic.forward = lambda state, action: action
    actions = agent(torch.zeros(20_000, 1), bdql.Random(0, "test").normal(20_000, agent.noise_dim))
    assert actions.mean().item() == pytest.approx(np.e / (1 + np.e), abs=0.01)


@pytest.mark.filterwarnings("error:the fast")
@every_device
@pytest.mark.parametrize("name", ["cloning", "sarsa", "modelling", "finetuning", "training"])
def test_the_fast_update_equals_the_plain_one(name, device):
    device = torch.device(device)
    if not bdql.can_compile(device):
        pytest.skip("needs a C++ compiler and, for cuda, Triton")
    script, data = bcq if name == "training" else bdql, tensors(device=device)
    options = {"hidden_dim": 16, "diffusion_steps": 2, "num_critics": 1, "swa_start": 3, "finetune_lr": 1e-3}
    config, states = script.TrainConfig(**SMALL_BCQ if script is bcq else options), []
    for fast in (False, True):
        agent = script.Agent(config, 3, 1).to(device)
        stage, random = make_stage(script, name, config, data, agent), bdql.Random(0, "test", device)
        update = script.accelerate(stage, device, compiled=True)[0] if fast else stage.update
        for _ in range(10):
            update(*stage.draw(random))
        states.append(torch.nn.ModuleList(stage.modules).state_dict())
    assert_close(*states, atol=1e-4, rtol=1e-3)


def test_onednn_products_give_the_plain_result(monkeypatch):
    if not (bdql.can_compile(CPU) and torch.backends.mkldnn.is_available()):
        pytest.skip("needs a C++ compiler and oneDNN")
    monkeypatch.setattr(bdql, "prefers_onednn", lambda device: True)
    a, b = (bdql.Random(seed, "test").normal(*shape) for seed, shape in enumerate([(100, 200), (100, 300)]))
    product = torch.compile(lambda a, b: a.T @ b + 1, options=bdql.compiler_options(CPU))
    product(a, b)
    with torch.profiler.profile() as profile:
        assert_close(product(a, b), a.T @ b + 1, atol=1e-4, rtol=1e-4)
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}


def test_a_broadcast_value_is_computed_outside_the_loop():
    """The compiler ignores a mark that it no longer knows, so only its output shows that ours works."""
    if not bdql.can_compile(CPU):
        pytest.skip("needs a C++ compiler")

    def plain(x, steps):
        return bdql.mish(x) * (1 - 0.9**steps).float()

    inputs = torch.linspace(-30, 30, 1024), torch.tensor([3.0], dtype=torch.float64)
    result, (code,) = run_and_get_code(torch.compile(plain, options=bdql.compiler_options(CPU)), *inputs)
    assert code.rindex("std::pow") < code.index("for(")
    assert_close(result, plain(*inputs), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("compiled", [lambda *draws: torch.zeros(1), lambda *draws: 1 / 0])
def test_a_miscompiled_or_failing_update_is_not_used(monkeypatch, compiled):
    config = bdql.TrainConfig(hidden_dim=8)
    stage = bdql.cloning(config, tensors(), bdql.Agent(config, 3, 1).actor)
    monkeypatch.setattr(torch, "compile", lambda update, **options: compiled)
    with pytest.warns(UserWarning, match="using the plain one"):
        update, _ = bdql.accelerate(stage, CPU, compiled=True)
    assert update(*stage.draw(bdql.Random(0, "test"))) > 0


def test_no_compiler_means_no_compiling(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not bdql.can_compile(CPU)


@pytest.mark.parametrize("norm", [False, True])
def test_bfloat16_stays_close_to_float32(norm):
    config, data = bdql.TrainConfig(hidden_dim=32, critic_layer_norm=norm), tensors()
    critic = bdql.Agent(config, 3, 1).critic
    exact = critic(data.states, data.actions)
    bdql.set_precision(critic, torch.bfloat16)
    rough = critic(data.states, data.actions)
    assert rough.dtype == torch.float32 and 0 < (rough - exact).norm() < 0.02 * exact.norm()
    assert norm or (rough - exact).abs().max() < 5e-3  # LayerNorm makes the values themselves larger


def acting(value):
    agent = bql_mlp.Agent(bql_mlp.TrainConfig(hidden_dim=8), 1, 1)
    agent.actor.net.head.weight.data.zero_()
    agent.actor.net.head.bias.data.fill_(np.arctanh(value))
    return agent


def track(reward):
    """Episodes on a line: each starts at 0 and moves by its actions, which lie in [0, 0.4]."""
    actions = np.random.default_rng(0).uniform(0, 0.4, (300, 10))
    ends = np.tile(np.arange(10) == 9, 300)
    arrays = {"observations": (actions.cumsum(1) - actions).ravel(), "actions": actions.ravel()}
    arrays |= {"rewards": reward(actions.ravel()), "terminals": 0 * ends, "timeouts": ends}
    return tensors(arrays)


@pytest.mark.parametrize(
    ("reward", "ratio", "step"),
    [
        (lambda a: a, 100, 300),  # 0.9 would earn most, but leaves the states that the data covers
        (lambda a: a - 1, 100, 300),  # leaving them must not pay when rewards are negative
        (lambda a: a, 1.2, 100),
        (lambda a: -a, 100, 0),
    ],
)
def test_the_selector_picks_the_best_policy_that_the_data_vouches_for(reward, ratio, step):
    config, data = bdql.TrainConfig(hidden_dim=32, max_distance_ratio=ratio), track(reward)
    fit(bdql.modelling(config, data, world := bdql.World(config, data)), 1200)
    selector, actions = bdql.Selector(config, data, acting(0.2), world), [0.2, 0.23, 0.21, 0.31, 0.9, 0.25]
    for i, action in enumerate(actions[1:], 1):
        selector.watch(100 * i, acting(action), acting(action))
    assert selector.notes()["selected_step"] == step
    assert selector.choice.actor(data.states[:1]).item() == pytest.approx(actions[step // 100])
    assert selector.value(acting(0.2)) == pytest.approx(10 * reward(0.2), abs=0.3)


def test_the_world_learns_where_episodes_end():
    rows = np.arange(2000) % 10
    arrays = {"observations": rows, "actions": 0 * rows, "rewards": 1 + 0 * rows}
    config, data = (
        bdql.TrainConfig(hidden_dim=32),
        tensors(arrays | {"terminals": rows == 9, "timeouts": 0 * rows}),
    )
    fit(bdql.modelling(config, data, world := bdql.World(config, data)), 2500)
    ends = world(data.states[:10], data.actions[:10])[2] < 0
    assert ends.tolist() == [False] * 9 + [True]
    assert world.value(acting(0).actor, data.states[9:10], bdql.Random(0, "test")) == pytest.approx(
        1, abs=0.3
    )


@needs_gpu
def test_rollouts_in_a_cuda_graph_equal_plain_ones(monkeypatch):
    config, data = bdql.TrainConfig(hidden_dim=16), tensors(device="cuda")
    actor, graphed, plain = (
        bdql.Agent(config, 3, 1).actor.cuda(), bdql.World(config, data), bdql.World(config, data)
    )  # fmt: skip
    values = []
    for _ in range(2):
        found = graphed.value(actor, data.states[:8], bdql.Random(0, "test", "cuda"))
        with monkeypatch.context() as patch:
            patch.setattr(bdql, "capture", lambda advance, inputs: advance)
            values.append(plain.value(actor, data.states[:8], bdql.Random(0, "test", "cuda")))
        assert found == pytest.approx(values[-1], abs=1e-5)
        actor.net.head.bias.data += 1
    assert values[0] != values[1]


def test_long_episodes_are_rated_in_parts():
    world = bdql.World(bdql.TrainConfig(), tensors(pendulum_rows(2600) | {
        "terminals": np.arange(2600) == 99, "timeouts": np.zeros(2600)}))  # fmt: skip
    assert world.starts.tolist() == [0, 100, 1100, 2100] and world.horizon == 1000
