"""A client of the JSON API."""

import pyobserver as po
from tests.support import wait_until


def published():
    return sum(one.published for hub in po.list_hubs() for one in hub.producers)


class Api:
    def __init__(self, client):
        self.client = client

    def get(self, url, **query):
        reply = self.client.get(url, params=query or None)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def after(self, events):
        """Wait until it has read so many events, and is no longer indexing."""
        wait_until(lambda: self.get("api/stats")["events"] == events, 60)
        wait_until(lambda: not self.get("api/status")["indexing"])
        return self

    def items(self, page):
        """Those of a page and of all that follow it."""
        items = list(page["items"])
        while page["more"]:
            page = self.get(page["more"])
            items += page["items"]
        return items

    def all(self, url, **query):
        return self.items(self.get(url, **query))

    def ids(self, **query):
        return [run["id"] for run in self.all("api/runs", **query)]

    def whole(self, text):
        return text and (self.get(text["more"]) if text["more"] else text)["text"]

    def run(self, run_id):
        """The newest run of that id, once there is one."""
        wait_until(lambda: self.get("api/runs", id=run_id)["items"])
        return self.get(f"api/runs/{self.get('api/runs', id=run_id)['items'][0]['key']}")
