"""The exports of the interpreter. It is saved with all its imports done, and has no files from which to import more."""

import builtins
import gc
import importlib
import io
import linecache
import os
from typing import Any, NoReturn

from componentize_py_types import Err
from wit_world.exports import guest
from wit_world.imports import host

import wvm
from wvm import _entry, _host

# A script can import these, and whatever they import in turn.
MODULES = """
    __future__ ast base64 bisect calendar collections.abc contextlib copy csv dataclasses datetime decimal enum fnmatch
    functools hashlib heapq hmac html ipaddress itertools json logging math operator pathlib random re secrets shlex
    statistics string struct textwrap time tomllib traceback typing unicodedata urllib.parse uuid warnings zlib
    _strptime encodings.ascii encodings.cp1252 encodings.idna encodings.latin_1 encodings.punycode
    encodings.unicode_escape encodings.utf_16 encodings.utf_16_be encodings.utf_16_le encodings.utf_8_sig
"""


class Host:
    def call(self, capability: str, args: str) -> str:
        try:
            return str(host.call(capability, args))
        except Err as error:
            raise wvm.Failure(error.value.message, kind=error.value.kind.name.lower()) from None

    def emit(self, event_type: str, data: str) -> None:
        try:
            host.emit(event_type, data)
        except Err as error:
            raise wvm.Failure(error.value.message, kind=error.value.kind.name.lower()) from None


class WitWorld:
    def load(self, script: bytes) -> None:
        _entry.load(script)


class Guest:
    def run(self, input: guest.Input) -> guest.Success:
        ended = _entry.run(input.junction, input.args, input.state, input.context)
        if ended.error is not None:
            raise Err(guest.Failure(ended.error, ended.output))
        return guest.Success(ended.output, ended.state)


def no_files(*args: Any, **named: Any) -> NoReturn:
    # An OSError would have `os.path.exists` say that a file of the host is not there.
    raise RuntimeError("a script sees the host's files only through `ctx.files`")


for name in MODULES.split():
    importlib.import_module(name)
for module, name in [(builtins, "open"), (io, "open"), *((os, it) for it in ("listdir", "lstat", "scandir", "stat"))]:
    setattr(module, name, no_files)
# A traceback must not look for the library's sources.
setattr(linecache, "updatecache", lambda *args, **named: [])
_host.connect(Host())
# Each instance shares these objects until it writes to them, as a collection would.
gc.collect()
gc.freeze()
