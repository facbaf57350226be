"""Every public name, argument, setting and flag of 0.1.0 (commit 1be0847) is still there. Additions pass.

released_api.json is never regenerated. It is what this file prints when it is run against the released code.
"""

import dataclasses
import functools
import inspect
import json
import typing
from pathlib import Path

import click
import pytest
from gymnasium import spaces

import backtrail as bt
from backtrail.cli import command, main

SNAPSHOT = Path(__file__).with_name("released_api.json")
KIND = inspect.Parameter
SPACES = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)
# Undocumented, and there only for one of our classes to talk to another.
INTERNAL = {"state_fields", "statistic_names", "defaults", "record_spec", "to_record", "from_record", "may_idle"}
INTERNAL |= {"agent_names", "reseed_after", "truncation_is_a_cap"}


@functools.cache
def agent_called(name):
    is_team = name in ("QMIX", "MADDPG")
    return getattr(bt.agents, name)(*(dict.fromkeys("ab", space) if is_team else space for space in SPACES))


def find(path):
    """An agent's members are looked up on an instance, where it does not matter how they are provided."""
    names = path.split(".")
    if names[0] == "agents" and len(names) > 2:
        return functools.reduce(getattr, names[2:], agent_called(names[1]))
    return functools.reduce(getattr, names, bt)


def arguments_of(function):
    """As text: `name`, `name=default`, `*` before those that are keywords only, and `**` if any keyword is taken."""
    arguments = []
    for p in inspect.signature(function).parameters.values():
        if p.kind is KIND.VAR_KEYWORD:
            arguments.append("**")
        elif p.kind is not KIND.VAR_POSITIONAL and p.name != "self":
            star = {KIND.KEYWORD_ONLY: "*", KIND.POSITIONAL_ONLY: "/"}.get(p.kind, "")
            arguments.append(star + p.name + ("" if p.default is p.empty else f"={p.default!r}"))
    return arguments


def breaks(released, now):
    """The ways in which a call that suited the released arguments could fail, or mean something else, now."""
    by_position = [argument for argument in released if argument[0] != "*"]
    keywords = {argument.lstrip("*").partition("=")[0]: argument.lstrip("*") for argument in now if argument != "**"}
    found = ["no longer takes other keywords"] if "**" in released and "**" not in now else []
    positions = [argument.partition("=")[0] for argument in now if argument[0] != "*"]
    if positions[: len(by_position)] != [argument.partition("=")[0] for argument in by_position]:
        found.append(f"no longer begins with {by_position}")
    for argument in (argument.lstrip("*") for argument in released if argument != "**"):
        name = argument.partition("=")[0]
        current = keywords.pop(name, None)
        if current is None or ("=" in argument and current != argument):
            found.append(f"{argument} is now {current}")
    return found + [f"{name} is new and required" for name, argument in keywords.items() if "=" not in argument]


def defaults_of(settings, prefix=""):
    """What a saved file that lacks a setting takes. A preset may change, and these may not."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(field.default):
            yield from defaults_of(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value


def choices_of(settings, prefix=""):
    for name, hint in typing.get_type_hints(type(settings)).items():
        if dataclasses.is_dataclass(hint):
            yield from choices_of(getattr(settings, name), f"{name}.")
        elif typing.get_origin(hint) is typing.Literal:
            yield prefix + name, list(typing.get_args(hint))


def flags_of(subcommand):
    """Each spelling of each flag, and whether a value follows it."""
    options = [p for p in subcommand.params if isinstance(p, click.Option)]
    return {spelling: not p.is_flag for p in options for spelling in (*p.opts, *p.secondary_opts)}


def positionals_of(subcommand):
    return [p.name for p in subcommand.params if isinstance(p, click.Argument)]


def snapshot():
    packages = [name for name in bt.__all__ if inspect.ismodule(getattr(bt, name))]
    exported = [*bt.__all__, *(f"{package}.{name}" for package in packages for name in find(package).__all__)]
    result = {"exported": exported, "bases": {}, "members": {}, "arguments": {}, "settings": {}, "choices": {}}
    for path in exported:
        thing = find(path)
        if inspect.ismodule(thing):
            continue
        is_group = path in ("Optimization", "Planning", "Priorities", "Recurrence")
        if not (is_group or (inspect.isclass(thing) and issubclass(thing, Exception))):
            result["arguments"][path] = arguments_of(thing)
        if not inspect.isclass(thing):
            continue
        bases = [other for other in exported if other != path and find(other) in thing.__mro__]
        result["bases"][path] = bases
        ours = [cls for cls in thing.__mro__ if cls.__module__.startswith("backtrail")]
        members = {name for cls in ours for name in vars(cls)} if not is_group else set()
        members |= {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()
        if path.startswith("agents."):
            agent = agent_called(thing.__name__)
            members |= vars(agent).keys()
            result["settings"][path] = dict(defaults_of(type(agent.settings)()))
            result["choices"][path] = dict(choices_of(agent.settings))
        result["members"][path] = sorted(name for name in members - INTERNAL if name[0] != "_")
        for name in result["members"][path]:
            if inspect.isfunction(getattr(thing, name, None)):
                result["arguments"][f"{path}.{name}"] = arguments_of(getattr(thing, name))
    result["statistics"] = {name: [key for key, _ in agent_called(name).get_statistics()] for name in bt.agents.__all__}
    result["commands"] = {
        name: {"positionals": positionals_of(subcommand), "flags": flags_of(subcommand)}
        for name, subcommand in command.commands.items()
    }
    return result


RELEASED = json.loads(SNAPSHOT.read_text()) if __name__ != "__main__" else {}


def test_every_name_is_still_exported():
    for path in RELEASED["exported"]:
        package, _, name = path.rpartition(".")
        assert name in (find(package) if package else bt).__all__ and find(path) is not None, path
    for path, bases in RELEASED["bases"].items():
        assert all(issubclass(find(path), find(base)) for base in bases), path


def test_every_method_and_attribute_is_still_there():
    for path, members in RELEASED["members"].items():
        thing = agent_called(path.partition(".")[2]) if path.startswith("agents.") else find(path)
        fields = {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else ()
        assert not [name for name in members if name not in fields and not hasattr(thing, name)], path


def test_every_call_still_means_what_it_did():
    found = {path: breaks(released, arguments_of(find(path))) for path, released in RELEASED["arguments"].items()}
    assert not {path: ways for path, ways in found.items() if ways}


@pytest.mark.parametrize(
    ("now", "is_a_break"),
    [
        (lambda a, b=1, *, c=2, **more: 0, False),
        (lambda a=0, b=1, new=0, c=2, *, newer=0, **more: 0, False),
        (lambda a, new=0, b=1, *, c=2, **more: 0, True),
        (lambda a, *, b=1, c=2, **more: 0, True),
        (lambda a, /, b=1, *, c=2, **more: 0, True),
        (lambda a, b=5, *, c=2, **more: 0, True),
        (lambda a, b=1, *, c, **more: 0, True),
        (lambda a, b=1, **more: 0, True),
        (lambda a, b=1, *, c=2, new, **more: 0, True),
        (lambda a, b=1, *, c=2: 0, True),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(now, is_a_break):
    assert bool(breaks(["a", "b=1", "*c=2", "**"], arguments_of(now))) == is_a_break


def test_every_setting_keeps_its_default_and_its_choices():
    for path, released in RELEASED["settings"].items():
        agent = agent_called(path.partition(".")[2])
        plain = type(agent.settings)()
        assert {name: functools.reduce(getattr, name.split("."), plain) for name in released} == released, path
        assert all(hasattr(agent, name.partition(".")[0]) for name in released), path
        for name, choices in RELEASED["choices"][path].items():
            group, _, field = name.rpartition(".")
            for choice in choices:  # an unknown one raises
                dataclasses.replace(getattr(plain, group) if group else plain, **{field: choice})


def test_keywords_that_no_signature_lists_are_still_taken():
    options = dict(sticky=None, flicker=0.0, frame_stack=None, subprocess=False)
    run = dict(eval_interval=8, eval_episodes=1, max_episode_steps=3, target_score=None, checkpoint_interval=None)
    agent = bt.agents.DQN(*bt.spaces_of("CartPole-v1", **options))
    result = bt.train(agent, "CartPole-v1", 8, progress=False, threads=1, tensorboard=False, **run, **options)
    assert result.greedy.lengths == bt.evaluate(agent, "CartPole-v1", 1, max_episode_steps=3, **options).lengths == [3]
    parts = dict(preset="paper", model=None, explorer="Greedy()", optimizer=None, lr_scheduler=None)
    assert bt.agents.MADDPG(*(dict.fromkeys("ab", space) for space in SPACES), **parts).preset == "paper"


@pytest.mark.parametrize("name", ["dqn", "double-dqn", "recurrent-dqn", "eva", "reinforce", "qmix", "maddpg"])
def test_the_command_line_knows_every_agent(name, capsys):
    with pytest.raises(SystemExit):
        main(["train", name, "NoSuchGame-v0", "--preset=paper"])
    assert "NoSuchGame" in capsys.readouterr().err  # it got as far as the environment


def test_every_statistic_keeps_its_name():
    for name, released in RELEASED["statistics"].items():
        assert set(released) <= dict(agent_called(name).get_statistics()).keys(), name


def test_every_command_and_flag_is_still_there(capsys):
    for name, released in RELEASED["commands"].items():
        subcommand = command.get_command(click.Context(command), name)
        assert positionals_of(subcommand)[: len(released["positionals"])] == released["positionals"], name
        assert not released["flags"].items() - flags_of(subcommand).items(), name
    for flag in ("--version", "-h", "--help"):
        main([flag])
        assert "backtrail" in capsys.readouterr().out


if __name__ == "__main__":
    parts = (
        f'"{part}": {json.dumps(value)}'
        if isinstance(value, list)
        else f'"{part}": {{\n' + ",\n".join(f' "{key}": {json.dumps(item)}' for key, item in value.items()) + "\n}"
        for part, value in snapshot().items()
    )
    print("{\n" + ",\n".join(parts) + "\n}")
