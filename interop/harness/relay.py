"""A TCP link that a test can hold up or cut."""

import socket
import threading
from contextlib import suppress


class Relay:
    """Listens on loopback, in the namespace of the thread that makes it."""

    def __init__(self, target_port: int) -> None:
        self._target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        self.bytes_sent = self.bytes_received = self.accepted = 0
        self._flowing, self._is_cut = threading.Event(), False
        self._flowing.set()
        self._sockets: list[socket.socket] = []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                near = self._listener.accept()[0]
            except OSError:
                return
            self.accepted += 1
            try:
                if self._is_cut:
                    raise ConnectionRefusedError
                far = socket.create_connection(("127.0.0.1", self._target_port))
            except OSError:
                near.close()
                continue
            self._sockets += [near, far]
            for source, sink in ((near, far), (far, near)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pump, args=(source, sink, sink is far), daemon=True).start()

    def _pump(self, source: socket.socket, sink: socket.socket, counts: bool) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self._flowing.wait()
                self.bytes_sent += len(data) if counts else 0
                sink.sendall(data)
                self.bytes_received += 0 if counts else len(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def hold(self) -> None:
        """Nothing arrives, and neither side is told."""
        self._flowing.clear()

    def cut(self) -> None:
        """Ends every connection, and refuses new ones."""
        self._is_cut = True
        while self._sockets:
            with self._sockets.pop() as end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def prefer(self, target_port: int) -> None:
        """Sends new connections elsewhere, as a load balancer does, and keeps those that it has."""
        self._target_port = target_port

    def redirect(self, target_port: int) -> None:
        """Ends every connection, and sends new ones elsewhere."""
        self.cut()
        self._target_port = target_port
        self.mend()

    def mend(self) -> None:
        self._is_cut = False
        self._flowing.set()

    def close(self) -> None:
        self.cut()
        self._flowing.set()
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
