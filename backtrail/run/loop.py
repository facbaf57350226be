"""The training loop: step, log, evaluate and checkpoint."""

import contextlib
import dataclasses
import importlib.metadata
import math
import signal
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import backtrail
from backtrail.base.group import Group
from backtrail.base.seeding import derive_seed
from backtrail.base.state import Stateful, in_memory, plain_state
from backtrail.envs.base import Envs
from backtrail.learners.results import UpdateResult
from backtrail.nn.seeding import device_of, restore_torch_streams, torch_streams
from backtrail.report.text import significant
from backtrail.run.env_history import EnvHistory
from backtrail.run.env_state import are_remote, env_states
from backtrail.run.evaluation import Evaluation, normalised_for, play
from backtrail.run.hooks import Episode, StopTraining
from backtrail.run.pfrl_agents import ForeignAgent
from backtrail.run.progress import ProgressBar
from backtrail.run.signals import Interrupted, Signals
from backtrail.settings.run import EvalSettings, RunSettings
from backtrail.storage.checkpoints import Checkpoints
from backtrail.storage.folder import mark_checkpointed, save_agent, save_snapshot
from backtrail.storage.logs import Logs

AUTO_SECONDS, AUTO_SHARE = 30.0, 0.02  # "auto" checkpoints come this often, unless that takes more than this share
STATISTICS_STEPS = 2000  # between the rows of statistics.csv
POLICIES = ("greedy", "stochastic")
SYNC_STEPS = 16  # ranks exchange their episodes, signals and clocks every so many steps of their environments


class _Abandoned(Exception):
    """An evaluation that a signal cut short. It is made again on resuming."""


@dataclasses.dataclass
class Loop(Stateful):
    """Only rank 0 evaluates, logs and runs episode and evaluation hooks. `t` counts this run's steps on all ranks."""

    agent: Any
    envs: Envs
    eval_envs: Callable[[], tuple[Any, Envs]]  # opens them when first needed, and gives the agent fitted to them
    settings: RunSettings
    seed: int
    group: Group
    hooks: dict[str, list[Callable[..., Any]]]
    outdir: Path | None
    signals: Signals
    shares_envs: bool  # whether evaluation plays in the training environments
    users_env: Any = None  # for PFRL's step hooks, where the environment was given live
    stateful_hooks: dict[str, Any] = dataclasses.field(default_factory=dict)
    extensions: dict[int, int] = dataclasses.field(default_factory=dict)  # the schedules' new length, by step

    state_fields = ("t", "episodes", "recent", "evaluated_at", "latest", "best", "stopped_short_of", "log_positions")

    def __post_init__(self) -> None:
        self.t = self.episodes = self.evaluated_at = 0
        self.recent: deque[float] = deque(maxlen=20)
        self.latest: list[dict[str, Any]] = []  # the last greedy and stochastic evaluations
        self.best = -math.inf
        self.stopped_short_of = 0  # the run's length, if a hook ended it early
        self.log_positions = [0, 0, 0]
        self.logs: Logs | None = None
        self.bar = ProgressBar(enabled=False)
        self.checkpoints: Checkpoints | None = None
        if self.outdir is not None and not isinstance(self.agent, ForeignAgent):
            self.checkpoints = Checkpoints(self.outdir / "checkpoint", self.group)
        is_kept = self.checkpoints is not None or self.shares_envs
        self.history = EnvHistory(self.envs, derive_seed(self.seed, "training", self.group.rank), is_kept)
        self._eval_states: list[dict[str, Any]] = []  # of evaluation's own environments, after the last evaluation
        self._has_evaluated = self._has_said_disturbed = False  # in this process
        self._began = time.monotonic()
        self._checkpointed_at, self._checkpoint_time = 0, time.monotonic() + AUTO_SECONDS
        self._unreported: list[Episode] = []
        self._stop_asked = False
        self._note = ""  # beside the bar

    @property
    def user_agent(self) -> Any:
        return self.agent.agent if isinstance(self.agent, ForeignAgent) else self.agent

    @property
    def _env_for_step_hooks(self) -> Any:
        return self.envs if self.users_env is None else self.users_env

    @property
    def results(self) -> list[Evaluation]:
        return [Evaluation(**fields) for fields in self.latest]

    @property
    def has_ended(self) -> bool:
        """Whether there are no more steps to take."""
        target = self.settings.target_score
        reached = target is not None and self.evaluated_at == self.t > 0 and self.results[0].mean >= target
        return reached or self.t >= self.settings.steps or self.stopped_short_of >= self.settings.steps

    @property
    def evaluation_is_due(self) -> bool:
        interval = self.settings.eval_interval
        if interval is None or self.evaluated_at == self.t:
            return False
        return self.t // interval > self.evaluated_at // interval or self.has_ended

    def restore(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state["run"])
        self.agent.load_state_dict(state["agent"])
        self._eval_states = in_memory(state.get("eval_envs", []))
        for name, hook in self.stateful_hooks.items():
            if saved := state.get("hooks", {}).get(name):
                hook.load_state_dict(in_memory(saved))
        self._began, self._checkpointed_at = time.monotonic() - state["elapsed"], self.t

    def start(self) -> None:
        self.history.normalisers.adopt(self.agent.env_statistics)
        self._start_episodes()
        if self.checkpoints is not None:
            self.history.require_savable()

    def go_on_from(self, state: dict[str, Any], progress: bool) -> None:
        """Bring the environments back to the `state` that was restored. Says why, if the run will not be exact."""
        history, envs = self.history, state["envs"]
        arrived, fault = history.restore(envs, progress)
        is_in_doubt = not arrived or history.undeclared_state(envs) or are_remote(self.envs)
        if is_in_doubt and self._set_up_by_hooks(state):
            second_try = history.restore(envs, progress, retrace=not arrived)
            arrived, fault = (arrived, fault) if arrived else second_try
        fault = fault or history.undeclared_state(envs)
        restore_torch_streams(state, device_of(self.agent))
        if not arrived:
            self._start_episodes()
        faults = [] if fault is None else [fault if arrived else f"{fault} The run goes on with fresh episodes."]
        for name, saved in state.get("hooks", {}).items():
            if saved and name not in self.stateful_hooks:
                faults.append(f"The run had a hook {name.partition('/')[0]} with state, which is not given now.")
        for name, now in self._arithmetic().items():
            if (was := state.get("arithmetic", {}).get(name, now)) != now:
                faults.append(f"The run had {name} {was}, and now has {now}.")
        if faults:
            warnings.warn(f"This run may differ from one that was never stopped. {' '.join(faults)}", stacklevel=2)

    def _set_up_by_hooks(self, state: dict[str, Any]) -> bool:
        """Repeat the last call of the step hooks that have state, if any do. The history may lack what they set."""
        owners = [hook for name, hook in self.stateful_hooks.items() if state.get("hooks", {}).get(name)]
        calls = [
            (hook, env)
            for event, env in (("on_step", self.envs), ("step_hooks", self._env_for_step_hooks))
            for hook in self.hooks[event]
            if any(getattr(hook, "__self__", hook) is owner for owner in owners)
        ]
        if not calls:
            return False
        run_length = self.agent.run_length
        for hook, env in calls:
            with contextlib.suppress(StopTraining):
                hook(env, self.user_agent, self.t)
        self.restore(state)  # only the environments keep what the calls did
        self.agent.loop.clock.run_length = run_length
        return True

    def _arithmetic(self) -> dict[str, Any]:
        """What may change on resuming, though it decides the last digits of an update."""
        return {
            "device": self.agent.device.type,
            "precision": self.agent.settings.precision,
            "threads": torch.get_num_threads(),
            "CPU instructions": torch.backends.cpu.get_cpu_capability(),
            "backtrail": backtrail.__version__,
            **{name: importlib.metadata.version(name) for name in ("torch", "numpy")},
        }

    def _start_episodes(self) -> None:
        self.agent.end_episodes()
        self.history.start()

    def run(self) -> None:
        while True:
            evaluating = self.evaluation_is_due
            by_steps = self._checkpoint_is_due_by_steps()
            if self.group.size == 1 or evaluating or by_steps or self.has_ended or self.history.taken % SYNC_STEPS == 0:
                received, by_clock = self._sync_ranks()
                if not received and self.evaluation_is_due:
                    if self.has_ended:
                        self._secure()
                    self._evaluate()
                    received, by_clock = self._sync_ranks()
                if self.has_ended and not self.evaluation_is_due:
                    self._snapshot()
                    return self._checkpoint()
                if received or by_steps or by_clock:
                    self._checkpoint()
                if received:
                    raise Interrupted(self._how_to_resume(), received)
            if self.t in self.extensions:
                self.agent.run_length = self.extensions[self.t]
            before, due = self.t, (self.t // STATISTICS_STEPS + 1) * STATISTICS_STEPS
            self.t, episodes = self.history.step(self.agent, self.t, self.group.size)
            if self.logs is not None and self.t >= min(due, self.settings.steps):
                self.logs.statistics(self.t, time.monotonic() - self._began, dict(self.agent.get_statistics()))
            if self.t >= due or not before:  # for a hook that saves the agent
                self.share_statistics()
            self._unreported += episodes
            if self.group.size == 1:
                self._report(self._unreported)
            if self.hooks["on_step"] or self.hooks["step_hooks"]:
                self._call_step_hooks(before)
            if (every := self.settings.snapshot_interval) and self.t // every > before // every and not self.has_ended:
                self._snapshot()
            if episodes:
                self._note = f"score {significant(sum(self.recent) / len(self.recent), 1)}" if self.recent else ""
            self.bar.show(self.t, self._note)

    def share_statistics(self) -> None:
        """Give the agent those of the normalising wrappers. Call it before saving the agent."""
        self.agent.env_statistics = self.history.normalisers.pooled() if self.history.normalisers else {}

    def on_update(self, agent: Any, result: UpdateResult) -> None:
        self._call("on_update", agent, result)

    def _call_step_hooks(self, before: int) -> None:
        with self.history.noting_edits():
            self._call("on_step", self.envs, self.user_agent, self.t)
            for t in range(before + 1, self.t + 1):
                self._call("step_hooks", self._env_for_step_hooks, self.user_agent, t)

    def _sync_ranks(self) -> tuple[int, bool]:
        """Agree with the other ranks on a signal to stop for, and on whether the clock calls for a checkpoint."""
        by_clock = self.settings.checkpoint_interval == "auto" and time.monotonic() >= self._checkpoint_time
        episodes, signals, clocks, stops = zip(
            *self.group.gather((self._unreported, self.signals.received, by_clock, self._stop_asked))
        )
        if self.group.size > 1:
            self._report(sorted((episode for some in episodes for episode in some), key=lambda episode: episode.t))
        if any(stops):
            self.stopped_short_of = self.settings.steps
        return max(signals), clocks[0]

    def _report(self, episodes: list[Episode]) -> None:
        self._unreported = []
        self.episodes += len(episodes)
        self.recent.extend(episode.score for episode in episodes)
        if episodes and self.logs is not None:
            self.logs.episodes(episodes)
        if episodes and self.hooks["on_episode"] and self.group.rank == 0:
            with self.history.noting_edits():
                for episode in episodes:
                    self._call("on_episode", self.user_agent, episode)

    def _call(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks[event]:
            try:
                hook(*arguments)
            except StopTraining:
                self._stop_asked = True
            except KeyboardInterrupt as error:  # between steps, where the run can still be saved
                if isinstance(error, Interrupted):
                    raise
                self.signals.received = signal.SIGINT

    def _evaluate(self) -> None:
        results = None
        if self.group.rank == 0:
            with contextlib.suppress(_Abandoned):
                results = [dataclasses.asdict(result) for result in self._play_both()]
        results = self.group.gather(results)[0]
        if results is None:
            return
        self.latest, self.evaluated_at = results, self.t
        greedy, stochastic = self.results
        is_best, self.best = greedy.mean >= self.best, max(greedy.mean, self.best)
        if self.group.rank:
            return
        if self.logs is not None and self.outdir is not None:
            progress = self.t, self.episodes, time.monotonic() - self._began
            self.logs.evaluation(progress, greedy, stochastic, dict(self.agent.get_statistics()))
            if is_best:
                save_agent(self.agent, self.outdir / "best")
        if not self.has_ended:
            self.bar.say(
                f"step {self.t:,}: greedy {significant(greedy.mean)}, stochastic {significant(stochastic.mean)}"
            )
        with self.history.noting_edits():
            self._call("on_evaluation", self.user_agent, self.t, greedy, stochastic)

    def _play_both(self) -> list[Evaluation]:
        def check() -> None:
            if self.signals.received:
                raise _Abandoned

        self.bar.set_postfix_str("evaluating")
        self.share_statistics()
        settings = EvalSettings(
            episodes=self.settings.eval_episodes,
            seed=derive_seed(self.seed, "evaluation", self.t),
            max_episode_steps=self.settings.max_episode_steps,
        )
        borrowed = self.history.state_dict() if self.shares_envs else None
        try:
            with self.history.streams.set_aside(settings.seed):
                agent, envs = self.eval_envs()
                with self._going_on_in(envs), normalised_for(agent, envs):
                    results = [play(agent, envs, settings.updated({"policy": p}), check=check) for p in POLICIES]
        except _Abandoned:
            self._take_back(borrowed)
            raise
        except Exception:
            if self.group.size == 1:  # the other ranks would not know to join in
                self._secure(borrowed)
            raise
        self._take_back(borrowed)
        self.bar.show(self.t, self._note)
        return results

    @contextlib.contextmanager
    def _going_on_in(self, envs: Envs) -> Iterator[None]:
        """Evaluation's own environments carry their state from one evaluation to the next, across a resume too."""
        states = [] if self.shares_envs or self.checkpoints is None else env_states(envs)
        for state, saved in zip(states, () if self._has_evaluated else self._eval_states):
            state.load_state_dict(saved)
        self._has_evaluated = True
        yield
        self._eval_states = [plain_state(state.state_dict(), "the evaluation's environment") for state in states]

    def _take_back(self, history: dict[str, Any] | None) -> None:
        """After an evaluation on the training environments. They can be retraced only if they can be seeded singly."""
        if history is None:
            return
        arrived, fault = self.history.restore(history, retrace=self.envs.reseed_after is not None)
        if arrived:
            fault = fault or self.history.undeclared_state(history)
        else:
            self._start_episodes()
        if (fault or not arrived) and not (self.has_ended or self._has_said_disturbed):
            self._has_said_disturbed = True
            advice = "Evaluation plays in the training environments, and disturbs them. Give an eval_env."
            if fault is None:
                self.bar.say(f"{advice} Until then, each evaluation ends the episodes under way.")
            else:
                warnings.warn(f"{advice} {fault}", stacklevel=2)

    def _secure(self, history: dict[str, Any] | None = None) -> None:
        """Keep what has been learned, whatever an evaluation does."""
        if self.checkpoints is None and self.outdir is not None:
            save_agent(self.agent, self.outdir / "final")
        elif self._checkpointed_at != self.t:
            self._checkpoint(history)

    def _snapshot(self) -> None:
        if self.settings.snapshot_interval and self.outdir is not None and self.group.rank == 0:
            self.share_statistics()
            save_snapshot(self.agent, self.outdir, self.t)

    def _checkpoint_is_due_by_steps(self) -> bool:
        interval = self.settings.checkpoint_interval
        return isinstance(interval, int) and self.t // interval > self._checkpointed_at // interval

    def _checkpoint(self, history: dict[str, Any] | None = None) -> None:
        """`history` is the environments' state, if they have since been lent to an evaluation."""
        began, self._checkpointed_at = time.monotonic(), self.t
        if history is None:
            self.share_statistics()
        if self.checkpoints is not None and self.outdir is not None:
            if self.logs is not None:
                self.log_positions = self.logs.sync()
            state = {
                "run": self.state_dict(),
                "agent": self.agent.state_dict(),
                "envs": plain_state(history or self.history.state_dict(), "the environment"),
                "eval_envs": self._eval_states,
                "hooks": {name: plain_state(hook.state_dict(), name) for name, hook in self.stateful_hooks.items()},
                **torch_streams(device_of(self.agent)),
                "elapsed": began - self._began,
                "steps": self.settings.steps,
                "arithmetic": self._arithmetic(),
            }
            self.checkpoints.save(state)
            if self.group.rank == 0:
                mark_checkpointed(self.outdir)
        self._checkpoint_time = time.monotonic() + max(AUTO_SECONDS, (time.monotonic() - began) / AUTO_SHARE)

    def _how_to_resume(self) -> str:
        if self.checkpoints is None:
            return f"Stopped at step {self.t:,}."
        return (
            f"Stopped at step {self.t:,} and saved in {self.outdir}. "
            "To resume, run the same command with --resume (resume=True in Python)."
        )
