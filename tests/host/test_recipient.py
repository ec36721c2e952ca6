"""What `register` says of an object that could never be told anything."""

import warnings
from types import SimpleNamespace
from unittest import mock

import pytest

from pyobserver import EventObserver, LoopObserver, ObserverHost


@pytest.mark.parametrize("thing", [42, "log", [], object(), SimpleNamespace(handle=print)])
def test_an_object_without_a_callback_gets_a_warning_at_the_callers_line(thing):
    host = ObserverHost()
    with pytest.warns(UserWarning, match=f"this {type(thing).__name__} has no callback") as caught:
        host.register(thing)
    assert [warning.filename for warning in caught] == [__file__]
    assert len(host) == 1


def test_a_near_miss_gets_only_its_own_warning():
    with pytest.warns(UserWarning, match="never called") as caught:
        ObserverHost().register(SimpleNamespace(on_text_detla=print))
    assert len(caught) == 1


@pytest.mark.parametrize(
    "make",
    [LoopObserver, EventObserver, ObserverHost, mock.Mock, lambda: SimpleNamespace(reset=int)],
)
def test_any_method_of_an_observer_will_do(make):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ObserverHost().register(make())
    assert caught == []
