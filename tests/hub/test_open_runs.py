import os

import pytest

from pyobserver import EventHub, ObserverHost, read_events


@pytest.mark.parametrize("by", ["name", "name and journal", "path"])
def test_a_reader_can_look_up_which_runs_are_open(tmp_path, hub_folder, by):
    host = ObserverHost()
    with EventHub(8, name="chat", journal=None if by == "name" else tmp_path) as hub:
        host.register(hub)
        runs = [host.run() for _ in range(1000)]
        for run in runs[::2]:
            run.end()
        with read_events(tmp_path if by == "path" else "chat", follow=True) as reader:
            producer = reader.recv().producer
            shown = reader.open_runs(producer)
            assert [run.id in shown for run in runs[1::2]] == [True] * 500
            assert sum(run.id in shown for run in runs[::2]) <= 20
            assert reader.open_runs("1-0123456789ab") is None
            for run in runs[1::2]:
                run.end()
            assert not any(run.id in shown for run in runs)
    assert os.listdir(hub_folder) == []


def test_no_open_run_is_denied_when_there_are_more_than_the_table_holds():
    host = ObserverHost()
    with EventHub() as hub, hub.subscribe() as sub:
        host.register(hub)
        runs = [host.run() for _ in range(20_000)]
        shown = sub.open_runs(sub.recv().producer)
        for run in runs[:10_000]:
            run.end()
        assert all(run.id in shown for run in runs[10_000:])
        for run in runs[10_000:]:
            run.end()
        assert not any(run.id in shown for run in runs)
