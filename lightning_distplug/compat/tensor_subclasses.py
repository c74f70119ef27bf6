"""What a tensor subclass needs of torch's private names."""

import torch

# Inside this context, operations treat a subclass as a plain tensor. `Tensor.__torch_function__` uses it too.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
