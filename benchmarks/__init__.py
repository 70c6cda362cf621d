"""Run each as a module, such as `python -m benchmarks.makespan`. docs/benchmarks.md has the figures."""
