"""How the JSON API behind the page holds up as a journal grows from 10,000 to 100,000 runs."""

import contextlib
import subprocess
import sys
import time

import httpx
import pytest

import pyobserver as po
from bench.test_runs import write_journal

SMALL, LARGE, DELTAS = 10_000, 100_000, 20
SMALLER = "itself on 10,000 runs"
LIMIT_MB = 300
LIMIT = f"a limit of {LIMIT_MB} MB"

pytestmark = pytest.mark.timeout(1800)


class Server:
    def __init__(self, folder):
        self.folder = folder
        command = [sys.executable, "-m", "pyobserver", "serve", str(folder), "--port", "0"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        url = self.process.stdout.readline().split()[-1]
        self.client = httpx.Client(base_url=url, trust_env=False, timeout=60)

    def get(self, url):
        return self.client.get(url).raise_for_status().json()

    def first_screen(self, newest_id):
        """The page's requests. They count once the list is full and has the newest end."""
        outcomes = {}
        while len(outcomes) < 50 or outcomes.get(newest_id) != "success":
            outcomes = {run["id"]: run["outcome"] for run in self.get("api/runs")["items"]}
        for route in ("status", "stats", "rate"):
            self.get(f"api/{route}")

    def wait_for(self, is_so):
        while not is_so(self.get("api/status")):
            time.sleep(0.05)

    def search(self, wanted, is_enough):
        page = self.get(f"api/runs?search={wanted}")
        while page["more"] and not is_enough(page["items"]):
            page = self.get(page["more"])
        return page["items"]

    def open(self, key):
        assert self.get(f"api/runs/{key}")["turns"]["total"] == 1

    def peak_mb(self):
        with open(f"/proc/{self.process.pid}/status") as status:
            return int(status.read().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def close(self):
        self.client.close()
        self.process.terminate()
        self.process.communicate()


def took_ms(work, *args):
    began = time.perf_counter()
    work(*args)
    return (time.perf_counter() - began) * 1000


@pytest.fixture(scope="module")
def journals(tmp_path_factory):
    """The folder of each size, and the id of one of its newest runs."""
    folders = {runs: tmp_path_factory.mktemp("journal") for runs in (SMALL, LARGE)}
    return {runs: (folder, write_journal(folder, runs, DELTAS)) for runs, folder in folders.items()}


def compare(race, work, cost, rounds=15):
    ours, peers = lambda: cost(LARGE), {SMALLER: lambda: cost(SMALL)}
    race(work, ours, peers, unit="ms", targets={SMALLER: 2}, rounds=rounds)


def test_the_first_screen_from_a_cold_start(race, journals):
    def cost(runs):
        folder, newest_id = journals[runs]
        with contextlib.closing(Server(folder)) as server:
            return took_ms(server.first_screen, newest_id)

    compare(race, "a new server's first list of 100,000 runs, with totals still growing", cost, 3)


@pytest.fixture(scope="module")
def servers(journals):
    """One of each size, which has indexed all of its journal."""
    with contextlib.ExitStack() as stack:
        servers = {}
        for runs, (folder, _) in journals.items():
            servers[runs] = server = stack.enter_context(contextlib.closing(Server(folder)))
            server.indexing_ms = took_ms(server.wait_for, lambda status: not status["indexing"])
            assert server.get("api/stats")["runs"] == server.get("api/runs")["total"] == runs
        yield servers


@pytest.fixture(scope="module")
def hosts(servers):
    """For each server, a host that adds to its journal."""
    with contextlib.ExitStack() as stack:
        hosts = {runs: po.ObserverHost() for runs in servers}
        for runs, host in hosts.items():
            hub = po.EventHub(name=f"page-{runs}", journal=servers[runs].folder)
            host.register(stack.enter_context(hub))
        yield hosts


@pytest.fixture(scope="module")
def middles(servers):
    return {runs: _middle(server) for runs, server in servers.items()}


def test_indexing_a_whole_journal(race, servers):
    race(
        "until the page's totals cover all of 100,000 runs",
        lambda: servers[LARGE].indexing_ms,
        {SMALLER: lambda: servers[SMALL].indexing_ms},
        unit="ms",
        rounds=1,
    )


def test_the_first_screen_after_a_new_run(race, servers, hosts):
    def cost(runs):
        before = (server := servers[runs]).get("api/status")["runs"]
        with hosts[runs].run() as run, run.turn("One more") as turn:
            turn.text("a"), turn.text("b"), turn.usage(1200, 2, model="gpt-4o")
            turn.tool("read_file", {}).result("")
        server.wait_for(lambda status: status["runs"] > before and not status["running"])
        return took_ms(server.first_screen, run.id)

    compare(race, "the page's first screen of 100,000 indexed runs, after a new one", cost)


def test_opening_a_run(race, servers, middles):
    keys = {runs: [one["key"] for one in middle] for runs, middle in middles.items()}

    def cost(runs):
        return took_ms(servers[runs].open, keys[runs].pop())

    compare(race, "opening one of 100,000 runs in the page", cost)


def test_a_search_shows_its_first_results_early(race, servers):
    # About one id in three thousand has these four digits.
    server, wanted = servers[LARGE], "c0de"
    assert server.search(wanted, bool)
    race(
        "the first result of a search for a rare word in 100,000 runs",
        lambda: took_ms(server.search, wanted, bool),
        {"the whole search": lambda: took_ms(server.search, wanted, lambda _: False)},
        unit="ms",
        rounds=3,
    )


def test_a_search_for_an_old_run(race, servers, middles):
    def cost(runs):
        wanted, began = middles[runs][0]["id"], time.perf_counter()
        assert [run["id"] for run in servers[runs].search(wanted, bool)] == [wanted]
        return (time.perf_counter() - began) * 1000

    work = "a search for the middle one of 100,000 runs"
    race(work, lambda: cost(LARGE), {SMALLER: lambda: cost(SMALL)}, unit="ms", rounds=3)


def test_the_memory(race, servers):
    race(
        "peak memory of `serve` on 100,000 runs",
        servers[LARGE].peak_mb,
        {LIMIT: lambda: LIMIT_MB},
        unit="MB",
        targets={LIMIT: 1},
        rounds=1,
    )


def test_the_memory_with_a_large_open_run(race, servers, hosts):
    """It comes last, since it raises the peak."""
    server = servers[LARGE]
    with hosts[LARGE].run() as run:
        for calls in range(100, 4001, 100):
            with run.turn() as turn:
                for number in range(100):
                    turn.tool("read_file", {}).result(f"{number:50000}")
            # It goes at the server's pace, so that no event is lost.
            while [one["calls"] for one in server.get(f"api/runs?id={run.id}")["items"]] != [calls]:
                time.sleep(0.02)
    race(
        "peak memory of `serve` on 100,000 runs and an open one with 200 MB of outputs",
        server.peak_mb,
        {LIMIT: lambda: LIMIT_MB},
        unit="MB",
        targets={LIMIT: 1},
        rounds=1,
    )


def _middle(server):
    """The middle run, and those just before it."""
    page = server.get("api/runs?limit=1000")
    for _ in range(page["total"] // 2000):
        page = server.get(page["more"])
    return page["items"]
