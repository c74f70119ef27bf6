"""Read the names that `GatherLists` is given, and check that they are lists of the module."""

import dis
import inspect
from collections.abc import Sequence

from torch import nn


def read_names(names: Sequence[str] | str) -> tuple[str, ...]:
    """
    >>> read_names("scores, labels"), read_names(["scores", "self.scores"])
    (('scores', 'labels'), ('scores',))
    """
    given = names.split(",") if isinstance(names, str) else names
    if isinstance(given, Sequence) and given and all(isinstance(name, str) for name in given):
        cleaned = [name.strip().strip("'\"").removeprefix("self.") for name in given]
        if all(name.isidentifier() for name in cleaned):
            return tuple(dict.fromkeys(cleaned))
    raise ValueError(
        f'GatherLists: names={names!r} is not valid. Give the names of the module\'s lists, as in ["scores", "labels"].'
    )


def is_assigned_later(module: nn.Module, name: str) -> bool:
    """Return whether a method other than `__init__` assigns an attribute of this name.

    Many modules make their lists in a hook such as `on_test_epoch_start`, so a name that is missing now need not be
    a mistake.
    """
    for cls in type(module).__mro__:
        for method_name, method in vars(cls).items():
            function = inspect.unwrap(method) if inspect.isfunction(method) else None  # without its decorators
            if method_name != "__init__" and inspect.isfunction(function):
                instructions = dis.get_instructions(function)
                if any(each.opname == "STORE_ATTR" and each.argval == name for each in instructions):
                    return True
    return False


def not_a_list(module: nn.Module, name: str) -> TypeError:
    """Return the error for a name that is no list of the module."""
    owner = type(module).__name__
    if hasattr(module, name):
        problem = f"{owner}.{name} is of type {type(getattr(module, name)).__name__}, and not a list"
    else:
        problem = f"{owner} has no attribute {name!r}"
    lists = [key for key, value in vars(module).items() if isinstance(value, list) and not key.startswith("_")]
    choices = f" Its lists are {', '.join(map(repr, lists))}." if lists else ""
    return TypeError(f"GatherLists: {problem}. Correct the name, or set `self.{name} = []` in `__init__`.{choices}")
