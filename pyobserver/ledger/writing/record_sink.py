"""The sink of a file whose lines are made by its observer."""

from __future__ import annotations

from pyobserver.ledger.writing.sink import MAX_WAITING_BYTES, Sink


class RecordSink(Sink):
    """Call these methods within a step.

    A step may be repeated, so a record with the same number as the last one is ignored.
    """

    def add(self, number: int, line: bytes) -> None:
        if self._closed:
            self.drop(number, "it is closed")
        elif len(self._outbox.waiting) >= MAX_WAITING_BYTES and not self._write():
            self.drop(number, str(self._error))
        elif not self.has_taken(number):
            self.steps.commit(self._books._replace(last_record=number), line)
            self._write()

    def drop(self, number: int, cause: str) -> None:
        if not self.has_taken(number):
            self.steps.commit(self._lose(self._books, 1, cause)._replace(last_record=number))

    def has_taken(self, number: int) -> bool:
        return self._books.last_record == number
