"""The few helpers of Horovod's launcher that scripts import."""
