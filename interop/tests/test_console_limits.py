"""The limits of the console and of the metrics listener, at their value and past it."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.bad_clients import Clients, Listener, is_closed
from harness.bonafide import Server
from harness.console import Console
from harness.listeners import Deployment, status_line
from harness.sandbox import Sandbox


@pytest.mark.parametrize(("name", "limit"), [("metrics", 64), ("console", 256)])
def test_past_its_connections_the_oldest_is_closed(sandbox: Sandbox, name: str, limit: int) -> None:
    listener: Listener = getattr(Deployment(sandbox), name)()
    for count in (limit, limit + 1):
        with Clients(listener) as clients:
            *others, newest = clients.crowd(count, hosts=1)
            newest.sendall(listener.speaks.calls(1))
            assert status_line(newest).endswith(b"200")
            if count > limit:
                others[0].settimeout(2)
                assert others.pop(0).recv(1) == b""
            assert not any(map(is_closed, others))
        # Their places are free once it has answered a later caller.
        listener.serve()


def test_each_view_takes_a_search_up_to_its_limits(server: Server) -> None:
    console = Console(server.sandbox, f"unix://{server.socket}")
    session = console.ask("session", console.token)[1]["session"]
    for view in ("entries", "nodes", "revocations", "migrations", "edges", "clusters", "proposals", "audit"):
        searches = ["+".join("w" * 16), "+".join("w" * 17), "w" * 4096, "w" * 4097]
        assert [console.ask(f"{view}?search={one}", session)[0] for one in searches] == [200, 400, 200, 400], view


@pytest.mark.slow("waits out a search")
def test_a_page_is_searched_for_ten_seconds(server: Server) -> None:
    # More text than the server searches in one call.
    rest = f"parent = '{server.id('n')}'\nselectors = ['a:b']\nhint = '{'x' * 1000}'\n"
    entries = (f"[[entry]]\nid = '{server.id(f'w/{number}')}'\n{rest}" for number in range(1100))
    server.admin("apply", "-f", server.sandbox.write("entries.toml", "".join(entries)))
    console = Console(server.sandbox, f"unix://{server.socket}")
    session = console.ask("session", console.token)[1]["session"]
    with ThreadPoolExecutor() as pool:
        with server.process.paused():
            long = pool.submit(console.ask, "entries?search=absent", session)
            time.sleep(4)
            short = pool.submit(console.ask, "entries?search=absent", session)
            time.sleep(7)
        assert short.result() == (200, {"items": [], "next": ""})
        token = long.result()[1]["next"]
        assert token
        assert console.ask(f"entries?search=absent&page={token}", session) == short.result()
