"""Whether a Trainer accepts a callback from Lightning's other namespace. Lightning 2.5.0 does not."""

import lightning.pytorch

from tests.ranks import QUIET


def takes_foreign_callbacks():
    import pytorch_lightning

    try:
        pytorch_lightning.Trainer(accelerator="cpu", callbacks=[lightning.pytorch.Callback()], **QUIET)
    except TypeError:
        return False
    return True
