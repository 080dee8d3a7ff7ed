"""Whatever bytes come, a job's message is either decoded or refused."""

import contextlib
import json
import struct

from hypothesis import given
from hypothesis import strategies as st

from tierfed.privacy.wire import Refused
from tierfed.protocol.field import messages
from tierfed.protocol.field.messages import Order, Part, Poll, Reply, Report, Result

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)
STANDING = messages.Standing(job="0" * 16, declined="no", busy=True, beat=1)
ASK = messages.Ask(job="0" * 16, step=1, kind="round", length=3, brief="brief-0")
WORK = messages.Work(
    ask=ASK, turn=0, stage=0, seat=messages.Seat(device=1, edge=0, slot=0), model=None, request_size=0
)
SAMPLES = st.sampled_from(
    [
        Poll(standing=STANDING, reply=Reply(step=1, turn=0, stage=2, blob_size=9)),
        Order(job="0" * 16, receipt="late", work=WORK),
        Report(
            position=(1, 2),
            devices=(messages.Presence(device=1, age=0.5, standing=STANDING),),
            result=Result(job="0" * 16, step=1, parts=(Part(blob="sum-1-0-0", devices=(1,), weight=2),)),
        ),
    ]
)


def decodes_or_refuses(kind, data):
    with contextlib.suppress(Refused):
        message, rest = kind.unframed(data)
        return kind.unframed(message.framed(rest)) == (message, rest)
    return True


@given(SAMPLES, st.integers(0, 400), st.binary(max_size=6), st.integers(0, 6))
def test_damaged_bytes_are_decoded_or_refused(sample, place, patch, cut):
    data = sample.framed(b"rest")
    assert type(sample).unframed(data) == (sample, b"rest")
    assert decodes_or_refuses(type(sample), data[:place] + patch + data[place + cut :])
    assert decodes_or_refuses(type(sample), data[:place])


@given(SAMPLES, VALUES, st.data())
def test_any_value_in_any_field_is_decoded_or_refused(sample, value, data):
    inner = whole = json.loads(sample.model_dump_json())
    while True:
        key = data.draw(st.sampled_from(list(inner if isinstance(inner, dict) else range(len(inner)))))
        if not (inner[key] and isinstance(inner[key], dict | list) and data.draw(st.booleans())):
            break
        inner = inner[key]
    inner[key] = value
    for text in (json.dumps(whole).encode(), b"[" * 10_000):
        assert decodes_or_refuses(type(sample), struct.pack("<I", len(text)) + text)
