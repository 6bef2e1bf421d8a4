"""Views of a policy that the losses do not give: its actions, and an animation of an episode."""

import io
import itertools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ppomux.algos.support import evaluation, ranks
from ppomux.algos.support.log import warn
from ppomux.envs import PpomuxError, SocketVectorEnv

HISTOGRAMS = 50  # of each kind, in a whole run
SAMPLE = 8192  # values in one. From 10,000 on, NumPy sums them on threads that then spin on the servers' cores
MOST_CHOICES = 8  # discrete choices that get a histogram each
FRAMES, FPS, SIDE = 40, 10, 256  # of an animation, at the most; its longer side is in pixels
LONGEST = 10.0  # seconds after which the recording of a slow env ends
SHARE = 0.01  # of a run's time. Once animations have taken more, only the last evaluation gets one


def noise(agent: torch.nn.Module) -> dict[str, float]:
    """The mean standard deviation of the continuous actions, in the policy's own units."""
    parts = [weights.detach().flatten() for name, weights in agent.named_parameters() if name.endswith("log_std")]
    return {"policy/noise": float(torch.cat(parts).exp().mean())} if any(map(len, parts)) else {}


def at_bounds(agent: Any, actions: Tensor) -> dict[str, float]:
    """The share of the continuous actions that reached the env clipped to a bound."""
    if not (boxes := actions[:, len(agent.actions.options) :]).shape[1]:
        return {}
    clipped, count = ranks.total(boxes.new_tensor([agent.bounds.excess(boxes).count_nonzero(), boxes.numel()]))
    return {"policy/share_at_a_bound": float(clipped / count.clamp(min=1))}


def distributions(agent: Any, batch: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Samples of every rank's actions and advantages, by their histograms' tags."""
    ours = [batch[key][:: len(batch[key]) // SAMPLE + 1].cpu().numpy() for key in ("actions", "advantages")]
    actions, advantages = map(np.concatenate, zip(*ranks.gather(ours), strict=True))
    choices = len(agent.actions.options)
    samples = {f"actions/choice_{n}": actions[:, n] for n in range(min(choices, MOST_CHOICES))}
    samples |= {"actions/continuous": actions[:, choices:].ravel(), "advantages": advantages}
    draw = np.random.default_rng(0).permutation
    return {tag: draw(values)[:SAMPLE] for tag, values in samples.items() if values.size}


class Animator:
    """Records the start of an evaluation episode as a GIF.

    It makes an env for each, so that drawing can neither slow nor break the envs that a run depends on.
    """

    def __init__(self, make_env: Callable[[], SocketVectorEnv]) -> None:
        self._make_env, self._began, self._spent, self._able = make_env, time.monotonic(), 0.0, True

    def record(self, policy: evaluation.Policy, seed: int, *, last: bool) -> tuple[bytes, tuple[int, int]] | None:
        """The GIF and its size, unless it is not time for one or nothing can be drawn."""
        began = time.monotonic()
        if not self._able or (not last and self._spent > SHARE * (began - self._began)):
            return None
        try:
            with self._make_env() as envs:
                envs.set_progress(1.0)
                stride = math.ceil(envs.metadata["render_fps"] / FPS)
                frames = _frames(envs, policy, seed, stride)
        except PpomuxError as error:
            self._able = False
            warn(f"TensorBoard gets no animation: {str(error).splitlines()[-1]}")
            return None
        milliseconds = 1000 * stride / envs.metadata["render_fps"]
        frames[0].save(
            file := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0
        )
        self._spent += time.monotonic() - began
        return file.getvalue(), frames[0].size


def _frames(envs: SocketVectorEnv, policy: evaluation.Policy, seed: int, stride: int) -> list[Image.Image]:
    frames, give_up = [], time.monotonic() + LONGEST
    for _ in itertools.islice(
        evaluation.play(envs, policy, [[None]], evaluation.seeds(1, seed)), 0, FRAMES * stride, stride
    ):
        (picture,) = envs.render([0]) or ()
        frames.append(frame := Image.fromarray(picture))
        frame.thumbnail((SIDE, SIDE))
        if time.monotonic() > give_up:
            break
    return frames
