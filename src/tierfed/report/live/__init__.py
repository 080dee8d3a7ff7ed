"""The live page, at the cloud and on loopback, and a run's history for other tools."""
