"""A file that is either being recorded or replayed, and dispatchers for any such source."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeAlias

from pyobserver.effects.dispatcher import Dispatcher, Handler
from pyobserver.effects.errors import ReplayMismatch
from pyobserver.effects.network import NetworkGuard, refusal
from pyobserver.effects.recording import Recording
from pyobserver.effects.replayer import Replayer
from pyobserver.effects.values import Layer
from pyobserver.host.host import ObserverHost
from pyobserver.redaction.redactor import Redactor

# The cassettes whose `with` is open, innermost last. This is not a context variable, since tools
# may run on threads that the test did not start.
in_use: list[Cassette] = []


class Cassette:
    """With `record`, records calls and saves them to `path`. Otherwise replays `path`.

    Inside its `with`, tools under a bare `@recorded` use it. Leaving the `with` raises the first
    mismatch, even one that was swallowed. A run that fails never replaces an existing file.

    While it replays, `block_network` refuses connections and name look-ups beyond loopback and
    `allow_hosts`. Leaving the `with` then raises the first refusal too.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        record: bool = False,
        keep_events: bool = True,
        match: Literal["request", "order"] = "request",
        ignore: Iterable[str] = (),
        pace: bool = False,
        redact: Redactor | None = None,
        block_network: bool = False,
        allow_hosts: Iterable[str] = (),
    ) -> None:
        self.path = Path(path)
        self.is_recording = record
        if not record and self.path.exists():
            self.recording = Recording.load(path, redact=redact)
        else:
            self.recording = Recording(keep_events=keep_events, redact=redact)
        self._replayer = Replayer(self.recording, match=match, ignore=ignore, pace=pace)
        self._network = NetworkGuard(block_network, allow_hosts)

    @property
    def source(self) -> Recording | Replayer:
        """The `Recording` while it records, and otherwise its `Replayer`."""
        return self.recording if self.is_recording else self._replayer

    @property
    def mismatches(self) -> list[ReplayMismatch]:
        """The calls that no record matched. Clear the list if the test meant to cause them."""
        return self._replayer.mismatches

    def assert_all_used(self) -> None:
        """As `Replayer.assert_all_used`. While recording it passes."""
        self._replayer.assert_all_used()

    def dispatcher(
        self, handler: Handler, *, layers: Iterable[Layer] = (), witness: ObserverHost | None = None
    ) -> Dispatcher:
        """A `Dispatcher` that records `handler`, or replays the cassette in its place."""
        return dispatcher_for(self, handler, layers, witness)

    def __enter__(self) -> Cassette:
        self._insert(watch_network=self._network.block)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._eject(failed=error is not None)
        if error is None or isinstance(error, Exception):
            if self.mismatches:
                raise self.mismatches[0]
            if self._network.attempts:
                raise refusal(self._network.attempts[0])

    def _insert(self, watch_network: bool) -> None:
        if watch_network and not self.is_recording:
            self._network.start()
        in_use.append(self)

    def _eject(self, failed: bool) -> None:
        in_use.remove(self)
        self._network.stop()
        if self.is_recording and not (failed and self.path.exists()):
            self.recording.save(self.path)

    def __repr__(self) -> str:
        return f"<Cassette {'recording' if self.is_recording else 'replaying'} {self.path}>"


Source: TypeAlias = Recording | Replayer | Cassette


def unwrap(source: Source) -> Recording | Replayer:
    if not isinstance(source, Source):
        raise TypeError(f"expected a Recording, a Replayer or a Cassette, not {source!r}")
    return source.source if isinstance(source, Cassette) else source


def dispatcher_for(
    source: Source, live: Handler, layers: Iterable[Layer], witness: ObserverHost | None
) -> Dispatcher:
    source = unwrap(source)
    if isinstance(source, Replayer):
        return Dispatcher(source, layers=layers, witness=witness)
    return Dispatcher(live, layers=layers, recording=source, witness=witness)
