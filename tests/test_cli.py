import contextlib
import io
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_distplug import DistPlugStrategy, DistPlugTrainer, RankLogging, read_outputs
from lightning_distplug.cli import DistPlugCLI, main
from tests.commands import ROOT
from tests.devices.machines import placed, pretend
from tests.marks import exhaustive
from tests.ranks import run_ranks

CONFIGS = ROOT / "examples" / "configs"
MODEL = "model: {class_path: lightning.pytorch.demos.boring_classes.BoringModel}\n"


@pytest.fixture(autouse=True)
def command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["distplug"])
    monkeypatch.setattr(sys, "path", list(sys.path))


def build(trainer_section, *flags, cli=DistPlugCLI):
    """Return the Trainer that a config's `trainer:` section and some flags make."""
    Path("config.yaml").write_text(f"{MODEL}trainer: {trainer_section}\n", encoding="utf-8")
    return cli(args=["--config", "config.yaml", "--trainer.logger=false", *flags], run=False).trainer


def rank_logging(trainer):
    return next(callback for callback in trainer.callbacks if isinstance(callback, RankLogging))


@pytest.mark.parametrize(
    "devices", ["cuda:1-3", "'GPU: 1-3'", '"1,2,3"', "1, 2, 3", "[1, 2, 3]", "[cuda:1, 2-3]", "\n    - 1\n    - '2-3'"]
)
def test_devices_quoted_or_not_as_a_list_or_a_string(devices, monkeypatch):
    pretend(monkeypatch, cuda=4)
    trainer = build(f"\n  strategy: distplug\n  devices: {devices}")
    assert (type(trainer), type(trainer.strategy)) == (DistPlugTrainer, DistPlugStrategy)
    assert placed(trainer) == ["cuda:1", "cuda:2", "cuda:3"]


@pytest.mark.parametrize(("devices", "count"), [("3", 3), ("2 x CPU", 2), ("[cpu, cpu]", 2), ("010", 10)])
def test_devices_mean_the_same_in_a_file_and_as_a_flag(devices, count):
    Path(devices).write_text("7")  # jsonargparse can take a value for the path of a config
    assert build(f"{{accelerator: cpu, devices: {devices}}}").world_size == count
    assert build("{accelerator: cpu}", f"--trainer.devices={devices}").world_size == count


def test_a_file_with_a_byte_order_mark_and_crlf():
    text = f"# \u00e9t\u00e9 \U0001f680\ntrainer:\n  logger: false\n  accelerator: cpu\n  devices: 010\n{MODEL}"
    Path("windows.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert DistPlugCLI(args=["--config", "windows.yaml"], run=False).trainer.world_size == 10


@pytest.mark.parametrize(
    ("section", "message"),
    [("\n  devices:\xa02\n  max_epochs: 1", "Line 3 has a no-break space"), ("\n  strategy:", "strategy is empty")],
)
def test_slips_of_the_hand_are_named(section, message, capsys):
    with pytest.raises(SystemExit):
        build(section)
    assert message in capsys.readouterr().err


def test_a_file_in_another_encoding_gets_a_message(capsys):
    Path("utf16.yaml").write_text(MODEL, encoding="utf-16")
    with pytest.raises(SystemExit):
        DistPlugCLI(args=["--config", "utf16.yaml"], run=False)
    assert "Save it as UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("section", "flags"),
    [
        ("{devices: 1:2}", []),
        ("{devices: '1:2'}", []),
        ("{devices: [1:2]}", []),
        ("{max_steps: 1, profiler: &shared 1:2, devices: *shared}", []),
        ("{}", ["--trainer.devices=1:2"]),
        ("{strategy: {class_path: DistPlugStrategy, init_args: {devices: 1:2}}}", []),
        ("{callbacks: [{class_path: RankLogging, init_args: {ranks: 1:2}}]}", []),
    ],
)
def test_what_yaml_would_read_as_62_is_refused_as_typed(section, flags):
    with pytest.raises(ValueError, match=r"^(devices|RankLogging: ranks)=.*'1:2' is not a range"):
        build(section, *flags)


@pytest.mark.parametrize("devices", ["yes", "0.1", "{cuda: 0}", "", "0"])
def test_other_things_that_yaml_makes_of_devices_are_refused(devices, capsys):
    with pytest.raises((SystemExit, ValueError)) as refusal:
        build(f"\n  devices: {devices}")
    assert "devices" in f"{refusal.value}{capsys.readouterr().err.partition('error:')[2]}"


def test_a_stock_cli_never_trains_on_62_in_silence():
    with pytest.raises(ValueError, match="how yaml reads 1:2"):
        build(
            "{accelerator: cpu, strategy: {class_path: DistPlugStrategy, init_args: {devices: 1:2}}}", cli=LightningCLI
        )
    with pytest.warns(UserWarning, match="how yaml reads 1:2"):
        build("{accelerator: cpu, strategy: distplug, devices: 1:2}", cli=LightningCLI)


def test_flags_add_options_to_a_named_strategy_and_to_a_callback():
    trainer = build(
        "{devices: 2xcpu, strategy: distplug_fork_find_unused_parameters_true}",
        *("--trainer.strategy.exact_eval", "false", "--trainer.strategy.init_args.timeout=1:00:00"),
        *("--trainer.callbacks+=RankLogging", "--trainer.callbacks.ranks=0,1", "--trainer.callbacks.others_level=30"),
    )
    strategy = trainer.strategy
    assert (strategy.exact_eval, strategy._start_method, strategy._timeout.seconds) == (False, "fork", 3600)
    assert strategy._ddp_kwargs["find_unused_parameters"] is True
    assert (rank_logging(trainer)._choice.numbers, rank_logging(trainer)._others_level) == ({0, 1}, 30)


@pytest.mark.parametrize("cli", [DistPlugCLI, LightningCLI])
def test_yaml_and_python_give_the_same_plan(cli):
    expected = DistPlugStrategy(optimizations=["sharding", "lars", "dgc"], on_conflict="drop").plan
    options = "{optimizations: [sharding, lars, dgc], on_conflict: drop}"
    plan = build(f"{{strategy: {{class_path: DistPlugStrategy, init_args: {options}}}}}", cli=cli).strategy.plan
    assert (plan.applied, plan.dropped) == (expected.applied, expected.dropped)
    assert len(plan.applied) == 2


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        (["--help"], ["validate", "demo", "--trainer.strategy.help"]),
        (["fit", "--help"], ["such as `cuda:0`, `cuda:0-3`", "--trainer.max_epochs", "--trainer.callbacks.help"]),
        (
            ["fit", "--trainer.strategy.help", "DistPlugStrategy"],
            ["`4xcpu`", "exactly once", "The names are recompute", "`drop` keeps", "strategy.find_unused_parameters"],
        ),
        (["fit", "--trainer.callbacks.help", "RankLogging"], ["`local:0`", "lowest level", "`print` output"]),
        (["fit", "--trainer.callbacks.help", "BatchShuffle"], ["callbacks.module", "callbacks.splits", "BatchNorm"]),
        (["fit", "--trainer.callbacks.help", "GatherOutputs"], ["callbacks.stages", "callbacks.dst"]),
        (["fit", "--trainer.callbacks.help", "GatherLists"], ["callbacks.names"]),
        (["fit", "--trainer.callbacks.help", "Preemptible"], ["callbacks.folder", "callbacks.every"]),
        (["predict", "--trainer.callbacks.help", "WriteOutputs"], ["fsspec URL", "callbacks.rows_per_file"]),
    ],
)
def test_help_explains_the_options(flags, phrases, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with contextlib.suppress(SystemExit):
        main(flags)
    text = capsys.readouterr().out
    assert [phrase for phrase in phrases if phrase not in text] == []


@pytest.mark.parametrize("flag", ["--trainer.devices=cdua:0", "--trainer.strategy.devices=cdua:0"])
def test_the_command_reports_a_bad_device_string_in_one_line(flag):
    Path("config.yaml").write_text(f"{MODEL}trainer: {{strategy: distplug}}")
    with pytest.raises(SystemExit, match=r"^distplug: devices='cdua:0': .*Did you mean 'cuda'\?.*$"):
        main(["fit", "--config", "config.yaml", flag])


def run(*arguments):
    sys.argv = ["distplug"]
    sys.path.insert(0, str(CONFIGS))
    with contextlib.redirect_stdout(io.StringIO()):
        return DistPlugCLI(args=[*map(str, arguments), "--trainer.enable_progress_bar=false"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [exhaustive(path) if path.stem == "minimal" else path for path in sorted(CONFIGS.glob("*.yaml"))],
    ids=lambda path: path.name,
)
def test_an_example_runs_and_the_config_that_it_saves_gives_the_same_result(config):
    def fit_twice():
        first = run("fit", "--config", config)
        second = run("fit", "--config", Path(first.trainer.log_dir, "config.yaml"))
        assert first.trainer.log_dir != second.trainer.log_dir
        torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
        saved = [yaml.safe_load(Path(cli.trainer.log_dir, "config.yaml").read_text()) for cli in (first, second)]
        assert saved[0] == saved[1]
        return (
            type(second.trainer.strategy),
            second.trainer.global_step,
            second.trainer.callback_metrics.get("held_out"),
        )

    assert run_ranks(2, fit_twice) == [(DistPlugStrategy, 12, 29 if config.name == "options.yaml" else None)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("subcommand", ["validate", "test", "predict"])
def test_the_other_subcommands(subcommand):
    def evaluate(devices):
        flags = [f"--trainer.devices={devices}", "--trainer.callbacks+=GatherOutputs"]
        trainer = run(subcommand, "--config", CONFIGS / "minimal.yaml", *flags).trainer
        (outputs,) = next(callback.outputs for callback in trainer.callbacks if hasattr(callback, "outputs"))
        return (outputs if subcommand == "predict" else outputs["correct"]).tolist()

    (alone,) = run_ranks(1, evaluate, "cpu")
    assert len(alone) == 29
    assert run_ranks(2, evaluate, "2xcpu") == [alone] * 2


@pytest.mark.filterwarnings("ignore:WriteOutputs")
@pytest.mark.parametrize(("flags", "kept"), [([], 0), (["--return_predictions=true"], 4)])
def test_predict_keeps_no_predictions_beside_those_that_it_writes(flags, kept):
    writing = ["--trainer.callbacks+=WriteOutputs", "--trainer.callbacks.folder=2024"]
    alone = ["--trainer.devices=cpu", "--trainer.strategy=auto", "--trainer.callbacks=[]"]
    trainer = run("predict", "--config", CONFIGS / "minimal.yaml", *alone, *writing, *flags).trainer
    assert len(trainer.predict_loop.predictions) == kept
    assert len(read_outputs("2024")[0]) == 29


def test_check_takes_a_config_for_gpus_and_exits_with_its_verdict():
    config = """
trainer:
  strategy: {class_path: lightning_distplug.DistPlugStrategy, init_args: {devices: "cuda:0-7"}}
  logger: {class_path: lightning.pytorch.loggers.CSVLogger, init_args: {save_dir: logs}}
  precision: 16-mixed
model: {class_path: tiny_model.TinyModel}
data: {class_path: tiny_model.TinyData}
optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.1}}
ckpt_path: null
"""

    def run(*flags):
        sys.path.insert(0, str(CONFIGS))
        Path("config.yaml").write_text(config)
        with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as exit:
            main(["check", "--config", "config.yaml", "--devices", "2 x CPU", *flags])
        assert [each.name for each in Path().iterdir()] == ["config.yaml"]
        return exit.value.code, printed.getvalue()

    ((code, report),) = run_ranks(1, run, "--stages=predict", backend=None)
    assert code == 0 and "prediction on 29 of 29 samples" in report, report
    assert "Set aside for this check: devices, precision, logger." in report
    ((code, report),) = run_ranks(1, run, "--trainer.strategy.exact_train=true", "--steps=1", backend=None)
    assert code == 1 and "'encoder.1' is a BatchNorm" in report, report
