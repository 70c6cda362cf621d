# Only on a machine with no GPU: schedule on pretend GPUs, so that the example runs on a laptop too.
gpuslots-fallback-gpus: 4x24GB
