import numpy as np
import pandas as pd

from torchcrowd.grading.leakage import TrainedOn


def test_a_training_item_is_known_although_another_machine_rounds_its_features_otherwise():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(40, 30))).rename(index=str, columns=str)
    trained_on = TrainedOn.of(table[:30], (), None, None)
    again = table + rng.uniform(-0.004, 0.004, table.shape)
    again.iloc[:5] = rng.normal(size=(5, 30))  # another study's items of the same names

    is_new = trained_on.unseen(again, None, False, lambda _: None)

    assert np.flatnonzero(is_new).tolist() == [*range(5), *range(30, 40)]
