"""The benchmarks' contenders do the same work. Nothing is timed here."""

import pytest
import torch

from benchmarks import collectives, device_path, scaling
from benchmarks.__main__ import SECTIONS, read_sections, write_sections
from benchmarks.measure import Machine, beside_stock, peak_bytes
from tests.hardware import only


def test_the_small_cases_pass_their_equality_checks():
    def contenders(device):
        return [sorted(case.make(device)) for case in collectives.CASES.values() if not case.large]

    first, second = Machine("2xcpu").run(2, contenders)
    assert first == second
    assert all("ours" in names and len(names) > 1 for names in first)


def test_ratios_are_taken_round_by_round():
    assert beside_stock({"stock": [1, 4, 8], "ours": [2, 4, 16]}) == {"stock": 4, "ours": 2}


def test_peak_memory_sees_a_passing_allocation():
    (peak,) = Machine("cpu").run(1, lambda device: peak_bytes(lambda: torch.ones(16 << 20).sum(), device))
    assert 0.95 < peak / (64 << 20) < 1.1


def test_only_the_header_of_a_shuffle_grows_with_the_ranks():
    few, many = (scaling.costs(ranks)["shuffle 32x3x224x224", "ours"][1] for ranks in (8, 1024))
    assert few < many < 1.01 * few


@only("sim")
def test_on_the_device_path_all_contenders_give_our_result(hardware):
    rows = hardware.run(2, device_path.count_costs, hardware)[0]
    assert {syncs for _, method, _, _, syncs, _ in rows if method == "ours"} == {0}
    assert max(syncs for _, method, _, _, syncs, _ in rows if method != "ours") > 0


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older fake backend may leave an all-to-all's output unset")
def test_the_fake_backend_runs_a_thousand_ranks():
    assert "| 1024 |" in device_path.host_time(quick=True)


def test_the_page_names_the_hardware_only_where_it_changes(tmp_path):
    hardware = "*A.*", "*A.*", "*B.*", "*A.*"
    sections = {title: f"{each}\n\nOn {title}." for title, each in zip(SECTIONS.values(), hardware, strict=False)}
    write_sections(page := tmp_path / "page.md", sections)
    assert [line for line in page.read_text().splitlines() if line.startswith("*")] == ["*A.*", "*B.*", "*A.*"]
    assert read_sections(page) == sections
