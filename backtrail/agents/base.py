"""What every agent is from outside: PFRL's protocol, the checks on what comes through it, and saving."""

import contextlib
import copy
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from backtrail.agents import saving, transfer
from backtrail.agents.arguments import as_explorer, is_worth_a_gpu, require_choice, task_of, with_parts_read
from backtrail.agents.building import Blueprint
from backtrail.agents.description import description_of
from backtrail.agents.history import History
from backtrail.agents.migrations import upgraded_state
from backtrail.base import spaces
from backtrail.base.actions import flat_flags, rows_of_masks
from backtrail.base.errors import NonFiniteError, ProtocolError, UsageError
from backtrail.base.group import Group
from backtrail.base.masks import masks_in
from backtrail.base.seeding import stream
from backtrail.base.text import MissingPart, missing_parts_error
from backtrail.compat.minigrid import with_codes
from backtrail.explorers.base import Decision, Explorer
from backtrail.learners.results import UpdateResult
from backtrail.loops.actor import Actor
from backtrail.loops.autoreset import Autoreset
from backtrail.loops.base import Loop
from backtrail.nn.device import choose_device, set_up
from backtrail.replay.replay import Outcome, Seen
from backtrail.schedules import Clock
from backtrail.settings.common import PRESETS, AgentSettings
from backtrail.settings.fields import leaves, merged
from backtrail.settings.resolution import CHOICES, Resolved, Table, Task
from backtrail.settings.run import RunSettings, run_preset

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class _Evaluation(NamedTuple):
    rng: np.random.Generator
    explorer: Explorer | None
    policy: str


class Agent:
    """What all agents share. Settings can be read as attributes: `agent.gamma` is `agent.settings.gamma`."""

    # A kind of agent is its `defaults` and two plain functions: `resolve` gives its settings, and `build` its loop.
    name: ClassVar[str]
    defaults: ClassVar[dict[str, Any]] = {}
    presets: ClassVar[tuple[str, ...]] = PRESETS
    settings_type: ClassVar[type[AgentSettings]]
    resolve: Callable[[Table, str, Task, Mapping[str, Any]], Resolved]
    build: Callable[[Blueprint], Loop]
    loop: Loop
    settings: AgentSettings

    def __init__(self, observation_space: Any, action_space: Any, preset: str, arguments: dict[str, Any]) -> None:
        require_choice("preset", preset, self.presets)
        both = self.readable_spaces(type(self).__name__, observation_space, action_space)
        (self.observation_space, self.action_space), self.preset, self.training = both, preset, True
        self._offered_space = self.observation_space  # a game's may leave colour to the agent
        # None is a value for a setting, and leaves a part to the preset.
        self.arguments = {name: x for name, x in arguments.items() if x is not None or name not in CHOICES}
        self.update_hooks: list[Callable[[Agent, UpdateResult], object]] = []
        self.env_statistics: dict[str, dict[str, Any]] = {}  # of the normalising wrappers that it trained behind
        self.history = History()
        self.last_scores: dict[str, float] = {}  # of its last greedy evaluation, with planning and without
        self.began_from: dict[str, Any] | None = None  # the arguments of `init_from`
        self._eval_actor: Actor | None = None
        self._evaluation: _Evaluation | None = None
        self._evaluations = 0
        self._decider: Actor | None = None  # who made the last decision
        self.rebuild({})

    def __getattr__(self, name: str) -> Any:
        if name in getattr(vars(self).get("settings"), "__dataclass_fields__", ()):
            return getattr(self.settings, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "device" and name in getattr(vars(self).get("settings"), "__dataclass_fields__", ()):
            raise UsageError(f"{name} is fixed once an agent is made. Pass {name}= to the agent or to bt.load.")
        object.__setattr__(self, name, value)

    def rebuild(self, changes: Mapping[str, Any]) -> None:
        """Start afresh, with these arguments laid over those that it was given."""
        arguments = merged(merged({}, self.arguments), changes)
        self.missing = {name: x for name, x in leaves(arguments) if isinstance(x, MissingPart)}
        for name in self.missing.keys() & {"optimizer", "lr_scheduler", "explorer"}:  # acting can do without these
            del arguments[name]
        arguments = with_parts_read(arguments, self.settings_type.part_kinds, type(self).__name__)
        core = {} if isinstance(arguments.get("core", ""), str) else {"core": arguments["core"]}
        arguments |= dict.fromkeys(core, "own")
        task = task_of(self.observation_space, self.action_space, arguments)
        self.resolved = self.resolve(Table(self.name, self.defaults), self.preset, task, arguments)
        self.settings, self.family = self.resolved.settings, task.family
        choices = {**self.resolved.choices, **core}
        self.observation_space = spaces.for_model(self._offered_space, choices.get("model"))
        self.device = choose_device(self.settings.device, is_worth_a_gpu(task, self.settings, choices.get("model")))
        set_up(self.device, self.settings.precision)
        clock = Clock(RunSettings(**run_preset(self.preset, task.family, self.name)).steps)
        self.loop = self.build(
            Blueprint(self.settings, choices, self.observation_space, self.action_space, self.device, clock)
        )
        self.loop.on_update.append(self._call_hooks)
        self.network, self.learner, self.model_given = self.loop.network, self.loop.learner, choices["model"]
        self.history.begin(self.model)
        is_team = task.family == "team"
        self.layout: Any = None if is_team else self.loop.codec.layout
        self.actions: Any = None if is_team else self.loop.codec.actions
        self.missing = {name: x for name, x in self.missing.items() if name not in self.settings_type.part_kinds}
        self.missing |= {part.description: part for part in self.loop.parts.missing()}

    @property
    def chose_colour(self) -> bool:
        """Whether it is in colour by its own choice, and has yet to take a step or any weights."""
        chose = self.observation_space is not self._offered_space
        return chose and not (self.t or self.history.entries or self.loop.actor)

    def settle_for_grey(self, shape: Sequence[int] | None = None, warn: bool = True) -> None:
        """A new agent that chose colour starts afresh in grey, if that is the `shape` of what it is given."""
        if not self.chose_colour or (shape is not None and tuple(shape) != self._offered_space.shape):
            return
        self.history.add_edits(self.model)
        if self.history.entries:  # weights that the user has set are never thrown away
            return
        if warn:
            warnings.warn(
                "The agent was made for colour but is given grey, so it is made again for grey. For the default agent, "
                "make the game with bt.make_env(game, colour=True). For grey, use bt.spaces_of(game, colour=False).",
                stacklevel=3,
            )
        self._offered_space = spaces.from_json(spaces.to_json(self._offered_space))  # without the offer
        self.rebuild({})

    # The protocol.

    def act(self, obs: object, action_mask: ArrayLike | None = None) -> Any:
        """`batch_act` for one environment: an action for its `obs`, among those that `action_mask` allows."""
        actions = self.batch_act([obs], None if action_mask is None else [action_mask])
        if not isinstance(actions, np.ndarray):
            return spaces.rows_of(actions, 1)[0]
        action = actions[0]
        return int(action) if action.ndim == 0 and action.dtype.kind == "i" else action

    def observe(
        self,
        obs: object,
        reward: float,
        done: bool,
        reset: bool,
        action_mask: ArrayLike | None = None,
        life_lost: bool = False,
    ) -> None:
        """`batch_observe` for one environment: its `obs`, `reward`, `done`, `reset`, `action_mask` and `life_lost`."""
        self.batch_observe(
            [obs], [reward], (done,), [reset], None if action_mask is None else [action_mask], [life_lost]
        )

    def batch_act(self, batch_obs: object, action_mask: Sequence[ArrayLike] | np.ndarray | None = None) -> Any:
        """An action for each observation in `batch_obs`. `action_mask` [B, A] is true for the legal ones.

        The actions of a Dict or Tuple come as a dict or tuple of batches, as Gymnasium's vector environments take them.
        """
        if self.chose_colour:
            self.settle_for_grey(np.asarray(batch_obs).shape[1:])
        seen = self.loop.codec.seen(batch_obs, action_mask, self.t)
        actor = self._ready_actor(len(seen.obs[0]))
        if actor.autoreset is None:
            actor.autoreset = Autoreset(getattr(self.observation_space, "autoreset_mode", None))
        actor.autoreset.before_step(batch_obs, seen.obs, was_away=self.training and self.loop.may_have_been_reset)
        if actor.autoreset.unreset is not None and seen.mask is not None:  # an ignored action must be legal too
            is_open = seen.mask[:, self.actions.places].any(-1).all(-1) if self.actions else seen.mask.any(1)
            seen.mask[actor.autoreset.unreset & ~is_open] = True
        return self._act(actor, seen)

    def batch_observe(
        self,
        batch_obs: object,
        batch_reward: ArrayLike,
        batch_done: ArrayLike,
        batch_reset: ArrayLike,
        action_mask: Sequence[ArrayLike] | np.ndarray | None = None,
        life_lost: ArrayLike | None = None,
        *,
        idle: ArrayLike | None = None,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """What the last actions led to. Where an episode ended, `batch_obs` is its true last observation.

        `batch_reward` is what they paid, `batch_done` termination and `batch_reset` truncation. `action_mask` belongs
        to `batch_obs`. `life_lost` counts with `life_loss_terminal`. `info` is the step's: under same-step autoreset
        its "final_obs" has the true last observations, and your `reward` and `columns` parts get it. `idle` says
        which environments spent this step on resetting, or is False for none. Nothing is learned from those. Without
        it, the agent recognises the steps that Gymnasium's next-step autoreset spends so.
        """
        actor = self._waiting_actor()
        raw_reward = _flat("batch_reward", batch_reward, np.float64, actor.lanes)
        reward = self._checked_reward(raw_reward)
        terminal = terminated = _flat("batch_done", batch_done, bool, actor.lanes)
        ended = terminated | _flat("batch_reset", batch_reset, bool, actor.lanes)
        # Gymnasium's vector environments give arrays. PFRL's give tuples, and never reset by themselves.
        is_told = idle is not None or (info is None and isinstance(batch_done, tuple))
        if idle is None:
            idle = actor.autoreset.idle(raw_reward, ended)
        else:
            idle = None if idle is False else _flat("idle", idle, bool, actor.lanes)
            actor.autoreset.forget()
        is_watched = not is_told and ended.any() and (self.training or self.network.state_size)
        if self.training or is_watched:
            has_final_obs = is_watched and info is not None and "final_obs" in info
            seen = self._seen_after(batch_obs, action_mask, info if has_final_obs else None, ended)
            if is_watched and not has_final_obs:
                batch = None if isinstance(batch_done, list) else batch_obs
                actor.autoreset.after_step(batch, seen.obs, ended, has_info=info is not None)
        if self.training:
            if life_lost is not None and self.settings.life_loss_terminal:
                terminal = terminated | _flat("life_lost", life_lost, bool, actor.lanes)
            self.loop.observe(actor, Outcome(seen, raw_reward, reward, terminated, ended, terminal, idle, info))
        else:
            actor.advance(reward)
        actor.reset(ended if idle is None else ended | idle)

    @contextlib.contextmanager
    def eval_mode(self, policy: str = "greedy", explorer: object = None, seed: int | None = None) -> Iterator[None]:
        """Act without learning, through a fresh actor, by the "greedy" or the "stochastic" `policy`.

        A recurrent agent must still observe each step. Giving an `explorer` makes the policy stochastic. `seed` is that
        of its draws.
        """
        require_choice("policy", policy, ("greedy", "stochastic"))
        if explorer is not None:
            explorer, policy = copy.deepcopy(as_explorer(explorer, self.loop.codec.continuous)), "stochastic"
        self._evaluations += 1
        rng = stream(self.settings.seed, "evaluation", self._evaluations) if seed is None else stream(seed, "policy")
        before = self.training, self._eval_actor, self._evaluation
        self.training, self._eval_actor, self._evaluation = False, None, _Evaluation(rng, explorer, policy)
        try:
            yield
        finally:
            self.training, self._eval_actor, self._evaluation = before
            self.loop.may_have_been_reset = True  # PFRL's drivers evaluate on the training environments

    def get_statistics(self) -> list[tuple[str, float]]:
        """Names and values, as they are logged."""
        return self.loop.logged()

    def learn_ahead(self) -> None:
        """Optional, between `batch_act` and `batch_observe`: do now the learning that `batch_observe` would do.

        The result is the same. It lets learning overlap with an environment that steps in the background.
        """
        autoreset = self.loop.actor and self.loop.actor.autoreset
        if self.training and not (autoreset and autoreset.unreset is not None):  # an idle step brings no update nearer
            self.loop.learn_ahead()

    def end_episodes(self) -> None:
        """Call this when you reset the training environments in mid-episode. Those episodes count as truncated."""
        self.loop.end_episodes()
        if self.loop.actor is not None:
            self.loop.actor.autoreset = None

    # What it holds.

    @property
    def t(self) -> int:
        """The environment steps that it has trained on."""
        return self.loop.clock.steps

    @t.setter
    def t(self, steps: int) -> None:
        self.loop.clock.steps = steps

    @property
    def run_length(self) -> int | None:
        """The steps that schedules spread over. Its first run sets it; in a loop of your own, you may."""
        return self.loop.clock.run_length

    @run_length.setter
    def run_length(self, steps: int) -> None:
        self.loop.clock.run_length = RunSettings(steps=steps).steps

    @property
    def n_envs(self) -> int | None:
        """The number of environments that it trains in, once it has begun to."""
        return self.loop.actor.lanes if self.loop.actor else None

    @property
    def model(self) -> torch.nn.Module:
        """The module whose weights are saved as model.pt."""
        return self.network.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.learner.optimizer

    @property
    def last_decision(self) -> Decision | None:
        """How the last `batch_act` chose, in training or in evaluation. None before the first."""
        return self.loop.codec.shown(self._decider.decision) if self._decider else None

    # Saving it.

    def save(self, dirname: str | os.PathLike) -> None:
        """Write the weights, the optimiser and the settings into `dirname`. Replay is left to a run's checkpoints."""
        measured = {"env_statistics": self.env_statistics, "last_scores": self.last_scores}
        saving.save(self.loop, dirname, self.description() | {name: x for name, x in measured.items() if x})

    def load(self, dirname: str | os.PathLike) -> None:
        """Go on from the `dirname` that `save`, or a PFRL agent's, wrote. The settings stay this agent's."""
        if self.chose_colour:
            self.settle_for_grey(saving.observation_shape(saving.read(dirname, []).description))
        described = saving.load(self.loop, dirname, self.description(), self._lacks_optimizer())
        self.env_statistics = described.get("env_statistics", {})
        self.last_scores = described.get("last_scores", {})
        self.history.entries = described.get("history", {})
        if not described:
            self.history.add_source(self.model.state_dict(), described)

    def init_from(self, run: Any, only: str | None = None, freeze: bool = False) -> None:
        """Start from the weights of a `run` folder, a saved agent or an agent, and the statistics of their inputs.

        The agent then plays as that one does. Its replay, its optimiser and its schedules start afresh. With
        `only="torso"`, or with other actions than that agent had, the head stays new. `freeze` keeps what was taken
        from being trained.
        """
        if only is not None:
            require_choice("only", only, ("torso",), " or None")
        if isinstance(run, Agent):
            described = run.description() | {"t": run.t, "env_statistics": run.env_statistics}
            source = transfer.Source(described, saving.files_of(run.loop))
        else:
            source = transfer.read(run)
        self.settle_for_grey(saving.observation_shape(source.description))
        transfer.take_weights(self.loop, self.description(), source, only, freeze)
        self.env_statistics = copy.deepcopy(source.description.get("env_statistics", {}))
        self.history.add_source(source.files["model"], source.description)
        self.began_from = dict(run=None if isinstance(run, Agent) else os.fspath(run), only=only, freeze=freeze)

    def state_dict(self) -> dict[str, Any]:
        """Everything that training needs to go on as if it had never stopped. It shares the agent's memory."""
        own = {"env_statistics": self.env_statistics, "history": self.history.entries}
        return {**own, "frozen": saving.frozen(self.model), **self.loop.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state` that `state_dict` gave, in this release or an earlier one."""
        state = upgraded_state(state, self.settings.clip_rewards, self.loop)
        if self._lacks_optimizer():
            state = {**state, "gradient_step": {**state["gradient_step"], "optimizer": None}}
        if not self.loop.clock.t:  # one that has trained, or was loaded, has what its user has frozen or thawed since
            saving.freeze(self.model, state["frozen"])
        self.env_statistics = state["env_statistics"]
        self.history.entries = state.get("history", self.history.entries)
        self.loop.load_state_dict(state)

    # For Backtrail's own runs.

    def description(self) -> dict[str, Any]:
        """All that is needed to make this agent again, apart from its weights and the user's own parts."""
        both = {name: spaces.to_json(getattr(self, name)) for name in ("observation_space", "action_space")}
        made = description_of(self.loop, self.resolved.choices, self.missing)
        began = {"init_from": self.began_from} if self.began_from else {}
        began |= {"history": self.history.entries} if self.history.entries else {}
        return {"agent": self.name, "preset": self.preset, "given": sorted(self.arguments), **made, **both, **began}

    def require_parts(self) -> None:
        """Training cannot go on without a part of the user's own that it had."""
        if self.missing:
            raise missing_parts_error(list(self.missing.values()))

    def prepare(self, n_envs: int, group: Group | None = None) -> None:
        """Make room to train in so many environments, together with the other ranks of `group`."""
        if group is not None and group is not self.loop.group:
            self.loop.join(group)
        self.loop.training_actor(n_envs)

    @staticmethod
    def readable_spaces(agent: str, observations: Any, actions: Any) -> tuple[Any, Any]:
        if isinstance(observations, dict):
            raise UsageError(
                f"{agent} is a single agent, but these are the spaces of a team of {len(observations)}. "
                "Use QMIX or MADDPG."
            )
        return spaces.readable(with_codes(spaces.modernise(observations))), spaces.modernise(actions)

    @property
    def actor_in_use(self) -> Any:
        return self.loop.actor if self.training else self._eval_actor

    def _ready_actor(self, lanes: int) -> Any:
        actor = self.loop.training_actor(lanes) if self.training else self._evaluating_actor(lanes)
        if actor.action is not None and self.training:
            raise ProtocolError(
                "The agent was asked to act twice with no batch_observe or observe between. Call them in turn. To act "
                "without learning, use `with agent.eval_mode():`; to drop the last actions, agent.end_episodes()."
            )
        if actor.action is not None and self.network.state_size:
            raise ProtocolError(
                "A recurrent agent reads each reward, and clears its memory when an episode ends, so it must be told "
                "of both. Call observe or batch_observe after each step, in eval_mode too."
            )
        return actor

    def _act(self, actor: Actor, seen: Seen) -> Any:
        if self.training:
            self.require_parts()
            if self.loop.may_have_been_reset:
                self.loop.may_have_been_reset = False
                self.loop.end_changed_episodes(actor, seen)
            decision = self.loop.act(actor, seen)
        else:
            decision = actor.act(seen.obs, seen.mask, self.t)
        self._decider = actor
        return self.loop.codec.to_env(decision.action)

    def _seen_after(self, batch_obs: Any, masks: Any, same_step: Mapping[str, Any] | None, ended: np.ndarray) -> Seen:
        """What a step led to. `same_step` is its info, if the `ended` environments already show their next episodes."""
        codec, lanes = self.loop.codec, len(ended)
        if same_step is not None:
            batch_obs = spaces.with_rows(batch_obs, ended, same_step["final_obs"])
        if same_step is not None and masks is not None:
            final = masks_in(same_step.get("final_info", {}), self.action_space)
            rows = [flat_flags(row, self.action_space) for row in rows_of_masks(masks)]
            masks = np.where(ended[:, None], True if final is None else final.reshape(lanes, -1), rows)
        seen = codec.seen(batch_obs, masks, self.t + lanes)
        if len(seen.obs[0]) != lanes:
            raise _wrong_count("batch_obs", len(seen.obs[0]), lanes)
        return seen

    def _waiting_actor(self) -> Any:
        actor = self.actor_in_use
        if actor is None or actor.action is None:
            raise ProtocolError(
                "batch_observe was called without a batch_act before it. Call them, or act and observe, in turn."
            )
        return actor

    def _evaluating_actor(self, lanes: int) -> Any:
        actor = self._eval_actor
        if actor is not None and actor.lanes != lanes and self.network.state_size and actor.state.any():
            raise ProtocolError(
                f"The batch size changed from {actor.lanes} to {lanes} in the middle of recurrent episodes. "
                "Enter eval_mode() again for a new batch size."
            )
        if actor is None or actor.lanes != lanes or actor.network is not self.network:
            evaluation = self._evaluation or _Evaluation(stream(self.settings.seed, "evaluation"), None, "greedy")
            actor = self._eval_actor = self.loop.new_actor(lanes, *evaluation)
        return actor

    def _checked_reward(self, reward: np.ndarray) -> np.ndarray:
        if not np.abs(reward).max() <= _FLOAT32_MAX:
            env = int(np.argwhere(~(np.abs(reward) <= _FLOAT32_MAX))[0, 0])
            raise NonFiniteError(
                f"Environment {env} gave a non-finite reward ({reward[env]}) at step {self.t + len(reward)}. "
                "Fix the environment's reward."
            )
        return np.sign(reward) if self.settings.clip_rewards else reward

    def _call_hooks(self, result: UpdateResult) -> None:
        for hook in self.update_hooks:
            hook(self, result)

    def _lacks_optimizer(self) -> bool:
        return any(part.argument in ("optimizer", "auxiliary") for part in self.missing.values())


def _flat(name: str, values: ArrayLike, dtype: type, lanes: int) -> np.ndarray:
    array: np.ndarray = np.array(values, dtype)
    if array.size != lanes:
        raise _wrong_count(name, array.size, lanes)
    return array.reshape(lanes)


def _wrong_count(name: str, count: int, lanes: int | None) -> ProtocolError:
    return ProtocolError(
        f"{name} has {count} entries, but the batch size of the batch_act before it was {lanes}. "
        "Give one for each environment."
    )
