"""Settings of the environments of a run."""

from dataclasses import dataclass

from backtrail.settings.fields import Settings, setting


@dataclass(frozen=True, kw_only=True)
class EnvSettings(Settings):
    sticky: float | None = setting(None, "Atari: the chance that a frame repeats the last action.", low=0, high=1)
    flicker: float = setting(0.0, "The chance that a frame is blank.", low=0, high=1)
    frame_stack: int | None = setting(
        None, "Frames in an observation: 4 for Atari, else as the environment has.", low=1
    )
    subprocess: bool = setting(False, "Run each Gymnasium environment in a process of its own.")
