"""Makes docs/watch.png from the README's first example: python -m tests.readme_picture

The program, the commands and the browser are real. The model is scripted, and so are its pauses.
"""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path
from unittest import mock

from tests.integrations.frameworks import scripted
from tests.support import ROOT, doc_examples

QUESTION = "Oslo or Rome for a walk today?"
ANSWER = "Rome. It is 17 °C and sunny there, while Oslo has sleet at 4 °C."


class Model(scripted.ScriptedModel):
    def __init__(self, pause_s):
        super().__init__()
        self.pause_s = pause_s
        calls = [(f"call_{city.lower()}", "weather", {"city": city}) for city in ("Oslo", "Rome")]
        self.script(
            QUESTION,
            scripted.Say(calls=calls, billing=self.usage(74, 46)),
            scripted.Say((ANSWER,), billing=self.usage(151, 24)),
        )

    @staticmethod
    def usage(tokens_in, tokens_out):
        return {
            "input_tokens": tokens_in,
            "output_tokens": tokens_out,
            "total_tokens": tokens_in + tokens_out,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }

    def reply_to(self, request):
        time.sleep(self.pause_s)
        with mock.patch.object(scripted, "MODEL", request.json["model"]):
            return super().reply_to(request)


@contextlib.contextmanager
def watched_and_served(folder, pause_s=0):
    """Follow the README in `folder`. Yield what the agent printed, and the server's address."""
    Path(folder, "agent.py").write_text(doc_examples("README.md")[0], encoding="utf-8")
    lines = doc_examples("README.md", "sh")[0].splitlines()
    _install, watch, serve = (shlex.split(line, comments=True) for line in lines)
    with Model(pause_s) as model:
        environment = os.environ | {
            "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
            "OPENAI_BASE_URL": model.url,
            "OPENAI_API_KEY": "test",
            "LANGSMITH_TRACING": "false",
        }
        options = {"cwd": folder, "env": environment, "encoding": "utf-8"}
        printed = subprocess.check_output(watch, **options)
    with subprocess.Popen([*serve, "--port=0"], stdout=subprocess.PIPE, **options) as server:
        try:
            yield printed, re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.kill()


def take_picture(url, path):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 440}, device_scale_factor=1.5)
        page.goto(url)
        page.get_by_role("link", name=QUESTION).click()
        page.get_by_role("treeitem").last.click()
        page.locator(".details").get_by_text(ANSWER).wait_for()
        page.screenshot(path=path, animations="disabled")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, watched_and_served(folder, 0.6) as (_, url):
        take_picture(url, ROOT / "docs" / "watch.png")
