import pyobserver as po
from pyobserver.feed.history import History
from pyobserver.runs.ends import REMEMBERED_ENDS
from tests.cli.helpers import stamped


def test_a_late_event_replaces_no_run_that_is_still_held():
    ids = map(str, range(REMEMBERED_ENDS + 1))
    events = [
        e for i in ids for e in (po.RunStartContext(run_id=i), po.RunEndContext(True, run_id=i))
    ]
    events += [po.TextDeltaContext(0, "late", run_id="0"), po.TurnStartContext(5, run_id="0")]
    (history := History(1 << 30, 60)).add(stamped(*events))
    assert [seen.kind for seen in history.find("0").read(0)[0]] == ["run.start", "run.end"]
