"""A ResNet-50 gradient exchange in a tf.function, at several values of RANKWISE_BUCKET_MB."""

from harness import Job, on_this_machine, read_options
from ranks.shapes import resnet50_shapes
from tables import show

options = read_options(__doc__)
arguments = {
    "megabytes": [0, 1, 4, 16, 64, 128],
    "shapes": resnet50_shapes()[: 8 if options.smoke else None],
    "seconds": options.seconds,
    "rounds": options.rounds,
}
results = Job("buckets", "rankwise", on_this_machine(2), arguments).run()
show(["Bucket, MiB", *results], [["ms", *(f"{each * 1e3:.1f}" for each in results.values())]])
