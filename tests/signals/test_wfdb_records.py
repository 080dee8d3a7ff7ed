import io
import runpy
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import wfdb

import tierfed
from tierfed.core.data_options import DataOptions
from tierfed.core.errors import InputError
from tierfed.data.identity import identities
from tierfed.data.load import load

write_person = runpy.run_path(str(Path(__file__).parents[2] / "examples/ecg/synthetic.py"))["write_record"]
SYMBOLS = [*"NNNNNLRAaVEF/Q", *"N" * 6]


def write(folder, name, rate=200, leads=("II", "V1"), unit="mV", gain=1.0):
    """A bump at each second, whose height counts the beats, and marks that are no beats between them."""
    folder.mkdir(exist_ok=True)
    time = np.arange((len(SYMBOLS) + 1) * rate) / rate
    bumps = sum((1 + k / 10) * np.exp(-(((time - k - 1) / 0.05) ** 2)) for k in range(len(SYMBOLS)))
    signal = np.column_stack([gain * bumps * (1 if lead == "II" else -1) for lead in leads])
    wfdb.wrsamp(
        name, rate, [unit] * len(leads), list(leads), signal, fmt=["16"] * len(leads), write_dir=str(folder)
    )
    marks = [(rate * (k + 1), symbol) for k, symbol in enumerate(SYMBOLS)] + [(5, "+"), (rate + 50, "~")]
    samples, symbols = zip(*sorted(marks), strict=True)
    wfdb.wrann(name, "atr", np.array(samples), list(symbols), write_dir=str(folder))
    return folder / f"{name}.hea"


def windows(source, private=False, **options):
    loaded = load([source], DataOptions(holdout=0, **options), private=private)
    train = loaded.fleet.train
    return loaded, train.x[np.arange(len(train.y))], [loaded.schema.classes[k] for k in train.y]


def test_beats_are_centred_and_grouped_and_other_marks_left_out(tmp_path):
    header = write(tmp_path, "a")
    loaded, x, labels = windows(header, private=True)
    assert "".join(labels) == "NNNNNNNSSVVFQQNNNNNN" and loaded.schema.shape == (3, 128)
    assert (x[:, 0].argmax(axis=1) == 64).all()
    np.testing.assert_allclose(x[:, 0, 64], 1 + np.arange(20) / 10, atol=0.03)
    np.testing.assert_allclose(x[:, 1:], 0, atol=1e-6)  # An even pulse.
    assert {"A", "a (small)", "/"} <= set(windows(header, beat_classes="symbols")[2])
    assert windows(header, ignore="Q")[0].schema.classes == ("N", "S", "V", "F")
    assert "".join(label[0] for label in windows(header, negative="N")[2]) == "n" * 7 + "y" * 7 + "n" * 6


def test_leads_are_matched_by_name_at_any_rate_and_unit(tmp_path):
    write(tmp_path, "a")
    write(tmp_path, "b", 500, ("V1", "aVR", "II"), "uV", 1000)
    for private in (False, True):
        loaded, x, _ = windows(tmp_path, private, channels="ii,v1")
        np.testing.assert_allclose(x[20:], x[:20], atol=0.03)
    assert loaded.fleet.names == ["a", "b"] and windows(tmp_path)[0].schema.features == ["II"]


def test_a_folder_an_archive_and_a_record_are_one_data_set(tmp_path):
    header = write(tmp_path / "db", "a")
    archives = [shutil.make_archive(str(tmp_path / "all"), kind, tmp_path, "db") for kind in ("zip", "gztar")]
    forms = [header, header.with_suffix(""), header.with_suffix(".dat"), header.parent, *archives]
    assert len({identities([form], DataOptions())[0] for form in forms}) == 1
    assert identities([header], DataOptions()) == windows(header, True, window="0.5s")[0].fingerprints


def test_the_segments_of_a_long_record_are_one_record(tmp_path):
    write(tmp_path, "one"), write(tmp_path, "two")
    (tmp_path / "long.hea").write_text("long/2 2 200 8400\none 4200\ntwo 4200\n")
    found = tierfed.inspect(tmp_path, task="anomaly", window="1s", stride="1s")
    assert found["rows"] == 42 and "1 subject" in found["read_as"]


def test_damaged_and_unfit_records_are_refused(tmp_path):
    header = write(tmp_path / "db", "a")
    schema = windows(header)[0].schema
    with pytest.raises(InputError, match="one beat would show in every"):
        load([header], DataOptions(), private=True, schema=schema)
    with pytest.raises(InputError, match="the model reads 'II'"):
        load([write(tmp_path / "other", "b", leads=("V5",))], DataOptions(), schema=schema)
    with pytest.raises(InputError, match="No record has a lead 'III'"):
        windows(header, channels="III")
    with pytest.raises(InputError, match=r"no \.qrs file"):
        windows(header, annotator="qrs")
    with tarfile.open(tmp_path / "out.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("../escaped.hea"), io.BytesIO())
    with pytest.raises(InputError, match="outside the destination"):
        windows(tmp_path / "out.tar")
    header.with_suffix(".dat").write_bytes(b"\0" * 100)
    with pytest.raises(InputError, match="Cannot read record a"):
        windows(header)
    header.write_text("a 2 200 99999999999\na.dat 16\na.dat 16\n")
    with pytest.raises(InputError, match="over the limit"):
        windows(header)
    header.write_text("not a header")
    with pytest.raises(InputError, match=r"Cannot read a\.hea"):
        windows(header)


def test_a_model_reads_new_people_with_or_without_annotations(tmp_path):
    for number in range(4):
        write_person(tmp_path / "db", f"p{number}", number, beats=120, rate=250)
    result = tierfed.train(tmp_path / "db", test_subjects="p3", rounds=10)
    assert result.summary["devices"] == 3 and result.summary["details"]["by_class"]["V"]["f1"] > 0.9
    marked = result.predict(tmp_path / "db/p3")
    assert (
        marked["sample"].to_list()
        == wfdb.read_annotations(tmp_path / "db/p3", annotator="atr").sample.tolist()
    )

    (tmp_path / "db/p3.atr").unlink()
    found = result.predict(tmp_path / "db/p3").join_asof(
        marked, on="sample", strategy="nearest", tolerance=10
    )
    assert found.height > 100 and (found["prediction"] == found["prediction_right"]).mean() > 0.8
    with pytest.raises(InputError, match=r"no \.atr file"):
        result.evaluate(tmp_path / "db/p3")
    mixed = tierfed.train(tmp_path / "db", task="anomaly", rounds=10)
    assert mixed.summary["devices"] == 4 and mixed.summary["metrics"]["roc_auc"] > 0.9


def test_the_public_records_have_their_published_beats(public_data):
    found = tierfed.inspect(public_data / "mitbih/mitdb-16records.tar.gz")
    assert found["label"]["classes"] == {"N": 30_942, "S": 2_396, "V": 5_113, "F": 774, "Q": 4}
