"""A user's application: one file that defines setup(broker), and the modules beside it."""

import ast
from modulefinder import ModuleFinder
from pathlib import Path

from midge_host.build.firmware import compile_module
from midge_host.common.errors import CommandError


def compile_application(path: Path, architecture: str) -> dict[str, bytes]:
    """Return the application's .mpy files by relative path. The first is midge_app.mpy."""
    path = path.resolve()
    modules = {"midge_app.mpy": compile_module(path.name, path.read_bytes(), architecture)}
    finder = ModuleFinder([str(path.parent)], excludes=["midge"])
    try:
        finder.run_script(str(path))
    except SyntaxError as error:
        raise CommandError(f"{error.filename}, line {error.lineno}: {error.msg}") from None
    except AttributeError:  # how ModuleFinder meets a namespace package
        raise CommandError(f"{path.name} imports a folder that has no __init__.py") from None
    if not _defines_setup(ast.parse(path.read_bytes())):
        raise CommandError(f"{path.name} must define setup(broker), which is given the broker")
    for module in finder.modules.values():
        file = Path(vars(module)["__file__"] or path)
        if file != path and file.suffix == ".py":
            name = file.relative_to(path.parent)
            compiled = compile_module(name.as_posix(), file.read_bytes(), architecture)
            modules[name.with_suffix(".mpy").as_posix()] = compiled
    return modules


def _defines_setup(tree: ast.Module) -> bool:
    return any(
        (isinstance(node, ast.FunctionDef) and node.name == "setup")
        or (isinstance(node, ast.alias) and (node.asname or node.name) == "setup")
        for node in ast.walk(tree)
    )
