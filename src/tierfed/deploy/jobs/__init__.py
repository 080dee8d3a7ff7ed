"""Jobs on the cloud and on edges: storage and routes around the state machines in `protocol.field`."""
