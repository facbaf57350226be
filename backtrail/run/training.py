"""`train`: checking what was asked for, and setting a run up round its loop."""

import contextlib
import dataclasses
import functools
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from backtrail.agents.base import Agent
from backtrail.agents.off_policy import OffPolicyAgent
from backtrail.base.errors import UsageError, did_you_mean
from backtrail.base.files import FORMAT
from backtrail.base.group import Group
from backtrail.base.machine import usable_cores
from backtrail.base.seeding import derive_seed
from backtrail.compat.pfrl import global_numpy_stream
from backtrail.envs.base import Envs
from backtrail.envs.make import is_instance, size_of
from backtrail.envs.names import is_atari, is_stock, resolve
from backtrail.envs.saved import as_trained, saved_env, saved_options
from backtrail.nn.seeding import device_of, seeded_torch
from backtrail.run.claiming import claim, open_files, run_to_resume
from backtrail.run.cpu import keep_freed_memory, threads_for, torch_threads
from backtrail.run.distributed import current_group
from backtrail.run.env_state import overlap
from backtrail.run.evaluation import Evaluation, evaluation_envs, opened, options_for
from backtrail.run.hooks import by_event, listed, stateful
from backtrail.run.loop import Loop
from backtrail.run.pfrl_agents import fitted_to, is_batched, require_agent
from backtrail.run.progress import ProgressBar
from backtrail.run.signals import Signals
from backtrail.run.streams import SharedStreams
from backtrail.run.stretching import begin_schedules, extend_schedules
from backtrail.settings.env import EnvSettings
from backtrail.settings.resolution import name_of
from backtrail.settings.run import EvalSettings, RunSettings, run_preset
from backtrail.storage import folder, own_code
from backtrail.storage.config import (
    add_to_history,
    config_of,
    keep_saved_presets,
    require_same,
    resumed_config,
    saved_eval_env,
    upgraded,
)
from backtrail.storage.logs import require_tensorboard


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    """How a run ended. `greedy` and `stochastic` are its last evaluation, or None if it made none."""

    steps: int
    episodes: int
    greedy: Evaluation | None = None
    stochastic: Evaluation | None = None


def train(
    agent: Any,
    env: Any,
    steps: int | None = None,
    *,
    n_envs: int | None = None,
    outdir: str | os.PathLike | None = None,
    resume: bool = False,
    allow_code_change: bool = False,
    seed: int | None = None,
    eval_env: Any = None,
    hooks: Any = (),
    step_hooks: Any = (),
    progress: bool = True,
    **settings: Any,
) -> TrainingResult:
    """Train an `agent`, ours or PFRL's, for `steps` environment steps, and end with an evaluation.

    `env` is anything that `make_env` takes, and `n_envs` copies of it are stepped side by side. `eval_env` is another
    to evaluate on. `outdir` gets the run folder, and with `resume` the run in it goes on until it has `steps` in all.
    Resuming is refused if your own environment, model or parts have changed, unless `allow_code_change` is set.
    `seed` is the environments', and is the agent's unless given. `hooks` are `Hook`s, and `step_hooks` are PFRL's,
    called as `(env, agent, t)` for every `t`. `progress` shows a bar. `settings` are the fields of `RunSettings`
    (`eval_interval`, `eval_episodes`, `checkpoint_interval`, ...) and of `EnvSettings` (`env_kwargs`, `wrappers`, ...).
    """
    require_agent(agent)
    hooks, step_hooks = listed(hooks), listed(step_hooks)
    events, group, ours = by_event(hooks, step_hooks), current_group(), isinstance(agent, Agent)
    out = None if outdir is None else Path(outdir).absolute()  # a hook or an environment may change directory
    if not ours and (resume or group.size > 1):
        raise UsageError("Only Backtrail's own agents can be resumed or run under torchrun. Leave that out for PFRL's.")
    if resume and out is None:
        raise UsageError("resume=True needs the outdir of the run to go on with.")
    saved = None if out is None else run_to_resume(group, out, resume)
    if saved is not None:
        saved = upgraded(saved)
        keep_saved_presets(agent, saved)
        eval_env = saved_eval_env(saved) if eval_env is None else eval_env
    given = {
        **settings,
        **{name: value for name, value in dict(steps=steps, n_envs=n_envs).items() if value is not None},
    }
    name, env = env, as_trained(env, saved)
    if saved is not None and isinstance(env, str) and env == saved_env(saved):
        name = saved["env"]  # another name for the same
    run, options = settings_for(agent, env, given, saved)
    if seed is None:
        seed = saved["run"]["seed"] if saved else agent.settings.seed if ours else 0
    seed = EvalSettings(seed=seed).seed
    if ours and not agent.t:
        agent.history.add_edits(agent.model)
    config, all_hooks = {}, [*hooks, *step_hooks]
    if out is not None:
        config = config_of(agent, name, run, options, seed, group.size, eval_env, options.subprocess, all_hooks)
    if saved is not None and out is not None:
        require_same(saved, config, out)
    if run.tensorboard and require_tensorboard() and out is None:
        raise UsageError("tensorboard=True needs an outdir to write to.")
    if run.share_env and eval_env is not None:
        raise UsageError("share_env evaluates on the training environments, and eval_env on others. Leave one out.")
    if run.snapshot_interval and out is None:
        raise UsageError("snapshot_interval needs an outdir to keep the snapshots in.")

    keep_freed_memory()
    threads = threads_for(agent) if isinstance(run.threads, str) else run.threads
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_threads(threads))
        stack.enter_context(seeded_torch(derive_seed(seed, "torch", group.rank), device_of(agent)))
        if not ours:
            stack.enter_context(global_numpy_stream(derive_seed(seed, "pfrl")))
        spare_cores = usable_cores() - threads  # the emulator runs while the learner does
        with own_code.files_read() as files:
            envs = stack.enter_context(opened(env, run.n_envs, seed, options, spare_cores or usable_cores()))
        envs.is_resumed = saved is not None
        if out is not None:
            config["own"] |= {} if options.subprocess else own_code.of_data(files, env, options)
            if saved is not None:
                config = resumed_config(saved, config, own_code.resumed(saved, config, out, allow_code_change))
        if reading := _reading_of(agent):
            config = {**config, "reading": reading}
        fitted = fitted_to(agent, envs)
        if ours:
            _prepare(agent, envs, group)
            stack.callback(setattr, agent.loop, "may_have_been_reset", True)  # a loop of the user's own may follow
        if isinstance(agent, OffPolicyAgent):
            agent.use_goals_of(envs)
            if not is_instance(env):  # it is about to be closed
                stack.callback(agent.use_goals_of, None)

        @functools.cache
        def eval_envs() -> tuple[Any, Envs]:
            with SharedStreams(envs).set_aside():
                own = _open_for_evaluation(stack, agent, env, eval_env, run, options)
            if own is None:
                return fitted, envs
            own.is_resumed = envs.is_resumed
            return fitted_to(agent, own), own

        shares = False
        opens_late = eval_env is None and is_stock(resolve(env)) and not run.share_env  # these have no faults to show
        if run.eval_interval is not None and group.rank == 0 and not opens_late:
            shares = overlap(eval_envs()[1], envs)
        stack.callback(setattr, agent, "training", agent.training)
        agent.training = True
        signals, live = Signals(patient=group.size > 1), env if is_instance(env) else None
        loop = Loop(
            agent=fitted,
            envs=envs,
            eval_envs=eval_envs,
            settings=run,
            seed=seed,
            group=group,
            hooks=events,
            outdir=out,
            signals=signals,
            shares_envs=shares,
            users_env=live,
            stateful_hooks=stateful(hooks, step_hooks),
        )
        if ours and events["on_update"]:
            agent.update_hooks.append(loop.on_update)
            stack.callback(agent.update_hooks.remove, loop.on_update)
        add_to_history(agent, name, options, all_hooks)
        _run(loop, stack, config, saved, progress)
        return TrainingResult(loop.t, loop.episodes, *loop.results)


def _run(loop: Loop, stack: contextlib.ExitStack, config: dict[str, Any], saved: Any, progress: bool) -> None:
    out, agent = loop.outdir, loop.agent
    state = None if out is None else claim(loop, stack, out, is_resumed=saved is not None)
    updates_before = 0 if state is not None else _updates_of(agent)
    if state is not None and loop.checkpoints is not None:
        with loop.checkpoints.restoring(state):
            loop.restore(state)
        if loop.settings.steps > state.get("steps", saved["run"]["steps"]):
            config = extend_schedules(agent, loop.t, loop.settings.steps, config)
    elif isinstance(agent, Agent):
        config = begin_schedules(agent, loop.settings.steps, config)
    loop.extensions = dict(config.get("extensions", ()))
    writes = out if loop.group.rank == 0 else None
    goes_on = state is None or not loop.has_ended or loop.evaluation_is_due
    if goes_on:
        stack.enter_context(loop.signals)
        if out is not None:
            open_files(loop, stack, out, config, is_resumed=saved is not None)
        shown = progress and loop.group.rank == 0
        loop.history.normalisers.warn_of_hidden_statistics()
        if state is None:
            loop.start()
        else:
            loop.go_on_from(state, progress=shown)
        del state
        loop.bar = ProgressBar(shown, initial=loop.t, total=loop.settings.steps)
        with loop.bar:
            if "reading" in config:
                loop.bar.say(config["reading"])
            if saved is not None and saved["format"] < FORMAT:
                loop.bar.say("An earlier release began this run, so it may differ from one that was never stopped.")
            loop.run()
    elif writes is not None:
        if saved["run"].get("label") != loop.settings.label:
            folder.relabel(writes, loop.settings.label)
        elif folder.is_complete(writes, agent.t) and (writes / "curve.png").exists():
            return
    if writes is not None:
        (writes / "curve.png").unlink(missing_ok=True)  # so that a run killed from here on is seen to lack it
        folder.save_agent(agent, writes / "final")
        _draw_curve(writes)
    if goes_on and loop.group.rank == 0 and isinstance(agent, Agent) and _updates_of(agent) == updates_before:
        _warn_of_no_update(agent, loop.t)


def _open_for_evaluation(
    stack: contextlib.ExitStack, agent: Any, env: Any, eval_env: Any, run: RunSettings, options: EnvSettings
) -> Envs | None:
    """Environments of evaluation's own. None if it is to play in the training environments."""
    if run.share_env or (is_instance(env) and (eval_env is None or eval_env is env)):
        return None
    source = env if eval_env is None else eval_env
    one_at_a_time = eval_env is None and run.n_envs == 1 and not is_stock(resolve(env))  # copies may be costly
    shape = EvalSettings(episodes=run.eval_episodes, n_envs=1 if one_at_a_time else None)
    try:
        return stack.enter_context(evaluation_envs(agent, source, shape, _options_of(source, options)))
    except Exception as error:
        if not one_at_a_time:
            raise
        warnings.warn(
            f"A second copy of the environment could not be made ({type(error).__name__}: {error}), so evaluation "
            "plays in the training environment. To ask for that, pass share_env=True (--share-env).",
            stacklevel=2,
        )
        return None


def _updates_of(agent: Any) -> float | None:
    return dict(agent.get_statistics()).get("n_updates")


def _warn_of_no_update(agent: Agent, steps: int) -> None:
    names = ("replay_start_size", "update_interval", "episodes_per_update")
    waits = [f"{name}={value}" for name in names if (value := getattr(agent.settings, name, None))]
    warnings.warn(
        f"The run ended after {steps:,} steps with no update, so the network has learned nothing from it. "
        f"Train for more steps, or lower what an update waits for: {', '.join(waits)}.",
        stacklevel=4,
    )


def _draw_curve(run: Path) -> None:
    from backtrail.report.curves import plot  # matplotlib is slow to import, and a run without a folder needs none

    plot(run, run / "curve.png")


def _reading_of(agent: Any) -> str | None:
    """What the agent has made of the observation space, what it does to the rewards, and if its planner is off."""
    if not isinstance(agent, Agent) or agent.family == "team":
        return None
    rewards = " Rewards are clipped to their sign (clip_rewards)." * agent.settings.clip_rewards
    follows = f" These defaults follow: {'; '.join(some)}." if (some := agent.resolved.consequences()) else ""
    reading = f"The observation is read as {agent.layout} (read_as={agent.settings.read_as}).{rewards}{follows}"
    if name_of(agent.resolved.choices.get("planner")) != "none" and getattr(agent.settings, "memory_weight", 1) == 0:
        reading += " It will not plan, and so is DQN (memory_weight=0). That is the default on Atari."
    return reading


def _options_of(eval_env: Any, options: EnvSettings) -> EnvSettings:
    """A live environment is taken as it is, but for the wrappers, which a vector of them cannot be given."""
    if not is_instance(eval_env):
        return options
    return EnvSettings(wrappers=None if hasattr(eval_env, "num_envs") else options.wrappers)


def settings_for(agent: Any, env: Any, given: dict[str, Any], saved: Any) -> tuple[RunSettings, EnvSettings]:
    """What is not given comes from the run being resumed, or else from the preset."""
    run_names, env_names = ([field.name for field in dataclasses.fields(cls)] for cls in (RunSettings, EnvSettings))
    if unknown := sorted(given.keys() - {*run_names, *env_names}):
        raise UsageError(
            f"train has no setting called {unknown[0]!r}.{did_you_mean(unknown[0], run_names + env_names)}"
        )
    if saved is not None:
        base = {name: saved["run"][name] for name in run_names if name in saved["run"]}
    else:
        ours = isinstance(agent, Agent)
        family: Any = agent.family if ours else "screen" if is_atari(env) else "vector"
        base = run_preset(agent.preset if ours else "quick", family, getattr(agent, "name", ""))
        fixed = size_of(env) or (agent.n_envs if ours else None if is_batched(agent) else 1)
        base |= {"n_envs": fixed} if fixed else {}
    run = RunSettings(**{**base, **{name: given[name] for name in run_names if name in given}})
    resolve(env)  # the user's module may hold the run's wrappers too
    options = EnvSettings(**saved_options(saved, {name: given[name] for name in env_names if name in given}))
    return run, options_for(agent, env, options)


def _prepare(agent: Agent, envs: Envs, group: Group) -> None:
    if group.size > 1:
        if envs.may_idle:
            raise UsageError(
                "This vector environment's reset steps would put the ranks out of step. Give its id instead."
            )
        if agent.device.type == "cuda":
            torch.cuda.set_device(agent.device)
    agent.require_parts()
    agent.prepare(envs.num_envs, group)
