"""Joins the firmware's modules into a few bundles, for the lean build that goes onto a board.

In a board's heap a module costs some 300 bytes beyond its code, and a public constant 50.
Linking takes both costs away, so that the source can keep its small files and named constants.
Behaviour is unchanged: a joined module leaves a stub of the same name, which costs nothing
unless it is imported, and nothing is renamed unless two globals in a bundle clash.
firmware/manifest.py runs this file by itself, so it imports only the standard library.
"""

import ast
import builtins
import re
import symtable
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from graphlib import TopologicalSorter

# Modules that are always loaded together and never released.
BUNDLES = {
    "midge.errors": ["midge.errors"],  # apart, so that `import midge` stays cheap
    "midge.base": [
        *("midge.broker", "midge.core.node", "midge.mqtt.server", "midge.io.loop"),
        *("midge.clock", "midge.limits"),
    ],
    "midge.cbor": ["midge.cbor"],  # apart, as queues need it without the mesh
    "midge.mesh.core": ["midge.mesh.uplink", "midge.link.link"],
    "midge.io.serial": ["midge.io.serial"],
    "midge.link.crypto": ["midge.link.crypto"],  # apart, as UDP needs it without users
    "midge.features.access.core": [
        "midge.features.access.gate",
        "midge.features.access.password",
        "midge.features.access.user",
    ],
    "midge.store.copying": ["midge.store.copying"],  # apart, as the mesh needs it without queues
    "midge.core.dead_letters": ["midge.core.dead_letters"],
    "midge.features.messaging.core": [
        "midge.features.messaging.clients",
        "midge.features.messaging.messaging",
    ],
}

_KNOWN = {"TYPE_CHECKING": False, "ON_MICROPYTHON": True}
# Settled by the time the compiler has finished, so there is no need to import them.
_COMPILE_TIME = {*_KNOWN, "const", "micropython"}
# A builtin is looked up among the globals first, and a miss there searches most of a bundle's
# table. So each bundle has these as globals of its own.
_BUSY_BUILTINS = "bool", "bytes", "int", "isinstance", "len", "max", "min", "range", "super"
_LINES_FOR_A_MODULE = 1000
_IMPORT = re.compile(" *from ")

# A global's identity: the module that defines it, and its name there.
Symbol = tuple[str, str]
# The text of a top-level statement, and for its lines the numbers that they are to have.
_Statement = tuple[str, dict[int, int]]
Scope = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda


def link(sources: Mapping[str, bytes], bundles: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Return the linked source of each module and bundle, by dotted name.

    A bundle takes its listed modules and whatever they always import, unless an earlier one has.
    A package's own file is named `package.__init__`, and is never joined.
    Each statement keeps its line number, to which a bundle adds a multiple of 1,000.
    """
    modules = {name: _Module(name, source, sources) for name, source in sources.items()}
    imports = {name: sorted(module.needs & modules.keys()) for name, module in modules.items()}
    claimed = set()
    for bundle, roots in bundles.items():
        waiting = list(roots)
        while waiting:
            if (name := waiting.pop()) not in claimed:
                claimed.add(name)
                modules[name].home = bundle
                waiting += imports[name]
    program = _Program([modules[name] for name in TopologicalSorter(imports).static_order()])
    output = {name: list[_Statement]() for name in [*bundles, *modules]}
    first_lines = Counter[str]()
    for bundle in bundles.keys() - modules.keys():
        output[bundle] += [(f"{name} = {name}", {}) for name in _BUSY_BUILTINS]
        first_lines[bundle] = _LINES_FOR_A_MODULE
    for module in program.modules.values():
        statements = output[module.home]
        for node in _Rewriter(program, module).visit(module.tree).body:
            text, lines = _unparsed(node, first_lines[module.home])
            is_import = isinstance(node, ast.Import | ast.ImportFrom)
            if not (is_import and any(text == earlier for earlier, _ in statements)):
                statements.append((text, lines))
        first_lines[module.home] += _LINES_FOR_A_MODULE
        if module.home != module.name:
            # Private names are left out: MicroPython makes no global of a private const().
            public = {name: to for name, to in module.symbols.items() if name[0] != "_"}
            stub = (program.bind(name, symbol) for name, symbol in public.items())
            output[module.name] = [(ast.unparse(node), {}) for node in stub]
    for bundle in bundles:
        output[bundle].insert(0, (_favourites(_on_their_lines(output[bundle])), {}))
    return {name: _on_their_lines(statements) for name, statements in output.items()}


def _unparsed(node: ast.stmt, offset: int) -> _Statement:
    text = ast.unparse(ast.fix_missing_locations(node))
    pairs = zip(_statements(ast.parse(text).body[0]), _statements(node), strict=True)
    return text, {new.lineno: offset + old.lineno for new, old in pairs}


def _statements(node: ast.stmt) -> list[ast.stmt]:
    return [each for each in ast.walk(node) if isinstance(each, ast.stmt)]


def _on_their_lines(statements: list[_Statement]) -> str:
    """Join statements, with blank lines that move each to where a traceback should show it."""
    lines: list[str] = []
    for text, places in statements:
        for number, line in enumerate(text.split("\n"), 1):
            blanks = places.get(number, 0) - len(lines) - 1
            start = _IMPORT.match(line) if number in places else None
            if blanks < 0 and start and lines and lines[-1].startswith(start[0]):
                lines[-1] += f"; {line.lstrip()}"  # One import has become several.
            elif line:
                lines += [""] * blanks + [line]
    return "\n".join(lines)


def _favourites(source: str) -> str:
    """Return a statement that never runs, but is the first to mention the commonest attributes.

    Bytecode refers to a module's first 128 names in one byte, and to the others in two.
    """
    nodes = ast.walk(ast.parse(source))
    counts = Counter(node.attr for node in nodes if isinstance(node, ast.Attribute))
    return ".".join(["__name__ or __name__", *(name for name, _ in counts.most_common(120))])


class _Pruner(ast.NodeTransformer):
    """Removes what only CPython or a type checker reads."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        known = node.id in _KNOWN and isinstance(node.ctx, ast.Load)
        return ast.Constant(_KNOWN[node.id]) if known else node

    def visit_If(self, node: ast.If) -> ast.stmt | list[ast.stmt]:
        self.generic_visit(node)
        if any(isinstance(part, ast.Name) for part in ast.walk(node.test)):
            return node
        return (node.body if eval(ast.unparse(node.test)) else node.orelse) or ast.Pass()

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        body = node.body[bool(ast.get_docstring(node)) :]
        is_abstract = list(map(ast.unparse, body)) == ["raise NotImplementedError"]
        return ast.Pass() if is_abstract else self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        self.generic_visit(node)
        return (
            ast.Assign([node.target], node.value, lineno=node.lineno) if node.value else ast.Pass()
        )

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
        if node.module == "midge.compat":
            node.names = [alias for alias in node.names if alias.name not in _COMPILE_TIME]
        return node if node.names else ast.Pass()


class _Unqualifier(ast.NodeTransformer):
    """Turns `module.name` into a plain name, and notes the names that it met."""

    def __init__(self, module: str) -> None:
        self._module = module
        self.aliases: dict[str, ast.alias] = {}

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id == self._module:
            local = f"{self._module}__{node.attr}"
            self.aliases[local] = ast.alias(node.attr, local)
            return ast.Name(local, node.ctx)
        return self.generic_visit(node)


class _Module:
    def __init__(self, name: str, source: bytes, others: Container[str]) -> None:
        self.name = self.home = name
        self.tree: ast.Module = _Pruner().visit(ast.parse(source, name))
        self._import_names_not_modules(others)
        self.symbols = {bound: (name, bound) for bound in _bound_names(self.tree)}
        self.needs: set[str] = set()
        for statement in self.tree.body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                origin = getattr(statement, "module", "")
                self.needs.add(origin)
                for alias in statement.names:
                    self.symbols[alias.asname or alias.name] = origin, alias.name
        self.words = set(_identifiers(self.tree))

    def _import_names_not_modules(self, others: Container[str]) -> None:
        """Rewrite `from package import module`, if `module.name` is the only use of that word."""
        for statement in [node for node in self.tree.body if isinstance(node, ast.ImportFrom)]:
            for alias in list(statement.names):
                full, local = f"{statement.module}.{alias.name}", alias.asname or alias.name
                if full in others:
                    unqualifier = _Unqualifier(local)
                    if local not in _identifiers(unqualifier.visit(self.tree)):
                        statement.names.remove(alias)
                    at = self.tree.body.index(statement)
                    names = list(unqualifier.aliases.values())
                    self.tree.body.insert(at, ast.ImportFrom(full, names, 0))
        self.tree.body = [node for node in self.tree.body if getattr(node, "names", True)]


def _identifiers(tree: ast.AST) -> list[str]:
    found = [node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.arg)]
    return [node.id if isinstance(node, ast.Name) else node.arg for node in found]


def _bound_names(scope: ast.Module | Scope) -> list[str]:
    # Out of its context a nonlocal would be an error. Like a global, it is not bound here.
    table = symtable.symtable(ast.unparse(scope).replace("nonlocal ", "global "), "", "exec")
    if not isinstance(scope, ast.Module):
        table = table.get_children()[-1]
    return [
        symbol.get_name()
        for symbol in table.get_symbols()
        if symbol.is_local() or (symbol.is_declared_global() and isinstance(scope, ast.Module))
    ]


class _Program:
    """The constants' values, and the name that every other global has in each bundle."""

    def __init__(self, order: list[_Module]) -> None:
        self.modules = {module.name: module for module in order}
        self.constants: dict[Symbol, int] = {}
        self.names: dict[str, dict[Symbol, str]] = {module.home: {} for module in order}
        for module in order:
            module.symbols = {name: self.resolve(to) for name, to in module.symbols.items()}
            self._find_constants(module)
        for module in order:
            names = self.names[module.home]
            for name, symbol in module.symbols.items():
                if module.home == module.name:
                    names.setdefault(symbol, name)
                elif symbol not in names and symbol not in self.constants:
                    while name in names.values() or self._clashes(name, symbol, module.home):
                        name += "_"
                    names[symbol] = name

    def resolve(self, symbol: Symbol) -> Symbol:
        """Follow a name that a module has itself imported to where it is defined."""
        module = self.modules.get(symbol[0])
        return module.symbols.get(symbol[1], symbol) if module else symbol

    def bind(self, local: str, symbol: Symbol) -> ast.stmt:
        """Return a statement that gives a symbol a local name."""
        if symbol in self.constants:
            return ast.parse(f"{local} = {self.constants[symbol]}").body[0]
        origin, name = symbol
        if origin in self.modules:
            origin = self.modules[origin].home
            name = self.names[origin].get(symbol, name)
        alias = ast.alias(name, None if local == name else local)
        return ast.ImportFrom(origin, [alias], 0) if origin else ast.Import([alias])

    def _clashes(self, name: str, symbol: Symbol, bundle: str) -> bool:
        """Tell whether a module of the bundle would take that name for something else."""
        return name in _BUSY_BUILTINS or any(
            name in module.words
            and module.symbols.get(name) != symbol
            and (symbol in module.symbols.values() or hasattr(builtins, name))
            for module in self.modules.values()
            if module.home == bundle
        )

    def _find_constants(self, module: _Module) -> None:
        values = {name: self.constants.get(symbol) for name, symbol in module.symbols.items()}
        for statement in module.tree.body:
            match statement:
                case ast.Assign([ast.Name(name)], ast.Call(ast.Name("const"), [expression])):
                    values[name] = value = eval(ast.unparse(expression), {}, values)
                    if isinstance(value, int):
                        self.constants[module.name, name] = value


class _Rewriter(ast.NodeTransformer):
    """Makes one module's code refer to globals as its bundle knows them."""

    def __init__(self, program: _Program, module: _Module) -> None:
        self._program = program
        self._module = module
        self._scopes: list[tuple[Scope, list[str]]] = []

    def _symbol(self, name: str) -> Symbol | None:
        """Return the global that a name means here, if it means one."""
        for depth, (scope, names) in enumerate(reversed(self._scopes)):
            if name in names and not (depth and isinstance(scope, ast.ClassDef)):
                return None
        return self._module.symbols.get(name)

    def _rename(self, name: str) -> str:
        symbol = self._symbol(name)
        return self._program.names[self._module.home].get(symbol, name) if symbol else name

    def visit_Name(self, node: ast.Name) -> ast.expr:
        symbol = self._symbol(node.id)
        if symbol in self._program.constants and isinstance(node.ctx, ast.Load):
            return ast.parse(str(self._program.constants[symbol]), mode="eval").body
        return ast.Name(self._rename(node.id), node.ctx)

    def visit_Global(self, node: ast.Global) -> ast.stmt:
        return ast.Global([self._rename(name) for name in node.names])

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        match node:
            case ast.Assign([ast.Name(name)]) if self._symbol(name) in self._program.constants:
                if self._module.home != self._module.name:
                    return ast.Pass()
        self.generic_visit(node)
        if isinstance(node.value, ast.Tuple) and len(node.value.elts) > 1:
            # `a, b = c, d` builds no tuple, but would with the brackets that unparse() adds.
            node.value = ast.Name(ast.unparse(node.value)[1:-1], ast.Load())
        return node

    def visit_ImportFrom(self, node: ast.Import | ast.ImportFrom) -> list[ast.stmt]:
        program, statements = self._program, []
        for alias in node.names:
            local = alias.asname or alias.name
            symbol = program.resolve((getattr(node, "module", ""), alias.name))
            owner = program.modules.get(symbol[0])
            at_hand = symbol in program.constants or (owner and owner.home == self._module.home)
            if not (at_hand and self._symbol(local) == symbol):
                statement = program.bind(self._rename(local), symbol)
                statements.append(ast.copy_location(statement, node))
        return statements

    visit_Import = visit_ImportFrom

    def _visit_scope(self, node: Scope) -> ast.AST:
        self._scopes.append((node, _bound_names(node)))
        body = node.body
        inside = self.visit(ast.Module(body, []) if isinstance(body, list) else ast.Expr(body))
        self._scopes.pop()
        node.body = []  # Decorators, defaults and bases belong to the scope outside.
        self.generic_visit(node)
        node.body = inside.body if isinstance(body, list) else inside.value
        if not isinstance(node, ast.Lambda):
            node.name = self._rename(node.name)
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = _visit_scope
