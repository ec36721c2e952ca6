"""How the JSON API behind the page holds up as a journal grows from 10,000 to 100,000 runs."""

import contextlib
import subprocess
import sys
import time

import httpx
import pytest

from bench.test_runs import write_journal

SMALL, LARGE, DELTAS = 10_000, 100_000, 20
SMALLER = "itself on 10,000 runs"
LIMIT_MB = 300

pytestmark = pytest.mark.timeout(1800)


class Server:
    def __init__(self, folder):
        command = [sys.executable, "-m", "pyobserver", "serve", str(folder), "--port", "0"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        url = self.process.stdout.readline().split()[-1]
        self.client = httpx.Client(base_url=url, trust_env=False, timeout=60)

    def get(self, url):
        return self.client.get(url).raise_for_status().json()

    def first_screen(self, newest_id):
        """It counts only once it is full, and has the newest runs with their ends."""
        outcomes = {}
        while len(outcomes) < 50 or outcomes.get(newest_id) != "success":
            outcomes = {run["id"]: run["outcome"] for run in self.get("api/runs")["items"]}
        for route in ("status", "stats", "series"):
            self.get(f"api/{route}")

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

    compare(race, "the page's first screen of 100,000 runs, once a new server listens", cost, 5)


@pytest.fixture(scope="module")
def servers(journals):
    """One of each size, which has indexed all of its journal."""
    with contextlib.ExitStack() as stack:
        servers = {}
        for runs, (folder, _) in journals.items():
            servers[runs] = server = stack.enter_context(contextlib.closing(Server(folder)))
            while server.get("api/status")["indexing"]:
                time.sleep(1)
            assert server.get("api/stats")["runs"] == server.get("api/runs")["total"] == runs
        yield servers


def test_the_first_screen_once_indexed(race, journals, servers):
    def cost(runs):
        return took_ms(servers[runs].first_screen, journals[runs][1])

    compare(race, "the page's first screen of 100,000 indexed runs", cost)


def test_opening_a_run(race, servers):
    keys = {runs: [one["key"] for one in _middle(server)] for runs, server in servers.items()}

    def cost(runs):
        return took_ms(servers[runs].open, keys[runs].pop())

    compare(race, "opening one of 100,000 runs in the page", cost)


def test_a_search_shows_its_first_results_early(race, journals, servers):
    server, wanted = servers[LARGE], journals[LARGE][1]

    def search(is_whole):
        page = server.get(f"api/runs?search={wanted}")
        assert [run["id"] for run in page["items"]] == [wanted]
        while is_whole and page["more"]:
            page = server.get(page["more"])

    race(
        "the first result of a search through 100,000 runs",
        lambda: took_ms(search, False),
        {"the whole search": lambda: took_ms(search, True)},
        unit="ms",
        rounds=5,
    )


def test_the_memory(race, servers):
    limit = f"a limit of {LIMIT_MB} MB"
    race(
        "peak memory of `serve` on 100,000 runs",
        servers[LARGE].peak_mb,
        {limit: lambda: LIMIT_MB},
        unit="MB",
        targets={limit: 1},
        rounds=1,
    )


def _middle(server):
    points = server.get("api/series")["points"]
    return server.get(f"api/runs?until={points[len(points) // 2]['at'] + 999}")["items"]
