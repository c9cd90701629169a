"""Prints the microseconds that libxml2 takes to parse and validate one event: libxml2.py SCHEMA EVENTS"""

import ctypes
import sys
import time

library = ctypes.CDLL("libxml2.so.2")
for name in ["xmlSchemaNewParserCtxt", "xmlSchemaParse", "xmlSchemaNewValidCtxt", "xmlReadMemory"]:
    getattr(library, name).restype = ctypes.c_void_p
read, validate, free = library.xmlReadMemory, library.xmlSchemaValidateDoc, library.xmlFreeDoc
for function, count in [(library.xmlSchemaParse, 1), (library.xmlSchemaNewValidCtxt, 1), (validate, 2), (free, 1)]:
    function.argtypes = [ctypes.c_void_p] * count

context = library.xmlSchemaNewValidCtxt(library.xmlSchemaParse(library.xmlSchemaNewParserCtxt(sys.argv[1].encode())))
with open(sys.argv[2], "rb") as file:
    events = file.read().splitlines()

start = time.perf_counter()
for event in events:
    document = read(event, len(event), None, None, 0)
    if validate(context, document) != 0:
        sys.exit("an event is not valid")
    free(document)
middle = time.perf_counter()
# The same calls with nothing to do: what Python adds.
for event in events:
    read(None, len(event), None, None, 0)
    validate(None, None)
    free(None)
print((2 * middle - start - time.perf_counter()) / len(events) * 1e6)
