import contextlib
import io
import logging
import os
import pickle
import sys
import threading
import warnings
from pathlib import Path

import lightning.pytorch as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel

from lightning_distplug import RankLogging
from lightning_distplug.compat.patches import patched
from lightning_distplug.rank_logging.choice import parse_ranks
from lightning_distplug.rank_logging.routing import Router
from tests.callbacks.logging_runs import Acts, info_and_error, listen, log, make_trainer
from tests.foreign_callbacks import takes_foreign_callbacks
from tests.ranks import QUIET, run_ranks


def lines_by_rank(action, world_size=2, trainer=None, **options):
    """Return the lines that reach a handler on each rank."""

    def fit():
        stream = listen()
        make_trainer(RankLogging(**options), **{"devices": world_size, **(trainer or {})}).fit(Acts(action))
        return stream.getvalue().splitlines()

    return run_ranks(world_size, fit)


def channels():
    return logging.Logger.callHandlers, warnings.showwarning, sys.stdout


@pytest.mark.parametrize("strategy", ["ddp", "distplug"])
def test_a_line_appears_once_and_other_ranks_errors_show_with_their_rank(strategy):
    lines = lines_by_rank(info_and_error, 3, {"strategy": strategy})
    assert lines == [["step", "bad batch"], ["[rank 1] bad batch"], ["[rank 2] bad batch"]]


def test_our_strategy_starts_it_before_the_datamodules_hooks():
    class Data(BoringDataModule):
        def prepare_data(self):
            log.info("prepare")

        def setup(self, stage):
            log.info("setup-%s", stage.value)
            super().setup(stage)

    def run():
        stream, before = listen(), channels()
        trainer = make_trainer(RankLogging(log_dir="logs"), strategy="distplug")
        for start in (trainer.fit, trainer.test):
            start(Acts(lambda rank: None), datamodule=Data())
            assert channels() == before
        return stream.getvalue().split(), Path(f"logs/rank_{trainer.global_rank}.log").read_text()

    (shown, _), (shown_on_other, others_file) = run_ranks(2, run)
    assert shown == ["prepare", "setup-fit", "prepare", "setup-test"]
    assert shown_on_other == []
    assert others_file.count("setup-fit") == others_file.count("setup-test") == 1


def test_one_device_without_a_group():
    lines = lines_by_rank(info_and_error, 1, {"strategy": "auto"}, ranks="all")
    assert lines == [["step", "bad batch"]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ranks": "all", "others_level": 50}, [[f"[rank {n}] step", f"[rank {n}] bad batch"] for n in (0, 1)]),
        ({"ranks": 1, "others_level": " critical"}, [[], ["[rank 1] step", "[rank 1] bad batch"]]),
        ({"others_level": "info", "prefix": False}, [["step", "bad batch"]] * 2),
    ],
)
def test_options(options, expected):
    assert lines_by_rank(info_and_error, **options) == expected


def test_local_zero_logs_once_a_node():
    def fit():
        node, local_rank = divmod(int(os.environ["LOCAL_RANK"]), 2)
        os.environ.update(NODE_RANK=str(node), LOCAL_RANK=str(local_rank))
        stream = listen()
        make_trainer(RankLogging("local:0"), num_nodes=2).fit(Acts(lambda rank: log.info("step")))
        return stream.getvalue()

    assert run_ranks(4, fit) == ["[rank 0] step\n", "", "[rank 2] step\n", ""]


def test_local_ranks_on_nodes_of_different_sizes():
    def fit():
        rank = int(os.environ["LOCAL_RANK"])
        node, local_rank, node_size = [(0, 0, 1), (1, 0, 2), (1, 1, 2)][rank]
        torchruns = {"RANK": rank, "LOCAL_RANK": local_rank, "GROUP_RANK": node, "LOCAL_WORLD_SIZE": node_size}
        torchruns |= {"TORCHELASTIC_RUN_ID": "job", "WORLD_SIZE": 3, "GROUP_WORLD_SIZE": 2}
        os.environ.update({name: str(value) for name, value in torchruns.items()})
        stream = listen()
        for ranks in ("local:0", "local:1"):
            trainer = make_trainer(RankLogging(ranks), devices="auto", strategy="distplug")
            trainer.fit(Acts(lambda rank, text=ranks: log.info(text)))
        return stream.getvalue()

    assert run_ranks(3, fit) == ["[rank 0] local:0\n", "[rank 1] local:0\n", "[rank 2] local:1\n"]


def test_loggers_and_handlers_made_later_are_covered():
    def fit():
        streams = []

        def action(rank):
            streams.append(listen("late"))
            logging.getLogger("late").propagate = False
            thread = threading.Thread(target=logging.getLogger("late.child").info, args=["from a thread"])
            thread.start()
            thread.join()
            with contextlib.redirect_stderr(io.StringIO()) as stderr:
                logging.Logger("no handler").warning("last resort")
            streams.append(stderr)

        make_trainer(RankLogging()).fit(Acts(action))
        return [stream.getvalue() for stream in streams]

    assert run_ranks(2, fit) == [["from a thread\n", "last resort\n"], ["", ""]]


def test_a_logged_traceback_shows_whatever_the_level():
    def action(rank):
        try:
            raise KeyError("lost")
        except KeyError:
            log.exception("crashed")
            log.info("handled", exc_info=True)

    lines = lines_by_rank(action, others_level="CRITICAL")[1]
    assert (lines[0], lines[-1]) == ("[rank 1] crashed", "KeyError: 'lost'")
    assert not any("handled" in line for line in lines)


@pytest.mark.parametrize(
    ("options", "capture", "expected"),
    [
        ({}, False, ["careful", None]),
        ({}, True, ["careful", None]),
        ({"warnings": False}, False, ["careful", "careful"]),
        ({"others_level": "WARNING"}, False, ["careful", "[rank 1] careful"]),
        ({"others_level": "WARNING"}, True, ["careful", "[rank 1] careful"]),
    ],
)
def test_warnings(options, capture, expected):
    def fit():
        warnings.formatwarning = lambda message, *_: f"{message}\n"
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            logging.basicConfig(format="%(message)s", force=True)
            logging.captureWarnings(capture)
            make_trainer(RankLogging(**options)).fit(Acts(lambda rank: warnings.warn("careful", stacklevel=1)))
        return [line for line in stderr.getvalue().splitlines() if "careful" in line]

    assert run_ranks(2, fit) == [[line] if line else [] for line in expected]


@pytest.mark.parametrize("prints", [False, True])
def test_prints_are_hidden_on_request_but_errors_logged_to_stdout_are_not(prints):
    def action(rank):
        print("printed")
        sys.stdout.writelines(["written\n"])
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.error("logged")

    def fit():
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            make_trainer(RankLogging(prints=prints, prefix=False)).fit(Acts(action))
            log.warning("afterwards")
        return stdout.getvalue().split()

    everything = ["printed", "written", "logged", "afterwards"]
    assert run_ranks(2, fit) == [everything, everything[2:] if prints else everything]


def test_each_ranks_file_keeps_everything_over_stages_and_runs(tmp_path):
    folder = tmp_path / "100% {new}" / "logs"
    muted = "library.debug"

    def action(rank):
        log.info("record %d \u00e9\udcff 50%% {x}", rank)
        warnings.warn(f"warning {rank}", stacklevel=1)
        print("print", rank, "%s")
        logging.getLogger(muted).warning("chatter")

    def run_twice():
        listen()
        warnings.simplefilter("always")
        logging.getLogger(muted).addHandler(logging.NullHandler())
        logging.getLogger(muted).propagate = False
        for _ in range(2):
            trainer = make_trainer(RankLogging(log_dir=folder, prints=True), devices=3)
            trainer.fit(Acts(action))
            trainer.test(Acts(action), verbose=False)

    run_ranks(3, run_twice)
    assert sorted(path.name for path in folder.iterdir()) == ["rank_0.log", "rank_1.log", "rank_2.log"]
    for rank in range(3):
        text = (folder / f"rank_{rank}.log").read_text(encoding="utf-8")
        assert text.count(f"INFO app.model: record {rank} \u00e9\\udcff 50% {{x}}\n") == text.count("record") == 4
        assert text.count(f"UserWarning: warning {rank}\n") == text.count(f"stdout: print {rank} %s\n") == 4
        assert "chatter" not in text


@pytest.mark.parametrize("crash", [False, True])
def test_teardown_or_an_exception_undoes_everything(crash):
    def action(rank):
        assert all(now is not before for now, before in zip(channels(), originals, strict=True))
        if crash:
            raise RuntimeError("broken step")

    originals = []

    def fit():
        stream = listen()
        originals.extend(channels())
        with pytest.raises(RuntimeError, match="broken step") if crash else contextlib.nullcontext():
            make_trainer(RankLogging(log_dir="logs", prints=True)).fit(Acts(action))
        log.info("afterwards")
        text = Path(f"logs/rank_{os.environ['LOCAL_RANK']}.log").read_text()
        assert "afterwards" not in text
        return list(channels()) == originals, stream.getvalue(), "RuntimeError: broken step" in text

    assert run_ranks(2, fit) == [(True, "afterwards\n", crash)] * 2


def test_an_on_exception_hook_that_raises_leaves_nothing_patched(tmp_path):
    class Raises(pl.Callback):
        def on_exception(self, *_):
            raise KeyError("the hook")

    originals = channels()
    trainer = make_trainer([Raises(), RankLogging(log_dir=tmp_path, prints=True)], 1, "auto")
    with pytest.raises(KeyError, match="the hook"):
        trainer.fit(Acts(lambda rank: 1 / 0))
    assert (channels(), patched()) == (originals, [])
    assert "ZeroDivisionError" in (tmp_path / "rank_0.log").read_text()


def test_trainers_that_overlap_in_threads_leave_nothing_patched(tmp_path):
    both_run = threading.Barrier(2, timeout=60)

    def fit(name, then):
        def action(rank):
            started.set()
            both_run.wait()
            then()
            log.warning("from the %s", name)

        make_trainer(RankLogging(log_dir=tmp_path / name, prints=True), 1, "auto").fit(Acts(action))

    originals, started = channels(), threading.Event()
    first = threading.Thread(target=fit, args=["first", bool])
    first.start()
    assert started.wait(60)
    fit("second", then=first.join)  # so they end in the order that they began in
    assert (channels(), patched()) == (originals, [])
    for name in ("first", "second"):
        assert f"from the {name}" in (tmp_path / name / "rank_0.log").read_text()


def test_in_a_trainer_of_the_other_namespace():
    def fit():
        import pytorch_lightning
        from pytorch_lightning.demos import boring_classes

        import lightning_distplug.pytorch_lightning as theirs

        class Model(boring_classes.BoringModel):
            def on_train_start(self):
                info_and_error(self.global_rank)

        stream = listen()
        for callback in (RankLogging() if takes_foreign_callbacks() else theirs.RankLogging(), theirs.RankLogging()):
            flags = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_steps": 1, "limit_val_batches": 0}
            pytorch_lightning.Trainer(callbacks=[callback], **flags, **QUIET).fit(Model())
        return stream.getvalue().splitlines(), patched()

    assert run_ranks(2, fit) == [(["step", "bad batch"] * 2, []), (["[rank 1] bad batch"] * 2, [])]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("crash", [False, True])
def test_a_full_disk_costs_only_the_lines(crash):
    def action(rank):
        log.error("long " * 5000)
        warnings.warn("careful", stacklevel=1)
        print("a line\nand one that is written on closing", end="")
        if crash:
            raise KeyError("the user's")

    def fit():
        stream, originals = listen(), channels()
        os.makedirs("logs", exist_ok=True)
        os.symlink("/dev/full", f"logs/rank_{os.environ['LOCAL_RANK']}.log")
        callbacks = [RankLogging(log_dir="logs", prints=True), pl.callbacks.OnExceptionCheckpoint(".")]
        trainer = pl.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", callbacks=callbacks, max_steps=1, logger=False
        )
        with (
            contextlib.redirect_stderr(io.StringIO()) as stderr,
            pytest.raises(KeyError, match="the user's") if crash else contextlib.nullcontext(),
        ):
            trainer.fit(Acts(action))
        assert channels() == originals
        assert "long long" in stream.getvalue()
        assert stderr.getvalue().count("No space left") == stderr.getvalue().count("RankLogging cannot write") == 1
        return os.path.exists("on_exception.ckpt")

    assert run_ranks(2, fit) == [crash] * 2


def test_a_library_that_wraps_logging_meanwhile_keeps_its_wrapper(monkeypatch, caplog):
    monkeypatch.setattr(logging.Logger, "callHandlers", logging.Logger.callHandlers)
    router = Router(1, chosen=False, others_level=logging.ERROR, prefix=True, file=None)
    router.route_records()
    ours = logging.Logger.callHandlers
    logging.Logger.callHandlers = theirs = lambda logger, record: ours(logger, record)
    log.warning("hidden")
    router.close()
    log.warning("shown")
    assert logging.Logger.callHandlers is theirs
    assert caplog.messages == ["shown"]


@given(st.text("%sd{}()a\\\n"), st.text("%s{}"))
def test_a_message_stays_text(message, argument):
    records = []
    logger = logging.Logger("text")
    logger.addHandler(handler := logging.Handler())
    handler.emit = records.append
    with contextlib.closing(Router(3, chosen=False, others_level=logging.ERROR, prefix=True, file=None)) as router:
        router.route_records()
        logger.error(message)
        logger.error("%s and {}", argument)
        logger.error("%(key)s", {"key": argument})
        logger.error(ValueError(message))
        logger.error({"event": message})
    texts = [message, f"{argument} and {{}}", argument, message]
    assert [record.getMessage() for record in records[:4]] == [f"[rank 3] {text}" for text in texts]
    assert records[4].msg == {"rank": 3, "event": message}


@pytest.mark.parametrize(
    ("ranks", "chosen"),
    [
        (3, [3]),
        ("3", [3]),
        ([0, 2], [0, 2]),
        ("0,2-3", [0, 2, 3]),
        (" [0, 2 - 3]\r\n", [0, 2, 3]),
        (["0", "2-3"], [0, 2, 3]),
        ("Local: 0", [0, 3]),
        (["local:0", "local:2"], [0, 2, 3, 5]),
        ("local:1-2", [1, 2, 4, 5]),
        ("ALL", [0, 1, 2, 3, 4, 5]),
    ],
)
def test_ranks_as_typed(ranks, chosen):
    assert [rank for rank in range(6) if parse_ranks(ranks).includes(rank, local_rank=rank % 3)] == chosen


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"ranks": -1}, "negative.*'all'"),
        ({"ranks": True}, "bool"),
        ({"ranks": []}, "names no rank"),
        ({"ranks": "3-1"}, "backward"),
        ({"ranks": "locl:0"}, "'local:0'"),
        ({"ranks": "0,local:1"}, "mixes"),
        ({"ranks": "0-99999999999"}, "limit of 4096"),
        ({"others_level": "LOUD"}, "not a logging level"),
        ({"others_level": False}, "not a logging level"),
        ({"prints": "false"}, "not a bool"),
        ({"log_dir": "s3://bucket/logs"}, "not a local folder"),
        ({"log_dir": ""}, "not a local folder"),
    ],
)
def test_bad_options_are_refused_at_once(options, advice):
    with pytest.raises((ValueError, TypeError), match=f"RankLogging: {next(iter(options))}=.*{advice}"):
        RankLogging(**options)


def test_mistakes_found_at_setup_are_errors_on_every_rank():
    def fit():
        originals = channels()
        os.makedirs("logs/rank_1.log", exist_ok=True)  # so that rank 1 alone cannot open its file
        for callbacks, advice in [
            (RankLogging(ranks=2), "names rank 2, but this run has only ranks 0-1"),
            (RankLogging(ranks="local:2"), "this node has only ranks 0-1"),
            (RankLogging(log_dir="logs"), "log_dir='logs' cannot be written"),
            ([RankLogging(), RankLogging(1)], "twice"),
        ]:
            with pytest.raises((ValueError, OSError), match=advice):
                make_trainer(callbacks).fit(BoringModel())
        return channels() == originals

    assert run_ranks(2, fit) == [True, True]


def test_ranks_that_a_smaller_run_lacks_give_a_warning():
    with pytest.warns(UserWarning, match="names ranks 2-3, but this run has only rank 0"):
        make_trainer(RankLogging("0,2-3"), devices=1, strategy="auto").fit(BoringModel())


class PicklesItsCallback(BoringModel):
    def on_train_start(self):
        self.pickled = pickle.dumps(next(each for each in self.trainer.callbacks if isinstance(each, RankLogging)))


def test_can_be_pickled_while_it_runs(tmp_path):
    model = PicklesItsCallback()
    make_trainer(RankLogging(log_dir=tmp_path), 1, "auto").fit(model)
    make_trainer(pickle.loads(model.pickled), 1, "auto").fit(Acts(lambda rank: log.warning("from the copy")))
    assert (tmp_path / "rank_0.log").read_text().count("from the copy") == 1
