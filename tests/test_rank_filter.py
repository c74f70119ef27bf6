import gc
import io
import logging
import logging.config
import os
import pickle
import weakref

import pytest
import torch.distributed as dist

from lightning_distplug import RankFilter
from tests.monai_peer import monai_helpers
from tests.ranks import run_ranks

RECORD = logging.makeLogRecord({})


def is_odd(rank):
    return rank % 2 == 1


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ({}, 0),
        ({"RANK": "4", "LOCAL_RANK": "0", "SLURM_PROCID": "0"}, 4),
        ({"RANK": "0", "LOCAL_RANK": "1"}, 0),
        ({"LOCAL_RANK": "1", "SLURM_PROCID": "0"}, 1),
        ({"LOCAL_RANK": "0", "NODE_RANK": "0", "SLURM_PROCID": "3"}, 0),
        ({"SLURM_PROCID": "3", "SLURM_NODEID": "1"}, 3),
        ({"JSM_NAMESPACE_RANK": "5"}, 5),
        ({"OMPI_COMM_WORLD_RANK": "6"}, 6),
        ({"PMI_RANK": "7"}, 7),
        ({"RANK": "", "LOCAL_RANK": "none", "SLURM_PROCID": "2"}, 2),
        ({"RANK": "-1", "LOCAL_RANK": "-1"}, 0),
        ({"RANK": " 2\r"}, 2),
        ({"LOCAL_RANK": "1", "GROUP_RANK": "2", "LOCAL_WORLD_SIZE": "4"}, 9),
        # A second node's first process, after and before Lightning's launcher has run.
        ({"LOCAL_RANK": "0", "NODE_RANK": "1"}, 1),
        ({"NODE_RANK": "1"}, 1),
    ],
)
def test_rank_comes_from_the_environment_when_a_record_arrives(variables, rank):
    made_before = RankFilter()
    assert made_before.filter(RECORD)
    os.environ.update(variables)
    assert made_before.rank == rank
    assert made_before.filter(RECORD) == (rank == 0)


def test_a_filter_made_before_the_group_follows_it_and_lets_it_go():
    def follow():
        early = RankFilter()
        seen = [early.rank]
        try:
            os.mkdir("first")
            me = 0
        except FileExistsError:
            me = 1
        os.environ["RANK"] = "7"
        for name, rank in (("one", me), ("two", 1 - me)):
            dist.init_process_group("gloo", store=dist.FileStore(name, 2), rank=rank, world_size=2)
            seen.append(early.rank)
            group = weakref.ref(dist.group.WORLD)
            dist.barrier()
            dist.destroy_process_group()
        gc.collect()
        return [*seen, early.rank, group()]

    assert sorted(run_ranks(2, follow, backend=None)) == [[0, 0, 1, 7, None], [0, 1, 0, 7, None]]


def test_a_subgroup_made_the_default_does_not_renumber_ranks():
    def rank_within_subgroup():
        world, subgroup = dist.group.WORLD, dist.new_group([1, 2])
        if dist.get_rank() > 0:
            dist.GroupMember.WORLD = subgroup
        rank = RankFilter().rank
        dist.GroupMember.WORLD = world
        return rank

    assert run_ranks(3, rank_within_subgroup) == [0, 1, 2]


def test_gives_monais_results():
    def compare():
        Theirs = monai_helpers().RankFilter
        cases = [(), (1,), (0,), (None, is_odd), (2, is_odd)]
        return [
            [(each.rank, each.filter(RECORD), each.filter()) for each in (RankFilter(*c), Theirs(*c))] for c in cases
        ]

    results = run_ranks(2, compare)
    assert all(ours == theirs for rank in results for ours, theirs in rank)
    assert [rank[0][0] for rank in results] == [(0, True, True), (1, False, False)]


def test_rank_can_be_given_or_set_without_a_group():
    given = RankFilter(rank=1)
    assert not given.filter(RECORD)
    given.rank = 0
    assert given.filter(RECORD)
    assert RankFilter(rank="1").rank == 1


def test_a_pickled_filter_finds_the_rank_of_its_new_process():
    pickled = pickle.dumps([RankFilter(), RankFilter(filter_fn=is_odd)])
    results = run_ranks(2, lambda: [each.filter(RECORD) for each in pickle.loads(pickled)])
    assert results == [[True, False], [False, True]]


def test_in_a_dict_config():
    def configure_and_log():
        streams = {"zero": io.StringIO(), "odd": io.StringIO()}
        logging.config.dictConfig(
            {
                "version": 1,
                "filters": {
                    "zero": {"()": "lightning_distplug.RankFilter"},
                    "odd": {"()": "lightning_distplug.RankFilter", "filter_fn": f"ext://{__name__}.is_odd"},
                },
                "handlers": {
                    name: {"class": "logging.StreamHandler", "stream": stream, "filters": [name]}
                    for name, stream in streams.items()
                },
                "root": {"handlers": list(streams)},
            }
        )
        logging.getLogger("app.child").warning("hello")
        return [stream.getvalue() for stream in streams.values()]

    assert run_ranks(2, configure_and_log) == [["hello\n", ""], ["", "hello\n"]]


def test_as_a_loguru_filter_and_a_structlog_processor():
    def log():
        import loguru
        import structlog

        lines, stream = [], io.StringIO()
        loguru.logger.add(lines.append, format="{message}", filter=RankFilter())
        loguru.logger.info("hello")
        processors = [RankFilter(filter_fn=is_odd), structlog.processors.KeyValueRenderer(sort_keys=True)]
        structlog.wrap_logger(structlog.PrintLogger(stream), processors).info("hello", step=3)
        return list(map(str, lines)), stream.getvalue()

    assert run_ranks(2, log) == [(["hello\n"], ""), ([], "event='hello' step=3\n")]


@pytest.mark.parametrize("arguments", [{"rank": "first"}, {"rank": True}, {"rank": is_odd}, {"filter_fn": "is_odd"}])
def test_bad_arguments_are_refused_at_once(arguments):
    with pytest.raises(TypeError, match=f"RankFilter: {next(iter(arguments))}="):
        RankFilter(**arguments)
