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
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecNormalize

from ppomux.envs.robocup.driver import RobotDriver
from ppomux.envs.robocup.tasks.stand import Stand
from ppomux.net.address import Address
from ppomux.net.framing import frame
from ppomux.net.pool import Link
from ppomux.net.process import ServerProcess

ONLY, STEPPED = np.array([0]), np.array([True])


class BlockingStand(gym.Env):
    """T1Stand-v0 over a plain blocking socket. It has ppomux's own parser and task, so those cost both sides alike."""

    def __init__(self, address: Address) -> None:
        self.driver = RobotDriver(Stand(1))
        self.link = Link(address, range(1), seated=False)
        self.observation_space, self.action_space = self.driver.observation_space, self.driver.action_space
        self.sock = socket.create_connection(address)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.incoming = self.sock.makefile("rb")
        self.ask(self.driver.greeting(self.link))

    def ask(self, message: bytes) -> bytes:
        self.sock.sendall(frame(message))
        return self.incoming.read(int.from_bytes(self.incoming.read(4), "big"))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        for message in self.driver.reset_messages(self.link, ONLY, [(seed, None)]):
            self.driver.read(self.link, self.ask(message))
        return self.driver.results(ONLY, ~STEPPED)[0][0], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        (message,) = self.driver.step_messages(self.link, ONLY, self.driver.encode(ONLY, action[None], None), None)
        self.driver.read(self.link, self.ask(message))
        obs, rewards, terminated, truncated, _ = self.driver.results(ONLY, STEPPED)
        return obs[0], rewards[0], terminated[0], truncated[0], {}


def stand(exits: contextlib.ExitStack, count: int) -> VecEnv:
    logs = Path(exits.enter_context(tempfile.TemporaryDirectory()))
    servers = [ServerProcess(["ppomux.envs.robocup.servers.official"], logs / f"{n}.log") for n in range(count)]
    for server in servers:
        server.start()
        exits.callback(server.stop)
    return SubprocVecEnv([partial(BlockingStand, server.address) for server in servers])


def equivalent(envs: VecEnv, flags: dict[str, Any]) -> PPO:
    """Stable-Baselines3's PPO with the settings of ppomux's flags. It has no steered rate and no normalised critic."""
    hidden = flags["hidden"]
    network = {"net_arch": {"pi": hidden, "vf": hidden}, "activation_fn": torch.nn.ELU}
    same = ("learning_rate", "gamma", "gae_lambda", "ent_coef", "vf_coef", "max_grad_norm", "target_kl", "seed")
    return PPO(
        "MlpPolicy",
        envs,
        n_steps=flags["num_steps"],
        batch_size=flags["num_envs"] * flags["num_steps"] // flags["num_minibatches"],
        n_epochs=flags["update_epochs"],
        clip_range=flags["clip_coef"],
        clip_range_vf=(flags["vf_clip_coef"] or flags["clip_coef"]) if flags["clip_vloss"] else None,
        policy_kwargs=network | {"log_std_init": flags["init_log_std"]},
        **{name: flags[name] for name in same},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=("official", "dummy", "subproc"), help="where the envs run")
    parser.add_argument("flags", type=json.loads, help="the Args of the ppomux run that it is compared with, as JSON")
    parser.add_argument("threads", type=int, nargs="+", help="torch's threads, for each update in turn")
    args = parser.parse_args()
    flags = args.flags
    with contextlib.ExitStack() as exits:
        if args.contender == "official":
            envs = stand(exits, flags["num_envs"])
        else:
            kind = DummyVecEnv if args.contender == "dummy" else SubprocVecEnv
            plain = kind([partial(gym.make, flags["env_id"])] * flags["num_envs"])
            envs = VecNormalize(plain, norm_obs=flags["norm_obs"], norm_reward=flags["norm_reward"])
        model = equivalent(exits.enter_context(contextlib.closing(envs)), flags)
        for threads in args.threads:
            torch.set_num_threads(threads)
            began, steps = time.time(), model.n_steps * model.n_envs
            model.learn(steps, reset_num_timesteps=False)
            update = {"threads": threads, "time": time.time(), "rate": steps / (time.time() - began)}
            print("step", json.dumps(update), flush=True)


if __name__ == "__main__":
    main()
