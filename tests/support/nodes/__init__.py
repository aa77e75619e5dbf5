"""Programs for many ranks that pose as several nodes. They need no TensorFlow, and suit any MPI."""
