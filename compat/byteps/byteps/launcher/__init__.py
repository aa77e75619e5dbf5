"""`bpslaunch`."""
