"""Drives `bonafide console` and its page, in Chromium."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from playwright.sync_api import Browser, ConsoleMessage, Locator, Page, expect, sync_playwright

from harness.bonafide import binary
from harness.peers import peer
from harness.sandbox import PATIENCE, Json, Sandbox, Word


@contextmanager
def chromium(sandbox: Sandbox) -> Iterator[Browser]:
    """In the sandbox's network namespace, like every process that the test starts."""
    program = peer("chromium") / "chromium"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        env: dict[str, str | float | bool] = {"PATH": os.environ["PATH"], "HOME": str(sandbox.directory)}
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"], env=env)
        try:
            yield browser
        finally:
            browser.close()


class Console:
    def __init__(self, sandbox: Sandbox, server: str, env: Mapping[str, Word] | None = None, port: int = 0) -> None:
        flags = ["--server", server, "--listen", f"127.0.0.1:{port}", "--output", "json"]
        self.process = sandbox.start("console", binary(), "console", *flags, env=env)
        self.link: str = self.process.read()["url"]
        self.origin, self.token = self.link.split("/#token=")

    def ask(self, view: str, key: str) -> tuple[int, Json]:
        """As its page does, with the link's token or a session's key."""
        with closing(HTTPConnection(self.origin.removeprefix("http://"), timeout=PATIENCE)) as connection:
            connection.request("GET", f"/api/{view}", headers={"authorization": f"Bearer {key}"})
            response = connection.getresponse()
            return response.status, json.load(response)


class Visitor:
    """A browser profile of its own that has opened the link. It notes every request, and all that goes wrong."""

    def __init__(self, browser: Browser, console: Console) -> None:
        self.console = console
        self.requests: list[tuple[str, dict[str, str]]] = []
        self.errors: list[str] = []
        self.context = browser.new_context(viewport={"width": 1280, "height": 800})
        self.context.on("request", lambda request: self.requests.append((request.url, request.headers)))
        self.context.on("weberror", lambda failure: self.errors.append(str(failure.error)))
        self.context.on("console", self._note)
        self.page: Page = self.context.new_page()
        self.page.goto(console.link)
        expect(self.page.get_by_role("heading", level=1)).to_be_visible()

    def _note(self, message: ConsoleMessage) -> None:
        # Chromium also logs each refusal that the page expects and shows.
        if message.type == "error" and "Failed to load resource" not in message.text:
            self.errors.append(message.text)

    def visit(self, view: str) -> None:
        self.page.get_by_role("navigation").get_by_role("link", name=view).click()
        expect(self.page.get_by_role("heading", level=1)).to_have_text(view)

    def panel(self, title: str) -> Locator:
        return self.page.get_by_role("region", name=title, exact=True)

    def rows(self, text: str = "") -> Locator:
        return self.page.locator("tbody tr").filter(has_text=text)

    def close(self) -> None:
        self.context.close()
        assert self.errors == []
        assert [url for url, _ in self.requests if not url.startswith(f"{self.console.origin}/")] == []
