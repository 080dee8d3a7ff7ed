"""Masked aggregation: a server learns the sum of a group's vectors and nothing else.

Bonawitz et al., "Practical Secure Aggregation for Privacy-Preserving Machine Learning", CCS 2017, with its
signed keys and its consistency round. `Device` and `Server` do no I/O; `messages` lists what they exchange.
"""

from tierfed.privacy.masks.device import Device
from tierfed.privacy.masks.messages import Roster, threshold
from tierfed.privacy.masks.server import Server, Stage

__all__ = ["Device", "Roster", "Server", "Stage", "threshold"]
