"""A program that reports each call of its methods as an XML event: scheduler.py INGEST_URL TOKEN"""

import functools
import sys
import urllib.request
import xml.etree.ElementTree as xml
from collections.abc import Callable
from datetime import datetime, timezone

ENVELOPE = "{urn:example:envelope}"
CALL = "{urn:example:method-call}"
TAGS = {bool: "bool", int: "int", float: "float"}


def describe(owner: str, method: str, params: dict[str, object]) -> bytes:
    event = xml.Element(ENVELOPE + "event")
    xml.SubElement(event, ENVELOPE + "program").text = "scheduler"
    xml.SubElement(event, ENVELOPE + "sent").text = datetime.now(timezone.utc).isoformat()
    call = xml.SubElement(xml.SubElement(event, ENVELOPE + "body"), CALL + "methodCall")
    xml.SubElement(call, CALL + "class").text = owner
    xml.SubElement(call, CALL + "method").text = method
    for name, value in params.items():
        typed = xml.SubElement(xml.SubElement(call, CALL + "param", name=name), CALL + TAGS.get(type(value), "string"))
        typed.text = str(value).lower() if isinstance(value, bool) else str(value)
    document: bytes = xml.tostring(event, encoding="utf-8", xml_declaration=True)
    return document


def reported(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def call(self: "Scheduler", **params: object) -> None:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/xml"}
        body = describe(type(self).__name__, method.__name__, params)
        urllib.request.urlopen(urllib.request.Request(f"{self.ingest}/v1/events", body, headers), timeout=30).close()
        method(self, **params)

    return call


class Scheduler:
    def __init__(self, ingest: str, token: str) -> None:
        self.ingest, self.token = ingest, token
        self.jobs: dict[int, tuple[str, float]] = {}

    @reported
    def submit(self, job_id: int, command: str, urgent: bool) -> None:
        self.jobs[job_id] = ("urgent" if urgent else "queued", 0.0)
        print(f"job {job_id}: {command}")

    @reported
    def set_status(self, job_id: int, status: str, seconds: float) -> None:
        self.jobs[job_id] = (status, seconds)
        print(f"job {job_id}: {status}")


if __name__ == "__main__":
    scheduler = Scheduler(*sys.argv[1:])
    for job, outcome in [(6, "done"), (7, "failed")]:
        scheduler.submit(job_id=job, command="report --to <ops> & wait", urgent=False)
        scheduler.set_status(job_id=job, status=outcome, seconds=1.5)
