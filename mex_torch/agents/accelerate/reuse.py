"""Sharing memory between a compiled function's intermediate tensors, so that they stay in the cache."""

from collections import defaultdict
from typing import Any

from mex_torch.agents.accelerate.recording import Call, memory_of, tensors_in


def shared_addresses(calls: list[Call], kept: Any) -> dict[int, int]:
    """For the memory of each result of `calls`: the address to use for it, which no live result has.

    The tensors in `kept` stay where they are.
    """
    pinned, uses = memory_of(kept), [memory_of([call.args, call.kwargs, call.result]) for call in calls]
    last_use = {memory: at for at, used in enumerate(uses) for memory in used}
    addresses, sizes, free = dict[int, int](), dict[int, int](), defaultdict[int, list[int]](list)
    for at, call in enumerate(calls):
        given = memory_of([call.args, call.kwargs]) | pinned
        for storage in (each.untyped_storage() for each in tensors_in(call.result)):
            memory, size = storage.data_ptr(), storage.nbytes()
            if memory not in given and memory not in addresses:
                addresses[memory], sizes[memory] = free[size].pop() if free[size] else memory, size
        for memory in uses[at] & addresses.keys():
            if last_use[memory] == at:
                free[sizes[memory]].append(addresses[memory])
    return addresses
