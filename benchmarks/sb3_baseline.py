"""The Stable-Baselines3 contenders of throughput.py. Prints a line for each update."""

import argparse
import contextlib
import json
import socket
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from ppomux.envs.robocup.driver import RobotDriver
from ppomux.envs.robocup.tasks.stand import Stand
from ppomux.net.address import Address
from ppomux.net.framing import frame
from ppomux.net.process import ServerProcess

ONLY, STEPPED = np.array([0]), np.array([True])


class BlockingStand(gym.Env):
    """T1Stand-v0 over a plain blocking socket. It has ppomux's own parser and task, so those cost both sides alike."""

    def __init__(self, address: Address) -> None:
        self.driver = RobotDriver(Stand(1))
        self.observation_space, self.action_space = self.driver.observation_space, self.driver.action_space
        self.sock = socket.create_connection(address)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.incoming = self.sock.makefile("rb")
        self.ask(self.driver.greeting(0))

    def ask(self, message: bytes) -> bytes:
        self.sock.sendall(frame(message))
        return self.incoming.read(int.from_bytes(self.incoming.read(4), "big"))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        answers = [self.ask(message) for message in self.driver.reset_messages(0, seed, None)]
        self.driver.read_reset(0, answers)
        return self.driver.results(ONLY, ~STEPPED)[0][0], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.driver.read_step(0, self.ask(self.driver.step_messages(ONLY, action[None])[0]))
        obs, rewards, terminated, truncated, _ = self.driver.results(ONLY, STEPPED)
        return obs[0], rewards[0], terminated[0], truncated[0], {}


def stand(exits: contextlib.ExitStack) -> PPO:
    logs = Path(exits.enter_context(tempfile.TemporaryDirectory()))
    servers = [ServerProcess(["ppomux.envs.robocup.servers.official"], logs / f"{n}.log") for n in range(20)]
    for server in servers:
        server.start()
        exits.callback(server.stop)
    envs = exits.enter_context(contextlib.closing(SubprocVecEnv([partial(BlockingStand, s.address) for s in servers])))
    settings: dict[str, Any] = {"n_steps": 256, "batch_size": 512, "n_epochs": 5, "learning_rate": 1e-4}
    settings |= {"gamma": 0.95, "gae_lambda": 0.95, "clip_range": 0.13, "ent_coef": 0.03}
    return PPO("MlpPolicy", envs, **settings, policy_kwargs=_network([512, 256, 128], 0.0), seed=1)


def hopper(exits: contextlib.ExitStack, kind: type[DummyVecEnv | SubprocVecEnv]) -> PPO:
    envs = exits.enter_context(contextlib.closing(VecNormalize(kind([partial(gym.make, "Hopper-v4")] * 8))))
    settings: dict[str, Any] = {"n_steps": 256, "batch_size": 128, "n_epochs": 10, "learning_rate": 4e-4}
    settings |= {"gamma": 0.995, "gae_lambda": 0.95}
    return PPO("MlpPolicy", envs, **settings, policy_kwargs=_network([128, 128], -0.5), seed=1)


def _network(hidden: list[int], log_std: float) -> dict[str, Any]:
    return {"net_arch": {"pi": hidden, "vf": hidden}, "activation_fn": torch.nn.ELU, "log_std_init": log_std}


def main() -> None:
    contenders = {
        "stand": stand,
        "hopper-dummy": partial(hopper, kind=DummyVecEnv),
        "hopper-subproc": partial(hopper, kind=SubprocVecEnv),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=contenders)
    parser.add_argument("threads", type=int, nargs="+", help="torch's threads, for each update in turn")
    args = parser.parse_args()
    with contextlib.ExitStack() as exits:
        model = contenders[args.contender](exits)  # type: ignore[operator]
        for threads in args.threads:
            torch.set_num_threads(threads)
            began, steps = time.time(), model.n_steps * model.n_envs
            model.learn(steps, reset_num_timesteps=False)
            update = {"threads": threads, "time": time.time(), "rate": steps / (time.time() - began)}
            print("step", json.dumps(update), flush=True)


if __name__ == "__main__":
    main()
