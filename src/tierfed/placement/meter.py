"""This machine's use, from psutil: as a row for a table of hosts, or for Prometheus to scrape."""

import json
import re
import time

from tierfed.core.extras import needed
from tierfed.placement.records import MEASURES

_VIRTUAL = re.compile(r"lo\d*$|loopback|veth|docker|br-|cni|cali|flannel|lxc|cilium", re.IGNORECASE)
# Named as node_exporter names them, so that the same queries serve both.
_SERIES = (
    'node_cpu_seconds_total{{node={},mode="busy"}}',
    "node_memory_MemAvailable_bytes{{node={}}}",
    "node_disk_read_bytes_total{{node={}}}",
    "node_disk_written_bytes_total{{node={}}}",
    "node_network_receive_bytes_total{{node={}}}",
    "node_network_transmit_bytes_total{{node={}}}",
    "node_memory_MemTotal_bytes{{node={}}}",
)


def _counters() -> tuple[list[float], int]:
    """A value for each of `_SERIES`, and the number of cores."""
    with needed("psutil"):
        import psutil

    times, memory, disk = psutil.cpu_times()._asdict(), psutil.virtual_memory(), psutil.disk_io_counters()
    # Linux also counts a guest's time as the user's.
    busy = sum(
        v for mode, v in times.items() if mode not in ("idle", "iowait", "steal", "guest", "guest_nice")
    )
    links = [link for name, link in psutil.net_io_counters(pernic=True).items() if not _VIRTUAL.match(name)]
    moved = [disk.read_bytes, disk.write_bytes] if disk else [0, 0]
    moved += [sum(link.bytes_recv for link in links), sum(link.bytes_sent for link in links)]
    return [busy, memory.available, *moved, memory.total], psutil.cpu_count() or 1


def measure(seconds: float = 0.25) -> dict[str, float]:
    """This machine's `cpu` and `memory`, and the `_used` columns of a table of hosts, watched for `seconds`."""
    before, began = _counters()[0], time.perf_counter()
    time.sleep(seconds)
    (after, cores), took = _counters(), time.perf_counter() - began
    cpu, _, *moved, _ = (max(new - old, 0) / took for old, new in zip(before, after, strict=True))
    used = [min(cpu, cores), (after[-1] - after[1]) / 2**30, *(rate / 1e6 for rate in moved)]
    return {"cpu": cores, "memory": after[-1] / 2**30} | {
        f"{n}_used": v for n, v in zip(MEASURES, used, strict=True)
    }


def exposition(name: str) -> str:
    """The counters in Prometheus' text format."""
    label = json.dumps("".join(filter(str.isprintable, name)), ensure_ascii=False)
    return "".join(f"{s.format(label)} {value}\n" for s, value in zip(_SERIES, _counters()[0], strict=True))
