"""A Gymnasium vector env whose sub-envs are socket connections, all served by one thread."""

import logging
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ppomux.envs.batches import take
from ppomux.envs.driver import Driver, Info, Results
from ppomux.envs.literals import parse_call, parse_pairs
from ppomux.envs.values import plain
from ppomux.net.address import Address, parse_addresses
from ppomux.net.errors import PpomuxError, ProtocolError, ServerError
from ppomux.net.mux import MAX_CONNECTIONS
from ppomux.net.pool import TICK, Happened, Pool
from ppomux.net.process import ServerProcess, usable_cores

logger = logging.getLogger("ppomux")
RESET_PATIENCE = 3.0  # a reset may take this many times as long as a step


class Phase:
    """Where an env stands. Up to ENDED it waits for the caller; after that the caller waits for it.

    These are plain ints because an enum's members are slow to look up, and every step looks up several.
    """

    NEW = 0  # never reset
    RUNNING = 1  # takes an action
    BROKEN = 2  # lost its server between two steps; the next step reports that
    ENDED = 3  # the next step resets it
    STEPPING = 4
    RESETTING = 5
    READY = 6  # `recv` will return it


class SocketVectorEnv(VectorEnv):
    """Steps simulators in server processes. Build one with `ppomux.make` or `gym.make_vec`.

    It has two faces: Gymnasium's `reset` and `step` wait for every env, while `async_reset`, `send` and `recv` work
    with whichever are ready. In both, the step after an episode's end ignores its action and resets the env.

    A failing server costs only the episodes on it. Their step returns the last good observation, no reward,
    `truncated` and `info["fault"]`: that row is not a transition.
    """

    coupled = False  # whether its envs share worlds, so that one which is left idle holds others up

    def __init__(
        self,
        driver: Driver,
        num_envs: int,
        server_command: Sequence[str],
        *,
        server_input: bytes = b"",
        connect: str | None = None,
        envs_per_server: int | None = None,
        log_dir: str | Path | None = None,
        step_timeout: float | None = None,
        server_memory_limit: int | None = None,
        render_mode: str | None = None,
        on_tick: Callable[[], None] | None = None,
    ) -> None:
        scratch = None if log_dir else Path(tempfile.mkdtemp(prefix="ppomux-"))
        try:
            servers = _assign_servers(
                num_envs, server_command, server_input, connect, envs_per_server, Path(log_dir or str(scratch))
            )
            self._pool = Pool(servers, driver, step_timeout or driver.timeout, server_memory_limit)
        except BaseException:
            _release(None, driver, scratch)
            raise
        self._pool.on_tick = on_tick
        self._driver = driver
        self._finalizer = weakref.finalize(self, _release, self._pool, driver, scratch)
        try:
            for env, answer in self._pool.start():
                try:
                    driver.welcome(env, answer)
                except ProtocolError as error:
                    raise ProtocolError(f"the server of {self._pool.links[env]} {error}") from None
        except BaseException:
            self._finalizer()
            raise

        self.num_envs = num_envs
        self.render_mode = render_mode
        self.description = driver.description
        self.max_episode_steps = driver.max_episode_steps
        self.metadata = {
            "autoreset_mode": AutoresetMode.NEXT_STEP,
            "render_modes": ["rgb_array"],
            "render_fps": driver.description["render_fps"],
        }
        self.single_observation_space: gym.Space = driver.observation_space
        self.single_action_space: gym.Space = driver.action_space
        self.observation_space = batch_space(driver.observation_space, num_envs)
        self.action_space = batch_space(driver.action_space, num_envs)
        self.faults = 0  # connections lost so far

        self._phase = [Phase.NEW] * num_envs
        self._joined = [True] * num_envs
        self._reset_arguments: list[tuple[int | None, Info | None]] = [(None, None)] * num_envs
        self._stepped = np.zeros(num_envs, bool)  # the ready result is a real transition
        self._faulted = np.zeros(num_envs, bool)
        self._ready: list[int] = []
        self._pending = 0  # envs that the caller waits for, the ready ones included
        self._lost_while_ready: set[int] = set()  # their result is good, but their episode cannot go on
        self._asked: dict[int, bytes | None] = {}  # the answers to a request that is neither a step nor a reset

    @property
    def server_pids(self) -> list[int]:
        return [process.pid for process in self._pool.processes]

    @property
    def seconds_waited(self) -> float:
        """The time spent so far blocked on servers."""
        return self._pool.waited

    def reset(self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset all envs, or those in `options["reset_mask"]`. An integer seed gives env i the seed `seed + i`."""
        self._expect_idle("reset")
        if Phase.NEW in self._phase and not np.all((options or {}).get("reset_mask", True)):
            raise ResetNeeded("reset every env once before using reset_mask")
        self.async_reset(seed=seed, options=options)
        self._wait(self.num_envs)
        observations, _, _, _, info = self._hand_over(list(range(self.num_envs)))
        return observations, info

    def step(self, actions: Any) -> Results:
        self._expect_idle("step")
        self.send(actions)
        self._wait(self.num_envs)
        return self._hand_over(list(range(self.num_envs)))

    def async_reset(self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None) -> None:
        """Start `reset`. `recv` returns each env when it is ready."""
        self._expect_open()
        seeds = [int(seed) + i for i in range(self.num_envs)] if isinstance(seed, int | np.integer) else seed
        if seeds is not None and len(seeds) != self.num_envs:
            raise ValueError(f"expected {self.num_envs} seeds, got {len(seeds)}")
        options = dict(options or {})
        mask = np.asarray(options.pop("reset_mask", np.ones(self.num_envs, bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool or not mask.any():
            raise ValueError(f"reset_mask must be {self.num_envs} booleans, at least one of them true")
        ids = np.flatnonzero(mask).tolist()
        self._expect_free(ids, "async_reset")
        for env in ids:
            self._begin_reset(env, None if seeds is None else seeds[env], options or None)
        self._pool.flush()

    def send(self, actions: Any, ids: Sequence[int] | np.ndarray | None = None) -> None:
        """Start a step in the envs `ids` (default: all), with one action for each."""
        self._expect_open()
        chosen = np.arange(self.num_envs) if ids is None else np.asarray(ids, dtype=np.intp)
        envs = chosen.tolist()
        if not envs:
            return
        if min(envs) < 0 or max(envs) >= self.num_envs or len(set(envs)) < len(envs):
            raise ValueError(f"env ids must be distinct and below {self.num_envs}, got {envs}")
        phases = [self._phase[env] for env in envs]
        if phases.count(Phase.RUNNING) < len(envs):
            if Phase.NEW in phases:
                raise ResetNeeded("call reset or async_reset before the first step")
            self._expect_free(envs, "send")
            running = np.array(phases) == Phase.RUNNING
            chosen, actions = chosen[running], take(actions, running)
        messages = self._driver.step_messages(chosen, actions) if len(chosen) else []
        for env, message in zip(chosen.tolist(), messages, strict=True):
            self._phase[env] = Phase.STEPPING
            self._pool.request(env, message)
        self._pending += len(chosen)
        for env, phase in zip(envs, phases, strict=True):
            if phase == Phase.ENDED:
                self._begin_reset(env, None, None)
            elif phase == Phase.BROKEN:
                self._pending += 1
                self._finish(env, faulted=True)
        self._pool.flush()

    def recv(self, at_least: int = 1, patience: float | None = None) -> Results:
        """Return every env that is ready, in order of id, with the ids in `info["env_id"]`.

        It waits for `at_least` envs, or for all that are pending if those are fewer. With `patience`, it settles for
        fewer once the first has waited that many seconds.
        """
        self._expect_open()
        if not self._pending:
            raise NoAsyncCallError("recv needs an earlier send or async_reset", "recv")
        self._wait(max(1, at_least), patience)
        ids = sorted(self._ready)
        results = self._hand_over(ids)
        results[4]["env_id"] = np.array(ids)
        return results

    def settle(self) -> None:
        """Wait for every pending env, and drop its result."""
        while self._pending:
            self.recv(self.num_envs)

    def render(self) -> tuple[np.ndarray, ...] | None:
        """One RGB picture per env, if the env was made with `render_mode="rgb_array"`."""
        self._expect_idle("render")
        if self.render_mode != "rgb_array":
            return None
        if Phase.NEW in self._phase:
            raise ResetNeeded("call reset before render")
        if (message := self._driver.render_message()) is None:
            return tuple(self._driver.render(env, None) for env in range(self.num_envs))
        answers = self._ask(dict.fromkeys(range(self.num_envs), message), "rendering")
        return tuple(self._driver.render(env, answer) for env, answer in answers.items())

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every Gymnasium env, or get an attribute. Values travel as plain data, never as pickles."""
        return self.call_some(range(self.num_envs), name, *args, **kwargs)

    def call_some(self, ids: Sequence[int], name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if name in ("reset", "step", "close"):
            raise ValueError(f"use the vector env's own {name}, not call({name!r})")
        return self._call({env: {"call": name, "args": args, "kwargs": kwargs} for env in ids})

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def look_up(self, ids: Sequence[int], name: str) -> tuple[Any, ...]:
        """Unlike `get_attr`, which calls a method as Gymnasium's does, this gives a function that will call it."""

        def method_of(env: int) -> Callable[..., Any]:
            return lambda *args, **kwargs: self.call_some([env], name, *args, **kwargs)[0]

        found = zip(ids, self._call({env: {"get": name} for env in ids}), strict=True)
        return tuple(method_of(env) if "method" in entry else entry["value"] for env, entry in found)

    def set_attr(self, name: str, values: Any, ids: Sequence[int] | None = None) -> None:
        """Set an attribute to one value, or to a list or tuple of one per env. It outlasts a server's restart."""
        ids = range(self.num_envs) if ids is None else ids
        values = values if isinstance(values, list | tuple) else [values] * len(ids)
        if len(values) != len(ids):
            raise ValueError(f"expected one value or a list of {len(ids)}, got {len(values)}")
        self._call({env: {"set": name, "value": value} for env, value in zip(ids, values, strict=True)})

    def set_progress(self, share: float) -> None:
        """Tell the envs what share of their training is done, for a curriculum. 1 means an evaluation."""
        self._driver.set_progress(share)

    def expect_served(self, env_kwargs: Mapping[str, Any], wrappers: Sequence[str]) -> None:
        """Close and refuse unless the servers of --connect make their envs with just these arguments and wrappers."""
        served = self.description.get("served", {"env_kwargs": (), "wrappers": ()})
        theirs = (
            parse_pairs(served["env_kwargs"], "the server's arguments"),
            [parse_call(w, "") for w in served["wrappers"]],
        )
        if theirs != (plain(env_kwargs, "env_kwargs"), [parse_call(text, "--wrappers") for text in wrappers]):
            self.close()
            raise PpomuxError(
                f"the servers of --connect make their own envs, with the arguments {theirs[0]} and the wrappers "
                f"{list(served['wrappers'])}, and not with {dict(env_kwargs)} and {list(wrappers)}: "
                "give those to ppomux serve"
            )

    def close_extras(self, **kwargs: Any) -> None:
        self._finalizer()

    def __enter__(self) -> "SocketVectorEnv":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _expect_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError("this vector env is closed")

    def _expect_idle(self, call: str) -> None:
        self._expect_open()
        if self._pending:
            raise AlreadyPendingCallError(f"{call} cannot run until recv has returned every pending env", call)

    def _expect_free(self, envs: list[int], call: str) -> None:
        if busy := [env for env in envs if self._phase[env] > Phase.ENDED]:
            raise AlreadyPendingCallError(f"{call} for envs {busy}, which recv has not returned yet", call)

    def _begin_reset(self, env: int, seed: int | None, options: Info | None) -> None:
        self._reset_arguments[env] = (seed, options)
        if self._joined[env]:
            self._request_reset(env)
        self._phase[env] = Phase.RESETTING
        self._pending += 1

    def _request_reset(self, env: int) -> None:
        messages = self._driver.reset_messages(env, *self._reset_arguments[env])
        self._pool.request(env, *messages, patience=RESET_PATIENCE)

    def _to_be_had(self) -> int:
        """How many envs are ready, or will be without the caller's help."""
        return self._pending

    def _wait(self, count: int, patience: float | None = None) -> None:
        give_up = None
        while len(self._ready) < min(count, self._to_be_had()):
            if patience is None or not self._ready:
                self._poll(TICK)
                continue
            give_up = give_up or time.monotonic() + patience
            if (left := give_up - time.monotonic()) <= 0:
                break
            self._poll(left)

    def _poll(self, timeout: float) -> None:
        for happened, env, payloads in self._pool.poll(timeout):
            try:
                if happened is Happened.REPLIED:
                    self._on_reply(env, payloads)
                elif happened is Happened.JOINED:
                    self._on_join(env, payloads[0])
                else:
                    self._on_fault(env, payloads[0].decode())
            except ProtocolError as error:
                self._pool.fail(env, str(error))

    def _call(self, requests: dict[int, Info]) -> tuple[Any, ...]:
        self._expect_idle("call")
        answers = self._ask(
            {env: self._driver.call_message(env, request) for env, request in requests.items()}, "a call"
        )
        return tuple(self._driver.call_result(env, requests[env], answer) for env, answer in answers.items())

    def _ask(self, messages: dict[int, bytes], purpose: str) -> dict[int, bytes]:
        while not all(self._joined[env] for env in messages):
            self._poll(TICK)
        self._asked = dict.fromkeys(messages)
        for env, message in messages.items():
            self._pool.request(env, message)
        while None in self._asked.values():
            self._poll(TICK)
        answers, self._asked = {env: answer for env, answer in self._asked.items() if answer is not None}, {}
        if len(answers) < len(messages):
            raise ServerError(f"a server failed during {purpose}")
        return answers

    def _on_reply(self, env: int, answers: list[bytes]) -> None:
        if self._phase[env] == Phase.STEPPING:
            self._driver.read_step(env, answers[0])
            self._finish(env, stepped=True)
        elif self._phase[env] == Phase.RESETTING:
            self._driver.read_reset(env, answers)
            self._finish(env)
        else:
            self._asked[env] = answers[0]

    def _on_join(self, env: int, answer: bytes) -> None:
        self._driver.welcome(env, answer)
        self._joined[env] = True
        if self._phase[env] == Phase.RESETTING:
            self._request_reset(env)

    def _on_fault(self, env: int, reason: str) -> None:
        logger.warning("fault in %s", reason)
        self.faults += 1
        self._joined[env] = False
        self._asked.pop(env, None)
        if self._phase[env] == Phase.STEPPING:
            self._finish(env, faulted=True)
        elif self._phase[env] == Phase.RUNNING:
            self._phase[env] = Phase.BROKEN
        elif self._phase[env] == Phase.READY:
            self._lost_while_ready.add(env)

    def _finish(self, env: int, *, stepped: bool = False, faulted: bool = False) -> None:
        self._phase[env] = Phase.READY
        self._stepped[env], self._faulted[env] = stepped, faulted
        self._ready.append(env)

    def _hand_over(self, envs: list[int]) -> Results:
        """Build the results for `envs`, which include all the ready ones, and give those back to the caller."""
        ids = np.array(envs)
        observations, rewards, terminated, truncated, info = self._driver.results(ids, self._stepped[ids])
        if (faulted := self._faulted[ids]).any():
            truncated |= faulted
            info["fault"], info["_fault"] = faulted, faulted.copy()
        self._stepped[ids] = self._faulted[ids] = False
        for env, ended in zip(envs, (terminated | truncated).tolist(), strict=True):
            if self._phase[env] != Phase.READY:
                continue
            if not ended:
                self._phase[env] = Phase.BROKEN if env in self._lost_while_ready else Phase.RUNNING
                continue
            self._phase[env] = Phase.ENDED
            if not faulted[envs.index(env)]:
                self._pool.forgive(env)
        self._pending -= len(self._ready)
        self._ready.clear()
        self._lost_while_ready.clear()
        return observations, rewards, terminated, truncated, info


def _assign_servers(
    num_envs: int, command: Sequence[str], given: bytes, connect: str | None, envs_per_server: int | None, log_dir: Path
) -> Sequence[ServerProcess | Address]:
    """Each env's server. Envs are dealt in turn to the given addresses, or to new processes, by default one a core."""
    servers: Sequence[ServerProcess | Address]
    if connect is not None:
        servers = parse_addresses(connect)
    else:
        count = -(-num_envs // envs_per_server) if envs_per_server else min(num_envs, usable_cores())
        if num_envs > count * MAX_CONNECTIONS:
            raise PpomuxError(f"{num_envs} envs are too many for {count} servers of {MAX_CONNECTIONS} connections")
        log_dir.mkdir(parents=True, exist_ok=True)
        servers = [ServerProcess(command, log_dir / f"server-{index}.log", given) for index in range(count)]
    return [servers[env % len(servers)] for env in range(num_envs)]


def _release(pool: Pool | None, driver: Driver, scratch: Path | None) -> None:
    if pool:
        pool.close()
    driver.close()
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
