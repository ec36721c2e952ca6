"""Which tool calls the client is shown as the server's, and which are left for it to run."""

from __future__ import annotations

import itertools
import math

from pyobserver.encoders.replies import truncated
from pyobserver.encoders.writer import Call, Writer
from pyobserver.events.contexts import ResponseContext
from pyobserver.events.convert import to_json_value
from pyobserver.events.values import ToolCall
from pyobserver.runs import CallState


class Calls:
    """The run's tool calls.

    A call is held back while it is only `requested`, since nobody knows yet who will run it.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._held: dict[CallState, Call] = {}
        self._open: dict[CallState, Call] = {}
        self._client_ids: dict[str, str] = {}
        self._numbers = itertools.count(1)
        self._count = 0
        # For each turn, how many calls the run had when the turn's model call began, as far as is
        # known.
        self._earlier: dict[int | None, int] = {}
        self._answered: set[int] = set()

    def add(self, state: CallState) -> None:
        self._held[state] = Call(state, self._count)
        self._earlier.setdefault(state.turn, self._count)
        self._count += 1

    def await_reply(self, turn: int) -> None:
        self._earlier[turn] = self._count
        self._answered.discard(turn)

    def begin_reply(self, turn: int) -> None:
        """A new reply begins, so the model no longer waits for the calls from before its request.

        The calls of a turn that streams at the same time as this one still stand.
        """
        earlier = math.inf if turn in self._answered else self._earlier.get(turn, math.inf)
        for call in self._held.values():
            call.is_asked &= call.number >= earlier

    def client_id(self, call_id: str) -> str:
        return self._client_ids.get(call_id, call_id)

    def respond(self, response: ResponseContext, is_whole: bool, is_truncated: bool) -> None:
        """Mark the calls that this response asks for.

        The tracker's list cannot tell: it keeps a failed reply's calls too, and merges a retry's
        equal calls into them.
        """
        asked = [
            (str(one.call_id), to_json_value(one.input))
            for one in response.tool_calls
            if isinstance(one, ToolCall)
        ]
        for state, call in self._held.items():
            if state.turn == response.turn and (state.call_id, state.input) in asked:
                call.is_asked, call.is_truncated = is_whole, is_truncated
        self._answered.add(response.turn)

    def receive(self, state: CallState, is_truncated: bool) -> None:
        if call := self._held.get(state):
            call.is_asked, call.is_truncated = True, is_truncated

    def reset(self, turn: int) -> None:
        for state, call in self._held.items():
            call.is_asked &= state.turn != turn
        self.await_reply(turn)

    def update(self, state: CallState) -> None:
        if state.outcome == "requested":
            return
        if call := self._held.pop(state, None):
            self._open[state] = self._name(call)
            for request in self._held.values():
                request.is_taken_up |= _may_stand_for(call, request)
        # A gate's last decision comes before the result. Wait for the result, which has the output.
        if state.is_over or state.outcome in ("running", "waiting"):
            self._tell(state, state.outcome)
        elif state in self._open and self._open[state].told == "requested":
            self._tell(state, "running")

    def _tell(self, state: CallState, outcome: str) -> None:
        if (call := self._open.get(state)) and call.told != outcome:
            before, call.told = call.told, outcome
            self._writer.show_call(call, before)
            if outcome not in ("running", "waiting"):
                del self._open[state]

    def _name(self, call: Call) -> Call:
        """Give the call an id that is unique for the client.

        Clients merge calls that share an id, and some providers give none, or `call_0` in each
        turn.
        """
        given, used = call.state.call_id, self._writer.used_call_ids
        call.id = given
        while not call.id or call.id in used:
            call.id = f"{given or 'call'}_{next(self._numbers)}"
        used.add(call.id)
        self._client_ids[given] = call.id
        return call

    def settle(self, is_paused: bool) -> list[Call]:
        """End the calls that the client would wait for in vain.

        Returns the calls that stay open, since they wait for an answer in a paused run.
        """
        for state in list(self._open):
            outcome = state.outcome
            if outcome == "running" or (outcome == "waiting" and not is_paused):
                outcome = "unfinished"
            self._tell(state, outcome)
        return list(self._open.values())

    def requested(self) -> list[Call]:
        calls = [call for call in self._held.values() if call.is_asked and not call.is_taken_up]
        if any(call.is_truncated for call in calls):
            raise truncated("the input of a tool call")
        return [self._name(call) for call in calls]


def _may_stand_for(taken_up: Call, request: Call) -> bool:
    """Whether `taken_up` is the loop's own report of the call that the model asked for.

    A loop may report a call in another turn, or under an id of its own.
    """
    ours, theirs = taken_up.state, request.state
    if ours.call_id and ours.call_id == theirs.call_id:
        return True
    # A model may ask for the same thing twice, and then the ids tell which one this is.
    if ours.call_id and taken_up.is_asked:
        return False
    return ours.tool == theirs.tool and (ours.input is None or ours.input == request.input)
