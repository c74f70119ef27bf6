"""Read from our source which private names of other libraries it relies on, and from Lightning's which it has."""

import ast
import re
from collections import defaultdict
from dataclasses import dataclass

PRIVATE = re.compile(r"_[A-Za-z]\w*")

# An object that our code calls by such a name is Lightning's. Any other may also be torch's or torchmetrics'.
LIGHTNINGS_OBJECT = re.compile(r"(trainer|strategy|loop|connector|fetcher|callback|launcher|combined|results?)$")


@dataclass(frozen=True)
class Use:
    name: str
    owner: str  # the name of a class of Lightning, or "lightning" for any part of it, or "any" library
    file: str


def trees_in(*folders):
    return {path: ast.parse(path.read_bytes()) for folder in folders for path in sorted(folder.rglob("*.py"))}


def nodes(tree, *kinds):
    return (node for node in ast.walk(tree) if isinstance(node, kinds))


def defined_in(tree):
    """Return the functions, classes, variables, attributes and imports that `tree` makes."""
    names = {node.name for node in nodes(tree, ast.FunctionDef, ast.ClassDef)}
    names |= {node.asname or node.name for node in nodes(tree, ast.alias)}
    for node in nodes(tree, ast.Name, ast.Attribute):
        if isinstance(node.ctx, ast.Store):
            names.add(node.id if isinstance(node, ast.Name) else node.attr)
    return names


def base_names(cls):
    return [ast.unparse(base).partition("[")[0].rpartition(".")[2] for base in cls.bases]


class Lightning:
    """The names that one copy of Lightning defines."""

    def __init__(self, *folders):
        self.names, self._members, self._bases = set(), defaultdict(set), defaultdict(set)
        for tree in trees_in(*folders).values():
            for statement in tree.body:
                defined = defined_in(statement)
                self.names |= defined
                if isinstance(statement, ast.ClassDef):
                    self._members[statement.name] |= defined
                    self._bases[statement.name].update(set(base_names(statement)) - {statement.name})

    def members(self, class_name):
        return self._members[class_name].union(*map(self.members, self._bases[class_name]))


def classes_with_lightning_base(tree):
    """Yield each class that extends one of Lightning's, and that one's name. Most name it only for type checkers."""
    imports = (node for node in nodes(tree, ast.ImportFrom) if (node.module or "").startswith("lightning."))
    imported = {alias.asname or alias.name: alias.name for node in imports for alias in node.names}
    for node in nodes(tree, ast.Assign):
        if isinstance(node.value, ast.Name) and node.value.id in imported:
            imported[ast.unparse(node.targets[0])] = imported[node.value.id]
    for cls in nodes(tree, ast.ClassDef):
        yield from ((cls, imported[base]) for base in base_names(cls) if base in imported)


def accesses(tree):
    """Yield the object, as text, and the name of each `object._name` and each `call(object, "_name")`."""
    for node in nodes(tree, ast.Attribute, ast.Call):
        if isinstance(node, ast.Attribute):
            found = [(node.value, node.attr)]
        else:
            pairs = zip(node.args, node.args[1:], strict=False)
            found = [(owner, name.value) for owner, name in pairs if isinstance(name, ast.Constant)]
        yield from ((ast.unparse(owner), name) for owner, name in found if PRIVATE.fullmatch(str(name)))


def own_attributes(tree):
    return {name for owner, name in accesses(tree) if owner == "self"} & defined_in(tree)


def taken_from_base(cls, tree):
    """Return the names that `cls` must find in its base class. Its own helpers are both defined and read in `tree`."""
    read = {node.attr for node in nodes(tree, ast.Attribute) if isinstance(node.ctx, ast.Load)}
    on_self = {name for owner, name in accesses(cls) if owner == "self"}
    on_super = {node.attr for node in nodes(cls, ast.Attribute) if ast.unparse(node.value) == "super()"}
    methods = [node for node in cls.body if isinstance(node, ast.FunctionDef)]
    marked = {method.name for method in methods if "override" in map(ast.unparse, method.decorator_list)}
    private = {method.name for method in methods if PRIVATE.fullmatch(method.name)} | on_self
    return marked | {name for name in on_super if not name.startswith("__")} | (private - (read & defined_in(tree)))


def uses_in(trees):
    """Private API is used in `compat/` only, except that any file may look up a class of Lightning by its name."""
    uses = set()
    strategy_trees = [tree for path, tree in trees.items() if path.parent.name == "strategy"]
    our_strategys = set().union(*map(own_attributes, strategy_trees))
    for path, tree in trees.items():
        found = []
        for call in nodes(tree, ast.Call):
            if ast.unparse(call.func) in ("is_lightning", "from_lightning") and isinstance(call.args[1], ast.Constant):
                found += [(part, "lightning") for part in call.args[1].value.split(".") if PRIVATE.fullmatch(part)]
        if path.parent.name == "compat":
            found += _uses_in_compat(tree, our_strategys)
        uses.update(Use(name, owner, path.name) for name, owner in found)
    return uses


def _uses_in_compat(tree, our_strategys):
    for node in nodes(tree, ast.ImportFrom):
        if (node.module or "").startswith("lightning."):
            yield from ((alias.name, "lightning") for alias in node.names if PRIVATE.fullmatch(alias.name))
    for cls, base in classes_with_lightning_base(tree):
        yield from ((name, base) for name in taken_from_base(cls, tree))
    own = defined_in(tree)
    modules = {alias.asname or alias.name.partition(".")[0] for node in nodes(tree, ast.Import) for alias in node.names}
    for owner, name in accesses(tree):
        if owner.partition(".")[0] in modules - {"pl"} or (owner.endswith("strategy") and name in our_strategys):
            continue
        if LIGHTNINGS_OBJECT.search(owner):
            yield name, "lightning"
        elif name not in own or owner != "self":
            yield name, "any"
