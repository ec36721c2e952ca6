"""The file of a recording: a header, then for each record a request, its items and its end.

Each of these is one line of JSON, so that a diff shows the very chunk that changed. Times differ in
every run, so they are all kept together, on the record's last line.
"""

from __future__ import annotations

import codecs
import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pyobserver.effects import codec, damage
from pyobserver.effects.errors import RecordingError
from pyobserver.effects.record import ANSWER, ENDINGS, ERROR, Stored
from pyobserver.effects.values import Origin
from pyobserver.events.jsontext import dumps, loads

VERSION = 1
_KIND = "pyobserver.recording"
_MAX_PAUSE_MS = 1e10


def write(path: Path, records: Sequence[Stored], keep_events: bool, is_redacted: bool) -> None:
    """Replace the file in one step: a reader or a crash finds the old one or the new."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    header = {"kind": _KIND, "v": VERSION, "keep_events": keep_events, "records": len(records)}
    header |= _present(redacted=is_redacted or None)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".recording-")  # as 0600
    try:
        with open(descriptor, "wb") as out:
            out.write(dumps(header) + b"\n")
            out.writelines(dumps(row) + b"\n" for record in records for row in _rows(record))
            out.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def _rows(record: Stored) -> Iterator[dict[str, Any]]:
    start = _present(within=record.within, origin=record.origin and list(record.origin))
    if record.streamed:
        start["stream"] = "items" if record.verbatim else "fold"
    yield {"id": record.id, "family": record.family, **start, "request": record.request}
    for item in record.sent:
        yield {"item": item}
    end = {"end": record.ending} | ({"answer": record.answer} if record.ending == ANSWER else {})
    end |= _present(returned=record.returned)
    yield end | _present(error=record.error, published=record.published, at_ms=record.at_ms or None)


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def read(path: Path) -> tuple[list[Stored], bool, bool]:
    """The records, whether they were made with `keep_events`, and whether with `redact`."""
    lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    records: dict[str, Stored] = {}
    header = current = None
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            if header is None:
                header = _header(path, line)
            else:
                current = _take(_row(line), current, records)
        except RecordingError:
            raise
        except ValueError as error:
            raise RecordingError(f"{path} is damaged at line {number}: {error}") from None
    if header is None:
        raise RecordingError(f"{path} is damaged: it is empty, so record it again")
    if current is not None:
        raise RecordingError(f"{path} is damaged: it is cut off inside record {current.id}")
    if len(records) != header.get("records"):
        raise RecordingError(
            f"{path} is damaged: it holds {len(records)} records, "
            f"but its header says {header.get('records')!r}"
        )
    keep_events = header.get("keep_events") is not False
    return list(records.values()), keep_events, header.get("redacted") is True


def _header(path: Path, line: bytes) -> dict[str, Any]:
    if kind := damage.other_kind(line):
        raise RecordingError(f"{path} {kind}")
    header = _object(line)
    version = header.get("v")
    if header.get("kind") != _KIND:
        if header.keys() & {"family", "item", "end"}:
            raise ValueError("the header that comes before the records is missing")
        what = "a ledger: open it with read_ledger" if "seq" in header else "another kind of JSON"
        raise RecordingError(f"{path} is not a recording, but {what}")
    if type(version) is not int or version < 1:
        raise ValueError(f"the header's version is {version!r}, not a number from 1")
    if version > VERSION:
        raise RecordingError(
            f"{path} has format version {version}, which is newer than this pyobserver "
            f"reads ({VERSION}): upgrade pyobserver-hub, or record it again"
        )
    return header


def _object(line: bytes) -> dict[str, Any]:
    try:
        row = loads(line)
    except ValueError as error:
        raise ValueError(damage.cause(line, error)) from None
    if type(row) is not dict:
        raise ValueError("it is not a JSON object")
    return row


def _row(line: bytes) -> dict[str, Any]:
    row = _object(line)
    if row.get("kind") == _KIND:
        raise ValueError("a second header stands here, as if two recordings were joined")
    if b'"$"' in line:
        codec.check(row)
    return row


def _take(row: dict[str, Any], current: Stored | None, records: dict[str, Stored]) -> Stored | None:
    """Add a line to the open record, and return the record that is open after it."""
    if current is None:
        current = _start(row)
        if records.setdefault(current.id, current) is not current:
            raise ValueError(f"there is a record {current.id} already")
    elif "item" in row and current.streamed:
        current.sent.append(row["item"])
    else:
        _end(row, current)
        return None
    return current


def _start(row: dict[str, Any]) -> Stored:
    if not (type(row.get("id")) is type(row.get("family")) is str and "request" in row):
        raise ValueError("a record must start with its id, family and request")
    record = Stored(row["id"], row["family"], row["request"], row.get("within"))
    if (origin := row.get("origin")) is not None:
        if type(origin) is not list or len(origin) != len(Origin._fields):
            raise ValueError("an origin is a provider and a model")
        record.origin = Origin(*origin)
    record.streamed = "stream" in row
    record.verbatim = row.get("stream") != "fold"
    return record


def _end(row: dict[str, Any], record: Stored) -> None:
    if row.get("end") not in ENDINGS:
        raise ValueError(f"expected an item or the end of record {record.id}")
    record.ending, record.at_ms = row["end"], row.get("at_ms", [])
    record.answer, record.published = row.get("answer"), row.get("published")
    record.error, record.returned = row.get("error"), row.get("returned")
    if record.ending == ANSWER and "answer" not in row:
        raise ValueError(f"record {record.id} has no answer")
    if (record.ending == ERROR or "error" in row) and not codec.is_error(record.error):
        raise ValueError(f"record {record.id} has no readable error")
    if type(record.at_ms) is not list or not all(map(_is_time, record.at_ms)):
        raise ValueError(f"at_ms of record {record.id} is no list of milliseconds")
    if len(record.at_ms) != len(record.sent):
        raise ValueError(
            f"record {record.id} has {len(record.sent)} items, but {len(record.at_ms)} in at_ms"
        )


def _is_time(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < _MAX_PAUSE_MS
