import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from hypothesis import HealthCheck, Phase, settings

from ppomux.algos import ppo_continuous
from ppomux.algos.support import agent, checkpoint
from ppomux.algos.support.launch import parse
from ppomux.envs.remote import server, wire
from ppomux.envs.remote.driver import RemoteDriver
from ppomux.envs.remote.separate import Separate
from ppomux.envs.remote.table import Answer
from ppomux.envs.robocup import binary
from ppomux.net.address import LOOPBACK, Address, listen
from ppomux.net.framing import frame
from ppomux.net.pool import Link

ROOT = Path(__file__).parent.parent
PRETRAINED = ROOT / "runs" / "pretrained"
ALGORITHMS = ["ppo_continuous", "ppo_hybrid", "ppo_recurrent"]
COUNTER = "tests.toys:Counter-v0"
PPOMUX = [sys.executable, "-m", "ppomux"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
# For properties whose every example is a training: two draws, and no search for a simpler failure.
COSTLY = settings(
    max_examples=2,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
SMALL = "--num-envs 2 --num-steps 16 --num-minibatches 2 --update-epochs 2 --hidden 8 --eval-interval 0 --no-animate"


def train(flags, algorithm=ppo_continuous):
    """Run an algorithm in this process."""
    return algorithm.main(parse(algorithm.Args, flags.split()))


def load_agent(path):
    return agent.load_agent(checkpoint.load(Path(path)))


def blank_rollout(agent, steps, envs=1):
    """For ppo_continuous.py, on the spaces of the Counter toy."""
    return ppo_continuous.Rollout(steps, agent, np.zeros((envs, 2), np.float32), {})


def docs_code(page, marker):
    """The Python block of a page in docs/ that has `marker` in it."""
    blocks = [block.partition("```")[0] for block in (ROOT / "docs" / page).read_text().split("```python")[1:]]
    return next(block for block in blocks if marker in block)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def time_out(envs, ids, when=lambda: True):
    """Let the timeout pass at once for the first of these envs that awaits an answer `when` its server has frozen.

    A short timeout would do the same, but on a busy machine it would also hit servers that are merely slow.
    """
    pool, usual = envs._pool, envs._pool.on_tick

    def tick():
        if when() and (waiting := [link for link in map(envs._link_of, ids) if link.awaited]):
            waiting[0].deadline -= waiting[0].patience
            pool.on_tick = usual

    pool.on_tick = tick


def alive(process):
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def servers_of(pid):
    return [
        child for child in psutil.Process(pid).children() if any(w.startswith("ppomux.envs.") for w in child.cmdline())
    ]


def free_port():
    with listen(Address(LOOPBACK, 0)) as sock:
        return sock.getsockname()[1]


@contextlib.contextmanager
def running(command, **options):
    """A process with its output piped. It and its descendants are killed afterwards."""
    options = {"env": ENVIRONMENT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()


@contextlib.contextmanager
def served(*flags):
    """`ppomux serve` on a free port. Yields its address."""
    with running([*PPOMUX, "serve", "--port", "0", *flags]) as process:
        line = process.stdout.readline()
        assert line.startswith("Serving"), line
        yield line.split()[-1]


@contextlib.contextmanager
def stock_server(flags="--no-realtime", monitor=None):
    """An unmodified `rcssservermj`. Yields its port the moment it listens, when an `init` would still kill it."""
    with listen(Address(LOOPBACK, 0)) as one, listen(Address(LOOPBACK, monitor or 0)) as other:
        port, monitor = one.getsockname()[1], other.getsockname()[1]
    flags = f"--aport {port} --mport {monitor} {flags} --no-render".split()
    with running([sys.executable, "-m", "rcsssmj", *flags], stdout=subprocess.DEVNULL) as process:
        wait_for(lambda: {c.laddr.port for c in psutil.Process(process.pid).net_connections()} >= {port, monitor})
        yield port


@contextlib.contextmanager
def watched_server():
    """Yields a stock server's port and a monitor, once that has seen the physics steps after which robots may join."""
    with listen(Address(LOOPBACK, 0)) as free:
        monitor = free.getsockname()[1]
    with stock_server(monitor=monitor) as port:
        watcher = Client(f"{LOOPBACK}:{monitor}")
        assert all(watcher.read() for _ in range(3))
        threading.Thread(target=watcher.drain, daemon=True).start()  # a monitor that leaves can crash the server
        yield port, watcher


class Wired:
    """A server's table and the trainer's driver, joined without a socket."""

    def __init__(self, envs, seated=True):
        self.table, self.ids = Separate(envs, "Wired"), np.arange(len(envs))
        self.driver, self.link = (
            RemoteDriver("Wired", len(envs), 1),
            Link(Address(LOOPBACK, 0), range(len(envs)), seated),
        )
        self.hello = wire.GREETINGS[1 + seated] + json.dumps(self.table.hello).encode()
        self.driver.welcome(self.link, self.hello)

    def answers(self, request):
        if not self.link.seated:
            return [server._for_one_env(self.table, request)]
        sent = []
        answer = Answer(self.table.size, lambda *messages: sent.extend(messages))
        answer.finish(server._for_seats(self.table, request, answer))
        answer.flush()
        return sent

    def step(self, actions):
        (request,) = self.driver.step_messages(self.link, self.ids, self.driver.encode(self.ids, actions, None), None)
        for answer in self.answers(request):
            self.driver.read(self.link, answer)
        return self.driver.results(self.ids, self.ids >= 0)


class Client:
    """A blocking connection."""

    def __init__(self, address):
        host, port = str(address).split(":")
        self.sock = socket.create_connection((host, int(port)), timeout=120)
        self.file = self.sock.makefile("rb")

    def read(self):
        return self.file.read(int.from_bytes(self.file.read(4), "big"))

    def ask(self, message):
        self.sock.sendall(frame(message))
        return self.read()

    def drain(self):
        """Read until the server has gone."""
        with contextlib.closing(self), contextlib.suppress(OSError):
            while self.read():
                pass

    def close(self):
        self.file.close()
        self.sock.close()


@contextlib.contextmanager
def tampering_proxy(address, tamper):
    """Relays to a real server. `tamper(answer)` returns the raw bytes to pass back, or None to hang up.

    It hides every offer of seats, so each env has a connection of its own through it.
    """
    listener = listen(Address(LOOPBACK, 0))

    def relay(sock):
        with contextlib.suppress(OSError), sock, sock.makefile("rb") as file, contextlib.closing(Client(address)) as up:
            while head := file.read(4):
                answer = up.ask(file.read(int.from_bytes(head, "big")))
                if (data := tamper(answer.replace(binary.OFFER, b"").replace(b'"seats"', b'"other"'))) is None:
                    return
                sock.sendall(data)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    with listener:
        yield f"{LOOPBACK}:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    return running([*command, *arguments], env=ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"})
