import pytest

from harness import in_child
from test_account import train_with_the_callback


@in_child(card="card:t4", fresh=True)
def test_the_callbacks_figures_are_in_tensorboards_files(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    _, _, weights = train_with_the_callback(tmp_path, ["tensorboard"])
    [file] = tmp_path.rglob("events.out.*")
    events = EventAccumulator(str(file)).Reload()
    points = events.Scalars("train/pageweave/gpu0_weights_gib")
    assert [each.step for each in points] == [1, 2, 2]
    assert points[0].value == pytest.approx(weights, rel=0.02)
    assert "train/pageweave/stalled_seconds" in events.Tags()["scalars"]
