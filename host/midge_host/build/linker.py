"""Rewrites the firmware so that its modules share a few tables of globals on a board.

A module's own table costs some 300 bytes of heap, with the names that it imports. Linking takes
that away and inlines integer constants, so that the source can keep its small files. Every
function and class keeps its name, file and line. firmware/loader.py is the part that runs.
firmware/manifest.py uses this file too, so it imports only the standard library.
"""

import ast
import builtins
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from graphlib import TopologicalSorter
from typing import cast

LOADER = "midge.loader"
PLACE = "__twins__"  # marks the constant in which the freezer hands the loader what is in flash
_ALWAYS_LOADED = "midge.broker"
# These get tables of their own, as a frozen build's table has its full size from its first use.
_SELDOM_LOADED = (
    ("midge.features.messaging.",),
    ("midge.upstream.", "midge.io.dialer", "midge.io.tls", "midge.board.tls", "midge.mesh.cable"),
    ("midge.features.access.vpn", "midge.mesh.downlinks", "midge.link.switchboard"),
    ("midge.board.interrupts", "midge.io.aio", "midge.io.cpython", "midge.store.medium"),
)
# With the builtins, these fill a dict of 223. The next size is slow with an rp2's 8-bit hashes.
_NAMES_IN_A_TABLE = 212
_KNOWN = {"TYPE_CHECKING": False, "ON_MICROPYTHON": True}
_TYPES = "Any", "Buffer", "Callable", "Iterable", "Iterator", "Mapping", "Sequence"
_COMPILE_TIME = {*_KNOWN, *_TYPES, "const", "micropython"}  # The compiler needs no import of these.
# A builtin is sought among the globals first, where a miss searches most of a shared table.
_BUSY_BUILTINS = "bool", "bytes", "int", "isinstance", "len", "max", "min", "range", "super"
_INTROSPECTION = {"*", "__file__", "__getattr__", "__name__", "eval", "exec", "globals"}

Symbol = tuple[str, str]  # a global's identity: the module that defines it, and its name there
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def link(sources: Mapping[str, bytes], loader: bytes) -> dict[str, str]:
    """Return the linked source of each module by dotted name. A package is `package.__init__`."""
    modules = {name: _Module(name, source) for name, source in sources.items()}
    program = _Program({module.name: module for module in modules.values()})
    linked = {name: _on_their_lines(program.rewrite(module)) for name, module in modules.items()}
    start = {name: name for name in (*_BUSY_BUILTINS, "__name__")}
    start["__import__"] = "import_briefly"
    table = ", ".join(f"{name!r}: {value}" for name, value in start.items())
    linked[LOADER] = (
        f"{_on_their_lines(pruned(loader))}\n"
        f"_modules = {tuple(program.joined)}\n"
        f"_is_defined = bytearray({len(program.joined)})\n"
        f"_tables = [{{{table}}} for _ in range({len(program.tables)})]\n"
        f"_sizes = {tuple(len(names) + len(start) + 1 for names in program.tables)}\n"
    )
    return linked


def pruned(source: bytes) -> ast.Module:
    """Return the part of a module that runs on MicroPython."""
    body = _Pruner().visit(ast.parse(source)).body
    return ast.Module([node for node in body if not isinstance(node, ast.Pass)], [])


def _on_their_lines(tree: ast.Module) -> str:
    """Return the source, with each statement on the line that it came from."""
    text = ast.unparse(ast.fix_missing_locations(tree))
    old, new = (
        [node.lineno for node in ast.walk(each) if isinstance(node, ast.stmt)]
        for each in (tree, ast.parse(text))
    )
    places, lines = dict(zip(new, old, strict=True)), [""]
    for number, line in enumerate(text.split("\n"), 1):
        blanks = places.get(number, len(lines)) - len(lines)
        indents = {len(each) - len(each.lstrip()) for each in (line, lines[-1])}
        is_simple = lines[-1][-1:] not in ":" and line[-1:] != ":" and len(indents) == 1
        if blanks < 0 and is_simple:  # One statement has become several.
            lines[-1] += f"; {line.lstrip()}"
        elif line:
            lines += [""] * blanks + [line]
    return "\n".join(lines[1:])


def _statements(text: str, place: ast.stmt | None = None) -> list[ast.stmt]:
    statements = ast.parse(text).body
    for statement in statements:
        statement.lineno = place.lineno if place else 1
    return statements


class _Pruner(ast.NodeTransformer):
    """Removes what only CPython, a type checker or a person reads."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        known = node.id in _KNOWN and isinstance(node.ctx, ast.Load)
        return ast.Constant(_KNOWN[node.id]) if known else node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return ast.Pass() if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """Even a `pass` has an entry in the table of lines."""
        self.generic_visit(node)
        node.body = [each for each in node.body if not isinstance(each, ast.Pass)] or node.body
        return node

    def visit_If(self, node: ast.If) -> ast.stmt | list[ast.stmt]:
        self.generic_visit(node)
        if any(isinstance(part, ast.Name) for part in ast.walk(node.test)):
            return node
        return (node.body if eval(ast.unparse(node.test)) else node.orelse) or ast.Pass()

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        self.generic_visit(node)
        return ast.copy_location(
            ast.Assign([node.target], node.value) if node.value else ast.Pass(), node
        )

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
        if node.module == "midge.compat":
            node.names = [alias for alias in node.names if alias.name not in _COMPILE_TIME]
        return node if node.names else ast.Pass()


def _name(node: ast.AST) -> str:
    """Return the name that a node reads or binds."""
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return getattr(node, "id", None) or getattr(node, "arg", None) or getattr(node, "name", "")


def _binders(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield the nodes that bind a name or declare one global, but none from inner scopes."""
    for node in nodes:
        if isinstance(node, _Definition | ast.alias | ast.ExceptHandler | ast.Global) or (
            isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)
        ):
            yield node
        if isinstance(node, ast.comprehension):
            yield from _binders(node.ifs)
        elif not isinstance(node, _Definition | ast.Lambda):
            yield from _binders(ast.iter_child_nodes(node))


def _global_uses(nodes: Iterable[ast.AST], outer: set[str], local: set[str]) -> Iterator[ast.AST]:
    """Yield the nodes that read or bind a global. Inner scopes see the `outer` variables only."""
    for node in nodes:
        is_named = isinstance(node, ast.Name | _Definition | ast.alias | ast.ExceptHandler)
        if is_named and _name(node) and _name(node) not in local:
            yield node
        if isinstance(node, ast.ClassDef):
            yield from _global_uses(node.decorator_list + node.bases, outer, local)
            members = set(outer)  # Until a class has bound a name, it reads the global.
            for statement in node.body:
                own = set(_binders([statement]))
                yield from (u for u in _global_uses([statement], outer, members) if u not in own)
                members |= set(map(_name, own))
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            arguments = node.args
            defaults = filter(None, [*arguments.defaults, *arguments.kw_defaults])
            yield from _global_uses([*getattr(node, "decorator_list", ()), *defaults], outer, local)
            body = node.body if isinstance(node.body, list) else [node.body]
            bound = [*_binders(body), *(a for a in ast.walk(arguments) if isinstance(a, ast.arg))]
            declared = {name for each in bound for name in getattr(each, "names", ())}
            inner = (outer | set(map(_name, bound))) - declared
            yield from _global_uses(body, inner, inner)
        elif isinstance(node, _Comprehension):
            first, *others = node.generators
            inner = outer | set(map(_name, _binders(each.target for each in node.generators)))
            results = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
            yield from _global_uses([first.iter], outer, local)
            yield from _global_uses([*first.ifs, *others, *results], inner, inner)
        else:
            yield from _global_uses(ast.iter_child_nodes(node), outer, local)


class _Module:
    def __init__(self, name: str, source: bytes) -> None:
        self.name = name.removesuffix(".__init__")
        self.tree = pruned(source)
        nodes = list(ast.walk(self.tree))
        self.words = set(map(_name, nodes))
        self.uses = set(_global_uses(self.tree.body, set(), set()))
        reads = [node for node in self.uses if isinstance(getattr(node, "ctx", 0), ast.Load)]
        bindings = Counter(sorted(map(_name, self.uses.difference(reads))))
        self.symbols = {bound: (self.name, bound) for bound in bindings}
        self.imports: list[ast.alias] = []  # These bind their names for good.
        for statement in self.tree.body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for alias in (each for each in statement.names if bindings[_name(each)] == 1):
                    self.symbols[_name(alias)] = getattr(statement, "module", ""), alias.name
                    self.imports.append(alias)
        self.hidden = {_name(alias) for alias in self.imports if alias.asname != alias.name}
        self.unread = self.hidden - set(map(_name, reads))  # Only annotations name these.
        self.attributes = {
            node: node.value
            for node in nodes
            if isinstance(node, ast.Attribute) and node.value in self.uses
        }
        changing = [name for node in nodes if isinstance(node, ast.Global) for name in node.names]
        # Its own globals must be the real ones if it looks at them, or if others see them change.
        self.can_join = not (
            _INTROSPECTION.intersection(map(_name, self.uses))
            or any(name[0] != "_" for name in changing)
            or any(isinstance(use, ast.alias) and "." in use.name for use in self.uses)
        )
        self.needs: set[str] = set()
        self.qualifiers: set[str] = set()  # the modules that it uses only as `module.name`
        self.table = 0


class _Program:
    """The modules that are joined, the constants' values, and each table's names for the rest."""

    def __init__(self, modules: dict[str, _Module]) -> None:
        for module in modules.values():
            for attribute, base in module.attributes.items():
                target = modules.get(".".join(module.symbols.get(_name(base), ())))
                if target and not isinstance(attribute.ctx, ast.Load):
                    target.can_join = False
        self.joined = {name: module for name, module in modules.items() if module.can_join}
        for module in self.joined.values():
            self._find_needs(module)
        order = TopologicalSorter({name: sorted(m.needs) for name, m in self.joined.items()})
        self.joined = {name: self.joined[name] for name in order.static_order()}
        self.constants: dict[Symbol, object] = {}
        self.tables: list[dict[Symbol, str]] = []
        for module in self.joined.values():
            module.needs.update(*[self.joined[name].needs for name in module.needs])
            module.symbols = {name: self._resolve(to) for name, to in module.symbols.items()}
            self._find_constants(module)
        for module in self.joined.values():
            for name in module.unread & module.symbols.keys():
                if module.symbols[name][0] in self.joined:
                    del module.symbols[name]
        self._share_out()
        self.changed = {  # the classes and other globals whose attributes are assigned to
            self._resolve(module.symbols.get(_name(base), ("", "")))
            for module in modules.values()
            for attribute, base in module.attributes.items()
            if not isinstance(attribute.ctx, ast.Load)
        }

    def _resolve(self, symbol: Symbol) -> Symbol:
        """Follow a name that a module has itself imported to where it is defined."""
        module = self.joined.get(symbol[0])
        return module.symbols.get(symbol[1], symbol) if module else symbol

    def _find_needs(self, module: _Module) -> None:
        for local in map(_name, module.imports):
            origin, name = module.symbols[local]
            if target := self.joined.get(f"{origin}.{name}"):
                uses = {a: base for a, base in module.attributes.items() if _name(base) == local}
                bare = [use for use in module.uses - {*uses.values()} if _name(use) == local]
                if len(bare) == 1 and all(use.attr in target.symbols for use in uses):
                    module.needs.add(target.name)
                    module.qualifiers.add(local)
                    module.symbols |= {f"{local}.{u.attr}": (target.name, u.attr) for u in uses}
                    del module.symbols[local]
            elif origin in self.joined and name in self.joined[origin].symbols:
                module.needs.add(origin)

    def _find_constants(self, module: _Module) -> None:
        """The compiler would inline a private constant too. A public text keeps its identity."""
        for statement in list(module.tree.body):
            match statement:
                case ast.Assign([ast.Name(name)], ast.Call(ast.Name("const"), [expression])):
                    statement.value = expression = _Rewriter(self, module).visit(expression)
                    if not any(isinstance(part, ast.Name) for part in ast.walk(expression)):
                        value = eval(ast.unparse(expression))
                        if type(value) is int or name[0] == "_":
                            self.constants[module.name, name] = value
                            module.tree.body.remove(statement)

    def _share_out(self) -> None:
        """Fill each table in turn. Modules that are loaded together come next to each other."""
        always = self.joined[_ALWAYS_LOADED].needs if _ALWAYS_LOADED in self.joined else set()
        kinds = {name: [*map(name.startswith, _SELDOM_LOADED)] for name in self.joined}
        groups: list[list[_Module]] = []
        symbols: set[Symbol] = set()
        for name in sorted(self.joined, key=lambda name: (kinds[name], name not in always, name)):
            module = self.joined[name]
            own = set(module.symbols.values()) - self.constants.keys()
            is_alike = groups and kinds[name] == kinds[groups[-1][0].name]
            if len(symbols | own) > _NAMES_IN_A_TABLE or not is_alike:
                groups.append([])
                symbols = set()
            symbols |= own
            module.table = len(groups) - 1
            groups[-1].append(module)
        for group in groups:
            names: dict[Symbol, str] = {}
            for local, symbol in (each for module in group for each in module.symbols.items()):
                if symbol not in names and symbol not in self.constants:
                    name = local.rpartition(".")[2]
                    while name in names.values() or _clashes(name, symbol, group):
                        name += "_"
                    names[symbol] = name
            self.tables.append(names)

    def rewrite(self, module: _Module) -> ast.Module:
        if not (module.can_join and module.tree.body):
            return module.tree
        names = self.tables[module.table]
        exports = [
            f"{name}={self.constants[symbol]}"
            if symbol in self.constants
            else name + f":{names[symbol]}" * (names[symbol] != name)
            for name, symbol in module.symbols.items()
            if name[0] != "_" and "." not in name and name not in module.hidden
        ]
        numbers = {name: number for number, name in enumerate(self.joined)}
        bits = sum(1 << numbers[name] for name in module.needs)
        needs = bytes([numbers[module.name]]) + bits.to_bytes(-(-bits.bit_length() // 8), "little")
        tree = ast.parse(
            f"def __define__(__tables__, __shrink__): pass\nfrom {LOADER} import join as __join__\n"
            f"__join__(globals(), __define__, {PLACE, module.table}, {needs!r}, "
            f"{' '.join(exports)!r})"
        )
        shared = sorted(names[symbol] for symbol in {*module.symbols.values()} & names.keys())
        define = cast(ast.FunctionDef, tree.body[0])
        define.body = _statements(f"global {', '.join(shared)}" if shared else "pass")
        define.body += _Rewriter(self, module).visit(module.tree).body
        return tree


def _clashes(name: str, symbol: Symbol, group: list[_Module]) -> bool:
    """Tell whether a module that shares the table would take that name for something else."""
    return name in _BUSY_BUILTINS or any(
        name in module.words
        and module.symbols.get(name) != symbol
        and (symbol in module.symbols.values() or hasattr(builtins, name))
        for module in group
    )


def _name_class_for_super(method: ast.FunctionDef, name: str) -> None:
    """super() reads the variable `__class__`. Without a local one, the method is a closure."""
    for index, statement in enumerate(method.body):
        if "super" in map(_name, ast.walk(statement)):
            if not hasattr(statement, "body"):  # Only then can the two share a line.
                method.body[index:index] = _statements(f"__class__ = {name}", statement)
            return


class _Rewriter(ast.NodeTransformer):
    """Makes one module's code refer to globals as its shared table knows them."""

    def __init__(self, program: _Program, module: _Module) -> None:
        self._program, self._module = program, module
        self._names = program.tables[module.table] if program.tables else {}

    def _shared(self, name: str) -> str:
        return self._names.get(self._module.symbols.get(name, ("", "")), name)

    def _expression(self, name: str, context: ast.expr_context) -> ast.expr:
        symbol = self._module.symbols.get(name)
        if symbol in self._program.constants:
            return ast.parse(repr(self._program.constants[symbol]), mode="eval").body
        return ast.Name(self._shared(name), context)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_global = node in self._module.uses
        changed = self._expression(node.id, node.ctx) if is_global else node
        return node if _name(changed) == node.id else changed

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node in self._module.attributes and _name(node.value) in self._module.qualifiers:
            changed = self._expression(f"{_name(node.value)}.{node.attr}", node.ctx)
            return node if "." in _name(changed) else changed
        return self.generic_visit(node)

    def visit_Global(self, node: ast.Global) -> ast.stmt:
        return ast.copy_location(ast.Global(list(map(self._shared, node.names))), node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.value, ast.Tuple) and len(node.value.elts) > 1:
            # `a, b = c, d` builds no tuple, but would with the brackets that unparse() adds.
            node.value = ast.Name(ast.unparse(node.value)[1:-1], ast.Load())
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        node.name = self._shared(_name(node)) if node in self._module.uses else node.name
        return self.generic_visit(node)

    def visit_ImportFrom(self, node: ast.Import | ast.ImportFrom) -> list[ast.stmt]:
        module, lines = self._module, []
        start = f"from {node.module} import" if isinstance(node, ast.ImportFrom) else "import"
        for alias in node.names:
            local = _name(alias)
            if alias not in module.uses:
                lines.append(f"{start} {ast.unparse(alias)}")
                continue
            for name in [n for n in module.symbols if n.startswith(f"{local}.")] + [local]:
                symbol = module.symbols.get(name)
                if symbol is None or symbol in self._program.constants:
                    continue
                if alias in module.imports and self._is_in_table_already(symbol):
                    continue
                owner = self._program.joined.get(symbol[0]) if alias in module.imports else None
                if owner and symbol[1] in owner.symbols:
                    there = self._program.tables[owner.table][symbol]
                    if owner.table != module.table:
                        lines.append(f"{self._shared(name)} = __tables__[{owner.table}][{there!r}]")
                elif alias in module.imports:
                    origin = f"from {symbol[0]} " * bool(symbol[0])
                    lines.append(f"{origin}import {symbol[1]} as {self._shared(name)}")
                else:
                    lines.append(f"{start} {alias.name} as {self._shared(name)}")
        return _statements("\n".join(lines), node)

    visit_Import = visit_ImportFrom

    def _is_in_table_already(self, symbol: Symbol) -> bool:
        earlier = [self._program.joined[name] for name in self._module.needs]
        return any(m.table == self._module.table and symbol in m.symbols.values() for m in earlier)

    def _visit_definition(self, node: _Definition) -> list[ast.AST]:
        """A function or class keeps its own name, whatever the table calls it."""
        shared = self._shared(node.name) if node in self._module.uses else node.name
        alias = _statements(f"{shared} = {node.name}") if shared != node.name else []
        self.generic_visit(node)
        if node not in self._module.uses:
            return [node]
        if not isinstance(node, ast.ClassDef):
            node.decorator_list = node.decorator_list or [ast.Name("__shrink__", ast.Load())]
        elif self._module.symbols[node.name] not in self._program.changed:
            for method in (each for each in node.body if isinstance(each, ast.FunctionDef)):
                _name_class_for_super(method, shared)
            node.body += _statements("__shrink__(locals())")
        return [node, *alias]

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = _visit_definition
