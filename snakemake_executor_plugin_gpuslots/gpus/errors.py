"""What programs print when a GPU fails them."""

import re

_OUT_OF_MEMORY = [
    r"(CUDA|HIP) out of memory",  # PyTorch
    r"(CUDA|HIP|ROCm) error: out of memory",
    r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory",
    r"NVML_SUCCESS == r INTERNAL ASSERT FAILED[^\n]*CUDACachingAllocator",  # PyTorch on MIG and Jetson
    r"CU(BLAS|DNN)_STATUS_ALLOC_FAILED|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    r"Cuda failure (2 )?'out of memory'",  # NCCL
    r"OOM when allocating tensor",  # TensorFlow
    r"RESOURCE_EXHAUSTED:(?![^\n]*(?i:quota|rate limit))",  # JAX; Google's clients use it for quotas too
    r"Out of memory allocating",  # CuPy
    r"cudaMalloc failed: out of memory|failed to allocate (CUDA|ROCm)[0-9]+ buffer",  # llama.cpp
    r"Failed to allocate memory for requested buffer",  # ONNX Runtime
    r"std::bad_alloc: out_of_memory",  # RMM
    r"Triton Error \[(CUDA|HIP)\]: [^\n]*out of memory",
    r"less than desired GPU memory utilization",  # vLLM
]
OUT_OF_MEMORY = re.compile("|".join(_OUT_OF_MEMORY).encode())

# Only what no program can cause. An illegal access or a launch failure is more often the job's own bug.
BROKEN_HARDWARE = re.compile(
    rb"uncorrectable ECC error encountered|uncorrectable NVLink error detected"
    rb"|(CUDA_ERROR_|cudaError)(?i:(ECC|NVLink)_?Uncorrectable)|GPU has fallen off the bus"
)
