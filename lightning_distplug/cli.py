"""The `distplug` command and the LightningCLI behind it."""

import argparse
import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import yaml
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.strategies import StrategyRegistry
from lightning_utilities.core.imports import RequirementCache

from lightning_distplug.callbacks.write_outputs import WriteOutputs
from lightning_distplug.checking.api import check, examine_after_imports
from lightning_distplug.checking.job import Settings, Subject
from lightning_distplug.checking.processes import prepare_to_fork
from lightning_distplug.devices.errors import DeviceError
from lightning_distplug.optimizations import Optimization
from lightning_distplug.strategy.mixin import DistPlugMixin
from lightning_distplug.trainer import DistPlugTrainer

_CLI_EXTRA = RequirementCache("jsonargparse[signatures]>=4.39")
_MISSING_EXTRA = (
    "Reading configs and flags needs the `cli` extra of lightning-distplug. "
    'In a clone of the project, run: pip install ".[cli]"'
)
_MORE_HELP = """\
For the strategy's options, run `distplug fit --trainer.strategy.help DistPlugStrategy`.
For a callback's, run `distplug fit --trainer.callbacks.help RankLogging`
(or BatchShuffle, GatherLists, GatherOutputs, Preemptible or WriteOutputs)."""
_USAGE = """\
usage: distplug {fit,validate,test,predict,check} --config FILE [flags]
       distplug demo [flags]

Run a Lightning model from a yaml config, with device strings such as `cuda:0-3` or `4xcpu`.

  fit, validate, test, predict   the Trainer's methods
  check                          run on one device and on many, and compare the numbers
  demo                           train a small MoCo with and without the batch shuffle

Each command takes --help."""

_OF_SUBCOMMANDS = ("ckpt_path", "weights_only", "verbose", "return_predictions")  # a saved config has them
_NAME_TO_CLASS = "--strategy_name_to_class"

# yaml 1.1 reads 1:2 as 62 and 010 as 8.
_MISREAD_NUMBER = re.compile(r"[-+]?[1-9][\d_]*(:[0-5]?\d)+|0+[1-7][0-7]+")


class DistPlugCLI(LightningCLI):
    """A `LightningCLI` whose `trainer.devices` takes a device string. It takes the same arguments.

    Numbers that yaml would turn into others (`1:2` into 62, `010` into 8) are kept as they were typed. With
    `WriteOutputs`, `predict` keeps no predictions in memory unless `return_predictions` says so.
    """

    def __init__(
        self, *args: Any, trainer_class: type[Trainer] | Callable[..., Trainer] = DistPlugTrainer, **kwargs: Any
    ) -> None:
        if not _CLI_EXTRA:
            raise ModuleNotFoundError(_MISSING_EXTRA, name="jsonargparse")
        super().__init__(*args, trainer_class=trainer_class, **kwargs)  # type: ignore[misc]

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        import jsonargparse

        jsonargparse.set_loader("distplug_yaml", _load_yaml, exceptions=(yaml.YAMLError,))
        parser = super().init_parser(**{"parser_mode": "distplug_yaml", "epilog": _MORE_HELP, **kwargs})
        hidden: dict[str, Any] = {"nargs": 0, "default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        parser.add_argument(_NAME_TO_CLASS, action=_StrategyNameToClass, **hidden)
        return parser

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        given = sys.argv[1:] if args is None else args
        try:
            if isinstance(given, list) and any(map(_is_strategy_option, given)):
                # jsonargparse gives options only to a class, and applies flags and files in order.
                groups = ([_NAME_TO_CLASS, flag] if _is_strategy_option(flag) else [flag] for flag in given)
                self.config = parser.parse_args([flag for group in groups for flag in group])
            else:
                super().parse_arguments(parser, args)
        except UnicodeDecodeError as error:
            parser.error(f"A config is not {error.encoding} text. Save it as UTF-8, and set PYTHONUTF8=1 if it is.")

    def instantiate_classes(self) -> None:
        if self.config.get(str(self.subcommand), self.config).get("trainer.strategy", "") is None:
            self.parser.error("trainer.strategy is empty. Name one, such as distplug, or leave the key out.")
        # jsonargparse buries what a strategy or callback raises in a list of all the types that it tried.
        refusals: list[Exception] = []

        def build(cls: type, *args: Any, **kwargs: Any) -> Any:
            try:
                return cls(*args, **kwargs)
            except (ValueError, TypeError) as refusal:
                refusals.append(refusal)
                raise

        for base in (DistPlugMixin, Optimization, Callback):
            self.parser.add_instantiator(build, base)
        try:
            super().instantiate_classes()
        except ValueError:
            if refusals:
                raise refusals[0] from None
            raise

    def before_predict(self) -> None:
        # Only a subclass's own `predict` could get the list that the Trainer would collect.
        options, callbacks = self.config_init["predict"], self.trainer.callbacks  # type: ignore[attr-defined]
        writes = any(isinstance(each, WriteOutputs) and "predict" in each.stages for each in callbacks)
        if writes and options.get("return_predictions") is None and not hasattr(self, "predict"):
            options["return_predictions"] = False


class _CheckCLI(DistPlugCLI):
    """It only reads the config. Each rank builds the objects, as in a real run."""

    def __init__(self, args: list[str]) -> None:
        description = "Run a config's module on one device and on many, and exit with 1 if the numbers differ."
        texts = {"prog": "distplug check", "description": description}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            super().__init__(args=args, run=False, parser_kwargs=texts)
        self._arguments = args

    def __reduce__(self) -> tuple[Any, ...]:
        """A rank in a fresh process reads the config again."""
        return type(self), (self._arguments,)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        defaults = {name: each.default for name, each in inspect.signature(check).parameters.items()}
        parser.add_argument("--devices", default=defaults["devices"], help="What to compare with one device.")
        skipped: Any = {*defaults} - {*Settings.__annotations__} | {"devices"}
        parser.add_function_arguments(check, skip=skipped)
        for name in _OF_SUBCOMMANDS:
            parser.add_argument(f"--{name}", type=Any, help=argparse.SUPPRESS)

    def instantiate_classes(self) -> None:
        pass

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        return None

    def subject(self) -> Subject:
        # To build these may make files, or need devices that this machine lacks.
        unbuilt = {name: "given" for name in ("logger", "profiler", "plugins") if self.config.trainer.pop(name, None)}
        if self.config.get("trainer.strategy.init_args.devices") is not None:
            self.config["trainer.strategy.init_args.devices"], unbuilt["devices"] = None, "given"
        if self.config.ckpt_path:
            unbuilt["ckpt_path"] = "given"
        super().instantiate_classes()
        return Subject(self.model, self.datamodule, {**self.config_init.trainer, **unbuilt})


def _check(arguments: list[str]) -> None:
    prepare_to_fork()
    cli = _CheckCLI(arguments)
    try:
        settings = Settings(**{name: cli.config[name] for name in Settings.__annotations__})
    except (ValueError, TypeError) as error:
        cli.parser.error(str(error))

    def say(line: str) -> None:
        if settings.progress and line:
            print(line, file=sys.stderr)

    report = examine_after_imports(cli.subject, settings, say)
    print(report)
    sys.exit(0 if report.passed else 1)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the `distplug` command."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["demo"]:
        from lightning_distplug.demos import digits

        digits.main(arguments[1:])
    elif arguments in ([], ["-h"], ["--help"]):
        print(_USAGE, _MORE_HELP, sep="\n")
    elif not _CLI_EXTRA:
        sys.exit(f"distplug: {_MISSING_EXTRA}")
    else:
        # As `python -m` does, so that a `class_path` can name a module in the current directory.
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        if arguments[0] == "check":
            _check(arguments[1:])
        try:
            DistPlugCLI(args=None if argv is None else arguments, parser_kwargs={"prog": "distplug"})
        except DeviceError as error:
            sys.exit(f"distplug: {error}")


class _StrategyNameToClass(argparse.Action):
    """Turns `strategy: distplug_spawn` into the class and options that it stands for, so that flags can add more."""

    def __call__(self, parser: Any, config: Any, *_: Any) -> None:  # type: ignore[override]
        name = config.get("trainer.strategy")
        entry = dict(StrategyRegistry).get(str(name).strip().lower())
        if entry is not None and issubclass(entry["strategy"], DistPlugMixin):
            namespace, path = type(config), f"{entry['strategy'].__module__}.{entry['strategy'].__name__}"
            config["trainer.strategy"] = namespace(class_path=path, init_args=namespace(**entry["init_params"]))


def _is_strategy_option(flag: str) -> bool:
    return flag.startswith("--trainer.strategy.") and not flag.partition("=")[0].endswith(".help")


def _load_yaml(text: str) -> Any:
    """Load as jsonargparse does, after putting quotes around the numbers that yaml would misread."""
    import jsonargparse

    text = text.removeprefix("\ufeff")
    try:
        scalars = [token for token in yaml.scan(text) if isinstance(token, yaml.ScalarToken) and token.plain]
    except yaml.YAMLError as error:
        # Text from a web page has these, and yaml blames a later line.
        if "\xa0" not in text:
            raise
        line = text.count("\n", 0, text.index("\xa0")) + 1
        raise yaml.YAMLError(f"{error}\nLine {line} has a no-break space. Type a plain one in its place.") from error
    for token in reversed(scalars):
        if _MISREAD_NUMBER.fullmatch(token.value):
            text = f'{text[: token.start_mark.index]}"{token.value}"{text[token.end_mark.index :]}'
    return jsonargparse.get_loader("yaml")(text)
