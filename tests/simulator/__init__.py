"""A simulated accelerator, and stand-ins for the vendors' libraries. See README.md."""
