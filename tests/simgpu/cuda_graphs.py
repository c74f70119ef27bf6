"""Takes Inductor's place, with the one rule of its CUDA graphs that a caller must keep. It needs no simulated device.

A graph's outputs, which include saved activations and gradients, last until a new generation starts. When that is,
torch's own `CUDAGraphTreeManager` decides. Here they are then filled with NaN.
"""

import weakref

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.cudagraph_trees import CUDAGraphTreeManager


class Trees(CUDAGraphTreeManager):
    """`longest` is the most graphs that ran while one's outputs were alive. Each such place is recorded anew."""

    def __init__(self):
        self.current_gen, self.running_forwards_with_pending_backwards = None, False
        self.path, self.longest = [], 0

    def compiler(self, awaits_backward):
        def compile_graph(graph, _):
            def run(*inputs):
                alive = [each for outputs in self.path for reference in outputs if (each := reference()) is not None]
                if self.can_start_new_generation() or not alive:
                    for storage in alive:
                        storage.fill_(255)
                    self.path = []
                self.current_gen, outputs = self.get_curr_generation(), graph(*inputs)
                given = {each.untyped_storage().data_ptr() for each in inputs if isinstance(each, torch.Tensor)}
                made = [each.untyped_storage() for each in outputs if isinstance(each, torch.Tensor)]
                self.path.append([weakref.ref(each) for each in made if each.data_ptr() not in given])
                self.longest = max(self.longest, len(self.path))
                if awaits_backward is not None:
                    self.running_forwards_with_pending_backwards = awaits_backward
                return outputs

            return make_boxed_func(run)

        return compile_graph


def install():
    trees = Trees()
    stages = {"fw_compiler": True, "bw_compiler": False, "inference_compiler": None}
    backend = aot_autograd(**{name: trees.compiler(awaits) for name, awaits in stages.items()})
    torch._TorchCompileInductorWrapper.__call__ = lambda _, graph, inputs, **__: backend(graph, inputs)
    return trees
