"""These patterns find what programs print when a GPU fails them."""

import re

# Libraries word it in many ways, but nearly all say on one line that memory ran out, and name the GPU's side.
_RAN_OUT = [
    r"out[ _-]?of[ _-]?(\w+[ _-]?)?(memory|vram)",
    r"(?<![a-z])oom(?![a-z])",
    r"alloc(ation)?[ _]?(fail|error)",
    r"(fail(ed|ure)?|unable|error)( to)? (m?alloc|reserve)",
    r"(can ?not|can't|could ?not|couldn't) (m?alloc|reserve)",
    r"malloc\w*(\([^)\n]*\))? (failed|error)",
    r"(insufficient|not enough|no available|no free|too little) (\w+ ){0,2}(memory|vram)",
    r"(memory|vram) (is |was )?(exhausted|full|insufficient|not enough)",
    r"(larger|more) than (the )?(available|free) (\w+ ){0,2}(memory|vram)",
    r"ErrorMemoryAllocation|bad_alloc",
]
_OF_A_GPU = [
    r"cuda|nvidia|nccl|gpu|vram|rocm|vulkan|opencl|triton|tensorrt|cupy|ggml|rmm|xla|tensor(?![a-z])",
    r"(?<![a-z])(hip|hsa|vk_?|cl_|cu(?=blas|dnn|fft|solver|sparse|rand|mem)|miopen|rocblas|trt)",
    r"device[ _]?(memory|alloc|buffer)|on device|cache blocks|kv cache|RESOURCE_EXHAUSTED",
]
_OF_THE_HOST = r"CPUAllocator|host[ _]?(memory|alloc)|device:CPU|pinned|shared memory|oom.kill"
# These messages do not have that shape. Beside each is the library that prints it.
_ODD_WORDINGS = [
    r"NVML_SUCCESS == r INTERNAL ASSERT FAILED.{0,200}CUDACachingAllocator",  # PyTorch on MIG and Jetson
    r"Dst tensor is not initialized",  # TensorFlow
    r"Out of memory allocating",  # CuPy
    r"Failed to allocate memory for requested buffer",  # ONNX Runtime
    r"std::bad_alloc: out_of_memory",  # RMM
    r"less than desired GPU memory utilization",  # vLLM
]
_SHAPE = rf"^(?=.*?(?:{'|'.join(_RAN_OUT)}))(?=.*?(?:{'|'.join(_OF_A_GPU)}))(?!.*?(?:{_OF_THE_HOST}))"
OUT_OF_MEMORY = re.compile("|".join([f"(?i:{_SHAPE})", *_ODD_WORDINGS]).encode(), re.MULTILINE)

# A program has named a GPU that it cannot see. An "invalid device function" is something else.
NO_SUCH_GPU = re.compile(r"(?i)invalid device (ordinal|id)\b|error_?invalid_?device\b")

# No program can cause these. An illegal access or a launch failure is more often the job's own bug.
BROKEN_HARDWARE = re.compile(
    rb"uncorrectable ECC error encountered|uncorrectable NVLink error detected"
    rb"|(CUDA_ERROR_|cudaError)(?i:(ECC|NVLink)_?Uncorrectable)|GPU has fallen off the bus"
)
