"""A job over a network, as messages and state machines. `deploy` carries and stores them."""
