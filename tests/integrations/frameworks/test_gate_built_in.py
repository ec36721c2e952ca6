"""The gate before the tools that the Agents SDK carries out itself, which are no functions."""

import asyncio
import json

import pytest

from pyobserver.tools import Allow, Ask, Deny, ToolGate
from tests.integrations.frameworks.drivers import Agents
from tests.integrations.frameworks.gated import audit, story
from tests.integrations.frameworks.scripted import Say
from tests.support import require

ASKED = "confirmation_requested"
TYPING = {"type": "type", "text": "ls"}
COMMAND = {"type": "exec", "command": ["ls"], "env": {}}
DELETION = {"type": "delete_file", "path": "ls"}
OTHER = {"type": "delete_file", "path": "other"}


def item(type, **fields):
    return {"type": type, "id": "i1", "call_id": "c1", "status": "completed", **fields}


def computer_call(**fields):
    return item("computer_call", pending_safety_checks=[], **fields)


def patch_call(type, field, input, name="apply_patch"):
    return item(type, name=name, **{field: json.dumps(input)})


# What the model sends, and the tool and input that the policy must be shown.
CALLS = {
    "computer": (computer_call(action=TYPING), "computer_use_preview", TYPING),
    "computer, batch": (
        computer_call(actions=[TYPING]),
        "computer_use_preview",
        {"input": [TYPING]},
    ),
    "computer, batch beside an action": (
        computer_call(action={"type": "wait"}, actions=[TYPING]),
        "computer_use_preview",
        {"input": [TYPING]},
    ),
    "local shell": (item("local_shell_call", action=COMMAND), "local_shell", COMMAND),
    "shell": (item("shell_call", action={"commands": ["ls"]}), "shell", {"commands": ["ls"]}),
    "custom": (item("custom_tool_call", name="sql", input="ls"), "sql", {"input": "ls"}),
    "patch": (item("apply_patch_call", operation=DELETION), "apply_patch", DELETION),
    "patch, batch beside an operation": (
        item("apply_patch_call", operation=OTHER, operations=[DELETION]),
        "apply_patch",
        {"input": [DELETION]},
    ),
    "patch as a function": (
        patch_call("function_call", "arguments", DELETION),
        "apply_patch",
        DELETION,
    ),
    "patch as a custom tool of a like name": (
        patch_call("custom_tool_call", "input", DELETION, "apply_patch_v2"),
        "apply_patch",
        DELETION,
    ),
}
MAIN = ["computer", "local shell", "patch"]


class Desk:
    """An agent with each such tool. They note what they are given in `ran`."""

    def __init__(self, host, model, ruling, confirm=None, **patch_options):
        self.model, self.ruling, self.seen, self.ran, self.fault = model, ruling, [], [], None
        agents, desk = require("agents"), self
        self.driver = Agents(
            host, "responses", [], options={"gate": ToolGate(self, confirm=confirm)}
        )

        class Screen(agents.Computer):
            environment, dimensions = "ubuntu", (8, 8)
            click = double_click = drag = keypress = move = scroll = wait = None

            def screenshot(self):
                return "cGljdHVyZQ=="

            def type(self, text):
                desk.do(text)

        class Editor:
            def delete_file(self, operation):
                return desk.do(operation.path)

        self.driver.agent.tools += [
            agents.ComputerTool(Screen()),
            agents.LocalShellTool(lambda request: self.do(*request.data.action.command)),
            agents.ShellTool(executor=lambda request: self.do(*request.data.action.commands)),
            agents.CustomTool("sql", "Query.", lambda _, input: self.do(input)),
            agents.ApplyPatchTool(Editor(), **patch_options),
        ]

    def __call__(self, call):
        self.seen.append((call.name, call.input))
        return self.ruling

    def do(self, what):
        self.ran.append(what)
        if self.fault:
            raise self.fault
        return "did it"

    def run(self, *items, stream=False, then=None):
        """The last request's input. `then` takes the result, and may go on with the run."""

        async def main():
            async with self.driver.client:
                result = await self.driver("Go.", stream)
                if then:
                    await then(result)

        self.model.script("Go.", Say(items=items), Say(("Done.",)))
        asyncio.run(main())
        return self.model.requests[-1].json["input"]

    def refused(self, kind, **options):
        """Why the call did not run, as the model is told or, for a computer, the caller."""
        if not kind.startswith("computer"):
            return json.dumps(self.run(CALLS[kind][0], **options)[-1])
        with pytest.raises(require("agents").UserError) as caught:
            self.run(CALLS[kind][0], **options)
        return str(caught.value)


@pytest.mark.parametrize(
    ("kind", "stream"), [*((k, False) for k in CALLS), *((k, True) for k in MAIN)]
)
class TestEachKind:
    def test_an_allowed_call_runs_what_the_policy_was_shown(self, host, log, model, kind, stream):
        desk, (sent, *shown) = Desk(host, model, Allow()), CALLS[kind]
        assert desk.run(sent, stream=stream)[-1]["call_id"] == "c1"
        assert (desk.seen, desk.ran) == ([tuple(shown)], ["ls"])
        assert story(log) == [("ok", "allowed", "executed")]
        assert audit(log)[0].decisions[0].turn == 0

    def test_a_denied_call_never_runs(self, host, log, model, kind, stream):
        desk = Desk(host, model, Deny("not today"))
        assert "not today" in desk.refused(kind, stream=stream)
        assert (desk.ran, story(log)) == ([], [("refused", "denied")])


@pytest.mark.parametrize("kind", MAIN)
def test_a_confirmed_call_runs(host, log, model, kind):
    desk = Desk(host, model, Ask("sure?"), lambda call, reason: True)
    desk.run(CALLS[kind][0])
    assert (desk.ran, story(log)) == (["ls"], [("ok", ASKED, "confirmed", "executed")])


@pytest.mark.parametrize("confirm", [None, lambda call, reason: False], ids=["nobody", "no"])
@pytest.mark.parametrize("kind", MAIN)
def test_a_call_without_a_yes_never_runs(host, log, model, kind, confirm):
    desk = Desk(host, model, Ask("sure?"), confirm)
    desk.refused(kind)
    assert (desk.ran, story(log)) == ([], [("refused", ASKED, "rejected")])


@pytest.mark.parametrize("kind", [*MAIN, "shell"])
def test_a_tool_that_raises_has_failed(host, log, model, kind):
    desk = Desk(host, model, Allow())
    desk.fault = OSError("no room")
    if kind in ("patch", "shell"):
        desk.run(CALLS[kind][0])
    else:
        with pytest.raises(OSError, match="no room"):
            desk.run(CALLS[kind][0])
    assert story(log) == [("error", "allowed", "failed")]
    assert "no room" in audit(log)[0].decisions[-1].reason


def test_a_call_that_ran_stays_executed_when_the_next_fails_the_run(host, log, model):
    desk = Desk(host, model, Allow())
    broken = computer_call(action={"type": "wait"}) | {"id": "i2", "call_id": "c2"}
    with pytest.raises(require("agents").ModelBehaviorError):
        desk.run(CALLS["computer"][0], broken)
    assert story(log) == [("ok", "allowed", "executed"), ("error", "allowed", "failed")]


@pytest.mark.parametrize("kind", ["patch", "patch as a function"])
@pytest.mark.parametrize(
    ("answer", "ruling", "end"),
    [
        ("approve", Allow(), ("ok", "allowed", "executed")),
        ("approve", Deny("no"), ("refused", "denied")),
        ("reject", Allow(), ("refused", "rejected")),
    ],
)
def test_a_patch_is_judged_again_after_its_own_pause(host, log, model, kind, answer, ruling, end):
    desk = Desk(host, model, Allow(), needs_approval=True)
    agent = desk.driver.agent

    async def resume(paused):
        state = await require("agents").RunState.from_string(agent, paused.to_state().to_string())
        getattr(state, answer)(*state.get_interruptions())
        desk.ruling = ruling
        await desk.driver.runner.run(agent, state)

    desk.run(CALLS[kind][0], then=resume)
    assert story(log) == [("waiting", "allowed"), end]
    assert desk.ran == (["ls"] if end[0] == "ok" else [])


def test_a_refused_call_is_not_judged_again_when_another_has_paused(host, log, model):
    desk = Desk(host, model, Allow(), needs_approval=True)
    rulings = {"local_shell": Deny("not today"), "apply_patch": Allow()}
    desk.driver.runner = type(desk.driver.runner)(host, gate=ToolGate(lambda c: rulings[c.name]))

    async def resume(paused):
        state = paused.to_state()
        state.approve(*state.get_interruptions())
        await desk.driver.runner.run(desk.driver.agent, state)

    patch = CALLS["patch"][0] | {"id": "i2", "call_id": "c2"}
    told = desk.run(CALLS["local shell"][0], patch, then=resume)
    (refusal,) = (one for one in told if one.get("type") == "local_shell_call_output")
    assert "not today" in refusal["output"]
    assert (desk.ran, story(log).count(("refused", "denied"))) == (["ls"], 1)
