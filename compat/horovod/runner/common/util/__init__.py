"""Holds `env`. The rest of Horovod's package serves its own launcher, and is left out."""
