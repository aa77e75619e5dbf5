"""Elastic training is refused."""

from ..common.elastic import ObjectState
from ..common.refusals import elastic

TensorFlowKerasState = elastic("TensorFlowKerasState")
TensorFlowState = elastic("TensorFlowState")
run = elastic("run")

__all__ = ["ObjectState", "TensorFlowKerasState", "TensorFlowState", "run"]
