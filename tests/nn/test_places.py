"""The `places` network: its sceneries, its walls and its places."""

import dataclasses

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import backtrail as bt
from backtrail.base.observations import ObservationLayout
from backtrail.nn.torsos import BuiltinTorso, pixel_inputs, use_fast_paths
from tests.screens import played

SPACE = spaces.Box(0, 255, (1, 84, 84), np.uint8)


def scenery(level):
    return np.random.default_rng(level).integers(150, size=(1, 21, 21), dtype=np.uint8).repeat(4, 1).repeat(4, 2)


def shown(picture, places):
    """A sprite at each (y, x) of `places`, 100 brighter than what is behind it."""
    frames = np.stack([picture] * len(places))
    for frame, (y, x) in zip(frames, places):
        frame[:, y : y + 4, x : x + 4] += 100
    return torch.from_numpy(frames)


def anywhere(count, seed=0):
    return np.random.default_rng(seed).integers(80, size=(count, 2))


def torso_for(*pictures):
    torso = BuiltinTorso(ObservationLayout(SPACE), "places", None)
    use_fast_paths(torso)
    pixels = torso.encoders[0].convolutions[0]
    pixels.calibrate(shown(pictures[0], anywhere(20)).float())
    pixels.add_sceneries(torch.cat([shown(picture, anywhere(20)) for picture in pictures]))
    return torso, pixels


def test_a_sprite_looks_alike_in_every_level():
    torso, pixels = torso_for(*map(scenery, range(3)))
    assert sorted(x.tobytes() for x in pixels.backgrounds.byte().numpy()) == sorted(
        scenery(level).tobytes() for level in range(3)
    )
    first, *others = (torso((shown(scenery(level), anywhere(6, 1)),)) for level in range(3))
    for other in others:
        torch.testing.assert_close(other, first, atol=1e-4, rtol=0)
    assert not torch.allclose(torso((shown(scenery(3), anywhere(6, 1)),)), first, atol=0.1)


@pytest.mark.parametrize("kind", ["a sprite that rests", "noise", "a glimpse", "a game's own motion"])
def test_what_is_no_new_scenery_is_not_taken_for_one(kind):
    _, pixels = torso_for(scenery(0))
    frames = {
        "a sprite that rests": lambda: shown(scenery(0), [(8, 8)] * 100),
        "noise": lambda: torch.randint(256, (100, 1, 84, 84)).byte(),
        "a glimpse": lambda: torch.cat([shown(scenery(0), anywhere(200)), shown(scenery(1), anywhere(5))]),
        "a game's own motion": lambda: torch.from_numpy(played("Pong")[20:, :1]),
    }[kind]()
    if kind == "a game's own motion":
        pixels.calibrate(frames.float())
    pixels.add_sceneries(frames)
    assert pixels.count == 1


def test_a_moment_that_a_scrolling_game_repeats_is_no_scenery():
    _, pixels = torso_for(scenery(0))
    shifts = [40] * 30 + list(range(1, 80))
    pixels.add_sceneries(torch.from_numpy(np.stack([np.roll(scenery(0), shift, 1) for shift in shifts])))
    assert pixels.count == 1


@pytest.mark.parametrize(("rows", "count"), [(16, 1), (28, 2)])
def test_what_changes_less_than_a_quarter_of_the_picture_stays_in_sight(rows, count):
    _, pixels = torso_for(scenery(0), np.concatenate([scenery(1)[:, :rows], scenery(0)[:, rows:]], 1))
    assert pixels.count == count


def test_sceneries_beyond_the_room_get_the_nearest_background():
    torso, pixels = torso_for(*map(scenery, range(10)))
    assert pixels.count == 8 and torso((shown(scenery(9), anywhere(3)),)).isfinite().all()


def fitted(torso, frames, labels, updates=60):
    model = nn.Sequential(torso, nn.Linear(torso.size, 2))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(updates):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model((frames,)), labels).backward()
        optimizer.step()
    return lambda frames: model((frames,)).argmax(1)


def test_walls_tell_two_mazes_apart_in_which_the_same_moves(seed):
    torch.manual_seed(seed)
    torso, _ = torso_for(scenery(0), scenery(1))
    frames, labels = torch.cat([shown(scenery(k), anywhere(12, seed)) for k in (0, 1)]), torch.arange(24) // 12
    assert (fitted(torso, frames, labels, 200)(frames) == labels).float().mean() > 0.9


def test_places_are_learned_by_heart(seed):
    """These places are a whole number of cells apart, and neither side of the screen tells their labels."""
    torch.manual_seed(seed)
    torso, _ = torso_for(np.zeros(SPACE.shape, np.uint8))
    cells = np.indices((5, 5)).reshape(2, -1).T
    frames, labels = shown(np.zeros(SPACE.shape, np.uint8), 24 + 8 * cells), torch.from_numpy(cells.sum(1) % 2)
    assert (fitted(torso, frames, labels)(frames) == labels).all()


class Levels(gymnasium.Env):
    """The scenery changes for good after 300 steps."""

    observation_space, action_space, steps = SPACE, spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._seen(), {}

    def step(self, action):
        self.steps += 1
        return self._seen(), float(action), self.steps % 20 == 0, False, {}

    def _seen(self):
        return shown(scenery(self.steps // 300 > 0), self.np_random.integers(80, size=(1, 2)))[0].numpy()


SMALL = dict(replay_start_size=200, minibatch_size=4, update_interval=256, replay_capacity=4000)


@pytest.fixture(scope="module")
def trained():
    agent = bt.agents.DQN(*bt.spaces_of(Levels), **SMALL)
    bt.train(agent, Levels, 2100, n_envs=4, eval_interval=None, progress=False)
    return agent


def test_a_level_that_is_met_in_training_is_kept_in_both_networks_and_in_the_saved_agent(trained, tmp_path):
    trained.save(tmp_path)
    loaded, frames = bt.load(tmp_path), torch.cat([shown(scenery(k), anywhere(3)) for k in (0, 1)]).numpy()
    for network in (trained.network, trained.learner.target_network, loaded.network):
        assert np.array_equal(pixel_inputs(network)[0].backgrounds, [scenery(0), scenery(1)])
    assert np.array_equal(loaded.q_values(frames), trained.q_values(frames))


def test_a_policy_keeps_new_levels_too():
    agent = bt.agents.A2C(*bt.spaces_of(Levels), model="places", update_interval=512)
    bt.train(agent, Levels, 2100, n_envs=4, eval_interval=None, progress=False)
    assert pixel_inputs(agent.network)[0].count == 2


def test_no_level_is_kept_while_learning_is_off():
    agent = bt.agents.DQN(*bt.spaces_of(Levels), lr=0, **SMALL)
    bt.train(agent, Levels, 2100, n_envs=4, eval_interval=None, progress=False)
    assert pixel_inputs(agent.network)[0].count == 1


def test_the_fast_paths_subtract_each_frames_own_background(trained):
    frames = torch.cat([shown(scenery(k), anywhere(4, k)) for k in (1, 0, 1)])
    augmentation = trained.learner.augmentation.drawn(12, trained.device)
    (fast,), (plain,) = augmentation((frames,)), dataclasses.replace(augmentation, fast_paths=False)((frames,))
    assert fast.dtype == torch.int16 and (fast - plain).abs().max() < 1e-3
    assert ((fast != frames).flatten(1).sum(1) <= 64).all()  # the sprite has moved, and the scenery has not
    encoder = trained.model.torso.encoders[0].convolutions
    pixels = encoder[0]
    torch.testing.assert_close(pixels.in_one_pass(frames, pixels.scenery_of(frames)), pixels(frames))
    torch.testing.assert_close(encoder(frames), nn.Sequential(*encoder)(frames), atol=1e-4, rtol=0)
