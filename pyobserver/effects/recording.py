"""The records of a run, in the order in which their dispatches began."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from pyobserver.effects import file
from pyobserver.effects.censor import Censor
from pyobserver.effects.codec import decode, encode, encode_request
from pyobserver.effects.credentials import Mask
from pyobserver.effects.record import ANSWER, CUT_SHORT, ERROR, FOLD, Record, Stored
from pyobserver.effects.redacting import redacted_record
from pyobserver.effects.values import CutShort, Effect, Failure, Origin, merge
from pyobserver.host.steps import call_all
from pyobserver.redaction.redactor import Redactor

# The record whose handler is running in this task or thread.
serving: ContextVar[Draft | None] = ContextVar("pyobserver_serving", default=None)

# All recordings and replayers share this lock, so that a fork can wait until no step is half done.
# It is reentrant, since the garbage collector may close a stream on a thread that holds it.
records_lock = threading.RLock()
os.register_at_fork(
    before=records_lock.acquire,
    after_in_parent=records_lock.release,
    after_in_child=records_lock.release,
)


class Recording:
    """Collects a record for each dispatch. Threads and tasks may share it.

    With `keep_events` a stream's items are kept one by one. Without it they are kept only joined.
    What `redact` matches is kept out of the records, but callers get their answers unchanged.
    """

    def __init__(self, *, keep_events: bool = True, redact: Redactor | None = None) -> None:
        self.keep_events = bool(keep_events)
        self._censor = None if redact is None else Censor(redact)
        self._is_redacted = redact is not None
        self._lock = records_lock
        self._entries: dict[str, Record | Draft] = {}
        self._begun = 0

    @property
    def records(self) -> list[Record]:
        """A snapshot of the records. A dispatch that is still open appears as cut short."""
        with self._lock:
            entries = list(self._entries.values())
            return [one if isinstance(one, Record) else one.snapshot() for one in entries]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a snapshot, atomically and with mode 0600. Missing folders are made."""
        records = [record._stored for record in self.records]
        file.write(Path(path), records, self.keep_events, self._is_redacted)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, redact: Redactor | None = None) -> Recording:
        """Read a saved recording, or raise `RecordingError`. More can be recorded into it.

        `redact` applies to new records, and to both sides when a `Replayer` matches requests.
        """
        records, keep_events, is_redacted = file.read(Path(path))
        recording = cls(keep_events=keep_events, redact=redact)
        recording._is_redacted |= is_redacted
        recording._entries = {stored.id: Record(stored) for stored in records}
        recording._begun = len(records)
        return recording

    def _add(self, draft: Draft, wanted_id: str) -> None:
        """Give the draft its id and its place. Adding it twice is harmless."""
        # Ids count up, so that recording the same run again changes none of them.
        with self._lock:
            while not draft.stored.id:
                if wanted_id and wanted_id not in self._entries:
                    draft.stored.id = wanted_id
                else:
                    self._begun += 1
                    wanted_id = str(self._begun)
            self._entries[draft.stored.id] = draft

    def __repr__(self) -> str:
        return f"<Recording of {len(self._entries)} records>"


class Draft:
    """A record that is being written. Its `WorldObserver` calls it under the recording's lock."""

    def __init__(self, recording: Recording, effect: Effect, mask: Mask | None) -> None:
        self._recording = recording
        self._mask = mask
        self._began = time.perf_counter()
        self._is_open = True
        self.stored = Stored("", effect.family, encode_request(effect.request))
        outer = serving.get()
        if outer is not None and outer._is_open and outer._recording is recording:
            self.stored.within = outer.stored.id

    def _keep(self, value: Any) -> Any:
        stored = encode(value)
        return stored if self._mask is None else self._mask(stored)

    def patch(self, effect: Effect) -> None:
        self.stored.request = encode_request(effect.request)

    def origin(self, origin: Origin) -> None:
        self.stored.origin = origin

    def publish(self, output: Any) -> None:
        self.stored.published = self._keep(output)

    def returned(self, answer: Any) -> None:
        self.stored.returned = self._keep(answer)

    def item(self, item: Any) -> None:
        stored, at_ms = self._keep(item), round((time.perf_counter() - self._began) * 1000, 1)
        self.stored.streamed = True
        # Both lists grow in one step, since a signal handler may save between any two bytecodes.
        call_all(partial(self.stored.sent.append, stored), partial(self.stored.at_ms.append, at_ms))

    def outcome(self, outcome: Any, is_fold: bool) -> None:
        if isinstance(outcome, Failure):
            self.stored.error, self.stored.ending = self._keep(outcome.error), ERROR
        elif isinstance(outcome, CutShort):
            self.stored.ending = CUT_SHORT
        elif is_fold:
            self.stored.ending = FOLD
        else:
            self.stored.answer, self.stored.ending = self._keep(outcome), ANSWER

    def snapshot(self) -> Record:
        stored, censor = self._copy(), self._recording._censor
        return Record(stored if censor is None else redacted_record(stored, censor))

    def _copy(self) -> Stored:
        stored = self.stored
        if self._recording.keep_events or not stored.streamed:
            sent = stored.sent if self._mask is None else self._mask.across(stored.sent)
            return dataclasses.replace(stored, sent=list(sent), at_ms=list(stored.at_ms))
        merged = [] if stored.ending == ANSWER else merge(decode(stored.sent))
        blocks = [self._keep(block) for block in merged]
        at_ms = stored.at_ms[-1:] * len(blocks)
        return dataclasses.replace(stored, sent=blocks, at_ms=at_ms, verbatim=False)

    def close(self, error: BaseException | None) -> None:
        self._is_open = False
        if error is not None and self.stored.error is None:
            self.stored.error = self._keep(error)
        self._recording._entries[self.stored.id] = self.snapshot()

    def forget(self) -> None:
        self._is_open = False
        self._recording._entries.pop(self.stored.id, None)
