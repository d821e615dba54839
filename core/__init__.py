"""Identity, states, the gate and the protocol. No I/O and no clock: time is an argument."""
