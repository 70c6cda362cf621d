"""What programs print when a GPU fails them."""

import re

OUT_OF_MEMORY = re.compile(
    rb"CUDA out of memory|CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    rb"|CUBLAS_STATUS_ALLOC_FAILED|OOM when allocating tensor|Out of memory allocating"
    # Google's clients use this status for quotas too.
    rb"|RESOURCE_EXHAUSTED:(?![^\n]*(?i:quota|rate limit))"
)
