"""Python imports this at the start of every job's process: `support.jobs.run` puts it on the path.

TensorFlow's import and tracing make millions of lasting objects. At the default threshold, going
over them again and again takes a quarter of a test's time.
"""

import gc

gc.set_threshold(200_000)
