"""What columns and labels are taken to be, and how sites are lined up."""

import json

import numpy as np
import polars as pl
import pytest
from data.data_kit import changed, column, machines, read, ready, save, streamed
from numpy.testing import assert_array_equal

from tierfed.core.data_options import DataOptions
from tierfed.core.errors import InputError
from tierfed.data.describe import describe
from tierfed.data.labels import NO_LABEL, UNSEEN
from tierfed.data.schema import Schema

ROWS = machines()


def frame(count=200, seed=0, **columns):
    rng = np.random.default_rng(seed)
    return pl.DataFrame({"x": rng.normal(size=count), "y": rng.integers(2, size=count), **columns})


def told(loaded):
    return "\n".join(loaded.notices)


@pytest.mark.parametrize("count", [200, 3000])
def test_identifiers_go_and_measurements_stay(count):
    steps = np.arange(count)
    identifiers = {"patientID": steps * 7, "No.": steps + 1, "name": [f"unit {i}" for i in steps]}
    measured = {"year": steps + 1800, "odometer": steps * 13, "ID": steps / 7, "heat index": steps}
    loaded = read(frame(count, **identifiers, **measured, machine_id=steps % 3), label="y")
    assert set(loaded.schema.keys) == set(identifiers)
    assert set(loaded.schema.features) == {"x", "machine_id", *measured}
    assert "machine_id = 2" in loaded.schema.inputs
    assert_array_equal(column(loaded, "odometer"), steps * 13)
    assert "patientID" in told(loaded)


def test_rare_categories_share_buckets_and_none_is_lost():
    schema, fleet = ready(frame(2000, town=[f"t{i % 300}" for i in range(2000)]), label="y")
    assert (len(schema.columns[0].values), schema.columns[0].buckets) == (128, 64)
    assert (fleet.train.x[:, 1:].sum(axis=1) == 1).all()


def test_a_mostly_numeric_column_is_a_category_only_on_request():
    data = frame(doors=["2", "3", "4", "5more"] * 50)
    with pytest.raises(InputError, match="row 4, column 'doors': '5more'"):
        read(data, label="y")
    assert read(data, label="y", categories="doors").schema.columns[0].values == ("2", "3", "4", "5more")


def test_addresses_are_not_numbers_with_thousands_marks():
    loaded = read(frame(host=["192.168.100.150", "192.168.100.147"] * 100), label="y")
    assert loaded.schema.columns[0].type == "category"


def test_ignore_takes_a_name_with_a_comma():
    data = frame(**{"Weight, kg": np.arange(200.0), "z": np.arange(200.0)})
    assert read(data, label="y", ignore="weight, kg,Z").schema.features == ["x"]


@pytest.mark.parametrize(
    ("values", "options", "task", "classes"),
    [
        (["Yes", "yes ", "1.0", "no", "FALSE", "no", "Yes", "0"], {}, "classify", ("no", "Yes")),
        ([10.0, 2.0, -1.0, 2.0], {}, "classify", ("-1", "2", "10")),
        ([10, 2, 3, 2], {"task": "regress"}, "regress", ()),
        (["007", "012"], {}, "classify", ("007", "012")),
        (["4G", "5G"], {}, "classify", ("4G", "5G")),
        ([f"${i},000" for i in range(1, 41)], {"decimal": "point"}, "regress", ()),
        ([0.5, 1.5, 2.25, 3.0], {}, "regress", ()),
        (list(range(40)), {}, "regress", ()),
        ([0, 1, 2, 3], {"negative": "0,1.0"}, "classify", ("no", "yes")),
        (["1", "2", "3", "other"], {"task": "classify"}, "classify", ("1", "2", "3", "other")),
    ],
)
def test_labels(values, options, task, classes):
    schema = read(frame(y=values * (200 // len(values))), label="y", **options).schema
    assert (schema.task, schema.classes) == (task, classes)


def test_rows_without_a_label_are_left_out_with_a_warning():
    loaded = read(frame(y=["a", "b", "?", None] * 50), label="y", holdout=0)
    assert sorted(loaded.fleet.train.rows) == [row for row in range(200) if row % 4 < 2]
    assert "Warning: left out 100 rows" in told(loaded)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"Target": [0, 1] * 100}, {}, "--label. Likely: .*'Target'\\. The"),
        ({"Target": [0, 1] * 100}, {"label": "targt"}, "Did you mean 'Target'"),
        ({}, {"label": "y", "ignore": "q"}, "--ignore names 'q'"),
        ({}, {"label": "y", "ignore": "x"}, "No column is left"),
        ({}, {"label": "y", "ignore": "y"}, "both the label and ignored"),
        ({}, {"label": "y", "devices": 201}, "more devices"),
        ({}, {"label": "y", "negative": "7"}, "no row has that label"),
        ({}, {"label": "y", "negative": "0,1"}, "only one class"),
        ({}, {"label": "x", "partition": "classes:1"}, "by class"),
        ({"y": ["ok"] * 200}, {"label": "y"}, "only one class, 'ok'"),
        ({"y": [None] * 200}, {"label": "y"}, "no rows with a label"),
        ({"y": ["0", "1"] * 99 + ["1", "l"]}, {"label": "y"}, "row 200.*--task classify"),
        ({"y": ["a", "b"] * 100}, {"label": "y", "task": "regress"}, "'a' is not a number"),
        ({"y": [f"n{i}" for i in range(200)]}, {"label": "y"}, "too many"),
    ],
)
def test_bad_requests(columns, options, message):
    with pytest.raises(InputError, match=message):
        read(frame(**columns), **options)


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    save(tmp_path / "plant.csv", ROWS)
    with pytest.raises(InputError, match=r"Did you mean 'plant\.csv'"):
        read(tmp_path / "plnt.csv", label="state")


def test_columns_that_give_the_label_away():
    rng = np.random.default_rng(1)
    load = rng.normal(size=2000)
    y = load > 1.3
    noisy = load + rng.normal(size=2000)
    data = frame(2000, y=y, load=load, noisy=noisy, jam=y & (rng.random(2000) < 0.3), rare=noisy > 2.5)
    assert '--ignore "jam,load"' in told(read(data, label="y"))
    assert '--ignore "cubed"' in told(read(frame(2000, y=load, cubed=load**3, noisy=noisy), label="y"))


def test_sites_are_lined_up_by_name_and_told_apart(tmp_path):
    other = changed(machines(seed=1), 4, lambda cell: cell.upper() + " ")
    other[1][2], other[2][4] = "lathe", "worn"
    other = [[row[4], row[2], row[3], row[0]] for row in changed(other, 0, lambda c: f"{float(c) - 273:.2f}")]
    loaded = read(save(tmp_path / "a/t.csv", ROWS), save(tmp_path / "b/t.csv", other), label="state")
    assert loaded.fleet.names == ["a/t", "b/t"]
    assert [name.lower() for name in loaded.schema.classes] == ["bad", "good", "worn"]
    assert np.isnan(column(loaded, "speed")).tolist() == [False] * 60 + [True] * 60
    for notice in (
        "b/t.csv lacks 'speed'",
        "b/t.csv has 'lathe'",
        "no rows of 'worn'",
        "'Air temp' runs from",
    ):
        assert notice in told(loaded)


def test_yes_at_one_site_is_one_at_another():
    loaded = read(
        frame(4, on=[1, 0, 0, 1], y=[1.0, 0, 1, 0]), frame(2, on=["No", "TRUE"], y=["no", "Yes"]), label="y"
    )
    assert column(loaded, "on").tolist() == [1, 0, 0, 1, 0, 1]
    assert loaded.fleet.train.y.tolist() == [1, 0, 1, 0, 0, 1]


def test_a_site_with_no_rows_is_a_device(tmp_path):
    loaded = read(
        save(tmp_path / "a.csv", ROWS[:1]), save(tmp_path / "b.csv", ROWS), label="state", holdout=0
    )
    assert loaded.fleet.train.sizes.tolist() == [0, 60]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (ROWS[1:], "has a header and .*b.csv has none"),
        ([["a", "b", "c", "d", "state"], *ROWS[1:]], "share too few columns"),
        ([row[:4] for row in ROWS], "b.csv has no such column"),
        (changed(ROWS, 1, lambda cell: "fast"), "b.csv, row 2, column 'speed'"),
    ],
)
def test_sites_that_cannot_be_lined_up(other, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(save(tmp_path / "a.csv", ROWS), save(tmp_path / "b.csv", other), label="state")


def test_a_private_schema_shows_nothing_of_one_row():
    usual = frame(kind=["a", "b"] * 100, level=[1.0] * 200, day=["2024-01-01"] * 200)
    odd = pl.DataFrame(
        {"x": [None], "y": [1], "kind": ["Jo Bloggs"], "level": [9.0], "day": ["2020-05-06 10:00"]}
    )
    one, other = (read(data, label="y", private=True) for data in (usual, pl.concat([usual, odd])))
    assert (one.schema, one.notices) == (other.schema, other.notices)


def test_a_private_fingerprint_follows_the_content_only():
    def fingerprint(data, **options):
        return read(data, private=True, **{"label": "y", **options}).fingerprints

    data = frame(kind=["a", "b"] * 100)
    assert fingerprint(data) == fingerprint(
        data.reverse().select("kind", "y", z="x"), ignore="z", label="kind"
    )
    assert fingerprint(data) != fingerprint(data.with_columns(pl.col("kind").shift(1)))


def test_reordered_rows_keep_the_fingerprint_but_not_the_arrangement():
    one, other = (read(data, label="y") for data in (frame(), frame().reverse()))
    assert one.fingerprints == other.fingerprints
    assert one.arrangement != other.arrangement


@pytest.mark.parametrize("private", [False, True])
def test_reading_through_a_stored_schema_gives_the_same_job(private, tmp_path):
    options = {"label": "state", "partition": "by:kind", "private": private}
    path = save(tmp_path / "t.csv", ROWS)
    first, (schema, fleet) = read(path, **options), ready(path, **options)
    again = read(path, schema=Schema.read(save(tmp_path / "s.json", schema.model_dump_json())), **options)
    assert (again.questions, again.fingerprints, again.arrangement) == (
        0,
        first.fingerprints,
        first.arrangement,
    )
    assert_array_equal(again.scaled(None)[1].train.x, fleet.train.x)
    assert fleet.names == ["big fan", "Presse à chaud", "pump"]
    with pytest.raises(InputError, match=r"'new'.*earlier run"):
        read(save(path, changed(ROWS, 4, lambda cell: "new")), schema=schema, **options)


@pytest.mark.parametrize(("text", "message"), [('{"format": 2}', "Upgrade"), ("{", "not a"), ("[]", "not a")])
def test_a_schema_that_cannot_be_read(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Schema.read(save(tmp_path / "schema.json", text))


def test_streams_keep_every_row_whatever_its_label_or_category():
    schema, _ = ready(frame(id=np.arange(200), kind=["a", "b"] * 100, y=["u", "u", "v", "v"] * 50), label="y")
    new = pl.DataFrame(
        {"KIND": ["b", "c", None], "y": ["V", "w", None], "x": [0, 1, None], "id": ["07", "8", "9"]}
    )
    x, y, keys = streamed(new, schema, labelled=True)
    assert x[:, 1:].tolist() == [[0, 1], [0, 0], [0, 0]]
    assert (y.tolist(), keys) == ([1, UNSEEN, NO_LABEL], {"id": ["07", "8", "9"]})
    assert_array_equal(streamed(new.drop("y", "id"), schema)[0], x)
    with pytest.raises(InputError, match="lacks the label"):
        streamed(new.drop("y"), schema, labelled=True)
    with pytest.raises(InputError, match="lacks 'x'"):
        streamed(new.drop("x"), schema)


def test_under_negative_a_new_label_is_yes():
    schema, _ = ready(frame(y=["normal", "smurf"] * 100), label="y", negative="normal")
    assert streamed(frame(2, y=["Normal", "worm"]), schema, labelled=True)[1].tolist() == [0, 1]


def test_test_data_adds_classes_but_no_categories():
    loaded = read(frame(kind=["a", "b"] * 100), test=frame(2, kind=["c", "a"], y=[2, 0]), label="y")
    assert (loaded.schema.classes, loaded.schema.columns[0].values) == (("0", "1", "2"), ("a", "b"))
    assert (loaded.fleet.test.x[:, 0].tolist(), loaded.fleet.holdout) == ([-1, 0], None)


@pytest.mark.parametrize("count", [1, 2, 60])
@pytest.mark.parametrize("header", [0, 1])
def test_short_files_to_predict_may_lack_a_label_that_came_first(count, header, tmp_path):
    rows = [row[::-1] for row in ROWS[1 - header :]]
    schema, fleet = ready(save(tmp_path / "t.csv", rows), label="state" if header else "column1")
    new = save(tmp_path / "new.csv", [row[1:] for row in rows[: count + header]])
    assert_array_equal(streamed(new, schema)[0], fleet.train.x[:count])


def test_a_row_of_unknowns_is_predicted_and_an_empty_row_is_not(tmp_path):
    schema, _ = ready(frame(z=np.arange(200.0)), label="y")
    assert len(streamed(save(tmp_path / "t.csv", "x,z\n1,2\n?,?\n,\n\n3,4\n"), schema)[0]) == 3


def test_describe(tmp_path):
    rows = [[*row, f"M{number}" if number else "serial"] for number, row in enumerate(machines())]
    rows[3][0] = "?"
    path = save(tmp_path / "t.csv", rows)
    found = json.loads(json.dumps(describe([path], DataOptions(label="state")), allow_nan=False))
    assert (found["kind"], found["rows"], sum(found["label"]["classes"].values())) == ("table", 60, 60)
    assert [(c["name"], c["type"], c["missing"]) for c in found["columns"]] == [
        ("Air temp", "number", 1),
        ("speed", "number", 0),
        ("kind", "category", 0),
        ("day", "date", 0),
    ]
    assert found["left_out"] == [{"name": "serial", "why": "an identifier"}]
    assert describe([path], DataOptions())["label"] is None


@pytest.mark.parametrize("row", [",error,error", "A1,stuck,off"])
def test_a_failed_first_reading_is_not_skipped_as_units(row, tmp_path):
    schema, _ = ready(frame(z=np.arange(200.0)), label="y")
    with pytest.raises(InputError, match="row 2, column 'x'"):
        streamed(save(tmp_path / "t.csv", f"id,x,z\n{row}\nA2,1,2\nA3,3,4\n"), schema)


@pytest.mark.parametrize("text", ["x,wear [min]\n,min\n1,5\n2,7\n", "x,wear [min]\n1,5 min\n2,7\n"])
def test_the_unit_in_a_name_may_be_repeated_below_it(text, tmp_path):
    schema, _ = ready(frame(**{"wear [min]": np.arange(200.0)}), label="y")
    plain = pl.DataFrame({"x": [1, 2], "wear [min]": [5, 7]})
    assert_array_equal(streamed(save(tmp_path / "t.csv", text), schema)[0], streamed(plain, schema)[0])
