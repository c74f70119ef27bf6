"""Code written for stock DDP's padding gets the right rows or a clear error, and its lists are never edited."""

import copy
import itertools
import pickle
import re
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

import lightning_distplug as dp
from lightning_distplug.evaluation.merged_rows import MergedRows
from lightning_distplug.evaluation.uneven_rows import stack_parts
from tests.evaluation.scoring import make_trainer, warnings_given
from tests.ranks import run_ranks


class Keeping(pl.LightningModule):
    def __init__(self, in_step, at_the_end=lambda module, kept: kept):
        super().__init__()
        self.in_step, self.at_the_end, self.kept = in_step, at_the_end, []

    def validation_step(self, batch):
        self.kept.append(self.in_step(self, batch))

    def on_validation_epoch_end(self):
        self.result = self.at_the_end(self, self.kept)


def result_of(in_step, at_the_end, count, strategy="distplug", batch_size=4):
    model = Keeping(in_step, at_the_end)
    make_trainer(strategy).validate(model, DataLoader(range(count), batch_size), verbose=False)
    return model.result


def by_rank(module, rows):
    """`self.all_gather`, with the dimension of ranks on one device too."""
    return module.all_gather(rows) if dist.is_initialized() else rows[None]


def raw_by_rank(module, rows):
    if not dist.is_initialized():
        return rows[None]
    dist.all_gather(parts := [torch.empty_like(rows) for _ in range(dist.get_world_size())], rows)
    return torch.stack(parts)


def own_rows(module, rows):
    return rows


def after_an_all_reduce(module, rows):
    if dist.is_initialized():
        dist.all_reduce(torch.zeros(()))
    return rows


def distinct(module, kept):
    return torch.cat([each.flatten() for each in kept]).unique()


def interleaved_by_step(module, kept):
    return torch.cat([each.T.flatten() for each in kept])


def joined_then_interleaved(module, kept):
    return torch.cat([each.cpu() for each in kept], dim=1).transpose(0, 1).flatten()


def gathered_then_interleaved(module, kept):
    return by_rank(module, torch.cat(kept)).transpose(0, 1).flatten()


IDIOMS = [
    *itertools.product([by_rank, raw_by_rank], [distinct, interleaved_by_step, joined_then_interleaved]),
    (own_rows, gathered_then_interleaved),
    (after_an_all_reduce, gathered_then_interleaved),
]


@pytest.mark.parametrize(("ranks", "sizes"), [(2, [(11, 4), (19, 4), (7, 4), (11, 8)]), (3, [(13, 4), (10, 4)])])
def test_code_that_undoes_the_padding_gets_the_dataset_on_every_rank(ranks, sizes):
    def check(strategy):
        for (in_step, at_the_end), (count, batch_size) in itertools.product(IDIOMS, sizes):
            rows = result_of(in_step, at_the_end, count, strategy, batch_size)[:count].tolist()
            assert rows == list(range(count)), (strategy, in_step.__name__, at_the_end.__name__, count)

    check("one device")
    run_ranks(ranks, lambda: (check("ddp"), check("distplug")))


def test_a_list_that_our_gather_fills_has_each_row_once_on_every_rank():
    def rows(count):
        return result_of(lambda module, rows: dp.gather(rows), lambda module, kept: torch.cat(kept), count).tolist()

    for results in run_ranks(3, lambda: [sorted(rows(count)) for count in (17, 13, 2)]):
        assert results == [list(range(count)) for count in (17, 13, 2)]


def test_a_stand_in_skips_a_shuffle_between_two_gathers():
    def step(module, rows):
        module.all_gather(rows)
        return dp.gather(dp.shuffle(rows)[0])

    assert run_ranks(3, lambda: result_of(step, distinct, 14).tolist()) == [list(range(14))] * 3


def test_gathered_scalars_of_each_step_stack_as_under_stock():
    def shape(strategy):
        gathered = result_of(lambda module, rows: module.all_gather(rows.sum()), lambda _, kept: kept, 11, strategy)
        return torch.stack(gathered).shape

    assert run_ranks(2, lambda: (shape("distplug"), shape("ddp"))) == [((2, 2), (2, 2))] * 2


def test_reading_an_uneven_result_by_rank_raises_on_every_rank():
    def check():
        def of_rank_0(module, kept):
            return module.all_gather(torch.cat(kept))[0].tolist()

        assert result_of(own_rows, of_rank_0, 11, "ddp") == [0, 2, 4, 6, 8, 10]
        with pytest.raises(ValueError, match=r"gave 6, 5 rows.*GatherOutputs"):
            result_of(own_rows, of_rank_0, 11)

    run_ranks(2, check)


@pytest.mark.parametrize(("ranks", "count"), [(2, 11), (3, 13)])
def test_cutting_off_a_computed_padding_gives_the_dataset_or_an_error(ranks, count):
    padding = -count % ranks

    def check():
        for in_step, joined in [
            (own_rows, gathered_then_interleaved),
            (by_rank, joined_then_interleaved),
            (by_rank, interleaved_by_step),
        ]:

            def cut(module, kept, joined=joined):
                rows = joined(module, kept).cpu()
                try:
                    return rows[:-padding].tolist(), rows[: len(rows) - padding].tolist()
                except ValueError as error:
                    return str(error)

            whole = (list(range(count)),) * 2
            assert result_of(in_step, cut, count, "ddp") == whole
            ours = result_of(in_step, cut, count)
            # A rank that has stood in holds repeats where stock DDP has its padding.
            assert "no padding to cut off" in ours or (in_step is by_rank and dist.get_rank() and ours == whole)

    run_ranks(ranks, check)


def test_finding_own_rows_by_rank_raises_where_it_is_wrong_and_the_advice_works():
    def features(kept):
        return F.normalize(torch.eye(12)[torch.cat(kept)] + 0.1)

    def by_slice(module, kept):
        own = features(kept)
        rows = module.all_gather(own).flatten(0, 1)
        return torch.equal(rows[module.global_rank * len(own) : (module.global_rank + 1) * len(own)], own)

    def by_labels(module, kept):
        own = features(kept)
        logits = own @ F.normalize(module.all_gather(own).view(-1, 12)).T
        labels = torch.arange(len(own)) + module.global_rank * len(own)
        return bool((logits.gather(1, labels[:, None]) > 0.999).all())

    def as_advised(module, kept):
        own = features(kept)
        rows, offset = dp.gather(own, with_offset=True)
        return torch.equal((own @ rows.T).argmax(1), torch.arange(len(own)) + offset)

    def or_refusal(function, *args):
        try:
            return function(*args)
        except ValueError as error:
            return str(error)

    def check():
        for finds_own_rows in (by_slice, by_labels):
            assert result_of(own_rows, finds_own_rows, 11, "ddp")
            assert result_of(own_rows, finds_own_rows, 12)
            found = result_of(own_rows, partial(or_refusal, finds_own_rows), 11)
            assert re.search("gave 6, 5 rows.*with_offset=True", found) if dist.get_rank() else found is True
        assert result_of(own_rows, as_advised, 11)

    run_ranks(2, check)


def test_flattened_rows_can_be_sent_on_and_are_plain_after_the_evaluation():
    def use(module, kept):
        rows, metric = module.all_gather(torch.cat(kept) * 1.0).flatten(), torchmetrics.CatMetric()
        metric.update(rows)
        dist.all_reduce(twice := rows.clone())
        sent = [dp.gather(rows), metric.compute(), twice, module.trainer.strategy.reduce(rows, reduce_op="sum")]
        return rows, [each.sum().item() for each in sent]

    def check():
        rows, sums = result_of(own_rows, use, 11)
        return type(rows), vars(rows), len(rows[:-1]), sums

    assert run_ranks(2, check) == [(torch.Tensor, {}, 10, [110] * 4)] * 2


PARTS = [torch.arange(rank, 8, 3)[:, None] * 1.0 + torch.tensor([0, 0.5]) for rank in range(3)]  # 3, 3 and 2 rows
ROWS, IN_ORDER = torch.cat(PARTS), torch.arange(8)[:, None] + torch.tensor([0, 0.5])


def uneven(rank=2):
    return stack_parts(ROWS, [tuple(part.shape) for part in PARTS], rank)


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda rows: rows.flatten(0, 1), ROWS),
        (lambda rows: rows.view(rows.shape[0] * rows.size(1), -1), ROWS),
        (lambda rows: torch.reshape(rows.detach().cpu().double(), (-1,)).float(), ROWS.flatten()),
        (lambda rows: rows.permute(1, 0, 2).reshape(-1, 2), IN_ORDER),
        (lambda rows: torch.swapaxes(1 - rows + 1, 0, 1).flatten(0, 1), 2 - IN_ORDER),
        (lambda rows: rows[..., 1].T.flatten(), IN_ORDER[:, 1]),
        (lambda rows: rows.softmax(-1).max(dim=2).values.t().flatten(), IN_ORDER.softmax(1).amax(1)),
        (lambda rows: copy.deepcopy(rows).movedim(0, 1).flatten(0, 1), IN_ORDER),
        (lambda rows: pickle.loads(pickle.dumps(rows)), ROWS[None]),
        (lambda rows: rows[rows > 1], ROWS[ROWS > 1]),
        (lambda rows: rows.mean(), ROWS.mean()),
        (lambda rows: rows.sum((0, 1)), ROWS.sum(0)),
    ],
)
def test_what_an_uneven_result_allows(read, expected):
    result = read(uneven())
    assert type(result) in (torch.Tensor, MergedRows)
    torch.testing.assert_close(result, expected)


@pytest.mark.parametrize(
    "read",
    [
        *(lambda rows: rows[0], lambda rows: rows[1], lambda rows: rows[:1], lambda rows: rows[:, :2]),
        *(
            lambda rows: rows[0, 0, 0],
            lambda rows: rows.mean(0),
            lambda rows: rows.sum(1),
            lambda rows: rows.roll(1, 0),
        ),
        *(lambda rows: rows.view(2, -1), lambda rows: rows.view(3, -1, 2), lambda rows: rows.mean(0, keepdim=True)),
        *(list, torch.unbind, torch.squeeze, lambda rows: rows.cpu().numpy(), lambda rows: rows.tolist()),
    ],
)
def test_what_an_uneven_result_refuses(read):
    with pytest.raises(ValueError, match=r"gave 3, 3, 2 rows.*flatten\(0, 1\).*GatherOutputs"):
        read(uneven())


def through_layers(rows):
    torch.manual_seed(0)
    head = nn.Sequential(
        *(nn.Linear(2, 16), nn.GELU(), nn.LayerNorm(16), nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 2, 1)),
        *(nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *(nn.Dropout(), nn.SiLU()),
    )
    return head(rows)


@pytest.mark.parametrize(
    ("read", "advice"),
    [
        (lambda rows: rows[:-1], r"len\(dataset\)"),
        (lambda rows: (2 * rows).half()[:7, 0], r"len\(dataset\)"),
        (lambda rows: torch.cat([ROWS, rows])[:-1], r"len\(dataset\)"),
        (lambda rows: rows.softmax(-1).argmax(dim=1)[:-1], r"len\(dataset\)"),
        (lambda rows: rows[:, 1][:-1], r"len\(dataset\)"),
        (lambda rows: through_layers(rows)[:-1], r"len\(dataset\)"),
        (lambda rows: nn.Embedding(8, 3)(rows[:, 0].long())[4:6], "with_offset"),
        (lambda rows: rows[4:6], "with_offset"),
        (lambda rows: rows[torch.arange(2) + 4], "with_offset"),
        (lambda rows: torch.cdist(PARTS[2], rows), r"with_offset.*something else.*len\(dataset\)"),
        (lambda rows: torch.einsum("nc,mc->nm", [PARTS[2], rows]), "with_offset"),
        (lambda rows: rows.mm(PARTS[2].t()), "with_offset"),
    ],
)
def test_what_flattened_rows_refuse(read, advice):
    with pytest.raises(ValueError, match=f"gave 3, 3, 2 rows.*{advice}"):
        read(uneven().flatten(0, 1))


def test_flattened_rows_are_chunked_by_rank_only_if_that_gives_the_ranks_rows():
    assert [len(part) for part in uneven().flatten(0, 1).chunk(3)] == [3, 3, 2]
    with pytest.raises(ValueError, match="with_offset"):
        stack_parts(torch.arange(10), [(4,), (3,), (3,)], 0).flatten().chunk(3)


@pytest.mark.parametrize("escape", [torch.Tensor.numpy, torch.Tensor.tolist, np.asarray])
def test_flattened_rows_that_leave_our_sight_get_a_warning_unless_they_are_cut_by_the_dataset(escape):
    with pytest.warns(UserWarning, match=r"1 fewer rows.*len\(dataset\)"):
        escape(uneven().flatten(0, 1))
    with warnings_given() as warned:
        escape(uneven().flatten(0, 1)[:8])
    assert not warned


TRACES_ALL = torch.__version__ >= "2.7"  # torch 2.6 leaves its graph at a tensor subclass


def with_gradient(rows):
    rows = rows.detach()
    rows.requires_grad = True
    rows.square().sum().backward()
    return rows.grad


@pytest.mark.parametrize(
    "read",
    [
        *(lambda rows: rows[:8], lambda rows: rows[:3], lambda rows: rows[:, :-1], lambda rows: rows[:8][:-1]),
        *(lambda rows: rows @ rows.T, lambda rows: rows @ torch.ones(2, 5), lambda rows: rows.sort(0).values[:-1]),
        *(lambda rows: rows.clone().add_(1), lambda rows: rows.numpy(), lambda rows: f"{rows.mean():.2f}" == "3.75"),
        *(
            through_layers,
            lambda rows: torch.autograd.grad(through_layers(leaf := rows.clone().requires_grad_()).sum(), leaf),
        ),
        *(list, copy.deepcopy, with_gradient, dp.gather, lambda rows: pickle.loads(pickle.dumps(rows))[:-1]),
        lambda rows: copy.deepcopy(torch.nn.Parameter(rows.clone())).requires_grad,
        *(
            lambda rows: (2 * rows).detach_(),
            lambda rows: PARTS[2] @ rows[:8].T,
            lambda rows: torch.ones(8, 2).mul_(rows)[:-1],
        ),
        lambda rows: torch.compile(lambda each: each.softmax(1).sum(), backend="eager", fullgraph=TRACES_ALL)(rows),
        lambda rows: torchmetrics.functional.auroc(rows[:, 0], (rows[:, 1] % 2 > 1).long(), "binary"),
        lambda rows: torchmetrics.SpearmanCorrCoef(num_outputs=2)(rows, rows.sin()),
    ],
)
def test_flattened_rows_otherwise_act_as_a_plain_tensor(read):
    torch.testing.assert_close(read(uneven().flatten(0, 1)), read(ROWS))


def test_a_result_that_lacks_a_rank_is_read_by_rank_only_if_places_are_ranks():
    rows = torch.tensor([7, 8])
    assert stack_parts(rows, [(1,), (1,), None], 0)[1].tolist() == [8]
    with pytest.raises(ValueError, match="GatherOutputs"):
        stack_parts(rows, [None, (1,), (1,)], 1)[1]
    with pytest.raises(ValueError, match="GatherOutputs"):
        torch.stack([torch.zeros(3, 1), stack_parts(rows, [(1,), (1,), None], 0)])


def test_a_list_with_a_dict_of_positions_stays_whole():
    class Indexing(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.rows, self.position = [], {}

        def validation_step(self, batch):
            for sample in after_an_all_reduce(self, batch).tolist():
                self.position[sample] = len(self.rows)
                self.rows.append(sample)

    def found(strategy):
        with warnings_given() as warned:
            make_trainer(strategy).validate(model := Indexing(), DataLoader(range(9), 4), verbose=False)
        samples = dp.gather([model.rows[place] for place in model.position.values()])
        return sorted(set(samples)), ["Indexing.rows" in each and "GatherLists(['rows'])" in each for each in warned]

    nine = list(range(9))
    assert found("one device") == (nine, [])
    assert run_ranks(2, lambda: (found("ddp"), found("distplug"))) == [
        ((nine, []), (nine, told)) for told in ([], [True])
    ]


@pytest.mark.parametrize("in_step", [by_rank, raw_by_rank, after_an_all_reduce])
def test_stand_ins_repeat_no_more_samples_than_stocks_padding(in_step):
    def own_count(count):
        def step(module, rows):
            in_step(module, rows)
            return len(rows)

        return result_of(step, lambda module, kept: sum(kept), count)

    counts = [2, 4, 8, 11, 13, 17, 23]
    totals = map(sum, zip(*run_ranks(3, lambda: list(map(own_count, counts))), strict=True))
    for count, total in zip(counts, totals, strict=True):
        assert count <= total <= count + -count % 3


def test_a_stand_in_that_looks_for_its_rows_in_our_gather_is_told_how():
    def own_by_rank(module, rows):
        return dp.gather(rows)[module.global_rank * len(rows)]

    with pytest.raises(Exception, match=r"(?s)IndexError.*with_offset=True"):
        run_ranks(2, partial(result_of, own_by_rank, lambda module, kept: kept, 9))


def test_the_advice_for_gathered_scalars_can_be_followed():
    steps = [torch.tensor([1.0, 2.0]), stack_parts(torch.tensor([3.0]), [(), None], 0)]
    with pytest.raises(ValueError, match=r"`result.flatten\(\)` gives all rows, and `torch.cat` joins"):
        torch.stack(steps)
    assert torch.cat([result.flatten() for result in steps]).tolist() == [1, 2, 3]
