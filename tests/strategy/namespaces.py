"""Lightning's two packages, each with ours for it."""

import lightning.pytorch
import pytorch_lightning

import lightning_distplug
import lightning_distplug.pytorch_lightning

NEW, OLD = (lightning.pytorch, lightning_distplug), (pytorch_lightning, lightning_distplug.pytorch_lightning)
