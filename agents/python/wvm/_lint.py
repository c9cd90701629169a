"""Finds, before a script is signed, the mistakes that Python would pass over or meet only halfway through a run."""

import ast
import inspect
import sys
from typing import Any, Iterator, Optional

from . import declare

_VISITS = ("on", "any", "each", "all")
_ENDINGS = ("run", "answered", "results")


def _method(node: ast.AST) -> Optional[str]:
    return node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None


def _first_method(node: ast.AST, routes: set[str]) -> Optional[str]:
    """The method of the route that a chain such as `route.on(...).undo(...)` begins with, if it is such a chain."""
    while isinstance(node, (ast.Call, ast.Attribute)):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            return node.attr if node.value.id in routes else None
        node = node.func if isinstance(node, ast.Call) else node.value
    return None


def _check_junction(call: ast.Call, place: int, names: dict[str, Any], local: set[str]) -> Iterator[str]:
    """Checks the junction that is this argument of a call, and the arguments after it."""
    if len(call.args) <= place or not isinstance(name := call.args[place], ast.Name) or name.id in local:
        return
    function = names.get(name.id)
    if not inspect.isfunction(function):
        return
    if function not in declare.junctions:
        yield f"`{name.id}` has no @wvm.junction"
    elif not any(isinstance(it, ast.Starred) for it in call.args) and all(it.arg for it in call.keywords):
        keywords = [str(keyword.arg) for keyword in call.keywords]
        try:
            declare.bind(function, tuple(call.args[place + 1:]), dict.fromkeys(keywords))
        except TypeError as why:
            yield str(why)


def _check_node(node: ast.AST, routes: set[str], names: dict[str, Any], local: set[str]) -> Iterator[str]:
    if isinstance(node, ast.Expr) and _first_method(node.value, routes) in _VISITS:
        if _method(node.value) not in _ENDINGS:
            yield "this step is never made: add `.run()`"
    elif isinstance(node, ast.Call) and (first := _first_method(node, routes)):
        if first == "approval" and _method(node) == "run":
            yield "`route.approval` waits by itself: remove `.run()`"
        elif first in _VISITS and _method(node) in (*_VISITS, "undo"):
            yield from _check_junction(node, 0 if _method(node) == "undo" else 1, names, local)


def _missing_imports(node: ast.AST) -> Iterator[tuple[int, str]]:
    """A script may try an import, so those in a `try` are left alone."""
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or "."]
        for module in (module for module in modules if module not in sys.modules):
            yield node.lineno, f"there is no module `{module}`: a script has only those that the manual lists"
    elif not isinstance(node, ast.Try):
        for child in ast.iter_child_nodes(node):
            yield from _missing_imports(child)


def mistakes(source: str, names: dict[str, Any]) -> list[tuple[int, str]]:
    """Each with its line. `names` has what the top level of the script has defined."""
    found = []
    for function in [*declare.functions.values(), *declare.routes]:
        if names.get(function.__name__, function) is not function:
            why = f"a decorator above wvm's would not count for `{function.__name__}`: put wvm's first"
            found.append((inspect.unwrap(function).__code__.co_firstlineno, why))
    if found:
        return found
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    routes = {"route", *(next(iter(inspect.signature(it).parameters), "") for it in declare.routes)}
    # A name that is assigned anywhere may stand for something else where it is used.
    local = {it.id for it in nodes if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store)}
    local |= {it.arg for it in nodes if isinstance(it, ast.arg)}
    for node in nodes if declare.routes else []:
        found += [(getattr(node, "lineno"), why) for why in _check_node(node, routes, names, local)]
    for definition in (it for it in tree.body if isinstance(it, (ast.FunctionDef, ast.ClassDef))):
        found += _missing_imports(definition)
    return sorted(found)
