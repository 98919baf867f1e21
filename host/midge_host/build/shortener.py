"""Gives private members and internal parameters a few shared names, for the lean build.

MicroPython keeps every distinct name in the heap, at about 17 bytes each, and takes 9 kB more
in one piece at the 1,270th. Classes, functions and public methods keep their names; a private
method shows in a board's traceback as a number, such as _7.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping

Function = ast.FunctionDef | ast.AsyncFunctionDef


def shorten(sources: Mapping[str, bytes], public: tuple[str, ...]) -> dict[str, bytes]:
    """Return the sources, renamed. Modules under one of `public` keep their public parameters."""
    trees = {name: ast.parse(source, name) for name, source in sources.items()}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    keywords = {node.arg for node in nodes if isinstance(node, ast.keyword)}
    for name, tree in trees.items():
        for function in _outermost_functions(tree):
            is_private = function.name.startswith("_") and not function.name.endswith("__")
            if is_private or not name.startswith(public):
                _shorten_parameters(function, keywords)
    _shorten_attributes(nodes)
    return {name: ast.unparse(tree).encode() for name, tree in trees.items()}


def _outermost_functions(node: ast.AST) -> Iterator[Function]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Function):
            yield child
        else:
            yield from _outermost_functions(child)


def _shorten_parameters(function: Function, keywords: set[str | None]) -> None:
    inside = [node for statement in function.body for node in ast.walk(statement)]
    # Names that are bound by something other than an expression, such as `except ... as name`.
    kept = {"self", *keywords}
    kept |= {getattr(node, field, None) for node in inside for field in ("name", "asname")}
    names = [parameter.arg for parameter in function.args.args if parameter.arg not in kept]
    short = {name: f"_{number}" for number, name in enumerate(names)}
    for node in [*function.args.args, *inside]:
        if isinstance(node, ast.arg):
            node.arg = short.get(node.arg, node.arg)
        elif isinstance(node, ast.Name):
            node.id = short.get(node.id, node.id)
        elif isinstance(node, ast.Nonlocal):
            node.names = [short.get(name, name) for name in node.names]


def _shorten_attributes(nodes: list[ast.AST]) -> None:
    """Number the attributes that only `self._name` reaches, afresh in each family of classes."""
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    uses = {cls: list(_own_attributes(cls)) for cls in classes}
    own = {node for found in uses.values() for node in found}
    kept = {node.attr for node in nodes if isinstance(node, ast.Attribute) and node not in own}
    kept |= {str(node.value) for node in nodes if isinstance(node, ast.Constant)}
    family = _families(classes)
    numbers: dict[str, dict[str, int]] = defaultdict(dict)
    for cls, found in uses.items():
        taken = numbers[family[cls.name]]
        for node in found:
            field = next(field for field in ("id", "attr", "name") if hasattr(node, field))
            name = getattr(node, field)
            if name.startswith("_") and not name.startswith("__") and name not in kept:
                setattr(node, field, f"_{taken.setdefault(name, len(taken))}")


def _own_attributes(cls: ast.ClassDef) -> Iterator[ast.AST]:
    methods = [node for node in cls.body if isinstance(node, Function)]
    yield from methods
    plain = [node for node in cls.body if isinstance(node, ast.Assign | ast.AnnAssign)]
    names = [node for line in plain for node in ast.walk(line) if isinstance(node, ast.Name)]
    assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    assigned |= {method.name for method in methods}
    yield from (node for node in names if node.id in assigned)
    for node in ast.walk(cls):
        match node:
            case ast.Attribute(ast.Name("self")):
                yield node


def _families(classes: list[ast.ClassDef]) -> dict[str, str]:
    """Map each class's name to one that it shares with all its relatives, and its namesakes."""
    family = {cls.name: cls.name for cls in classes}
    for cls in classes:
        for base in cls.bases:
            old, new = family[cls.name], family.get(ast.unparse(base).rpartition(".")[2])
            family = {name: new if new and head == old else head for name, head in family.items()}
    return family
