"""What the benchmarks' ranks run. Each task's `measure_all` returns what JSON can hold."""

RESULT_MARK = "benchmark result: "
RELAY_VARIABLE = "BENCHMARK_RELAY_FOLDER"
