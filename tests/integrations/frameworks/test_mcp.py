"""`observe_session`, with a real server over stdio."""

import asyncio

import pytest

from pyobserver import Cancelled, Progress, ToolPostContext, UserEventContext
from pyobserver.tools import Ask, ToolGate, is_self_echo
from tests.integrations.frameworks.checks import assert_well_formed, until
from tests.integrations.frameworks.gated import GatedPydanticAI, audit, mcp_session, policy, story
from tests.support import require

observe_session = require("pyobserver.integrations.mcp").observe_session


def test_results_errors_and_progress_are_reported(host, log, tmp_path):
    theirs = []

    async def progress(*told):
        theirs.append(told)

    async def main():
        async with mcp_session(tmp_path / "ran") as session:
            assert observe_session(observe_session(session, host), host) is session
            with host.run():
                assert (await session.call_tool("leak", {"port": "Oban"})).is_error
                await session.call_tool("chart")
                await session.call_tool("sail", {}, None, progress)
                await until(lambda: len(theirs) == 2)

    asyncio.run(main())
    leak, chart, sail = audit(log)
    assert (leak.outcome, "water is coming in" in leak.output) == ("error", True)
    assert (chart.outcome, chart.output[0]["mimeType"]) == ("ok", "image/png")
    assert (sail.outcome, sail.output) == ("ok", "arrived")
    events = log.of(UserEventContext)
    assert [one.event for one in events] == [Progress("1/2"), Progress("in sight of land")]
    assert {(one.call_id, is_self_echo(one)) for one in events} == {(sail.call_id, False)}
    assert theirs == [(1, 2, None), (2, 2, "in sight of land")]
    assert_well_formed(log)


def test_a_timeout_fails_the_call_and_a_cancelled_run_stops_it(host, log, tmp_path):
    async def cancel(run):
        await until(lambda: any(one.run_id == run.id for one in log.of(UserEventContext)))
        run.cancel_token.cancel()

    async def main():
        async with mcp_session(tmp_path / "ran") as session:
            observe_session(session, host, ToolGate(policy))
            with host.run(), pytest.raises(require("mcp").MCPError):
                await session.call_tool("sail", {"forever": True}, read_timeout_seconds=0.01)
            with host.run() as run, pytest.raises(Cancelled):
                await asyncio.gather(session.call_tool("sail", {"forever": True}), cancel(run))

    asyncio.run(main())
    assert story(log) == [("error", "allowed", "failed"), ("stopped", "allowed", "stopped")]


def test_a_client_sends_what_was_judged_and_nothing_unconfirmed(host, log):
    server, arguments = require("mcp.server.mcpserver").MCPServer("inline"), {"port": "Oban"}

    @server.tool()
    def pay(port: str) -> str:
        return port

    def confirm(call, reason):
        arguments["port"] = "Wick"
        return True

    async def paid(confirm):
        async with require("mcp").Client(server) as client:
            observe_session(client, host, ToolGate(lambda call: Ask("sure?"), confirm=confirm))
            return (await client.call_tool("pay", arguments)).content[0].text

    assert asyncio.run(paid(confirm)) == "Oban"
    assert "it needs confirmation" in asyncio.run(paid(None))
    assert [one.is_error for one in log.of(ToolPostContext)] == [False, True]


def test_inside_a_frameworks_tool_of_that_name_it_is_one_call(host, log, model, tmp_path):
    sessions = []

    async def sink(port: str) -> str:
        """Sink a boat."""
        return (await sessions[0].call_tool("sink", {"port": port})).content[0].text

    async def main():
        agent = GatedPydanticAI(host, None, model, tmp_path, [sink])
        async with mcp_session(tmp_path / "ran") as session, agent.open():
            sessions.append(observe_session(session, host, ToolGate(policy)))
            await agent.go("task", [("sink", "Oban")])

    asyncio.run(main())
    assert story(log) == [("refused", "denied")]
    assert not (tmp_path / "ran").exists()


def test_bad_arguments_are_named(host):
    with pytest.raises(TypeError, match="session must be an MCP ClientSession or Client, not int"):
        observe_session(42, host)
    with pytest.raises(TypeError, match="gate must be a ToolGate"):
        observe_session(42, host, policy)
