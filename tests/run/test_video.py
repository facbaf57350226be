import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

import backtrail as bt
from backtrail.cli import main
from backtrail.envs.cameras import filmed
from backtrail.report.panel import SIDE, Panel
from backtrail.settings.run import EnvSettings
from tests.toys import ROOT, SMALL, Counter, train


def test_the_colour_twin_stays_in_step_under_sticky_actions():
    with filmed("pong", EnvSettings()) as camera:
        camera.envs.reset(seed=[5])
        camera.reset(5)
        for action in np.random.default_rng(0).integers(6, size=(150, 1)):
            obs = camera.envs.step(action)[0]
            camera.step(action)
            grey = np.asarray(Image.fromarray(camera.screen(obs)).convert("L").resize((84, 84), Image.Resampling.BOX))
            assert np.abs(grey[16:76].astype(int) - obs[0, -1, 16:76]).sum() < 1000  # out of step, it passes 5,000


def test_the_shipped_agent_is_filmed(tmp_path):
    main(["watch", str(ROOT / "results/pong-agent"), "--steps=60", f"--out={tmp_path / 'pong.mp4'}"])
    assert imageio_ffmpeg.count_frames_and_secs(str(tmp_path / "pong.mp4"))[0] == 60


def test_a_planning_agent_is_filmed_with_the_values_that_it_acted_on(tmp_path, monkeypatch):
    agent = bt.agents.EVA(*bt.spaces_of("Acrobot-v1"), planner="TrajectoryPlanner", lr=0, **SMALL)
    train(agent, "Acrobot-v1", 400, n_envs=2, outdir=tmp_path / "run")
    moments, draw = [], Panel.draw
    monkeypatch.setattr(
        Panel, "draw", lambda self, screen, moment: moments.append(moment) or draw(self, screen, moment)
    )
    main(["watch", str(tmp_path / "run"), "--steps=60", f"--out={tmp_path / 'acrobot.mp4'}"])
    weight = agent.memory_weight
    for moment in moments:
        network, planner = moment.bars.values()
        mixed = (1 - weight) * network + weight * planner
        assert mixed[moment.chosen] == pytest.approx(mixed.max(), abs=1e-6)
        assert moment.overruled == (None if network.argmax() == moment.chosen else network.argmax())
    assert any(moment.overruled is not None for moment in moments)


@pytest.mark.parametrize(
    ("cls", "env"), [(bt.agents.REINFORCE, "CartPole-v1"), (bt.agents.QMIX, "mpe2/simple_spread_v4")]
)
def test_other_environments_are_filmed_without_a_display(cls, env, tmp_path):
    bt.watch(cls(*bt.spaces_of(env)), env, tmp_path / "out.gif", steps=5)
    with Image.open(tmp_path / "out.gif") as video:
        assert video.n_frames == 5 and np.asarray(video.convert("L"))[:, :-SIDE].std() > 5


def test_an_environment_without_a_picture_is_refused_and_leaves_no_file(tmp_path):
    with pytest.raises(ValueError, match="render_mode"):
        bt.watch(bt.agents.DQN(*bt.spaces_of(Counter)), Counter, tmp_path / "out.gif")
    assert not list(tmp_path.iterdir())
