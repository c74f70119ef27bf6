"""What `compat/checking.py` assumes."""

from lightning.fabric.utilities.data import _replace_dunder_methods
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.data import _update_dataloader
from torch.utils.data import DataLoader

from lightning_distplug.compat.checking import changed, ddp_options, unplace


def test_a_changed_loader_stays_so_when_lightning_builds_it_anew():
    with _replace_dunder_methods(DataLoader, "dataset"):
        loaders = DataLoader([1, 2, 3], 2), DataLoader(dataset=[1, 2, 3], batch_size=2, collate_fn=list)
    for loader in loaders:
        assert list(_update_dataloader(changed(loader, dataset=[4, 5, 6], collate_fn=sum), range(3))) == [9, 6]


def test_a_used_strategy_takes_other_devices_and_keeps_its_options():
    strategy = DDPStrategy(start_method="spawn", process_group_backend="nccl", find_unused_parameters=True)
    Trainer(accelerator="cpu", devices=4, strategy=strategy)
    unplace(strategy, is_alone=False)
    assert Trainer(accelerator="cpu", devices=2, strategy=strategy).world_size == 2
    assert (type(strategy.launcher).__name__, strategy.process_group_backend) == ("_SubprocessScriptLauncher", None)
    assert ddp_options(strategy) == {"find_unused_parameters": True}
    sharded = ModelParallelStrategy(2, 2)
    assert (sharded._data_parallel_size, sharded._tensor_parallel_size, ddp_options(sharded)) == (2, 2, None)
