"""A Gymnasium vector env whose sub-envs have seats on socket connections, all served by one thread."""

import logging
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ppomux.envs.batches import same_step, take
from ppomux.envs.driver import PLAIN_START, Driver, Info, Results, Start
from ppomux.envs.literals import parse_call, parse_pairs
from ppomux.envs.seats import ALL, Rows, envs_at
from ppomux.envs.values import plain
from ppomux.net.address import parse_addresses
from ppomux.net.errors import PpomuxError, ProtocolError, ServerError
from ppomux.net.pool import TICK, Happened, Link, Pool
from ppomux.net.process import ServerProcess, usable_cores

logger = logging.getLogger("ppomux")
RESET_PATIENCE = 3.0  # a reset may take this many times as long as a step

# Where an env stands. The values are chosen so that a whole batch moves on by arithmetic.
RUNNING, ENDED, NEW = (
    0,
    1,
    2,
)  # it waits for the caller: for an action, for the step that resets it, or for a first reset
STEPPING, RESETTING = 4, 5  # the caller waits for it
STEPPED, STARTED, FAULTED = 6, 7, 8  # it is ready, and `recv` will return it


class SocketVectorEnv(VectorEnv):
    """Steps simulators in server processes. Build one with `ppomux.make` or `gym.make_vec`.

    It has two faces: Gymnasium's `reset` and `step` wait for every env, while `async_reset`, `send` and `recv` work
    with whichever are ready. The step after an episode's end ignores its action and resets the env.

    A failing server costs only the episodes on it. Their step returns the last good observation, no reward,
    `truncated` and `info["fault"]`: that row is not a transition.

    Envs that are `coupled` are agents of shared worlds. One that waits for its turn stays pending, and its next row is
    the outcome of its last action, however long that takes.
    """

    def __init__(
        self,
        driver: Driver,
        num_envs: int,
        server_command: Sequence[str],
        *,
        server_input: bytes = b"",
        connect: str | None = None,
        envs_per_server: int | None = None,
        together: int = 1,
        log_dir: str | Path | None = None,
        step_timeout: float | None = None,
        server_memory_limit: int | None = None,
        render_mode: str | None = None,
        on_tick: Callable[[], None] | None = None,
    ) -> None:
        """Every `together` envs in a row share a world, and so a server."""
        scratch = None if log_dir else Path(tempfile.mkdtemp(prefix="ppomux-"))
        try:
            if connect is None:
                logs = Path(log_dir or str(scratch))
                links = _own_links(driver, num_envs, envs_per_server, together, server_command, server_input, logs)
            else:
                count = len(addresses := parse_addresses(connect)[: num_envs // together])
                dealt = [range(n, num_envs, count) for n in range(count)]
                shares = dealt if together == 1 else _shares(num_envs, together, count)
                links = [Link(to, envs, seated=False) for to, envs in zip(addresses, shares, strict=True)]
            self._pool = Pool(links, driver, step_timeout or driver.timeout, server_memory_limit)
        except BaseException:
            _release(None, driver, scratch)
            raise
        self._pool.on_tick = on_tick
        self._driver = driver
        self._finalizer = weakref.finalize(self, _release, self._pool, driver, scratch)
        try:
            self._pool.start()
        except BaseException:
            self._finalizer()
            raise

        self.num_envs = num_envs
        self.render_mode = render_mode
        self.description = driver.description
        self.max_episode_steps = driver.max_episode_steps
        self.coupled, self.can_draw = driver.coupled, driver.can_draw
        self.metadata = {
            "autoreset_mode": AutoresetMode.SAME_STEP if driver.same_step else AutoresetMode.NEXT_STEP,
            "render_modes": ["rgb_array"],
            "render_fps": driver.description["render_fps"],
        }
        self.single_observation_space: gym.Space = driver.observation_space
        self.single_action_space: gym.Space = driver.action_space
        self.observation_space = batch_space(driver.observation_space, num_envs)
        self.action_space = batch_space(driver.action_space, num_envs)
        self.faults = 0  # envs that a fault has hit so far

        self._everyone = np.arange(num_envs)
        self._link_numbers = np.zeros(num_envs, np.intp)
        for number, link in enumerate(self._pool.links):
            self._link_numbers[envs_at(link)] = number
        self._phase = np.full(num_envs, NEW, np.int8)
        self._pending = self._ready = 0  # how many envs the caller waits for, and how many of those are ready
        self._starts: dict[int, Start] = {}  # of the resets under way, in case they must be asked for again
        self._broken: set[int] = set()  # they lost their server between two steps, and the next step reports that
        self._asked: dict[Link, list[bytes]] = {}  # the answers to requests that are neither steps nor resets

    @property
    def server_pids(self) -> list[int]:
        return [process.pid for process in self._pool.processes]

    @property
    def seconds_waited(self) -> float:
        """The time spent so far blocked on servers."""
        return self._pool.waited

    @property
    def idle(self) -> np.ndarray:
        """The ids of the envs that are not pending, and so take a step."""
        return (self._phase < STEPPING).nonzero()[0]

    def reset(self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset all envs, or those in `options["reset_mask"]`. An integer seed gives env i the seed `seed + i`.

        Coupled envs that have yet to get their first turn are marked in `info["waiting"]`, and stay pending.
        """
        self._expect_quiet("reset")
        everyone = np.all((options or {}).get("reset_mask", True))
        if not everyone and NEW in self._phase:
            raise ResetNeeded("reset every env once before using reset_mask")
        self.async_reset(seed=seed, options=options)
        self.wait(self.num_envs)
        if not everyone:
            self._expect_no_waiting("a reset of some envs")
        waiting = self._phase == RESETTING
        observations, _, _, _, info = self._hand_over(self._everyone)
        return observations, info | ({"waiting": waiting, "_waiting": waiting.copy()} if waiting.any() else {})

    def step(self, actions: Any) -> Results:
        self._expect_quiet("step")
        self._expect_no_waiting("step")
        self.send(actions)
        results = self.recv_all()
        if self._driver.same_step and (ended := results[2] | results[3]).any():
            return same_step(results, *self.reset(options={"reset_mask": ended}))
        return results

    def async_reset(self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None) -> None:
        """Start `reset`. `recv` returns each env when it is ready."""
        seeds = [int(seed) + i for i in range(self.num_envs)] if isinstance(seed, int | np.integer) else seed
        if seeds is not None and len(seeds) != self.num_envs:
            raise ValueError(f"expected {self.num_envs} seeds, got {len(seeds)}")
        options = dict(options or {})
        mask = np.asarray(options.pop("reset_mask", np.ones(self.num_envs, bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool or not mask.any():
            raise ValueError(f"reset_mask must be {self.num_envs} booleans, at least one of them true")
        self.start({env: (None if seeds is None else seeds[env], options) for env in np.flatnonzero(mask).tolist()})

    def start(self, starts: Mapping[int, Start]) -> None:
        """Like `async_reset`, with a seed and options for each env that is to be reset."""
        self._expect_open()
        ids = np.array(sorted(starts), np.intp)
        if np.count_nonzero(self._phase[ids] >= STEPPING) and not self._at_rest():  # one that waits may give that up
            self._expect_free(ids, "async_reset")
        self._request_resets(ids, starts)
        self._pending += int(np.count_nonzero(self._phase[ids] < STEPPING))
        self._phase[ids] = RESETTING
        self._starts |= starts
        self._broken -= starts.keys()

    def send(self, actions: Any, ids: Sequence[int] | np.ndarray | None = None) -> None:
        """Start a step in the envs `ids` (default: all), with one action for each."""
        self._expect_open()
        envs = self._everyone if ids is None else np.asarray(ids, np.intp)
        if not len(envs):
            return
        if ids is not None and (envs[0] < 0 or envs[-1] >= self.num_envs or np.count_nonzero(envs[1:] <= envs[:-1])):
            if envs.min() < 0 or envs.max() >= self.num_envs or len(np.unique(envs)) < len(envs):
                raise ValueError(f"env ids must be distinct and below {self.num_envs}, got {envs.tolist()}")
            actions, envs = take(actions, envs.argsort()), np.sort(envs)
        where = self._rows(envs)
        restart = None
        if np.count_nonzero(phase := self._phase[where]):
            if np.count_nonzero(phase > ENDED):
                self._expect_free(envs, "send")
                raise ResetNeeded("call reset or async_reset before the first step")
            restart = phase.astype(bool)
        if self._broken and (broken := np.isin(envs, list(self._broken))).any():
            self.send(take(actions, ~broken), envs[~broken])
            self._pending += int(broken.sum())
            self._cut(envs[broken])
            return
        encoded = self._driver.encode(envs, actions, restart)
        for link, rows in self._by_link(envs):
            if link.joined:
                theirs = restart[rows] if restart is not None and np.count_nonzero(restart[rows]) else None
                messages = self._driver.step_messages(link, envs[rows], encoded[rows], theirs)
                self._pool.request(link, *messages, patience=1 if theirs is None else RESET_PATIENCE)
        self._phase[where] += STEPPING
        self._pending += len(envs)

    def wait(self, at_least: int = 1, patience: float | None = None) -> bool:
        """Wait for `at_least` envs to be ready, or for as many as can be. Return whether any is.

        With `patience`, it settles for fewer once the first has waited that many seconds. None is ready if none is
        pending, or if all pending ones wait for envs that have been given no action.
        """
        self._expect_open()
        give_up = None
        while self._ready < min(max(1, at_least), self._pending) and self._pool.busy():
            if patience is None or not self._ready:
                self._poll(TICK)
                continue
            give_up = give_up or time.monotonic() + patience
            if (left := give_up - time.monotonic()) <= 0:
                break
            self._poll(left)
        return self._ready > 0

    def recv(self, at_least: int = 1, patience: float | None = None) -> Results:
        """`wait`, and return every env that is ready, in order of id, with the ids in `info["env_id"]`."""
        if not self.wait(at_least, patience):
            if not self._pending:
                raise NoAsyncCallError("recv needs an earlier send or async_reset", "recv")
            raise PpomuxError(
                "every pending env waits for an env of its world that has been given no action. Ask envs.wait() before "
                "envs.recv(), as `collect` does in the algorithm files of ppomux 0.3 and later"
            )
        ids = self._everyone.copy() if self._ready == self.num_envs else (self._phase >= STEPPED).nonzero()[0]
        results = self._hand_over(ids)
        results[4]["env_id"] = ids
        return results

    def recv_all(self) -> Results:
        """A row for every env, for callers that move them all together. It refuses a game where that cannot be."""
        self.wait(self.num_envs)
        self._expect_no_waiting("step")
        return self._hand_over(self._everyone)

    def settle(self) -> None:
        """Wait for every result that is under way, and drop it."""
        while self.wait(self.num_envs):
            self.recv()

    def render(self, ids: Sequence[int] | None = None) -> tuple[np.ndarray, ...] | None:
        """One RGB picture per env (default: all), if the env was made with `render_mode="rgb_array"`."""
        self._expect_quiet("render")
        if self.render_mode != "rgb_array":
            return None
        if NEW in self._phase:
            raise ResetNeeded("call reset before render")
        messages = {env: self._driver.render_message(self._link_of(env), env) for env in ids or range(self.num_envs)}
        answers = self._ask({env: message for env, message in messages.items() if message}, "rendering")
        return tuple(self._driver.render(env, answers.get(env)) for env in messages)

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

    def _at_rest(self) -> bool:
        """Whether all pending envs only wait for their turn."""
        return self.coupled and not self.wait()

    def _expect_quiet(self, call: str) -> None:
        self._expect_open()
        if self._pending and not self._at_rest():
            raise AlreadyPendingCallError(f"{call} cannot run until recv has returned every pending env", call)

    def _expect_free(self, envs: np.ndarray, call: str) -> None:
        if busy := envs[self._phase[envs] >= STEPPING].tolist():
            raise AlreadyPendingCallError(f"{call} for envs {busy}, which recv has not returned yet", call)

    def _expect_no_waiting(self, call: str) -> None:
        if self._ready < self._pending:
            waiting = np.flatnonzero((self._phase >= STEPPING) & (self._phase < STEPPED))[:8].tolist()
            raise PpomuxError(
                f"{call} cannot express this game, as the envs {waiting} must wait until others have acted: "
                "use send and recv, or one of ppomux's own trainers"
            )

    def _rows(self, envs: np.ndarray) -> Rows:
        return ALL if len(envs) == self.num_envs else envs

    def _link_of(self, env: int) -> Link:
        return self._pool.links[self._link_numbers[env]]

    def _by_link(self, envs: np.ndarray) -> Iterable[tuple[Link, Rows]]:
        """The links of some envs in rising order, each with the places of its own among them."""
        links = self._pool.links
        if len(links) == 1:
            return [(links[0], ALL)] if len(envs) else []
        if len(envs) == self.num_envs:
            return [(link, envs_at(link)) for link in links]
        numbers = self._link_numbers[envs]
        return [(links[number], (numbers == number).nonzero()[0]) for number in np.bincount(numbers).nonzero()[0]]

    def _request_resets(self, envs: np.ndarray, starts: Mapping[int, Start]) -> None:
        """A link that is down is asked when it has joined again. Nothing is sent unless all messages can be made."""
        requests = {}
        for link, rows in self._by_link(envs):
            if link.joined:
                theirs = [starts.get(env, PLAIN_START) for env in envs[rows].tolist()]
                requests[link] = self._driver.reset_messages(link, envs[rows], theirs)
        for link, messages in requests.items():
            self._pool.request(link, *messages, patience=RESET_PATIENCE)

    def _call(self, requests: dict[int, Info]) -> tuple[Any, ...]:
        self._expect_quiet("call")
        messages = {env: self._driver.call_message(self._link_of(env), env, asked) for env, asked in requests.items()}
        answers = self._ask(messages, "a call")
        return tuple(self._driver.call_result(env, requests[env], answer) for env, answer in answers.items())

    def _ask(self, messages: dict[int, bytes], purpose: str) -> dict[int, bytes]:
        links = {env: self._link_of(env) for env in messages}
        while any(link.awaited or not link.joined for link in links.values()):
            self._poll(TICK)
        self._asked = {link: [] for link in links.values()}
        for env, message in messages.items():
            self._pool.request(links[env], message)
        while any(link.awaited for link in self._asked):
            self._poll(TICK)
        answers, self._asked = self._asked, {}
        if sum(map(len, answers.values())) < len(messages):
            raise ServerError(f"a server failed during {purpose}")
        return {env: answers[link].pop(0) for env, link in links.items()}

    def _poll(self, timeout: float) -> None:
        given_up = None
        for happened, link, payload in self._pool.poll(timeout):
            if happened is Happened.FAULT:
                self._on_fault(link, self._everyone[envs_at(link)], payload.decode())
            elif happened is Happened.JOINED:
                envs = self._everyone[envs_at(link)]
                self._request_resets(envs[self._phase[envs] == RESETTING], self._starts)
            elif link in self._asked:
                self._asked[link].append(payload)
            elif link is not given_up:
                try:
                    self._on_answer(link, payload)
                except ProtocolError as error:
                    self._pool.fail(given_up := link, str(error))

    def _on_answer(self, link: Link, answer: bytes) -> None:
        if not (arrival := self._driver.read(link, answer)):
            return
        envs, spoiled = arrival
        if spoiled:
            hit, reason = np.array(sorted(spoiled)), next(iter(spoiled.values()))
            envs = np.setdiff1d(self._everyone[envs], hit)
            self._pool.strike(link, reason, len(hit) / len(link.envs))
            self._on_fault(link, hit, reason)
            self._request_resets(hit[self._phase[hit] == RESETTING], self._starts)
        phase = self._phase[envs]
        if np.count_nonzero(phase >> 1 != STEPPING >> 1):
            raise ProtocolError("sent an outcome for a seat that had not asked for one")
        self._phase[envs] = phase + (STEPPED - STEPPING)
        self._ready += len(phase)

    def _on_fault(self, link: Link, envs: np.ndarray, reason: str) -> None:
        """A reset is asked for again, and an episode is cut short."""
        logger.warning("fault in %s: %s", link if len(envs) == len(link.envs) else f"envs {envs.tolist()}", reason)
        self.faults += len(envs)
        phase = self._phase[envs]
        self._broken.update(envs[np.isin(phase, (RUNNING, STEPPED, STARTED))].tolist())
        self._cut(envs[phase == STEPPING])

    def _cut(self, envs: np.ndarray) -> None:
        self._phase[envs] = FAULTED
        self._ready += len(envs)
        self._broken.difference_update(envs.tolist())

    def _hand_over(self, ids: np.ndarray) -> Results:
        """Build the results for `ids`, which include all the ready envs, and give those back to the caller."""
        where = self._rows(ids)
        phase = self._phase[where]
        observations, rewards, terminated, truncated, info = self._driver.results(ids, phase == STEPPED)
        ended = terminated | truncated
        if self.faults:
            for link, _ in self._by_link(ids[ended]):
                link.strikes = 0  # it has carried an episode to its end, so its faults do not count as recurring
            self._broken.difference_update(ids[ended].tolist())
            if (faulted := phase == FAULTED).any():
                truncated, ended = truncated | faulted, ended | faulted
                info["fault"], info["_fault"] = (faulted | info.get(key, False) for key in ("fault", "_fault"))
        if self._starts:
            for env in ids[phase == STARTED].tolist():
                self._starts.pop(env, None)
        self._phase[where] = ended if len(ids) == self._ready else np.where(phase >= STEPPED, ended, phase)
        self._pending, self._ready = self._pending - self._ready, 0
        return observations, rewards, terminated, truncated, info


def _own_links(
    driver: Driver,
    num_envs: int,
    envs_per_server: int | None,
    together: int,
    command: Sequence[str],
    given: bytes,
    log_dir: Path,
) -> list[Link]:
    """A link to each of some new server processes, by default one a core, with an even share of the envs."""
    most = driver.seats_per_server or 1
    count = -(-num_envs // envs_per_server) if envs_per_server else usable_cores()
    count = min(count, num_envs // together)
    if num_envs > count * most:
        raise PpomuxError(f"{num_envs} envs are too many for {count} servers of {most} seats")
    log_dir.mkdir(parents=True, exist_ok=True)
    processes = [ServerProcess(command, log_dir / f"server-{n}.log", given) for n in range(count)]
    shares = zip(processes, _shares(num_envs, together, count), strict=True)
    return [Link(process, envs, driver.seats_per_server > 0) for process, envs in shares]


def _shares(num_envs: int, together: int, count: int) -> list[range]:
    ends = [-(-(num_envs // together) * n // count) * together for n in range(count + 1)]
    return [range(*ends[n : n + 2]) for n in range(count)]


def _release(pool: Pool | None, driver: Driver, scratch: Path | None) -> None:
    if pool:
        pool.close()
    driver.close()
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
