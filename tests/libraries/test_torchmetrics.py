"""Every metric of torchmetrics that `SKIPPED` does not list gives one device's result."""

import contextlib
import inspect
import sys
import types
import warnings
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics as tm
import torchmetrics.clustering
import torchmetrics.detection.mean_ap
import torchmetrics.nominal
import torchmetrics.segmentation
import torchmetrics.shape
from torch.utils.data import DataLoader

from tests.evaluation.scoring import make_trainer
from tests.ranks import run_ranks

SAMPLES, CLASSES = 14, 3
WORDS = ["the", "cat", "sat", "on", "a", "mat", "today"]
PACKAGES = "aggregation audio classification clustering image nominal regression retrieval segmentation shape text"
REQUIRED = {
    "num_classes": CLASSES,
    "num_labels": CLASSES,
    "num_groups": 2,
    "beta": 0.5,
    "p": 2,
    "data_range": 1.0,
    **dict.fromkeys(("min_recall", "min_precision", "min_sensitivity", "min_specificity"), 0.3),
}
AUDIO_AXES = {"ComplexScaleInvariantSignalNoiseRatio": 4, "SourceAggregatedSignalDistortionRatio": 3}
NEVER_TRIED = {
    "it downloads a network or a sentence splitter": """BERTScore InfoLM ROUGEScore ARNIQA PerceptualPathLength
        DeepImageStructureAndTextureSimilarity DeepNoiseSuppressionMeanOpinionScore FrechetInceptionDistance
        InceptionScore KernelInceptionDistance MemorizationInformedFrechetInceptionDistance
        LearnedPerceptualImagePatchSimilarity""",
    "it covers a rank's last steps, which are not one device's": "Running RunningMean RunningSum",
}
if tm.__version__.startswith("1.6."):
    NEVER_TRIED["it is a mean over batches, so it changes with their size on one device too"] = "MeanIoU"
SKIPPED = {
    **NEVER_TRIED,
    "it is a base class": "Metric BaseAggregator",
    "it needs a further package": "ClusterAccuracy",
    "it needs a function as an argument": "PermutationInvariantTraining",
    "it needs much larger images": "MultiScaleStructuralSimilarityIndexMeasure VisualInformationFidelity",
    "its arguments are dicts": "QualityWithNoReference SpatialDistortionIndex SQuAD",
}


def names_in(reasons):
    return set(" ".join(reasons.values()).split())


def inputs():
    """Return forms of arguments for `update`, each with a first dimension of samples."""
    torch.manual_seed(0)

    def real(*shape):
        return torch.rand(SAMPLES, *shape) * 0.9 + 0.05

    def whole(high, *shape):
        return torch.randint(high, (SAMPLES, *shape))

    def texts():
        return [" ".join(WORDS[word] for word in row) for row in whole(len(WORDS), 6)]

    return [
        (real(), real()),
        (real(), torch.arange(SAMPLES) % 2),
        (real(CLASSES).softmax(1), torch.arange(SAMPLES) % CLASSES),
        (real(CLASSES), whole(2, CLASSES)),
        (whole(CLASSES), whole(CLASSES)),
        (real(), torch.arange(SAMPLES) % 2, torch.arange(SAMPLES) // 2 % 2),
        (real(CLASSES), real(CLASSES)),
        (real(3, 24, 24), real(3, 24, 24)),
        (whole(2, CLASSES, 8, 8), whole(2, CLASSES, 8, 8)),
        (real(5, CLASSES), whole(CLASSES, 5)),
        (real(5, 2), real(5, 2)),
        (real(4, 5, 2), real(4, 5, 2)),
        (real(3, 24, 24),),
        (real(1, 24, 24), real(1, 24, 24)),
        (whole(4, CLASSES),),
        (real(),),
        (texts(), texts()),
        (texts(), [[each] for each in texts()]),
    ]


def build(cls):
    parameters = inspect.signature(cls.__init__).parameters if inspect.isclass(cls) else {}
    options = {name: value for name, value in REQUIRED.items() if name in parameters}
    return cls(0.5) if cls is tm.regression.CriticalSuccessIndex else cls(**options)


def catalogue():
    """Return each class that can be built here with the first form of input that it takes, and the others' names."""
    forms, found, skipped = inputs(), {}, set()
    for package in PACKAGES.split():
        for name, cls in inspect.getmembers(getattr(tm, package), inspect.isclass):
            if tm.Metric not in cls.__mro__ or "task" in inspect.signature(cls.__new__).parameters:
                continue  # the second only chooses among other classes
            for number, form in enumerate([] if name in names_in(NEVER_TRIED) else forms):
                if package == "audio" and not (torch.is_tensor(form[0]) and form[0].ndim >= AUDIO_AXES.get(name, 2)):
                    continue  # it would take the samples for the time axis
                with contextlib.suppress(Exception):
                    metric = build(cls)
                    metric.update(*form)
                    metric.compute()
                    found[name] = cls, number
                    break
            if name not in found:
                skipped.add(name)
    for kind in ("range", "std", "l2"):
        found[f"normalised by {kind}"] = partial(tm.NormalizedRootMeanSquaredError, kind), 0
    for wrapper in (tm.wrappers.MinMaxMetric, tm.wrappers.ClasswiseWrapper):
        found[wrapper.__name__] = (
            (
                lambda wrapper=wrapper: wrapper(
                    tm.Recall(
                        "multiclass",
                        num_classes=CLASSES,
                        average="macro" if wrapper is tm.wrappers.MinMaxMetric else None,
                    )
                )
            ),
            2,
        )
    return found, skipped


class Everything(pl.LightningModule):
    def __init__(self, found):
        super().__init__()
        self.forms, self.metrics = inputs(), {name: (build(cls), form) for name, (cls, form) in found.items()}

    def validation_step(self, rows):
        for metric, form in self.metrics.values():
            metric.update(
                *(each[rows] if torch.is_tensor(each) else [each[row] for row in rows] for each in self.forms[form])
            )

    def on_validation_epoch_end(self):
        self.results = {name: metric.compute() for name, (metric, _) in self.metrics.items()}
        self.results["CatMetric"] = self.results["CatMetric"].flatten().sort().values  # in rank order, as under stock


@pytest.mark.slow
def test_the_catalogue():
    warnings.simplefilter("ignore")
    found, skipped = catalogue()
    assert sorted(skipped - names_in(SKIPPED)) == []
    assert len(found) >= 140

    def score(count):
        warnings.simplefilter("ignore")
        model = Everything(found)
        make_trainer().validate(model, DataLoader(range(count), 4), verbose=False)
        return model.results

    oracle, wrong = score(SAMPLES), []
    for results in run_ranks(3, score, SAMPLES):
        for name, right in oracle.items():
            try:
                torch.testing.assert_close(
                    results[name], right, atol=1e-4, rtol=1e-4, equal_nan=True, check_dtype=False
                )
            except AssertionError as error:
                wrong.append(f"{name}: {error}")
    assert wrong == []


class Segmenter(pl.LightningModule):
    def __init__(self, most_objects):
        super().__init__()
        self.most_objects, self.precision = most_objects, tm.detection.mean_ap.MeanAveragePrecision(iou_type="segm")

    def validation_step(self, images):
        for image in images.tolist():
            draw, count = torch.Generator().manual_seed(image), 1 + image % self.most_objects
            truth = torch.rand(count, 12, 12, generator=draw) < 0.5
            guess = truth ^ (torch.rand(count, 12, 12, generator=draw) < 0.08 * image)
            labels, scores = torch.zeros(count, dtype=torch.long), torch.rand(count, generator=draw)
            self.precision.update(
                [{"masks": guess, "scores": scores, "labels": labels}], [{"masks": truth, "labels": labels}]
            )

    def on_validation_epoch_end(self):
        self.log("map", self.precision.compute()["map"])


def test_mask_precision_keeps_masks_with_their_scores():
    def score():
        import torchmetrics.detection.mean_ap as module

        if not module._TORCHVISION_AVAILABLE:  # it is imported for boxes alone, and PyPI's needs a CUDA build of torch
            module._TORCHVISION_AVAILABLE = True
            sys.modules["torchvision"] = sys.modules["torchvision.ops"] = types.SimpleNamespace(box_convert=None)
        cases = [(1, 4), (3, 4), (3, 7), (3, 2)]
        return [
            make_trainer().validate(Segmenter(most), DataLoader(range(count)), verbose=False) for most, count in cases
        ]

    (oracle,) = run_ranks(1, score, backend=None)
    assert 0 < oracle[0][0]["map"] < 1
    assert run_ranks(3, score) == [oracle] * 3
