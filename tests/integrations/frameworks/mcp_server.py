"""An MCP server over stdio. It notes each tool that runs in the file that it is given."""

import sys

import anyio
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("harbour", log_level="CRITICAL")


def note(name):
    with open(sys.argv[1], "a", encoding="utf-8") as file:
        print(name, file=file)


@server.tool()
def look(port: str, days: int = 1) -> str:
    note(f"look:{port}")
    return f"calm at {port}"


@server.tool()
def pay(port: str, days: int = 1) -> str:
    note(f"pay:{port}")
    return f"paid at {port}"


@server.tool()
def sink(port: str) -> str:
    note(f"sink:{port}")
    return "sunk"


@server.tool()
def odd(port: str) -> str:
    note(f"odd:{port}")
    return "odd"


@server.tool()
def leak(port: str) -> str:
    note(f"leak:{port}")
    raise ToolError("water is coming in")


@server.tool()
def chart() -> Image:
    return Image(data=b"map", format="png")


@server.tool()
async def sail(ctx: Context, forever: bool = False) -> str:
    await ctx.report_progress(1, 2)
    await ctx.report_progress(2, 2, "in sight of land")
    if forever:
        await anyio.sleep_forever()
    return "arrived"


server.run()
