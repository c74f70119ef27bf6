"""A torch device that is not the host (`sim:0`), and a backend with NCCL's rules (`simccl`).

Tests reach both through the `hardware` fixture. Importing any module here but `build` makes the device torch's
accelerator for good, so only the ranks that run on it do so.

It catches:

- a CPU tensor given to the backend, with NCCL's own error;
- CPU and device tensors in one op, except for 0-dim tensors and indices, as on CUDA;
- ranks in different collectives or with different sizes, and strided or 16-bit integer tensors (`NcclWouldFail`);
- ranks that start collectives on two groups in different orders, and a group that only some destroy;
- sends that rely on tags, which are ignored, and an integer `ReduceOp.AVG`, which is truncated;
- code that expects the backend's sequence number to count sends and receives;
- code that restores the host's random state but not the device's.

It does not model time, streams, memory limits, autocast, sparse tensors, `torch.Generator(device)` or the blocking of
unbatched sends. All host memory counts as pinned, and collectives finish before they return. It is no proof that code
runs on CUDA.
"""
