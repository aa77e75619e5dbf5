"""Elastic training is refused."""

from .refusals import elastic

ObjectState = elastic("ObjectState")
State = elastic("State")
run_fn = elastic("run_fn")
