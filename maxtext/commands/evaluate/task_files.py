"""Finds the tasks that the keys name, and loads them with their data."""

import difflib
import fnmatch
import os
from collections.abc import Iterator, Mapping
from typing import Any

import yaml
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml  # No public reader leaves a task's code unrun.

from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.io import storage


def load(c: Config) -> dict[str, Any]:
    """Returns lm-eval's "tasks" and "groups", by name.

    Raises:
      UserError: for a task that is unknown, cannot be loaded, or needs what we do not do.
    """
    parts = (part.strip() for value in c.tasks for part in value.split(","))
    names = list(dict.fromkeys(filter(None, parts)))
    if not names:
        raise UserError(f"tasks={','.join(c.tasks)} names no task")
    folder = _own_folder(c)
    # It takes many seconds to list lm-eval's own tasks, so that is done only if one may be meant.
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not all(_is_at_hand(name, manager) for name in names):
        manager = TaskManager(include_path=folder)
    names = list(dict.fromkeys(found for name in names for found in _find(name, manager, folder)))
    for name in names:  # Loading a task of this kind already runs code, so its file is read first.
        for settings in _settings(name, manager):
            if settings and (settings.get("unsafe_code") or _has_code_metric(settings)):
                raise _runs_code(settings.get("task", name))
    built = []
    for name in names:
        try:
            built.append(manager.load([name]))
        except Exception as error:  # A task is code, and may raise anything.
            raise UserError(f"tasks: {name} cannot be loaded: {cause(error)}") from None
    return _joined(names, built)


def cause(error: Exception) -> str:
    """Returns an error of lm-eval's or of a task's own code as one line, with advice if any."""
    while error.__cause__ and isinstance(error.__cause__, Exception) and _says_little(error):
        error = error.__cause__
    text = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}".rstrip(".")
    if isinstance(error, ImportError):
        return f"{text}. Install the package that this task needs"
    if isinstance(error, FileNotFoundError):
        return f"{text}. A task's data_files are found from the current folder, and not its own"
    if isinstance(error, ConnectionError):
        return (
            f"{text}. Its data is on the Hugging Face hub; a task on local files needs no network"
        )
    return text


def _says_little(error: Exception) -> bool:
    return type(error).__name__ == "DatasetGenerationError"


def _own_folder(c: Config) -> str | None:
    if not c.task_include_path:
        return None
    folder = storage.absolute(c.task_include_path)
    if storage.is_remote(folder):
        raise UserError(f"task_include_path={folder} is in a bucket; copy it to a local folder")
    if not os.path.isdir(folder):
        raise UserError(
            f"task_include_path={folder} is not a folder; name one with YAML files, or give a "
            "file's own path in tasks"
        )
    return folder


def _is_path(name: str) -> bool:
    return name.endswith((".yaml", ".yml")) or "/" in name


def _read(path: str) -> dict[str, Any]:
    """Returns a task's or a group's file, with its `include`s, and with no `!function` imported."""
    if storage.is_remote(path):
        raise UserError(f"tasks: {path} is in a bucket; copy it to a local folder")
    if not os.path.isfile(os.path.expanduser(path)):
        raise UserError(f"tasks: there is no file {path}. For a folder, set task_include_path")
    try:
        settings = load_yaml(path, resolve_func=False)
    except (yaml.YAMLError, ValueError, OSError, TypeError) as error:
        raise UserError(f"tasks: {path} cannot be read: {' '.join(str(error).split())}") from None
    if not isinstance(settings.get("group") or settings.get("task"), str):
        raise UserError(f"tasks: {path} has no name; add a line such as `task: my_task`")
    return settings


def _settings(
    spec: Any, manager: TaskManager, depth: int = 0
) -> Iterator[Mapping[str, Any] | None]:
    """Yields the settings of a task, or of a group and all in it; None for an unknown name."""
    if depth > 32:
        raise UserError(f"tasks: the group {spec} contains itself")
    members, settings = [], spec
    if isinstance(spec, str) and (entry := manager.task_index.get(spec)):
        settings = entry.cfg or {}
        members = sorted(entry.tags) if entry.cfg is None else []  # A tag has no file.
    elif isinstance(spec, str):
        settings = _read(spec) if _is_path(spec) and not depth else None
    elif not isinstance(spec, dict):
        settings = None
    elif "dataset_path" not in spec and isinstance(
        name := spec.get("task", spec.get("group")), str
    ):
        members = [name]  # A group changes some settings of a task that is defined elsewhere.
    yield settings
    if settings and isinstance(settings.get("task"), list):
        members = settings["task"]
    for member in members:
        yield from _settings(member, manager, depth + 1)


def _is_at_hand(name: str, manager: TaskManager) -> bool:
    """Returns whether the manager can find this task, or every member of this group."""
    return all(settings is not None for settings in _settings(name, manager))


def _find(name: str, manager: TaskManager, folder: str | None) -> list[str]:
    """Returns what a name, a pattern such as "arc_*", or a path stands for."""
    if name in manager.task_index or _is_path(name):
        return [name]
    if found := fnmatch.filter(manager.all_tasks, name):
        return found
    for root, _, files in os.walk(folder) if folder else ():  # lm-eval skips a bad file in silence.
        for file in sorted(files):
            if file in (f"{name}.yaml", f"{name}.yml"):
                path = os.path.join(root, file)
                named = (settings := _read(path)).get("group") or settings["task"]
                raise UserError(
                    f"tasks: there is no task {name}. {path} defines {named}, and only files that "
                    f"end in .yaml are listed; give tasks={path}"
                )
    near = difflib.get_close_matches(name, manager.all_tasks)
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    raise UserError(
        f"tasks: there is no task {name}.{hint} `lm-eval ls tasks` lists lm-eval's. For your own, "
        "give the path of its YAML file, or set task_include_path"
    )


def _has_code_metric(settings: Mapping[str, Any]) -> bool:
    """Returns whether a task names the metric of Hugging Face's that runs its answers."""
    return "'code_eval'" in repr(settings.get("metric_list"))


def _runs_code(task: Any) -> UserError:
    return UserError(
        f"tasks: {task} would run code that the model writes, which `maxtext eval` never does. "
        "Export the model, and run that task with lm-eval itself, in a sandbox"
    )


def _joined(names: list[str], built: list[Any]) -> dict[str, Any]:
    tasks: dict[str, Any] = {}
    owners: dict[str, str] = {}
    for name, loaded in zip(names, built, strict=True):
        if not loaded["tasks"]:
            raise UserError(f"tasks: {name} has no task in it")
        for own, task in loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise _runs_code(own)
            if getattr(task, "MULTIMODAL", False):
                raise UserError(f"tasks: {own} has images or sound, and our models take only text")
            if owners.setdefault(own, name) != name:
                raise UserError(f"tasks: {own} is in both {owners[own]} and {name}; remove one")
            tasks[own] = task
    return {"tasks": tasks, "groups": {k: x for own in built for k, x in own["groups"].items()}}
