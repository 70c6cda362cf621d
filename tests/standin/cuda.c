/* A stand-in libcuda.so.1, with the calls that `gpuslots doctor` makes. It reads the GPUs as nvml.c does.
 * With $CUDA_FAULT it misbehaves: "blind" ignores CUDA_VISIBLE_DEVICES, "dead" fails to start, "stub" is
 * the toolkit's stub, "hidden" is not listed by NVML, and "leaky" stays listed after its process has ended. */
#include "nvml.c"

static Gpu visible[MAX];
static int count;

static int faulty(const char *fault) { return getenv("CUDA_FAULT") && !strcmp(getenv("CUDA_FAULT"), fault); }

int cuInit(unsigned flags) {
    Gpu all[MAX];
    int n = read_gpus(all);
    count = 0;
    if (faulty("stub")) return 34;
    if (faulty("blind")) return memcpy(visible, all, sizeof all), count = n, OK;
    for (char *entry = strtok(strdup(getenv("CUDA_VISIBLE_DEVICES")), ","); entry; entry = strtok(NULL, ","))
        for (int i = 0; i < n; i++)
            if (entry[0] <= '9' ? atoi(entry) == i : !strcmp(entry, all[i].uuid)) visible[count++] = all[i];
    return faulty("dead") ? 999 : count ? OK : 100;
}
int cuDeviceGetCount(int *out) { return *out = count, OK; }
int cuDeviceGet(int *out, int ordinal) { return *out = ordinal, OK; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return OK; }
int cuCtxSetCurrent(void *context) { return OK; }

int cuDeviceGetUuid_v2(unsigned char *out, int device) {
    const char *text = visible[device].uuid + (visible[device].uuid[3] == '-' ? 4 : 0);
    for (int i = 0; i < 16; i++, text += 2) sscanf(text += *text == '-', "%2hhx", out + i);
    return OK;
}

int cuMemAlloc_v2(u64 *pointer, size_t bytes) {
    char path[4096];
    snprintf(path, sizeof path, "%s/procs/%d", getenv("STANDIN"), getpid());
    FILE *file = fopen(path, "w");
    if (!faulty("hidden"))
        fprintf(file, "%s %d %zu %c 0\n", visible[0].uuid, getpid(), 300 + (bytes >> 20), faulty("leaky") ? 'X' : 'C');
    return fclose(file);
}
