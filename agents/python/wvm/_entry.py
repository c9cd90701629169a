"""Where the host enters a script: it runs the script, finds the junction, and says why that failed if it does."""

import base64
import json
import linecache
import marshal
import random
import sys
import traceback
import types
from typing import Any, NamedTuple, Optional

from . import _lint, declare
from ._host import Failure, encode
from .context import Context
from .route import Route

FILE = "worklet.py"

_script = b""


class Ended(NamedTuple):
    output: str
    state: Optional[str] = None
    error: Optional[str] = None


def load(script: bytes) -> None:
    global _script
    _script = script


def _execute(source: str, code: types.CodeType) -> dict[str, Any]:
    linecache.cache[FILE] = (len(source), None, source.splitlines(True), FILE)
    module = sys.modules["worklet"] = types.ModuleType("worklet")
    exec(code, vars(module))
    return vars(module)


def _build(source: str) -> Any:
    """Compiles a script, and runs its top level to learn what it declares."""
    code = compile(source, FILE, "exec", dont_inherit=True)
    script = base64.b64encode(marshal.dumps((source, code))).decode()
    mistakes = _lint.mistakes(source, _execute(source, code))
    if mistakes:
        raise Failure("\n".join(f"{FILE}:{line}: {why}" for line, why in mistakes))
    return {"script": script, "names": list(declare.functions), "program": declare.describe()}


def _call(function: Any, first: Any, args: dict[str, Any]) -> Any:
    try:
        return function(first, **args)
    except TypeError:
        # The error is the caller's only if the arguments do not fit the signature.
        try:
            declare.bind(function, (), args)
        except TypeError as mismatch:
            raise Failure(str(mismatch)) from None
        raise


def _encode(what: str, value: Any) -> str:
    try:
        return encode(value)
    except (TypeError, ValueError) as why:
        raise Failure(f"{what} must be what JSON can hold: {why}") from None


def _run(name: str, args: Any, state: str, about: Any) -> Ended:
    if name == "(build)":
        return Ended(_encode("the keys of a decorator", _build(args)))
    _execute(*marshal.loads(_script))
    if name == "(route)":
        [route] = declare.routes
        return Ended(_encode("what the route returns", _call(route, Route(about), args)))
    if name not in declare.functions:
        raise Failure(f"the script has no junction `{name}`")
    context = Context(about, json.loads(state))
    output = _encode("the output", _call(declare.functions[name], context, args))
    after = _encode("the state", context.state)
    return Ended(output, None if after == encode(json.loads(state)) else after)


def _explain(error: BaseException) -> str:
    """Logs a traceback with the script's own lines alone, and gives the error in one line that says where it was."""
    if isinstance(error, ModuleNotFoundError):
        error.msg += ": a script has only `wvm` and the modules that the manual lists"
    report = traceback.TracebackException.from_exception(error)
    chained: Optional[traceback.TracebackException] = report
    while chained:
        chained.stack = traceback.StackSummary.from_list([it for it in chained.stack if it.filename == FILE])
        chained = chained.__cause__ or chained.__context__
    print("".join(report.format()), end="")
    if isinstance(error, SyntaxError) and error.filename == FILE:
        return f"{FILE}:{error.lineno}: {type(error).__name__}: {error.msg}"
    place = f"{FILE}:{report.stack[-1].lineno}: " if report.stack else ""
    return place + next(report.format_exception_only()).strip()


def run(name: str, args: str, state: str, about: str) -> Ended:
    # Every instance starts from the same saved memory, and so would draw the same numbers.
    random.seed()
    try:
        return _run(name, json.loads(args), state, json.loads(about))
    except Failure as failure:
        output = {"undo": failure.undo} if name == "(route)" else failure.output
        return Ended(json.dumps(output, default=repr), error=str(failure))
    except BaseException as error:
        return Ended("null", error=_explain(error))
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
