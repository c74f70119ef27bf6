"""Logging libraries other than Python's own."""

import io
import logging
import os
import sys
from pathlib import Path

import loguru
import structlog
from rich.console import Console
from rich.logging import RichHandler

from lightning_distplug import RankLogging
from lightning_distplug.compat.patches import patched
from tests.callbacks.logging_runs import Acts, listen, log, make_trainer
from tests.ranks import run_ranks


def own_file():
    return Path(f"logs/rank_{os.environ['LOCAL_RANK']}.log").read_text()


def test_loguru_is_filtered_at_every_sink_and_written_once():
    def fit():
        logger, early, late = loguru.logger, io.StringIO(), io.StringIO()

        def action(rank):
            logger.add(late, format="{message}", level="ERROR")
            logger.success("100% {} <red>", "{done}")
            logger.opt(colors=True).error("<red>bad</red> batch")
            logger.opt(exception=KeyError("lost")).log(45, "crashed")

        logger.remove()
        logger.add(early, format="{message}")
        make_trainer(RankLogging(log_dir="logs")).fit(Acts(action))
        logger.info("afterwards")
        text = own_file()
        assert text.count(f"SUCCESS {__name__}: 100% {{done}} <red>\n") == text.count("100%") == 1
        assert text.count(": bad batch\n") == text.count("crashed\nKeyError: 'lost'") == 1
        assert "afterwards" not in text
        return early.getvalue().splitlines(), late.getvalue().splitlines()

    errors = [[f"{prefix}bad batch", f"{prefix}crashed", "KeyError: 'lost'"] for prefix in ("", "[rank 1] ")]
    assert run_ranks(2, fit) == [
        (["100% {done} <red>", *errors[0], "afterwards"], errors[0]),
        ([*errors[1], "afterwards"], errors[1]),
    ]


def test_a_line_that_passes_between_loguru_and_logging_is_routed_once():
    class ToLoguru(logging.Handler):
        def emit(self, record):
            loguru.logger.log(record.levelname, record.getMessage())

    def action(rank):
        logging.getLogger("intercepted").error("from logging")
        loguru.logger.error("from loguru")

    def fit():
        stream = listen()
        logging.getLogger("intercepted").addHandler(ToLoguru())
        loguru.logger.remove()
        loguru.logger.add(lambda line: log.error(line.record["message"]))
        make_trainer(RankLogging("all", log_dir="logs")).fit(Acts(action))
        return stream.getvalue().splitlines(), own_file().count(": from log")

    assert run_ranks(2, fit) == [([f"[rank {n}] from logging", f"[rank {n}] from loguru"], 2) for n in (0, 1)]


def test_richs_markup_keeps_the_prefix_and_other_handlers_get_no_backslash():
    def action(rank):
        log.error("[bold]one[/bold]")
        log.error("[bold]two[/bold]", extra={"markup": True})
        loguru.logger.error("[bold]three[/bold]")

    def fit():
        streams = [listen(), io.StringIO(), io.StringIO()]
        for stream, markup in zip(streams[1:], (False, True), strict=True):
            bare = {"show_time": False, "show_level": False, "show_path": False}
            log.addHandler(handler := RichHandler(console=Console(file=stream), markup=markup, **bare))
        loguru.logger.add(handler, format="{message}")
        make_trainer(RankLogging()).fit(Acts(action))
        return [[line.strip() for line in stream.getvalue().splitlines()] for stream in streams]

    assert run_ranks(2, fit)[1] == [
        ["[rank 1] [bold]one[/bold]", "[rank 1] [bold]two[/bold]"],
        ["[rank 1] [bold]one[/bold]", "[rank 1] two"],
        ["[rank 1] one", "[rank 1] two", "[rank 1] three"],
    ]


def test_structlog_over_logging():
    def action(rank):
        logger = structlog.wrap_logger(log, [structlog.stdlib.ProcessorFormatter.wrap_for_formatter])
        logger.info("step")
        logger.error("bad")

    def fit():
        log.addHandler(handler := logging.StreamHandler(io.StringIO()))
        log.setLevel(logging.INFO)
        renderer = structlog.processors.KeyValueRenderer(sort_keys=True)
        handler.setFormatter(structlog.stdlib.ProcessorFormatter(renderer))
        make_trainer(RankLogging()).fit(Acts(action))
        return handler.stream.getvalue().splitlines()

    assert run_ranks(2, fit) == [["event='step'", "event='bad'"], ["event='bad' rank=1"]]


def test_neither_loguru_nor_rich_is_needed():
    def fit():
        stream, during = listen(), []
        trainer = make_trainer(RankLogging("all"))
        sys.modules.update(loguru=None, rich=None)
        trainer.fit(Acts(lambda rank: (log.info("step"), during.extend(patched()))))
        return stream.getvalue(), sorted(during)

    assert run_ranks(2, fit) == [
        (f"[rank {n}] step\n", ["__class__", "callHandlers", "showwarning", "stacks"]) for n in (0, 1)
    ]
