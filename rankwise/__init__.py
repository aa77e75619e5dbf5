"""The `rankwise` command. Scripts import `devices` and `collectives` instead."""
