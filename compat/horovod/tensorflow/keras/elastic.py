"""Elastic training is refused."""

from ...common.refusals import elastic

CommitStateCallback = elastic("CommitStateCallback")
KerasState = elastic("KerasState")
UpdateBatchStateCallback = elastic("UpdateBatchStateCallback")
UpdateEpochStateCallback = elastic("UpdateEpochStateCallback")
run = elastic("run")
