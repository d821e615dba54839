"""Every arm under every fault on every tier, scored from the destination's own record."""
