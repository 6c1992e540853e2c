"""The collectives of tp, with their gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh

from tp_plan._splitting.parts import Split, UnfollowedError


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, there: Callable[..., Tensor], back: Any) -> Tensor:
        context.back = back
        return there(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return context.back(gradients[0]), None, None


def _same(x: Tensor) -> Tensor:
    return x.view_as(x)


class Ranks:
    def __init__(self, mesh: DeviceMesh) -> None:
        self.count, self.rank, self._group = mesh.size(), mesh.get_local_rank(), mesh.get_group()

    @staticmethod
    def _apply(x: Tensor, there: Callable[..., Tensor], back: Callable[..., Tensor]) -> Tensor:
        result: Tensor = _Exchange.apply(x, there, back)  # type: ignore[no-untyped-call]
        return result

    def _sum(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=self._group)
        return total

    def _gather(self, x: Tensor, dim: int, period: int, calls: int) -> Tensor:
        received = []
        for chunk in x.flatten().tensor_split(calls):
            every = chunk.new_empty(self.count * len(chunk))
            distributed.all_gather_into_tensor(every, chunk.contiguous(), group=self._group)
            received.append(every.view(self.count, -1))
        shares = torch.cat(received, 1).view(self.count, *x.shape)
        shares = torch.unflatten(shares, dim + 1, (-1, period // self.count)).movedim(0, dim + 1)
        return shares.flatten(dim, dim + 2).clone()

    def own_share(self, x: Tensor, dim: int, period: int) -> Tensor:
        """No communication: the gradient is zero for the other ranks' shares."""
        shares = torch.unflatten(x, dim, (-1, self.count, period // self.count))
        return shares.select(dim + 1, self.rank).flatten(dim, dim + 1)

    def copied(self, whole: Tensor) -> Tensor:
        """For work that differs between the ranks, so that its gradient is their sum."""
        return self._apply(whole, _same, self._sum) if whole.requires_grad else whole

    def summed(self, term: Tensor) -> Tensor:
        return self._apply(term, self._sum, _same)

    def shared_out(self, whole: Tensor, dim: int, period: int) -> Tensor:
        return self._apply(
            whole,
            lambda x: self.own_share(x, dim, period).clone(),
            lambda gradient: self._gather(gradient, dim, period, 1),
        )

    def gathered(self, local: Tensor, split: Split | None, calls: int = 1) -> Tensor:
        if split is None:
            return self._apply(local, _same, lambda gradient: gradient / self.count)
        dim, pieces = split
        sizes = [size // self.count if period else size for size, period in pieces]
        if len(pieces) > 1:
            own = zip(local.split(sizes, dim), pieces, strict=True)  # type: ignore[no-untyped-call]
            return torch.cat([self.gathered(x, Split.of(dim, [piece])) for x, piece in own], dim)
        return self._apply(
            local,
            lambda x: self._gather(x, dim, pieces[0].period, calls),
            lambda gradient: self.own_share(gradient, dim, pieces[0].period),
        )

    def narrowed(self, local: Tensor, held: Split | None, wanted: Split) -> Tensor:
        """Drops what the rank holds beyond what is wanted."""
        if held == wanted:
            return local
        if held is not None:
            raise UnfollowedError
        dim, pieces = wanted
        own = zip(local.split([size for size, _ in pieces], dim), pieces, strict=True)  # type: ignore[no-untyped-call]
        shares = [self.own_share(x, dim, period) if period else x for x, (_, period) in own]
        return torch.cat(shares, dim) if len(shares) > 1 else shares[0]

    @contextlib.contextmanager
    def own_chance(self, device: torch.device) -> Iterator[None]:
        """The ranks draw the same numbers, but their shares of one tensor need different ones."""
        seed = int(torch.randint(2**62, (), device="cpu")) + self.rank
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)
            yield
