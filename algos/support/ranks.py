"""Agreement between the processes that torchrun starts. In a single process, every function is free."""

import contextlib
import hashlib
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from ppomux.net.errors import PpomuxError

T = TypeVar("T")


class RankLostError(PpomuxError):
    pass


def join() -> None:
    """Meet the other ranks, if torchrun started any."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        return
    with _talking():
        store, my_rank, world_size = next(dist.rendezvous("env://"))
        # torchrun's store outlives a restart, and still holds the addresses of the ranks that died.
        store = dist.PrefixStore(_attempt(store, my_rank, world_size), store)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=my_rank, world_size=world_size)


def _attempt(store: dist.Store, my_rank: int, world_size: int) -> str:
    """A name for this start of the job, made of a new word from every rank.

    Counting would not do: nodes count their restarts separately, and a rank may die before it is counted. A dead
    rank's entry cannot have seen our word, so we wait until its successor has.
    """
    store.set(f"ppomux-word-{my_rank}", uuid.uuid4().hex)
    while True:
        words = store.multi_get([f"ppomux-word-{other}" for other in range(world_size)])
        name = hashlib.sha256(b"".join(words)).hexdigest()
        store.set(f"ppomux-seen-{my_rank}", name)
        if set(store.multi_get([f"ppomux-seen-{other}" for other in range(world_size)])) == {name.encode()}:
            return name
        time.sleep(0.05)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def job_id() -> str | None:
    """A name for the torchrun that started this process. It stays the same when torchrun restarts the ranks."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    agent = psutil.Process(os.getppid())
    return f"{os.environ['TORCHELASTIC_RUN_ID']}-{agent.pid}-{agent.create_time():.0f}"


def total(tensor: Tensor) -> Tensor:
    """The sum over ranks."""
    if dist.is_initialized():
        tensor = tensor.clone()
        with _talking():
            dist.all_reduce(tensor)
    return tensor


def most(number: int) -> int:
    return max(gather(number))


def mean(vector: Tensor, weight: int) -> Tensor:
    """The weighted mean over ranks. A rank of weight zero may hold NaN, as a mean of no rows is."""
    if not dist.is_initialized():
        return vector
    weighted = vector * weight if weight else torch.zeros_like(vector)
    sums = total(torch.cat([weighted, vector.new_tensor([weight])]))
    return sums[:-1] / sums[-1]


def average_gradients(parameters: Sequence[Tensor], weight: int) -> None:
    """Give every rank the gradient of the joined minibatch. `weight` is this rank's number of rows."""
    if dist.is_initialized():
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        joined = mean(torch.cat([gradient.flatten() for gradient in gradients]), weight)
        for gradient, part in zip(gradients, joined.split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * size()
    with _talking():
        dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLostError(f"lost contact with another rank: {str(error).splitlines()[0][:200]}") from None
