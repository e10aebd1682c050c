"""The console's page in Chromium, with no route out. Every test also fails on a script error or a foreign request."""

import json
import os
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import closing

import pytest
from playwright.sync_api import Browser, expect

from harness.bonafide import Agent, Server, binary
from harness.console import Console, Visitor, chromium
from harness.federation import edge, polled
from harness.peers import TARGET
from harness.sandbox import PATIENCE, Sandbox, Word, eventually, sandboxed

MARKUP = '<img src="http://outside.test/x" onerror="alert(1)"><b>bold</b>'
VIEWS = ["Overview", "Edges", "Nodes", "Entries", "Rotations", "Revocations", "Migrations", "Proposals", "Audit"]
WORKERS = 120


def apply(server: Server, tables: list[str]) -> None:
    server.admin("apply", "-f", server.sandbox.write("apply.toml", "\n".join(tables)))


def trust(server: Server, domain: str, port: int, *flags: Word) -> Server:
    partner = Server(server.sandbox, "--federation-listen", f"127.0.0.1:{port}", domain=domain)
    offer = server.sandbox.write("offer", partner.admin("federation", "offer"))
    server.admin("federation", "add", "--offer", offer, "--allow", f"spiffe://{domain}/ns", *flags)
    polled(server, domain)
    return partner


def by_hand(server: Server, domain: str, grants: str = "") -> str:
    bundle = server.sandbox.directory / "roots.pem"
    if not bundle.exists():
        bundle.write_text(Server(server.sandbox, domain="other.test").admin("bundle", "show"))
    limits = f"allow = ['spiffe://{domain}']\ngrants = {{ {grants} }}"
    return f"[[edge]]\ntrust_domain = '{domain}'\nbundle_file = '{bundle}'\n{limits}"


@pytest.fixture(scope="module")
def shared() -> Iterator[Sandbox]:
    with sandboxed() as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def browser(shared: Sandbox) -> Iterator[Browser]:
    with chromium(shared) as browser:
        yield browser


@pytest.fixture(scope="module")
def prod(shared: Sandbox) -> Server:
    """A domain with something in every view. The node db-1 went away before the revocation."""
    server = Server(shared, "--refresh-hint", "10m", domain="prod.example")
    agents = [Agent(server, f"node-{name}") for name in ("web-1", "web-2", "db-1")]
    trust(server, "reports.partner", 8441, "--grant", "orders-api:OrderRead", "--grant", "orders-api:OrderList")
    trust(server, "billing.example", 8442, "--grant", "ledger-api:InvoiceWrite")
    lost = trust(server, "analytics.example", 8443, "--grant", "events-api:EventRead", "--revocation-bound", "3s")
    lost.process.kill()
    workers = [
        f"[[entry]]\nid = '{server.id(f'ns/payments/sa/worker-{number}')}'\nparent = '{agents[0].id}'\n"
        f"selectors = ['unix:uid:{1000 + number}']\nattributes = {{ tenant = 'tenant-{number % 3}' }}"
        for number in range(WORKERS)
    ]
    apply(server, [*workers, by_hand(server, "legacy.example")])
    agents[1].register("marked-up", "unix:uid:9", flags=["--hint", MARKUP, "--attribute", f"note={MARKUP}"])
    agents[2].process.kill()
    server.admin("revoke", "id", server.id("marked-up"), "--reason", MARKUP)
    secret = shared.write("key.txt", "k-7f3a9c1e5b8d42069a7c3e1f5d9b8a24")
    form = ("--form", "bearer", "--secret-file", secret, "--rounds", 1000)
    server.admin("migration", "create", "orders-key", "--audience", "orders-api", *form)
    server.admin("migration", "group", "orders-key", "payments", "--member", server.id("ns/payments"))
    server.admin("ksa", "invite", "--cluster", "east")
    server.admin("rotate", "jwt", "--skip-prompt")
    eventually(lambda: edge(server, "analytics.example")["state"] == "stale", "a stale edge")
    return server


def visitor_of(browser: Browser, server: Server) -> Visitor:
    return Visitor(browser, Console(server.sandbox, f"unix://{server.socket}"))


@pytest.fixture
def visitor(browser: Browser, prod: Server) -> Iterator[Visitor]:
    with closing(visitor_of(browser, prod)) as visitor:
        yield visitor


def test_the_link_works_once_and_leaves_no_trace(browser: Browser, visitor: Visitor) -> None:
    console, page = visitor.console, visitor.page
    expect(page).to_have_title("Overview · prod.example · Bonafide")
    assert console.token not in page.url
    assert visitor.context.cookies() == []
    assert [url for url, headers in visitor.requests if console.token in url + json.dumps(headers)] == [
        f"{console.origin}/api/session"
    ]
    assert console.token not in console.process.log.read_text()

    with closing(Visitor(browser, console)) as second:
        expect(second.page.get_by_role("alert")).to_contain_text("This link has been used")
        expect(second.page.locator("body")).not_to_contain_text("prod.example")
    page.reload()
    expect(visitor.panel("Trust domains")).to_contain_text("reports.partner")
    tab = visitor.context.new_page()
    tab.goto(f"{console.origin}/#/entries?search=worker-77")
    expect(tab.locator("tbody tr")).to_have_count(1)


def test_every_view_shows_the_domain(visitor: Visitor) -> None:
    page = visitor.page
    expect(visitor.panel("Status")).to_contain_text("2 of 3")
    expect(visitor.panel("Status")).to_contain_text("There is a single replica")
    spokes = visitor.panel("Trust domains").get_by_role("listitem")
    expect(spokes).to_have_text(
        [
            re.compile("analytics.example.*stale.*events-api:EventRead"),
            re.compile("billing.example.*fresh.*confirmed .* ago.*ledger-api:InvoiceWrite"),
            re.compile("legacy.example.*fresh.*set by hand.*authenticates only"),
            re.compile("reports.partner.*fresh.*orders-api:OrderRead"),
        ]
    )
    spokes.get_by_role("link", name="reports.partner").click()
    expect(visitor.rows()).to_have_text([re.compile("spiffe://reports.partner/ns")])

    visitor.visit("Nodes")
    expect(visitor.rows("web-1")).to_contain_text(re.compile("(?<!dis)connected"))
    page.get_by_label("Only lagging").check()
    expect(visitor.rows()).to_have_text([re.compile(r"db-1.*disconnected.*lacks the latest.*\d+ changes")])

    visitor.visit("Rotations")
    expect(visitor.rows("jwt").locator("[aria-current]")).to_have_text("publish")
    expect(visitor.rows("jwt")).to_contain_text("Waits for")
    expect(visitor.rows("x509")).to_contain_text("next in")
    page.get_by_role("link", name="east").click()
    expect(visitor.panel("Cluster east")).to_contain_text("none under way")

    visitor.visit("Revocations")
    page.get_by_role("link", name="2 of 3 nodes").click()
    expect(visitor.panel("Not confirmed").locator("tbody tr")).to_have_text([re.compile("db-1")])
    expect(visitor.panel("Confirmed").locator("tbody tr")).to_have_text([re.compile("web-")] * 2)

    visitor.visit("Migrations")
    expect(visitor.rows("orders-api").locator("[aria-current]")).to_have_text("observe")
    page.get_by_role("link", name="orders-key").click()
    expect(visitor.panel("Migration orders-key")).to_contain_text("Before it can be retired")
    expect(visitor.rows("payments")).to_contain_text("0%")

    visitor.visit("Audit")
    page.get_by_role("searchbox").fill("edge.add")
    expect(visitor.rows()).to_have_count(4)
    expect(visitor.rows("reports.partner")).to_contain_text("uid:0")


def test_markup_stays_text(visitor: Visitor) -> None:
    page = visitor.page
    for view, search in [("Entries", "<b>bold"), ("Revocations", "onerror"), ("Audit", "marked-up")]:
        visitor.visit(view)
        page.get_by_role("searchbox").fill(search)
        expect(visitor.rows().filter(has_not_text="marked-up")).to_have_count(0)
        expect(visitor.rows("<b>bold</b>").first).to_be_visible()
        expect(page.locator("main img, main b")).to_have_count(0)
    page.goto(f"{visitor.console.origin}/#/revocations?revision=1&subject=a%E2%80%AEb%1B")
    expect(page.locator(".lead code")).to_have_text(r"a\u{202e}b\u{1b}")
    page.goto(f"{visitor.console.origin}/#/migrations?name=<b>bold</b>")
    expect(page.get_by_role("alert")).to_contain_text("That failed")
    expect(page.locator("main b")).to_have_count(0)


def test_the_browser_refuses_to_load_from_elsewhere(prod: Server, visitor: Visitor) -> None:
    other = Console(prod.sandbox, f"unix://{prod.socket}")
    attempt = "url => fetch(url, {mode: 'no-cors'}).then(() => 'loaded', () => 'refused')"
    assert visitor.page.evaluate(attempt, f"{other.origin}/icon.svg") == "refused"
    assert any("Content Security Policy" in error for error in visitor.errors)
    visitor.errors.clear()


def test_a_stalled_or_huge_request_is_cut_off(prod: Server) -> None:
    console = Console(prod.sandbox, f"unix://{prod.socket}")
    address = ("127.0.0.1", int(console.origin.rpartition(":")[2]))
    with socket.create_connection(address, PATIENCE / 2) as stalled, socket.create_connection(address) as huge:
        stalled.sendall(b"GET / HTTP/1.1\r\n")
        huge.sendall(b"GET / HTTP/1.1\r\nCookie: ".ljust(64 << 10, b"x"))
        assert huge.recv(12) == b"HTTP/1.1 431"
        assert stalled.recv(1) == b""


def test_keyboard_and_paging(prod: Server, visitor: Visitor) -> None:
    page, keyboard = visitor.page, visitor.page.keyboard
    keyboard.press("4")
    expect(visitor.rows()).to_have_count(50)
    seen = {1: visitor.rows().locator("summary").all_inner_texts()}
    for key, number in [("n", 2), ("n", 3), ("p", 2), ("p", 1)]:
        keyboard.press(key)
        expect(page.get_by_text(f"Page {number}")).to_be_visible()
        shown = visitor.rows().locator("summary").all_inner_texts()
        assert seen.setdefault(number, shown) == shown
        expect(page.get_by_role("button", name="Next")).to_be_enabled(enabled=number < 3)
    assert [one.strip() for ids in seen.values() for one in ids] == [
        entry["id"] for entry in json.loads(prod.admin("entry", "list", "--output", "json"))
    ]

    keyboard.press("/")
    keyboard.type("TENANT-1 worker-11")
    expect(visitor.rows().locator("summary")).to_have_text([re.compile(f"worker-{n}") for n in (112, 115, 118)])
    keyboard.press("Tab")
    expect(visitor.rows().first.locator("summary")).to_be_focused()
    keyboard.press("Enter")
    expect(visitor.rows().first.get_by_text("Profiles")).to_be_visible()
    # Back over the search box and Pause, to the last view's link.
    for _ in range(3):
        keyboard.press("Shift+Tab")
    keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(VIEWS[-1])


def test_it_refreshes_without_disturbing_the_reader(prod: Server, visitor: Visitor) -> None:
    page = visitor.page
    visitor.visit("Entries")
    page.get_by_role("searchbox").fill("tenant-2")
    expect(visitor.rows()).to_have_count(WORKERS // 3)
    summary = visitor.rows("worker-89").locator("summary")
    summary.click()
    scrolled = page.evaluate("scrollY")
    assert scrolled > 0
    late = prod.create_entry("late", prod.id("node-web-1"), ["unix:uid:8"], "--attribute", "tenant=tenant-2")
    expect(visitor.rows("prod.example/late")).to_have_count(1)
    expect(summary).to_be_focused()
    expect(visitor.rows("worker-89").get_by_text("Profiles")).to_be_visible()
    expect(page.get_by_role("searchbox")).to_have_value("tenant-2")
    assert page.evaluate("scrollY") == scrolled

    page.get_by_role("button", name="Pause").click()
    expect(page.get_by_role("status")).to_have_text("Paused")
    prod.admin("entry", "delete", late["entry_id"])
    # Two refreshes would have come meanwhile.
    page.wait_for_timeout(4500)
    expect(visitor.rows("prod.example/late")).to_have_count(1)
    page.get_by_role("button", name="Resume").click()
    expect(visitor.rows("prod.example/late")).to_have_count(0)


def test_light_dark_and_narrow(visitor: Visitor) -> None:
    """Leaves a screenshot of each view in target/console/."""
    page = visitor.page
    brightness = "side => Number(getComputedStyle(document.body)[side].match(/\\d+/)[0])"
    for look, width in [("light", 1280), ("dark", 1280), ("narrow", 400)]:
        page.emulate_media(color_scheme="dark" if look == "dark" else "light")
        page.set_viewport_size({"width": width, "height": 760})
        contrast = page.evaluate(brightness, "color") - page.evaluate(brightness, "backgroundColor")
        assert contrast > 150 if look == "dark" else contrast < -150
        for view in VIEWS:
            visitor.visit(view)
            expect(page.locator("[aria-busy]")).to_have_count(0)
            expect(page.get_by_role("alert").filter(has_text=re.compile("."))).to_have_count(0)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, f"{view} is too wide"
            page.screenshot(path=TARGET / f"console/{view.lower()}-{look}.png")


def test_many_edges_and_a_lost_server(browser: Browser, shared: Sandbox) -> None:
    server = Server(shared, domain="hub.test")
    grants = "api = ['Read', 'Write', 'List', 'Delete']"
    apply(server, [by_hand(server, f"partner-{number:03}.test", grants) for number in range(200)])
    with closing(visitor_of(browser, server)) as visitor:
        page, graph = visitor.page, visitor.panel("Trust domains")
        expect(graph.get_by_role("listitem")).to_have_count(10)
        expect(graph).to_contain_text("Page 1 · 200 in all")
        page.screenshot(path=TARGET / "console/many-edges.png", full_page=True)
        graph.get_by_role("button", name="Next").click()
        expect(graph.get_by_role("listitem").first).to_contain_text("partner-010.test")
        graph.get_by_role("searchbox").fill("partner-199")
        expect(graph.get_by_role("listitem")).to_have_text([re.compile(r"partner-199.test.*\+2")])

        server.process.kill()
        expect(page.get_by_role("status")).to_have_text("Server lost")
        expect(graph.get_by_role("alert")).to_contain_text("The server is lost")
        expect(graph.get_by_role("listitem")).to_have_count(1)
        page.screenshot(path=TARGET / "console/lost.png")
        Server(shared, domain="hub.test")
        expect(page.get_by_role("status")).to_have_text("Live")
        expect(graph.get_by_role("alert")).to_be_empty()

        assert visitor.console.process.stop() == 0
        expect(page.get_by_role("status")).to_have_text("Console ended")


def test_a_server_that_hangs_is_not_live(browser: Browser, shared: Sandbox) -> None:
    server = Server(shared, domain="hung.test")
    with closing(visitor_of(browser, server)) as visitor:
        status = visitor.page.get_by_role("status")
        expect(status).to_have_text("Live")
        os.kill(server.process.pid, signal.SIGSTOP)
        try:
            expect(status).to_have_text("No answer")
            expect(visitor.page.locator(".outdated")).to_have_count(2)
            visitor.page.screenshot(path=TARGET / "console/hung.png")
        finally:
            os.kill(server.process.pid, signal.SIGCONT)
        expect(status).to_have_text("Live")
        expect(visitor.page.locator(".outdated")).to_have_count(0)


def test_a_list_within_an_item_shows_100_rows_and_counts_the_rest(browser: Browser, prod: Server) -> None:
    shown = """async (length) => {
        const { part } = await import("/format.js");
        return part("Rows: ", Array.from({ length }), (rows) => `${rows.length}. `).textContent;
    }"""
    with closing(visitor_of(browser, prod)) as visitor:
        texts = [visitor.page.evaluate(shown, length) for length in (100, 101)]
        assert texts == ["Rows: 100. ", "Rows: 100. And 1 more."]


def test_consoles_that_follow_each_other_on_one_port(browser: Browser, prod: Server) -> None:
    sandbox, staging = prod.sandbox, Server(prod.sandbox, domain="staging.test")
    first = Console(sandbox, f"unix://{prod.socket}", port=7070)
    with closing(Visitor(browser, first)) as visitor:
        tab = visitor.context.new_page()
        tab.goto(first.link)
        expect(tab.get_by_role("status")).to_have_text("Live")

        first.process.stop()
        second = Console(sandbox, f"unix://{staging.socket}", port=7070)
        tab.goto(second.link)
        # The older tab now gets the other domain's data, so it must not keep the first one's name.
        expect(visitor.page.get_by_role("banner")).to_contain_text("staging.test")

        second.process.stop()
        third = Console(sandbox, f"unix://{prod.socket}", port=7070)
        Visitor(browser, third).close()
        tab.goto(third.link)
        expect(tab.get_by_role("heading", level=1)).to_have_text("Locked")
        expect(tab.get_by_role("alert")).to_contain_text("This link has been used")
        expect(tab.get_by_role("banner")).not_to_contain_text("staging.test")


def test_a_registrar_sees_its_own_part_and_its_proposal(browser: Browser, shared: Sandbox) -> None:
    server = Server(shared, domain="roles.test")
    agent = Agent(server)
    team = agent.register("team", "unix:uid:0")
    agent.register("payments/worker", "unix:uid:5")
    agent.register("secret/worker", "unix:uid:6")
    server.admin("role", "grant", "registrar", "--id", team, "--prefix", server.id("payments"), "--parent", agent.id)
    server.admin("approvals", "require")
    address, env = f"https://{server.address}", {"SPIFFE_ENDPOINT_SOCKET": f"unix://{agent.socket}"}
    eventually(lambda: shared.attempt(binary(), "svid", "fetch", "x509", env=env).returncode == 0, "an SVID")
    entry = ("--id", server.id("payments/new"), "--parent", agent.id, "--selector", "unix:uid:7", "--hint", MARKUP)
    assert "proposal" in shared.attempt(binary(), "entry", "create", *entry, "--server", address, env=env).stderr

    with closing(Visitor(browser, Console(shared, address, env))) as visitor:
        page = visitor.page
        expect(visitor.panel("Status")).to_contain_text("Entries")
        visitor.visit("Entries")
        expect(visitor.rows("payments/worker")).to_have_count(1)
        expect(page.locator("main")).not_to_contain_text("secret/worker")
        visitor.visit("Audit")
        expect(page.get_by_role("alert")).to_contain_text("You have no right to see this")
        visitor.visit("Rotations")
        expect(visitor.panel("Kubernetes token keys")).to_contain_text("You have no right to see this")
        expect(visitor.rows("x509")).to_have_count(1)
        expect(page.get_by_role("status")).to_have_text("Live")
        page.screenshot(path=TARGET / "console/refused.png")

        visitor.visit("Proposals")
        visitor.rows(team).get_by_role("link").click()
        expect(page.locator("ins").filter(has_text="payments/new")).to_have_count(1)
        expect(page.locator("ins").filter(has_text="<b>bold</b>")).to_have_count(1)
        page.screenshot(path=TARGET / "console/proposal.png")
