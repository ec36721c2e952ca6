"""A payload of short atoms is encoded without orjson, and must read back the same."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from pyobserver import CustomContext, EventHub, ObserverHost

ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**65), 2**65),
    st.floats(allow_nan=False, allow_infinity=False),
    st.integers(0, 10**16).map(lambda thousandths: thousandths / 1000),
    st.text(st.characters(max_codepoint=130), max_size=20),
)


@settings(max_examples=100)
@given(st.lists(ATOMS, min_size=1, max_size=30))
@example([0.001, 0.01, 0.1, 1.0, 10.05, 0.0, -0.0, 2**63 - 1, 2**63, '"', "\\", "\x7f"])
@example(["a" * length for length in range(380, 520)])
def test_atoms_cross_exactly(values):
    host = ObserverHost(raise_errors=True)
    with EventHub(256, arena_bytes=1 << 18) as hub:
        host.register(hub)
        subscription = hub.subscribe()
        for value in values:
            host.emit(CustomContext("x", value))
    assert [repr(seen.event.data) for seen in subscription] == list(map(repr, values))
