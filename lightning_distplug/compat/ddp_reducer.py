"""DDP's reducer, when a backward pass has ended before the reducer had sent all of its buckets."""

from torch.nn.parallel import DistributedDataParallel


def settle_buckets(ddp: DistributedDataParallel) -> None:
    """Make the one broadcast of the buckets' layout now, if it is due, so that only all-reduces follow."""
    ddp.reducer._rebuild_buckets()


def can_send_remaining_buckets(ddp: DistributedDataParallel) -> bool:
    """Return whether the reducer makes exactly one all-reduce of dense gradients for each bucket."""
    has_sparse = any(getattr(each, "sparse", False) is True for each in ddp.module.modules())
    return not (ddp.static_graph or ddp._comm_hooks or has_sparse)


def send_remaining_buckets(ddp: DistributedDataParallel, sent: int) -> None:
    """Send zeros in the all-reduces that the other ranks wait in, as DDP's own `join` does for a rank without data."""
    reducer = ddp.reducer
    buckets = reducer._get_zeros_like_grad_buckets()
    for work in [reducer._run_comm_hook(bucket) for bucket in buckets[sent:]]:
        work.wait()
    if ddp.find_unused_parameters and sent <= len(buckets):
        ddp._match_unused_params_allreduce()


def forget_backward_pass(ddp: DistributedDataParallel) -> None:
    """All ranks call this, since the next backward pass is followed by a broadcast of the buckets' layout."""
    ddp._has_rebuilt_buckets = False
    ddp.reducer._reset_state()
