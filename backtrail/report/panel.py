"""One frame of a video: the game, beside bars of what the agent thinks of each action."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

HEIGHT, SIDE, RETURNS = 420, 380, 240
PAPER, INK, FAINT = "#ffffff", "#222222", "#e4e4e4"
COLOURS = ("#0072B2", "#D55E00")
MOST_ROWS, BINS = 18, 36


def histogram(atoms: np.ndarray, probs: np.ndarray, low: float, high: float, count: int) -> np.ndarray:
    """Each atom is shared between its two nearest bins, so that evenly spaced atoms make no stripes."""
    place = (atoms - low) * ((count - 1) / max(high - low, 1e-12))
    return np.maximum(1 - np.abs(place - np.arange(count)[:, None]), 0) @ probs


class Moment(NamedTuple):
    step: int
    score: float
    bars: dict[str, np.ndarray]  # up to two series, each with a value for every action
    chosen: Sequence[int]  # one for each part
    overruled: int | None  # the network's own choice, where planning changed it
    returns: tuple[np.ndarray, np.ndarray] | None = None  # each action's atoms and their probabilities, [A, N]


class Panel:
    def __init__(self, actions: list[str]) -> None:
        self.actions, self.changes, self._reach = actions, 0, 1e-6
        self._low, self._high = np.inf, -np.inf
        self._font, self._large = (ImageFont.load_default(size) for size in (13, 17))

    def draw(self, screen: np.ndarray, moment: Moment) -> Image.Image:
        game = Image.fromarray(screen).convert("RGB")
        width = 2 * round(game.width * HEIGHT / game.height / 2)  # video codecs need even sides
        image = Image.new("RGB", (width + SIDE + RETURNS * (moment.returns is not None), HEIGHT), PAPER)
        resample = Image.Resampling.NEAREST if 2 * game.height <= HEIGHT else Image.Resampling.BILINEAR
        image.paste(game.resize((width, HEIGHT), resample))
        pen, left = ImageDraw.Draw(image), width + 14
        pen.text((left, 8), f"step {moment.step}    score {moment.score:.6g}", INK, self._large)
        for index, (name, colour) in enumerate(zip(moment.bars, COLOURS)):
            pen.rectangle((left + 130 * index, 39, left + 130 * index + 10, 49), colour)
            pen.text((left + 130 * index + 16, 36), name, INK, self._font)
        if moment.bars:
            self._bars(pen, left, moment)
        if len(moment.bars) > 1:
            self.changes += moment.overruled is not None
            pen.text(
                (left, HEIGHT - 22), f"planning has changed {self.changes} of {moment.step} actions", INK, self._font
            )
        if moment.overruled is not None:
            change = f"planning: {self.actions[moment.chosen[0]]}, not {self.actions[moment.overruled]}"
            pen.text((left, HEIGHT - 46), change, COLOURS[1], self._large)
        return image

    def _bars(self, pen: ImageDraw.ImageDraw, left: int, moment: Moment) -> None:
        """Action values differ by far less than their size, so bars show each one less the mean of its series."""
        series = list(moment.bars.values())
        shown = np.sort(np.argsort(-series[0], kind="stable")[:MOST_ROWS])
        offsets = [values - values.mean() for values in series]
        self._reach = max(0.98 * self._reach, float(np.abs(offsets).max()), 1e-6)
        row, middle = min(310 // len(shown), 48), left + 205
        for place, action in enumerate(shown):
            top = 60 + row * place
            if action in moment.chosen:
                pen.rectangle((left - 5, top, left + SIDE - 22, top + row - 1), FAINT)
            pen.text((left, top + row / 2), self.actions[action], INK, self._font, anchor="lm")
            thickness = (row - 4) / len(series)
            for index, (values, offset, colour) in enumerate(zip(series, offsets, COLOURS)):
                ends, y = sorted([middle, middle + 90 * offset[action] / self._reach]), top + 2 + index * thickness
                pen.rectangle((ends[0], y + 1, ends[1], y + thickness - 1), colour)
                if thickness >= 12:
                    pen.text(
                        (left + SIDE - 26, y + thickness / 2), f"{values[action]:.3f}", colour, self._font, anchor="rm"
                    )
        pen.line((middle, 60, middle, 60 + row * len(shown)), INK)
        if moment.returns is not None:
            atoms, probs = moment.returns
            self._histograms(pen, left + SIDE - 10, row, atoms[shown], probs[shown])

    def _histograms(self, pen: ImageDraw.ImageDraw, left: int, row: int, atoms: np.ndarray, probs: np.ndarray) -> None:
        """Each action's returns, on an axis that only ever widens."""
        self._low, self._high = min(self._low, float(atoms.min())), max(self._high, float(atoms.max()))
        count, width, bottom = min(BINS, atoms.shape[1]), RETURNS - 24, 60 + row * len(atoms)
        heights = np.array([histogram(*pair, self._low, self._high, count) for pair in zip(atoms, probs)])
        pen.text((left, 36), "returns", INK, self._font)
        for place, index in np.ndindex(heights.shape):
            floor, x = 60 + row * (place + 1) - 2, left + width * index / count
            top = floor - (row - 4) * heights[place, index] / heights.max()
            pen.rectangle((x, top, x + width / count - 1, floor), COLOURS[0])
        pen.text((left, bottom + 2), f"{self._low:.3g}", INK, self._font)
        pen.text((left + width, bottom + 2), f"{self._high:.3g}", INK, self._font, anchor="ra")
