"""A PostgreSQL server, and Bonafide replicas on it."""

import os
import secrets
import signal
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from harness.bonafide import Agent, Server
from harness.peers import peer
from harness.relay import Relay
from harness.sandbox import Sandbox, Word, eventually

PORT, STANDBY_PORT = 5432, 5433
# PostgreSQL refuses to run as root. In a user namespace it has another number, and still reads root's files.
NOT_ROOT = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]


class Postgres:
    """It is ready once it is made. The user `postgres` needs no password."""

    def __init__(self, sandbox: Sandbox, wrapper: Sequence[Word] = (), **settings: Word) -> None:
        self._wrapper = wrapper
        self.sandbox, self.directory = sandbox, sandbox.directory / "postgres"
        self.url = f"postgres://postgres@127.0.0.1:{PORT}/postgres"
        # System V memory would outlive a server that is killed.
        defaults: dict[str, Word] = {"dynamic_shared_memory_type": "mmap", "unix_socket_directories": "", "port": PORT}
        self._settings = [f"--{name}={value}" for name, value in (defaults | settings).items()]
        initdb = [*wrapper, *NOT_ROOT, str(peer("postgres") / "initdb")]
        sandbox.run(*initdb, "--pgdata", self.directory, "--username=postgres", "--auth=trust", "--no-sync")
        self.start()

    def start(self) -> None:
        command = [*self._wrapper, *NOT_ROOT, "--ipc", str(peer("postgres") / "postgres")]
        self.process = self.sandbox.start("postgres", *command, "-D", self.directory, *self._settings)
        ready: list[Word] = [*self._wrapper, peer("postgres") / "pg_isready", "--dbname", self.url]
        self.process.until(lambda: self.sandbox.attempt(*ready).returncode == 0, "PostgreSQL's start")

    def crash(self) -> None:
        """Stops at once, so that the next start has to recover."""
        os.kill(self.process.pid, signal.SIGQUIT)
        self.process.wait()

    def sql(self, statement: str) -> str:
        psql: list[Word] = [peer("postgres") / "psql", "--no-psqlrc", "--no-align", "--tuples-only", self.url]
        return self.sandbox.run(*self._wrapper, *psql, "--command", statement).strip()


class Standby(Postgres):
    """It streams from the primary, which it reaches at `source_port`, and answers reads."""

    def __init__(self, primary: Postgres, source_port: int = PORT) -> None:
        self._primary, self._wrapper, self._settings = primary, (), [*primary._settings, f"--port={STANDBY_PORT}"]
        self.sandbox, self.directory = primary.sandbox, primary.sandbox.directory / "standby"
        self.url = f"postgres://postgres@127.0.0.1:{STANDBY_PORT}/postgres"
        source = f"postgres://postgres@127.0.0.1:{source_port}"
        copy: list[Word] = [peer("postgres") / "pg_basebackup", "--dbname", source, "--pgdata", self.directory]
        self.sandbox.run(*NOT_ROOT, *copy, "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
        self.start()

    def catch_up(self) -> None:
        written = self._primary.sql("SELECT pg_current_wal_lsn()")
        eventually(lambda: self.sql(f"SELECT pg_last_wal_replay_lsn() >= '{written}'") == "t", "the standby to follow")

    def promote(self) -> None:
        assert self.sql("SELECT pg_promote()") == "t"


class Replicas:
    """Servers that start at the same moment on one store. Each reaches it through its own relay."""

    def __init__(
        self,
        postgres: Postgres,
        *flags: Word,
        count: int = 3,
        env: Mapping[str, Word] | None = None,
        first_port: int = 8081,
    ) -> None:
        self.sandbox, self._postgres, self._env = postgres.sandbox, postgres, env
        self.kek = self.sandbox.write("shared.kek", f"bonafide-kek-1:{secrets.token_hex(32)}\n")
        self.kek.chmod(0o600)
        self._flags = ("--kek-file", self.kek, *flags)
        self.links = [Relay(PORT) for _ in range(count)]
        self.addresses = [f"127.0.0.1:{first_port + number}" for number in range(count)]
        with ThreadPoolExecutor(count) as pool:
            self.servers = list(pool.map(self._start, range(count)))
        eventually(lambda: all(self.up(server) == count for server in self.servers), "the replicas to see each other")

    def _start(self, number: int) -> Server:
        store = ("--store", f"postgres://postgres@127.0.0.1:{self.links[number].port}/postgres")
        name, listen = f"replica-{number}", self.addresses[number]
        return Server(self.sandbox, *store, *self._flags, name=name, listen=listen, env=self._env)

    def start(self, number: int) -> Server:
        self.servers[number] = self._start(number)
        return self.servers[number]

    def agent(self, name: str, *numbers: int) -> Agent:
        """It knows the given replicas, or all. Its entries are made through the first of them."""
        chosen = numbers or range(len(self.servers))
        return Agent(self.servers[chosen[0]], name, address=",".join(self.addresses[number] for number in chosen))

    def lag(self, number: int) -> None:
        """Holds a replica's link between its commits. Amid one, the others would wait until it lost its connection."""

        def hold_unless_locked() -> bool:
            self.links[number].hold()
            if self._postgres.sql("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == "0":
                return True
            self.links[number].mend()
            return False

        eventually(hold_unless_locked, "a moment at which nobody has the log's lock")

    @staticmethod
    def up(server: Server) -> int:
        return sum(replica["up"] for replica in server.json("status")["replicas"])

    def holder(self, lease: str) -> int | None:
        """The number of the running replica that has the lease."""
        running = ((number, server) for number, server in enumerate(self.servers) if server.process.is_running())
        holders = [number for number, server in running if lease in server.json("status")["replicas"][0]["leases"]]
        return holders[0] if len(holders) == 1 else None

    def __enter__(self) -> "Replicas":
        return self

    def __exit__(self, *_: object) -> None:
        for link in self.links:
            link.close()
