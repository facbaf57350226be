"""What can be checked of a GPU without one. test_cuda.py does the rest."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces

import backtrail as bt
from backtrail.agents import building
from backtrail.cli import main
from backtrail.nn import device, seeding
from backtrail.nn.network import Network
from backtrail.run import distributed, gpu_check
from backtrail.tracing import backends
from tests.run.every_agent import CAPTURED, CASES, built, moved
from tests.run.simulated_gpu import GPU, simulated_gpu
from tests.toys import SMALL, Sampled, statistic, train, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*to a meta parameter")


@pytest.fixture
def gpu(monkeypatch):
    with simulated_gpu(monkeypatch) as operations:
        yield operations


def test_every_agent_has_a_case():
    assert {cls.__name__ for cls, _, _ in CASES.values()} == set(bt.agents.__all__)


def test_the_simulation_notices_waits_and_mixed_devices(gpu):
    x = torch.ones(3, device=GPU)
    assert (2 * x).sum().item() == 6 and x[x > 0].shape == (3,) and len(gpu.waits) == 2
    with pytest.raises(RuntimeError, match="two devices"):
        x + torch.ones(3)


@pytest.mark.parametrize("case", CASES)
def test_it_learns_what_the_cpu_does_and_no_update_waits(case, monkeypatch):
    on_cpu, waits = moved(*built(case, device="cpu", precision="fp32", optimization=dict(fast_paths=False)), 32), []
    with simulated_gpu(monkeypatch) as gpu:
        agent, env = built(case, device="cuda")
        update = agent.learner.update

        def watched(*arguments):
            gpu.waits.clear()
            result = update(*arguments)
            waits.extend(gpu.waits)
            return result

        agent.learner.update = watched
        on_gpu = moved(agent, env, 32)
        bt.evaluate(agent, env, 1, n_envs=1)
    assert waits == []
    assert (on_gpu - on_cpu).norm() < 0.05 * on_cpu.norm()
    traced = agent.learner.executor.traced
    assert (traced.replays == traced.calls > 0) == (case in CAPTURED), traced.fault


def test_a_graph_follows_the_units_and_the_frozen_layers_and_gives_way_to_hooks(gpu):
    found, calls = [], []
    for graphs in (True, False):
        agent, env = built("double-masked", device="cuda", optimization=dict(cuda_graphs=graphs))
        train(agent, env, 24, n_envs=2)
        agent.network.units.measure_rewards(torch.full((50,), 9.0).numpy(), agent.loop.group)
        train(agent, env, 8, n_envs=2)
        agent.model.head.requires_grad_(False)
        train(agent, env, 12, n_envs=2)
        next(agent.model.parameters()).register_hook(calls.append)
        train(agent, env, 4, n_envs=2)
        found.append(weights(agent).cpu())
    assert torch.equal(*found) and len(calls) == 2


def test_a_graph_leaves_the_batch_and_the_result_of_an_earlier_update_as_they_were(gpu):
    agent, env = built("dqn", device="cuda")
    train(agent, env, 16, n_envs=2)
    batches = [agent.replay.batch(agent.replay.starts()[k : k + 8]) for k in range(4)]
    results = [agent.learner.update(batch) for batch in batches]
    assert agent.learner.executor.traced.replays and len({float(result.loss) for result in results}) == 4
    assert all(batch.action.tolist() == batch.steps.action.tolist() for batch in batches)


@pytest.mark.parametrize("algorithm", ["adam", "rmsprop", "sgd"])
def test_a_loss_that_is_not_finite_does_not_reach_the_weights(algorithm, gpu):
    factor = [1.0]
    auxiliary = [lambda batch, values: factor[0] * values.online.output.sum()]
    agent, env = built("dqn", device="cuda", auxiliary=auxiliary, optimization=dict(algorithm=algorithm))
    train(agent, env, 24, n_envs=2)
    before, factor[0] = weights(agent).cpu(), torch.inf
    with pytest.raises(bt.BacktrailError, match="non-finite"):
        agent.learn(50)
    assert torch.equal(weights(agent).cpu(), before) and statistic(agent, "n_updates") < 10


def test_priorities_are_written_while_it_learns_offline(gpu):
    agent, env = built("prioritized", device="cuda")
    train(agent, env, 16, n_envs=2)
    sampler, behind = agent.loop.sampler, []
    update = sampler.update
    sampler.update = lambda *found: (update(*found), behind.append(statistic(agent, "n_updates") - len(behind) - 1))
    agent.learn(5)
    assert behind == [1, 1, 1, 1, 0]


def test_gradients_pass_through_a_frozen_core(gpu):
    agent, env = built("lstm", device="cuda")
    agent.model.core.requires_grad_(False)
    assert moved(agent, env, 24).norm() > 0


def test_ranks_exchange_no_objects_that_are_on_their_gpus(gpu, monkeypatch):
    """The other rank is this one's twin. After a periodic part, ranks share the optimiser's state."""
    twins = dict(
        get_rank=lambda: 0,
        get_world_size=lambda: 2,
        new_group=lambda **_: None,
        all_reduce=lambda tensor, *how, group: tensor if how else tensor.mul_(2),
    )
    for name, stand_in in twins.items():
        monkeypatch.setattr(torch.distributed, name, stand_in)
    ranks = distributed.Ranks()
    monkeypatch.setattr("backtrail.run.training.current_group", lambda: ranks)

    def look(learner, replay):
        looks.append(len(learner.optimizer.state))

    looks, look.interval = [], 8
    train(*built("c51", device="cuda", periodic=[look]), 48, n_envs=2)
    assert any(looks)


def test_the_command_passes_a_sound_gpu_and_reports_a_faulty_one(gpu, monkeypatch, capsys):
    work = {"tiny": gpu_check.Work("DQN", "CartPole-v1", SMALL)}
    for name, value in dict(choose_device=lambda _: GPU, TIMED=work, CHECKED=work, SECONDS=0).items():
        monkeypatch.setattr(gpu_check, name, value)
    main(["gpu"])
    printed = capsys.readouterr().out
    assert f"torch {torch.__version__}" in printed and "on the CPU\n" in printed and "tiny: agrees" in printed

    monkeypatch.setattr(gpu_check, "TIMED", {})
    with monkeypatch.context() as faulty:  # only where the precision is the default
        faulty.setattr(building, "use_bf16", lambda precision, *_, **__: precision == "auto")
        faulty.setattr(Network, "in_precision", lambda network, layers, x: layers(x) * (2 if network.bf16 else 1))
        with pytest.raises(SystemExit, match="1"):
            main(["gpu"])
    by_default, in_fp32 = capsys.readouterr().out.split("Checks in fp32")
    assert "The network gives" in by_default and "tiny: agrees" in in_fp32

    monkeypatch.setattr(backends, "capture", lambda function, place: lambda: None)
    with pytest.raises(SystemExit, match="1"):
        main(["gpu"])
    assert "ended with other weights" in capsys.readouterr().out


@pytest.fixture
def cards(monkeypatch):
    """Two GPUs of this generation, as far as choosing goes."""
    generation = [9, 0]
    for name, found in dict(is_available=True, device_count=2, get_device_capability=generation).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, found=found: found)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_100"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Old Card")
    return generation


def test_a_card_without_kernels_is_passed_over_or_refused(cards):
    for cards[:] in ((7, 5), (8, 9), (9, 0), (12, 0)):
        assert device.choose_device("auto").type == "cuda"
    cards[:] = 7, 0
    with pytest.warns(UserWarning, match="no kernels for the Old Card"):
        assert device.choose_device("auto").type == "cpu"
    with pytest.raises(bt.BacktrailError, match="no kernels for the Old Card"):
        device.choose_device("cuda:1")


def test_a_card_is_always_chosen_with_its_index(cards, monkeypatch):
    assert [str(device.choose_device(name)) for name in ("auto", "cuda", "cuda:1")] == ["cuda:0", "cuda:0", "cuda:1"]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert str(device.choose_device("cuda")) == "cuda:1"
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert str(device.choose_device("cuda")) == "cuda:0"


@pytest.fixture
def tf32_flags():
    """Puts PyTorch's defaults back."""
    yield torch.backends
    torch.set_float32_matmul_precision("highest")
    for flags in (torch.backends, torch.backends.cudnn, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        flags.fp32_precision = "none"
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = True, False


@pytest.mark.parametrize(
    "choice",
    [
        lambda: None,
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: torch.set_float32_matmul_precision("medium"),
    ],
)
def test_fp32_switches_tf32_off_and_export_works_whatever_the_user_had_set(choice, tf32_flags):
    choice()
    device.set_up(torch.device("cuda:0"), "fp32")
    for _ in range(2):  # exporting sets the flags, and puts back what it read
        torch.export.export(torch.nn.ReLU(), (torch.ones(1),))
        layers = tf32_flags.cudnn.conv, tf32_flags.cudnn.rnn, tf32_flags.cuda.matmul
        assert {flags.fp32_precision for flags in layers} == {"ieee"}
        assert not tf32_flags.cudnn.allow_tf32 and not tf32_flags.cuda.matmul.allow_tf32


def test_an_agent_is_exported_after_the_user_set_only_the_newer_flag(tf32_flags, tmp_path):
    pytest.importorskip("onnxruntime")
    tf32_flags.cudnn.conv.fp32_precision = "ieee"
    bt.export(built("dqn")[0], tmp_path / "agent.onnx")
    assert (tmp_path / "agent.onnx").exists() and tf32_flags.cudnn.conv.fp32_precision != "tf32"


def test_auto_keeps_small_networks_on_the_cpu(cards, monkeypatch):
    class Chosen(Exception):
        pass

    def kind(case, **settings):
        with pytest.raises(Chosen) as chosen:
            built(case, **settings)
        return chosen.value.args[0].type

    def stop(found, precision):
        raise Chosen(found)

    monkeypatch.setattr(bt.agents.base, "set_up", stop)
    narrow, wide = (bt.nn.Torso(torch.nn.Linear(3, size)) for size in (128, 1_000_000))
    assert {kind("dqn"), kind("qmix"), kind("reinforce"), kind("dqn", model=narrow)} == {"cpu"}
    assert {kind("pooled"), kind("dqn", hidden_size=2048), kind("dqn", model=wide), kind("dqn", device="cuda")} == {
        "cuda"
    }


def test_seeds_and_checkpoints_concern_the_agents_own_gpu(monkeypatch):
    first, second = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)
    monkeypatch.setattr(torch.cuda, "default_generators", (first, second))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    own = torch.device("cuda:1")
    with seeding.seeded_torch(7, own):
        assert (first.initial_seed(), second.initial_seed()) == (1, 7)
        saved = seeding.torch_streams(own)
    assert second.initial_seed() == 2
    seeding.restore_torch_streams(saved, own)
    assert (first.initial_seed(), second.initial_seed()) == (1, 7)


def test_seeds_and_checkpoints_concern_apples_gpu_too(monkeypatch):
    stream = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: stream)
    with seeding.seeded_torch(7, device.MPS):
        saved = seeding.torch_streams(device.MPS)
    assert stream.initial_seed() == 1
    seeding.restore_torch_streams(saved, device.MPS)
    assert stream.initial_seed() == 7


@pytest.fixture
def mps(monkeypatch):
    with simulated_gpu(monkeypatch, "mps") as operations:
        yield operations


def test_the_simulation_refuses_what_mps_and_several_cards_would(mps):
    x = torch.rand(2, 3, 4, 4, device=GPU, requires_grad=True)
    for widen in (x.double, lambda: torch.ones(3).double().to(GPU), lambda: x.to("cpu", torch.float64)):
        with pytest.raises(TypeError, match="no float64"):
            widen()
    with pytest.raises(NotImplementedError, match="no kernel"):
        torch.special.ndtri(x)
    torch.max_pool2d(x, 2).sum().backward()
    with pytest.raises(RuntimeError, match="channels-last"):
        torch.max_pool2d(x.contiguous(memory_format=torch.channels_last), 2).sum().backward()
    with pytest.raises(RuntimeError, match="every card"):
        torch.distributed.all_gather_object([None, None], {"weights": x})


ONE_OF_EACH = {*{cls: case for case, (cls, _, _) in reversed(CASES.items())}.values(), "pooled", "impala"}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in ONE_OF_EACH else pytest.mark.thorough) for case in CASES]
)
def test_every_agent_learns_and_resumes_on_mps(case, mps, tmp_path):
    (stopped, env), (resumed, _) = built(case, device="mps"), built(case, device="mps")
    before = weights(stopped).cpu()
    train(stopped, env, 24, n_envs=2, outdir=tmp_path)
    train(resumed, env, 32, n_envs=2, outdir=tmp_path, resume=True)
    assert resumed.t == 32 and not torch.equal(weights(resumed).cpu(), before)


def test_shifted_images_reach_the_users_own_pooling_in_a_layout_that_mps_can_take(mps):
    nn = torch.nn
    torso = nn.Sequential(nn.Conv2d(2, 2, 3, 3), nn.BatchNorm2d(2), nn.MaxPool2d(7), nn.Flatten())
    assert moved(*built("pooled", device="mps", model=bt.nn.Torso(torso)), 24).norm() > 0


def test_float64_observations_and_columns_reach_mps_as_float32(mps):
    env, seen = functools.partial(Sampled, spaces.Box(-1, 1, (3,), np.float64)), set()

    def look(batch, values):
        seen.update({batch.column("wide").dtype, *(x.dtype for x in batch.observations(slice(1)))})
        return values.online.embedding.mean()

    parts = dict(columns=lambda step: {"wide": np.ones(len(step.reward))}, auxiliary=[look])
    train(bt.agents.DQN(*bt.spaces_of(env), device="mps", **SMALL, **parts), env, 24, n_envs=2)
    assert seen == {torch.float32}
