"""The two forms of a gate's `confirm`: a function, or an object with a method `ask`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, Protocol

from pyobserver._signals import suppress_own
from pyobserver.control.remote_confirm import RemoteConfirm
from pyobserver.events.values import ToolCall
from pyobserver.host.questions import Answer, Question


class Asker(Protocol):
    def ask(self, question: Question, /) -> Answer | Awaitable[Answer]: ...


Confirm = Callable[[ToolCall, str], bool | Awaitable[bool]] | Asker
# A framework's own way to ask, by pausing its run. It has the answer only once the run is resumed.
Pause = Callable[[Question], Answer | None]


def takes_questions(confirm: object) -> bool:
    # A callable such as a mock may claim to have any attribute, so its `ask` must really be
    # defined.
    is_real = not callable(confirm) or inspect.getattr_static(confirm, "ask", None) is not None
    return is_real and callable(getattr(confirm, "ask", None))


@contextlib.contextmanager
def asking(confirm: Any, question: Question) -> Iterator[Callable[[], Any] | None]:
    """Gives a function that asks and returns the reply, or None if there is nobody to ask.

    A `RemoteConfirm` lists its question on entry, so that anyone who sees the
    `confirmation_requested` decision finds the question pending. If a subclass overrides `ask`,
    listing is left to that method.
    """
    if confirm is None:
        yield None
    elif not takes_questions(confirm):
        yield partial(confirm, question.call, question.reason)
    else:
        with contextlib.ExitStack() as stack:
            ask: Callable[[], Any] = partial(confirm.ask, question)
            if getattr(confirm.ask, "__func__", None) is RemoteConfirm.ask:
                # If listing fails, `ask` meets the same fault, and the gate reports it then.
                with suppress_own(Exception):
                    ask = stack.enter_context(confirm._listing(question))
            yield ask


def answer_of(confirm: object, reply: object) -> Answer | TypeError:
    """The reply as an `Answer`, or a TypeError if it has another type.

    Truthiness will not do, since the string "no" is true as well.
    """
    if takes_questions(confirm):
        if isinstance(reply, Answer):
            return reply
        return TypeError(f"confirm.ask must return an Answer, not {reply!r:.80}")
    if isinstance(reply, bool):
        return Answer(reply)
    return TypeError(f"confirm must return True or False, not {reply!r:.80}")
