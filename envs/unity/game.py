"""One running game: its process, and the gRPC call that it makes once a step. We are the server of that call."""

import math
import os
import queue
import shlex
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import grpc

from ppomux.envs.unity import messages, side_channels
from ppomux.envs.unity.messages import Message
from ppomux.envs.unity.settings import Settings
from ppomux.net.address import LOOPBACK
from ppomux.net.errors import PpomuxError

START_TIMEOUT = 120.0  # seconds for a build to make its first call
TICK = 0.1


class Game:
    def __init__(self, settings: Settings, patience: float) -> None:
        """`patience` is the seconds to wait for each call after the handshake."""
        self._settings, self.patience = settings, patience
        self._process: subprocess.Popen | None = None
        own = [settings.side_channels] if isinstance(settings.side_channels, str) else settings.side_channels
        stock = side_channels.Engine(settings.time_scale), side_channels.Parameters(settings.parameters)
        self.channels = side_channels.SideChannels([*stock, side_channels.Statistics(), *map(side_channels.load, own)])
        self.behaviors: dict[str, Any] = {}  # each one's action spec, from when its first agent reports
        self._calls: queue.SimpleQueue = queue.SimpleQueue()
        self._replies: queue.SimpleQueue = queue.SimpleQueue()
        handler = grpc.unary_unary_rpc_method_handler(self._on_call, Message.FromString, Message.SerializeToString)
        options = [("grpc.max_receive_message_length", -1), ("grpc.so_reuseport", 0)]
        service = grpc.method_handlers_generic_handler(messages.SERVICE, {messages.METHOD: handler})
        self._server = grpc.server(ThreadPoolExecutor(2), [service], options=options, maximum_concurrent_rpcs=2)

    def start(self, seed: int) -> dict[str, Any]:
        """Run the build or wait for the editor, and return the first reports."""
        settings = self._settings
        try:
            port = self._server.add_insecure_port(f"{LOOPBACK}:{0 if settings.path else settings.port}")
        except RuntimeError:
            raise PpomuxError(f"port {settings.port} is in use: only one trainer can wait for the editor") from None
        self._server.start()
        if settings.path:
            words = shlex.split(settings.args) if isinstance(settings.args, str) else settings.args
            ours = ["--mlagents-port", str(port), *([] if settings.graphics else ["-nographics", "-batchmode"])]
            if "-logfile" not in map(str.lower, words):
                ours += ["-logFile", "-"]  # to the standard output, which is this server's log
            try:
                self._process = subprocess.Popen([settings.path, *ours, *words])
            except OSError as error:
                raise PpomuxError(f"cannot run {settings.path}: {error.strerror}") from None
        version = self._next_call(START_TIMEOUT if settings.path else math.inf).hello.version
        if version.partition(".")[0] != messages.API_VERSION.partition(".")[0]:
            raise PpomuxError(
                f"the game speaks version {version} of ML-Agents' protocol, and ppomux {messages.API_VERSION}"
            )
        hello = {"seed": seed % 2**31, "version": messages.API_VERSION, "package_version": "1.1.0"}
        self._reply(hello=hello | {"capabilities": messages.CAPABILITIES, "num_areas": settings.areas or 1})
        self._next_call(self.patience)  # an empty one, which asks for the first command
        return self.exchange(None)

    def exchange(self, actions: dict[str, list[dict]] | None) -> dict[str, Any]:
        """Send each behaviour's actions, or None to reset the scene. Return each behaviour's next reports."""
        entries = [{"name": name, "value": {"agents": rows}} for name, rows in (actions or {}).items() if rows]
        command = messages.RESET if actions is None else messages.STEP
        self._reply(step={"behaviors": entries, "command": command, "side_channel": self.channels.outgoing()})
        output = self._next_call(self.patience)
        self.behaviors |= {behavior.name: behavior.actions for behavior in output.hello.behaviors}
        self.channels.deliver(output.step.side_channel)
        return {entry.name: entry.value.agents for entry in output.step.behaviors if entry.value.agents}

    def close(self) -> None:
        for _ in range(2):  # one answer for the call that waits, and one for the game's goodbye
            self._replies.put(Message(header={"status": messages.CLOSING}))
        if self._process:
            try:
                self._process.wait(5)
            except subprocess.TimeoutExpired:
                self._process.kill()
        self._server.stop(1).wait()

    def _on_call(self, message: Any, context: Any) -> Any:
        self._calls.put(message)
        return self._replies.get()

    def _reply(self, **contents: Any) -> None:
        self._replies.put(Message(header={"status": messages.OK}, input=contents))

    def _next_call(self, patience: float) -> Any:
        give_up = time.monotonic() + patience
        while time.monotonic() < give_up:
            try:
                message = self._calls.get(timeout=TICK)
            except queue.Empty:
                if self._process and (status := self._process.poll()) is not None:
                    _gone(f"the game ended with status {status}")
            else:
                if message.header.status != messages.OK:
                    _gone("the game has closed")
                return message.output
        raise PpomuxError(
            f"the game asked for no decision in {patience:g} s: it needs an agent whose Behavior Type is Default, "
            "with a DecisionRequester"
        )


def _gone(reason: str) -> NoReturn:
    """End this server. To the trainer that is a fault, which it mends by starting another."""
    print(reason, flush=True)
    os._exit(1)
