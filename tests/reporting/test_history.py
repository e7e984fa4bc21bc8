import json

import numpy as np

from dsv_train.reporting.curves import window_means
from dsv_train.reporting.history import read_history


def row(step):
    numbers = {"step": step, "loss": None if step == 2 else 1 / step, "step_seconds": 0.5}
    numbers |= {f"block_{block}/sparsity": step + block / 4 for block in range(2)}
    if step % 3 == 0:
        for block, head in np.ndindex(2, 11):
            numbers[f"block_{block}/head_{head}/sparsity"] = 100 * step + 20 * block + head
    return json.dumps(numbers) + "\n"


def test_a_long_run_is_thinned_evenly_and_keeps_its_ends(tmp_path):
    (tmp_path / "rows").write_text("".join(map(row, range(1, 2001))))
    history = read_history(tmp_path / "rows")
    assert (history.last_step, history.curves["seconds"][-1]) == (2000, 1000)
    assert history.tables.keys() == {"sparsity", "heads"}

    steps, values = history.tables["sparsity"]
    assert steps.tolist() == [*range(1, 2000, 4), 2000]
    assert np.array_equal(values, steps[:, None] + [0, 0.25])
    steps, values = history.tables["heads"]
    assert steps.tolist() == [*range(3, 1998, 6), 1998]
    assert np.array_equal(values, 100 * steps[:, None, None] + [[0], [20]] + np.arange(11))


def test_nulls_garbled_rows_and_a_half_written_one_are_passed_over(tmp_path):
    garbled = row(3)[:30] + "\0" * 9 + row(4)[-20:]
    (tmp_path / "rows").write_text(row(1) + row(2) + garbled + row(5) + row(6)[:-7])
    history = read_history(tmp_path / "rows")
    assert history.curves["step"].tolist() == [1, 2, 5]
    assert history.measured("loss").tolist() == [1, 0.2]


def test_a_skipped_step_does_not_blank_its_window():
    x, y = window_means(np.arange(6.0), np.array([1, np.nan, 2, 3, 10, 20]), window=2)
    assert (x.tolist(), y.tolist()) == ([5 / 3, 4.5], [2, 15])
