"""A user's application: one file that defines setup(broker), and the modules beside it."""

import ast
from importlib.util import decode_source
from modulefinder import ModuleFinder
from pathlib import Path

from midge_host.build.firmware import compile_module
from midge_host.common.errors import CommandError
from midge_host.common.lookalikes import lookalike_in


def compile_application(path: Path, architecture: str) -> dict[str, bytes]:
    """Return the application's .mpy files by relative path. The first is midge_app.mpy."""
    path = path.resolve()
    source = _read(path)
    modules = {"midge_app.mpy": compile_module(path.name, source, architecture)}
    finder = ModuleFinder([str(path.parent)], excludes=["midge"])
    try:
        finder.run_script(str(path))
    except SyntaxError as error:
        raise _explained(error, Path(error.filename or path)) from None
    except AttributeError:  # how ModuleFinder meets a namespace package
        raise CommandError(f"{path.name} imports a folder that has no __init__.py") from None
    if not _defines_setup(ast.parse(source)):
        raise CommandError(f"{path.name} must define setup(broker), which is given the broker")
    for module in finder.modules.values():
        file = Path(vars(module)["__file__"] or path)
        if file != path and file.suffix == ".py":
            name = file.relative_to(path.parent)
            compiled = compile_module(name.as_posix(), _read(file), architecture)
            modules[name.with_suffix(".mpy").as_posix()] = compiled
    return modules


def _read(path: Path) -> bytes:
    """Return a source file as plain UTF-8. CPython checks it first, as it names the cause."""
    try:
        text = decode_source(path.read_bytes())
        ast.parse(text)
    except (SyntaxError, ValueError) as error:
        raise _explained(error, path) from None
    return text.encode()


def _explained(error: Exception, path: Path) -> CommandError:
    text = path.read_bytes().decode(errors="replace")
    if "\ufffd" in text or "\0" in text:
        return CommandError(f"{path.name}: not UTF-8 text; save it as UTF-8")
    number = getattr(error, "lineno", None) or 1
    line = "".join(text.split("\n")[number - 1 : number])
    cause = lookalike_in(line) or getattr(error, "msg", str(error))
    return CommandError(f"{path.name}, line {number}: {cause}")


def _defines_setup(tree: ast.Module) -> bool:
    return any(
        (isinstance(node, ast.FunctionDef) and node.name == "setup")
        or (isinstance(node, ast.alias) and (node.asname or node.name) == "setup")
        for node in ast.walk(tree)
    )
