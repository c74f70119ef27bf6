"""BatchNorm on the simulated GPU, and the five kernels that SyncBatchNorm needs and the CPU lacks."""

import torch

from tests.simgpu.device import DEVICE, on_host

_kernels = torch.library.Library("aten", "IMPL")


def _kernel(function):
    """Run `function` on the host's view of its tensors, so that running statistics change in place."""

    def on_device(*args):
        results = function(*(on_host(each.detach()) if isinstance(each, torch.Tensor) else each for each in args))
        if isinstance(results, torch.Tensor):
            return results.to(DEVICE, non_blocking=True)
        return tuple(each.to(DEVICE, non_blocking=True) for each in results)

    _kernels.impl(function.__name__, on_device, "PrivateUse1")


def _others(x):
    return [0, *range(2, x.dim())]


def _widened(x):
    """CUDA's kernels keep statistics in float32 for 16-bit input."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _per_channel(x, *values):
    return [torch.as_tensor(each).view(1, -1, *[1] * (x.dim() - 2)) for each in values]


@_kernel
def native_batch_norm(*args):
    return torch.native_batch_norm(*args)


@_kernel
def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(_widened(x), _others(x), correction=0)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_gather_stats_with_counts(_, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = counts.view(-1, 1) / total
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_elemt(x, weight, bias, mean, inverse_std, _):
    weight, bias, mean, inverse_std = _per_channel(
        x, 1.0 if weight is None else weight, 0.0 if bias is None else bias, mean, inverse_std
    )
    return ((x - mean) * inverse_std * weight + bias).to(x.dtype)


@_kernel
def batch_norm_backward_reduce(grad, x, mean, inverse_std, *_):
    total, centred = _widened(grad).sum(_others(x)), (grad * (x - _per_channel(x, mean)[0])).sum(_others(x))
    return total, centred, centred * inverse_std, total


@_kernel
def batch_norm_backward_elemt(grad, x, mean, inverse_std, weight, total, centred, counts):
    weight, mean, inverse_std, total, centred = _per_channel(
        x, 1.0 if weight is None else weight, mean, inverse_std, total / counts.sum(), centred / counts.sum()
    )
    return ((grad - total - (x - mean) * inverse_std**2 * centred) * inverse_std * weight).to(x.dtype)
