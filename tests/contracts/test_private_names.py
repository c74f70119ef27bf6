"""Each private name of Lightning that we read, override or patch still exists there.

Python says nothing when a method overrides none, or when a patch sets an attribute that nobody reads. Without this
test, an upgrade that renames one would turn a feature off in silence.
"""

import ast
import functools
import importlib.metadata
import importlib.util
import re
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from tests.commands import ROOT
from tests.contracts import private_names as source
from tests.marks import exhaustive

PACKAGES = {
    "lightning": ["lightning.pytorch", "lightning.fabric"],
    "pytorch-lightning": ["pytorch_lightning", "lightning_fabric"],
}
OTHER_LIBRARIES = ["torchmetrics", *(f"torch.{part}" for part in ("autograd", "distributed", "nn", "optim", "utils"))]

# Lightning 2.5.0 lacks these, and our code works without them. They must be there from 2.6 on.
NEWER_THAN_THE_OLDEST = {"_broadcast_sigterm_tensor", "_last_val_time", "_val_check_time_interval"}
NEWER_THAN_THE_OLDEST_TORCH = {"_fsdp_param_groups"}  # the same for torch, from 2.13 on


def folder_of(package):
    return Path(importlib.util.find_spec(package).origin).parent


@functools.cache
def lightning_in(distribution):
    return source.Lightning(*map(folder_of, PACKAGES[distribution]))


@functools.cache
def our_trees():
    return source.trees_in(ROOT / "lightning_distplug")


@functools.cache
def names_elsewhere():
    """Return the private names of torch and torchmetrics, and the attributes that our classes give themselves."""
    files = [path for package in OTHER_LIBRARIES for path in folder_of(package).rglob("*.py")]
    files += (folder_of("torch") / "_C").glob("*.pyi")
    text = "\n".join(path.read_text(encoding="utf-8") for path in files)
    names = set(re.findall(r"[. \"](_[A-Za-z]\w*)", text))
    names.update(dir(torch.Tensor), dir(torch.distributed.ProcessGroup))  # written in C++
    for path, tree in our_trees().items():
        if path.parent.name == "compat":
            extending = {cls for cls, _ in source.classes_with_lightning_base(tree)}
            for cls in set(source.nodes(tree, ast.ClassDef)) - extending:
                names |= source.own_attributes(cls)
    return names


def missing(uses, lightning):
    def exists(use):
        if use.owner not in ("any", "lightning"):
            return use.name in lightning.members(use.owner)
        return use.name in lightning.names or (use.owner == "any" and use.name in names_elsewhere())

    return {use for use in uses if not exists(use)}


@pytest.mark.parametrize("distribution", ["lightning", exhaustive("pytorch-lightning")])
def test_each_private_name_that_we_rely_on_exists(distribution):
    uses, lightning = source.uses_in(our_trees()), lightning_in(distribution)
    assert len({use.name for use in uses} & lightning.names) > 80  # or the search has stopped finding them
    excused = NEWER_THAN_THE_OLDEST if Version(importlib.metadata.version(distribution)) < Version("2.6") else set()
    if torch.__version__ < "2.13":
        excused = excused | NEWER_THAN_THE_OLDEST_TORCH
    assert [use for use in missing(uses, lightning) if use.name not in excused] == []


def test_no_helper_of_ours_overrides_a_private_method_of_lightning():
    """If it is meant to, mark it with `@override`, so that the test above knows of it."""
    clashes = []
    for path, tree in our_trees().items():
        for cls, base in source.classes_with_lightning_base(tree):
            methods = {node.name for node in cls.body if isinstance(node, ast.FunctionDef)}
            helpers = set(filter(source.PRIVATE.fullmatch, methods)) - source.taken_from_base(cls, tree)
            clashes += [(path.name, cls.name, name) for name in helpers & lightning_in("lightning").members(base)]
    assert clashes == []


OUTDATED = """
from lightning.pytorch.loops import _FitLoop, _GoneLoop

class Loop(_FitLoop):
    def _gone_override(self): ...

    def _evaluation_step(self): ...  # another loop has it

    def _helper(self):
        self._own, self._gone_setting = self._gone_attribute, self._combined_loader

    def gone_hook(self):
        self._helper(self._own)
        super().gone_hook()

def patch(trainer, thing):
    PATCH.wrap(trainer.fit_loop, "_gone_patched", trainer._logger_connector)
    is_lightning(thing, "_GoneClass")
    return trainer._parameters, thing._parameters, thing._gone_anywhere  # torch has the first name
"""


def test_each_kind_of_use_is_found_once_its_name_is_gone():
    uses = source.uses_in({Path("compat/outdated.py"): ast.parse(OUTDATED)})
    gone = set(re.findall(r"\b_?[gG]one\w+", OUTDATED)) | {"_evaluation_step", "_parameters"}
    assert {use.name for use in missing(uses, lightning_in("lightning"))} == gone
