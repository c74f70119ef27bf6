"""Decide which runs to make, and write the report."""

import itertools
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from lightning_distplug.checking import advice
from lightning_distplug.checking.comparison import (
    DIFFERS,
    NOISE,
    PER_RANK,
    SAME,
    TRAINING,
    Name,
    Quantity,
    Verdict,
    gaps,
    judge,
    quantities,
)
from lightning_distplug.checking.job import Build, Run, Settings
from lightning_distplug.checking.processes import Outcome, Say, launch
from lightning_distplug.checking.report import Report, Row

_BATCH_NORM = "BatchNorm"
_MOST_REPEATS = 4
_LABELS = {"step": "last step: ", "epoch": "training epoch: ", "gradients": "gradients", "weights": "weights"}
_DATA = {"fit": "training", "validate": "validation", "test": "test", "predict": "prediction"}


class _Comparison:
    """A run on many devices, and as many on one device as it takes to know the module's own noise."""

    def __init__(self, build: Build, settings: Settings, folder: Path, say: Say, holds_layers: bool) -> None:
        self._build, self._settings, self._say, self._holds_layers = build, settings, say, holds_layers
        self._lead = folder / ("held" if holds_layers else "lead")
        self._numbers = itertools.count()
        self.many = self.run(str(settings.devices).strip(), len(settings.indices))
        self.one = self.run("one device", 1)
        self.repeats: list[dict[Name, Quantity]] = []
        self.has_run = bool(self.many.records and self.one.records)

    def run(self, label: str, ranks: int, repeat: int = 0, is_stock: bool = False) -> Outcome:
        self._say(f"Running on {label}" + ", with dropout and BatchNorm held still" * self._holds_layers)
        run = Run(ranks, self._lead, repeat, is_stock, self._holds_layers)
        folder = self._lead if run.leads else self._lead / f"run-{next(self._numbers)}"
        return launch(self._build, self._settings, run, folder, self._say)

    def read(self, outcome: Outcome) -> dict[Name, Quantity]:
        if not outcome.records:
            return {}
        one = self.one.records[0]
        samples = dict(one.samples)
        for stage, plans in one.facts["plans"].items():  # where batches do not tell, such as lists of texts
            samples = {**{(stage, at): len(plan["keys"]) for at, plan in enumerate(plans) if plan}, **samples}
        return {
            name: each
            for name, each in quantities(outcome.records, one, samples).items()
            if not self.ignores(name) and not (name[0] in TRAINING and one.facts["unjoined"])
        }

    def ignores(self, name: Name) -> bool:
        return any(fnmatchcase(name[1] or name[0], pattern) or pattern == name[1] for pattern in self._settings.ignore)

    def repeat(self) -> None:
        self.repeats.append(self.read(self.run("one device again", 1, len(self.repeats) + 1)))

    def verdicts(self) -> dict[Name, Verdict]:
        one, many, result = self.read(self.one), self.read(self.many), {}
        for name in {**one, **many}:
            is_in_both = name in one and name in many
            if name[0].endswith("outputs") and not (is_in_both and _shape(one[name]) == _shape(many[name])):
                continue  # they are not a row for each sample
            repeats = [each[name] for each in self.repeats if name in each]
            verdict = judge(name, one[name], many[name], repeats, self._settings.tolerance) if is_in_both else None
            result[name] = verdict or Verdict(DIFFERS)
        return result

    def settled(self, names: list[Name]) -> dict[Name, Verdict]:
        """One repeat tells little about noise, so make more before a noisy module gets a finding."""
        while True:
            verdicts, one = self.verdicts(), self.read(self.one)
            is_noisy = not self.repeats or any(
                judge(name, one[name], each[name], [], self._settings.tolerance).result != SAME
                for each in self.repeats
                for name in one.keys() & each.keys()
            )
            differs = any(verdicts[name].result == DIFFERS for name in names if name in verdicts)
            if not (differs and is_noisy and len(self.repeats) < _MOST_REPEATS):
                return {name: verdicts[name] for name in names if name in verdicts}
            self.repeat()


def examine(build: Build, settings: Settings, say: Say) -> Report:
    """Call `prepare_to_fork` first."""
    with tempfile.TemporaryDirectory(prefix="distplug-check-") as name:
        first = _Comparison(build, settings, Path(name), say, holds_layers=False)
        if not first.has_run:
            return _failure(first, settings)
        first.repeat()
        facts, verdicts, held = first.many.records[0].facts, first.verdicts(), None
        unclear = [name for name, each in verdicts.items() if name[0] in TRAINING and each.result in (NOISE, DIFFERS)]
        has_layers = "dropout" in facts or "batch_norm" in facts
        if unclear and has_layers and (facts["micro_modules"] or not facts["micro"]):
            held = _Comparison(build, settings, Path(name), say, holds_layers=True)
        behind = held.settled(unclear) if held is not None and held.has_run else {}
        verdicts.update(first.settled([name for name in verdicts if name not in behind]))
        for each, verdict in behind.items():
            label = _BATCH_NORM if "batch_norm" in facts and verdicts[each].result == DIFFERS else NOISE
            verdicts[each] = verdict if verdict.result == DIFFERS else verdict._replace(result=label)
        wants_stock = settings.stock and facts["has_ddp"]
        stock = first.run("stock DDP", len(settings.indices), is_stock=True) if wants_stock else None
    report = _table(first, verdicts, stock, settings)
    _add_findings(report, first, held if behind else None, verdicts, settings)
    _add_notes(report, first, verdicts, behind, stock, settings)
    return report


def _failure(runs: _Comparison, settings: Settings) -> Report:
    one, many, label = runs.one, runs.many, str(settings.devices).strip()
    if not one.failure:
        return Report(findings=[f"It runs on one device, but {many.failure} on {label}.\n{many.detail}"])
    is_same = many.detail.splitlines()[-1:] == one.detail.splitlines()[-1:]
    findings = [f"It {one.failure} on one device{f', as on {label}' * is_same}.\n{one.detail}"]
    if many.failure and not is_same:
        findings.append(f"It {many.failure} on {label}.\n{many.detail}")
    notes = ["The runs get a part of each dataset. If the module needs all, set `samples` to None."] * (
        settings.samples is not None
    )
    return Report(findings=findings, notes=notes)


def _table(runs: _Comparison, verdicts: dict[Name, Verdict], stock: Outcome | None, settings: Settings) -> Report:
    one, record = runs.read(runs.one), runs.one.records[0]
    columns = {"one device": one, "again": runs.repeats[0]}
    if stock is not None:
        columns["stock DDP"] = runs.read(stock)
    columns[str(settings.devices).strip()] = runs.read(runs.many)
    data: list[str] = []
    for stage, plans in record.facts["plans"].items():
        amounts = [f"{len(each['keys'])} of {each['of']}" if each else "all" for each in plans]
        if stage == "fit":
            steps = max((step for step, _ in record.updates), default=0)
            amount = "the loader's first batches" if None in plans else f"{' and '.join(amounts)} samples"
            data.insert(0, f"{steps} training step{'s' * (steps != 1)} on {amount}")
        else:
            data.append(f"{_DATA[stage]} on {' and '.join(amounts)} samples")
    report = Report(f"{record.facts['module']}: {'; '.join(data)}.", list(columns))
    for name, verdict in verdicts.items():
        values = [_cell(name, one.get(name), each.get(name), each is one) for each in columns.values()]
        report.rows.append(Row(_LABELS.get(name[0], f"{name[0].split()[0]}: ") + name[1], values, verdict.result))
    return report


def _cell(name: Name, one: Quantity | None, own: Quantity | None, is_first: bool) -> str:
    if own is None:
        return "-"
    if name[0].endswith("outputs") and (is_first or one is None or _shape(own) != _shape(one)):
        return own.shown
    if own.shown and not name[0].endswith("outputs"):
        return own.shown
    if is_first or one is None:
        return f"{len({tensor for _, tensor in own.pieces})} tensors"
    return f"off by {max(gaps(name[0], one, own).values()):.1g}"


def _shape(outputs: Quantity) -> tuple[int, ...]:
    return outputs.pieces[0, ""].shape


def _add_findings(
    report: Report, runs: _Comparison, held: _Comparison | None, verdicts: dict[Name, Verdict], settings: Settings
) -> None:
    facts, differing = runs.many.records[0].facts, [name for name, each in verdicts.items() if each.result == DIFFERS]
    if not verdicts:
        record = runs.one.records[0]
        ignored = [name[1] for name in record.logged if runs.ignores(name)]
        report.findings.append(advice.about_nothing_compared(record, ignored))
    if any(each.result == _BATCH_NORM for each in verdicts.values()) and facts["exact"] and not facts["sync_batchnorm"]:
        fix = "Add its module to `micro_batch_modules`." if facts["micro"] else f"Set {advice.MICRO}."
        report.findings.append(
            f"`exact_train` does not give one device's weights: {facts['batch_norm']!r} is a BatchNorm, which sees one "
            f"rank's part of a batch. {fix}"
        )
    if kinds := [name for name in differing if name[0] in ("gradients", "weights")]:
        name, source = min(kinds, key=lambda name: verdicts[name].piece[0]), held or runs
        records = source.one.records[0], source.many.records
        report.findings.append(advice.about_training(name[0], verdicts, *records, settings.tolerance))
        differing = [name for name in differing if name[0] not in TRAINING]  # the rest follows from it
    for name in differing:
        source = held if held is not None and name[0] in TRAINING else runs
        one, many = source.read(source.one).get(name), source.read(source.many).get(name)
        report.findings.append(advice.about_value(name, one, many, runs.many.records))


def _add_notes(
    report: Report,
    runs: _Comparison,
    verdicts: dict[Name, Verdict],
    behind: dict[Name, Verdict],
    stock: Outcome | None,
    settings: Settings,
) -> None:
    facts, own, notes = runs.many.records[0].facts, runs.one.records[0].facts, report.notes
    if own["unjoined"]:
        notes.append(f"Training ran, but was NOT compared: {own['unjoined']}.")
    if behind:
        layers = " and ".join(["dropout"] * ("dropout" in facts) + ["BatchNorm"] * ("batch_norm" in facts))
        worst = max((each.result for each in behind.values()), key=[SAME, PER_RANK, NOISE, DIFFERS].index)
        then = {DIFFERS: "still differs", NOISE: "differs only by other noise"}.get(worst, "is the same")
        fix = "`sync_batchnorm` needs GPUs, and was off." if facts["sync_batchnorm"] else ""
        fix = fix or f"For the same weights on any device count, use {advice.MICRO}."
        notes.append(
            f"With {layers} held still, training {then}."
            if facts["micro"]
            else f"As under any DDP, each rank runs {layers} by itself. With that held still, training {then}. {fix}"
        )
    if any(each.result == NOISE for each in {**verdicts, **behind}.values()):
        notes.append(
            "'noise': one device differs about as much from itself, through random draws or amplified rounding. A "
            "smaller fault cannot be seen there."
        )
    if any(each.result == PER_RANK for each in verdicts.values()):
        notes.append("'per rank': a step's value is rank 0's own, as under any DDP. `sync_dist=True` merges it.")
    if verdicts and (left_out := advice.about_batch_values(runs.one.records[0])):
        notes.append(left_out)
    for plan in facts["plans"].get("fit", ()):
        if plan and plan["padding"]:
            count = len(plan["keys"])
            notes.append(
                f"As under stock DDP, training repeats samples until the ranks divide them: {count} became "
                f"{count + plan['padding']} here, and one device was given the same batches. For an epoch without "
                "padding, use `strategy='distplug_exact'`."
            )
    if stock is not None and stock.failure:
        notes.append(f"Under stock DDP it {stock.failure}.\n{stock.detail}")
    elif settings.stock and stock is None:
        notes.append("There is no column for stock DDP, which cannot run a sharded model.")
    if facts["aside"]:
        notes.append(f"Set aside for this check: {', '.join(dict.fromkeys(facts['aside']))}.")
    if report.findings:
        notes += [f"Warning: {each}" for each in dict.fromkeys(facts["warnings"]) if each not in own["warnings"]][:3]
