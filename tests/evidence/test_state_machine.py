import collections

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from pyobserver import EventHub, ObserverHost, attach

ARENA_BYTES = 1024
HEADER_BYTES = 24  # the time, the summary, and one word of run id
deltas = st.text("aé", max_size=12) | st.integers(0, 380).map("x".__mul__)
with_readers = precondition(lambda self: self.readers)


class HubAgainstDeque(RuleBasedStateMachine):
    @initialize(capacity=st.integers(1, 20))
    def open(self, capacity):
        self.host = ObserverHost(raise_errors=True)
        self.turn = self.host.run(run_id="run").turn()
        self.hub = EventHub(capacity, arena_bytes=ARENA_BYTES)
        self.host.register(self.hub)
        self.held = collections.deque(maxlen=capacity)
        self.published = 0
        self.readers = []  # each is [subscription, the last seq that it has accounted for]

    def teardown(self):
        for sub, _ in getattr(self, "readers", []):
            sub.close()
        if hasattr(self, "hub"):
            self.hub.close()

    @rule(batch=st.lists(deltas, min_size=1, max_size=8), at_once=st.booleans())
    def publish(self, batch, at_once):
        if at_once:
            self.host.text_batch([self.turn] * len(batch), batch)
        for delta in batch:
            if not at_once:
                self.turn.text(delta)
            self.published += 1
            self.held.append((self.published, delta))
        while sum(HEADER_BYTES + -len(d.encode()) // 8 * -8 for _, d in self.held) > ARENA_BYTES:
            self.held.popleft()

    @rule(start=st.sampled_from(["now", "oldest"]))
    def subscribe(self, start):
        behind = len(self.held) if start == "oldest" else 0
        self.readers.append([self.hub.subscribe(start=start), self.published - behind])

    @with_readers
    @rule(data=st.data(), as_columns=st.booleans())
    def drain(self, data, as_columns):
        reader = self.readers[data.draw(st.integers(0, len(self.readers) - 1))]
        sub, missed_before = reader[0], reader[0].missed
        if as_columns:
            columns = sub.recv_columns(timeout=0)
            events = [columns.event(row) for row in range(len(columns))]
        else:
            events = sub.recv_batch(timeout=0)
        expected = [(seq, delta) for seq, delta in self.held if seq > reader[1]]
        assert [(seen.seq, seen.event.delta) for seen in events] == expected
        lost = self.published - reader[1] - len(expected)
        assert sub.missed - missed_before == sum(seen.missed for seen in events) == lost
        reader[1] = self.published

    @with_readers
    @rule(take_one=st.booleans())
    def hand_over_by_cursor(self, take_one):
        sub, last_seq = self.readers.pop(0)
        if take_one and (seen := sub.try_recv()):
            assert seen.seq == max(last_seq + 1, self.held[0][0])
            last_seq = seen.seq
        sub.close()
        self.readers.append([attach(self.hub.name, start=sub.cursor), last_seq])


TestHubAgainstDeque = HubAgainstDeque.TestCase
