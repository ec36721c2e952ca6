"""Makes docs/top.svg from scripted agents in three processes: python -m tests.cli.top_picture"""

import asyncio
import multiprocessing
import random
import re
import threading
import time

from pyobserver import EventHub, ObserverHost
from pyobserver.cli.demo.agent import run_agent
from pyobserver.cli.sources import Source
from pyobserver.cli.top.board import HISTORY_S
from pyobserver.cli.top.dashboard import Dashboard
from pyobserver.cli.top.feed import BoardFeed
from tests.support import ROOT

HUB = "scripted-agents"


def start_agents(seed):
    chance, host = random.Random(seed), ObserverHost()
    with EventHub(name=HUB) as hub:
        host.register(hub)
        while True:
            speed = chance.uniform(0.2, 0.7)
            threading.Thread(target=run_agent, args=(host, speed), daemon=True).start()
            time.sleep(chance.expovariate(0.7))


async def take_picture():
    source = Source("hub", HUB)
    with source.open(follow=True) as events, BoardFeed(events) as feed:
        dashboard = Dashboard(source, feed)
        async with dashboard.run_test(size=(124, 36)) as pilot:
            await pilot.pause(HISTORY_S)
            await pilot.press("down", "down")
            return dashboard.export_screenshot(title=f"pyobserver top {HUB}")


if __name__ == "__main__":
    for seed in range(3):
        multiprocessing.Process(target=start_agents, args=[seed], daemon=True).start()
    # The picture must not fetch a font.
    picture = re.sub(r"@font-face \{.*?\}", "", asyncio.run(take_picture()), flags=re.DOTALL)
    (ROOT / "docs" / "top.svg").write_text(picture, encoding="utf-8")
