"""Steps/s of T1Walk-v0 against the round-trip time to its servers, through a delaying proxy on loopback."""

import asyncio
import contextlib
import socket
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import tyro

sys.path.append(str(Path(__file__).resolve().parent.parent))  # benchmarks/ is not installed

from benchmarks.timing import time_ppomux
from ppomux.net.address import LOOPBACK, Address, listen
from ppomux.net.process import ServerProcess, usable_cores


@dataclass
class Options:
    round_trips: tuple[float, ...] = (0, 10, 50)
    """milliseconds"""
    envs: tuple[int, ...] = (20, 80)


class Proxy:
    """Passes requests on at once, and answers after `delay` seconds."""

    def __init__(self) -> None:
        self.delay = 0.0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def front(self, server: Address) -> Address:
        listener = listen(Address(LOOPBACK, 0))
        asyncio.run_coroutine_threadsafe(self._serve(listener, server), self._loop)
        return Address(*listener.getsockname())

    async def _serve(self, listener: socket.socket, server: Address) -> None:
        async def relay(client_in: asyncio.StreamReader, client_out: asyncio.StreamWriter) -> None:
            server_in, server_out = await asyncio.open_connection(*server)
            await asyncio.gather(self._copy(client_in, server_out, 0), self._copy(server_in, client_out, self.delay))

        await asyncio.start_server(relay, sock=listener, backlog=socket.SOMAXCONN)

    async def _copy(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
        with contextlib.suppress(ConnectionError):
            while data := await source.read(1 << 16):
                self._loop.call_later(delay, sink.write, data) if delay else sink.write(data)
        sink.close()


def main(options: Options) -> None:
    proxy = Proxy()
    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as exits:
        fronts = []
        for number in range(usable_cores()):
            server = ServerProcess(["ppomux.envs.robocup.servers.fast"], Path(logs, f"{number}.log"))
            server.start()
            exits.callback(server.stop)
            fronts.append(str(proxy.front(server.address)))
        print("| Added round trip | " + " | ".join(f"{envs} envs" for envs in options.envs) + " |")
        print("|---" * (1 + len(options.envs)) + "|")
        for milliseconds in options.round_trips:
            proxy.delay = milliseconds / 1000
            flags = f"--connect {','.join(fronts)} --num-steps 48"
            timings = [time_ppomux(f"{flags} --num-envs {n} --total-timesteps {n * 48 * 3}") for n in options.envs]
            print(
                f"| {milliseconds:g} ms | " + " | ".join(f"{t.steps_per_second:.0f}" for t in timings) + " |",
                flush=True,
            )


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
