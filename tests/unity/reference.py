"""Plays a game with Unity's own mlagents-envs, in an environment of its own, and prints all that it saw as JSON."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from mlagents_envs import rpc_communicator as rpc
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel


def listen_on_loopback(self):
    """Theirs listens on every interface."""
    self.server, self.unity_to_external = (
        grpc.server(ThreadPoolExecutor(2)),
        rpc.UnityToExternalServicerImplementation(),
    )
    rpc.add_UnityToExternalProtoServicer_to_server(self.unity_to_external, self.server)
    self.server.add_insecure_port(f"127.0.0.1:{self.port}")
    self.server.start()
    self.is_open = True


rpc.RpcCommunicator.create_server = listen_on_loopback
path, port, exchanges, *args = sys.argv[1:]
engine, parameters, statistics = EngineConfigurationChannel(), EnvironmentParametersChannel(), StatsSideChannel()
engine.set_configuration_parameters(time_scale=7)
parameters.set_float_parameter("gravity", 2.5)
env = UnityEnvironment(path, base_port=int(port), additional_args=args, side_channels=[engine, parameters, statistics])
sys.excepthook = lambda *error: (sys.__excepthook__(*error), env.close())  # or it would wait for the game for ever
env.reset()
((name, spec),) = env.behavior_specs.items()
seen = []
for _ in range(int(exchanges)):
    deciding, ended = env.get_steps(name)
    for steps in (deciding, ended):
        for row in range(len(steps)):
            forbidden = [False] * 8 if steps is ended else np.concatenate([m[row] for m in steps.action_mask])
            interrupted = steps is ended and bool(steps.interrupted[row])
            seen.append(
                {
                    "sensors": [sensor[row].tolist() for sensor in steps.obs],
                    "reward": float(steps.reward[row] + steps.group_reward[row]),
                    "ending": [steps is ended and not interrupted, interrupted],
                    "legal": np.logical_not(forbidden).tolist(),
                }
            )
    if len(deciding):
        step = deciding.obs[-1][:, 2].astype(int)
        keys = np.stack([~deciding.action_mask[0][:, 1], step % 3, step // 3 % 3], axis=1)
        env.set_actions(name, ActionTuple(np.cos(step)[:, None], keys))
    env.step()
env.close()
stats = {key: [value for value, _ in values] for key, values in statistics.get_and_reset_stats().items()}
print(json.dumps({"seen": seen, "stats": stats}))
