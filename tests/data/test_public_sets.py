"""The public data sets read as they are."""

import numpy as np
import pytest
from data.data_kit import everything, read, ready, streamed
from numpy.testing import assert_array_equal

from tierfed.data.labels import UNSEEN


@pytest.mark.parametrize(
    ("name", "label", "rows", "classes", "leaks"),
    [
        ("ai4i2020/ai4i2020.csv", "Machine failure", 10_000, 2, "HDF,OSF,PWF,TWF"),
        ("ai4i2020/predictive_maintenance.csv", "Target", 10_000, 2, "Failure Type"),
        ("bot-iot/best10_sample.tsv", "category", 999, 3, None),
        ("bot-iot/Data_exfiltration.csv", "attack", 142, 2, "category,subcategory"),
        ("iotid20/IoT_2020_b_0.01_fs.csv.gz", "Label", 6252, 2, "Timestamp"),
        ("nsl-kdd/KDDTrain+_20Percent.txt.gz", "column42", 25_192, 22, None),
        ("chest-xray/chest-xray-64.zip", None, 3243, 4, None),
        ("chest-xray/unscaled", None, 20, 4, None),
    ],
)
def test_training_and_prediction_read_the_same_rows(public_data, name, label, rows, classes, leaks):
    warnings = [notice for notice in read(public_data / name, label=label).notices if "Warning" in notice]
    assert [warning.split('"')[1] for warning in warnings] == ([leaks] if leaks else [])
    schema, fleet = ready(public_data / name, label=label)
    x, y, _ = streamed(public_data / name, schema, labelled=True)
    assert (len(x), schema.outputs) == (rows, classes)
    assert_array_equal(x, everything(fleet.train))
    assert_array_equal(y, fleet.train.y)


def test_four_hospitals(public_data):
    files = sorted((public_data / "heart-disease").glob("*.data"))
    train = read(*files, label="column14", negative="0", holdout=0).fleet.train
    assert train.sizes.tolist() == [303, 294, 123, 200]
    assert [train.y[train.of(device)].sum() for device in range(4)] == [139, 106, 115, 149]


@pytest.mark.parametrize(("negative", "code", "rows"), [((), UNSEEN, 3752), ("normal", 0, 9711)])
def test_attacks_that_training_lacks(public_data, negative, code, rows):
    test, train = sorted((public_data / "nsl-kdd").glob("*.gz"))
    schema, _ = ready(train, label="column42", ignore="column43", negative=negative)
    y = streamed(test, schema, labelled=True)[1]
    assert (len(y), np.sum(y == code)) == (22_544, rows)


def test_mnist(public_data):
    fleet = read(public_data / "mnist", devices=15).fleet
    assert (fleet.train.sizes.tolist(), len(fleet.test.rows)) == ([4000] * 15, 10_000)
