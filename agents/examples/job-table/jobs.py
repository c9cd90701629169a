#!/usr/bin/env python3
"""Offers a SQLite table of jobs as an adapter: jobs.py DATABASE PORT, with the secret in JOBS_TOKEN."""

import hmac
import json
import os
import sqlite3
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any, Callable

Json = dict[str, Any]
LARGEST_REQUEST = 1 << 20

db = sqlite3.connect(sys.argv[1])
db.execute("CREATE TABLE IF NOT EXISTS jobs (id INTEGER PRIMARY KEY, state TEXT NOT NULL, started REAL)")


def stuck(args: Json) -> Json:
    before = time.time() - 60 * float(args["minutes"])
    rows = db.execute("SELECT id FROM jobs WHERE state = 'running' AND started < ? LIMIT 1000", [before])
    return {"ids": [row[0] for row in rows]}


def requeue(args: Json) -> Json:
    with db:
        sql = "UPDATE jobs SET state = 'queued', started = NULL WHERE id = ? AND state = 'running'"
        return {"requeued": db.executemany(sql, [[int(job)] for job in args["ids"]]).rowcount}


OPERATIONS: dict[str, Callable[[Json], Json]] = {"/stuck": stuck, "/requeue": requeue}
AUTHORIZATION = f"Bearer {os.environ['JOBS_TOKEN']}".encode()


class Handler(BaseHTTPRequestHandler):
    timeout = 10

    def do_POST(self) -> None:
        status, answer = self.perform()
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def perform(self) -> tuple[int, Json]:
        try:
            body = self.rfile.read(max(0, min(int(self.headers["Content-Length"]), LARGEST_REQUEST)))
            if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), AUTHORIZATION):
                return 401, {"error": "wrong token"}
            if self.path not in OPERATIONS:
                return 404, {"error": "no such operation"}
            return 200, OPERATIONS[self.path](json.loads(body))
        except (KeyError, TypeError, ValueError) as error:
            return 400, {"error": f"bad arguments: {error!r}"}


HTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
