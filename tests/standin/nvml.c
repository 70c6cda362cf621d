/* A stand-in libnvidia-ml.so.1. Every call reads the machine's state from the folder $STANDIN:
 *
 *   driver    optional: the error that nvmlInit returns (-1: it hangs until that changes)
 *   gpus      a line for each: uuid total_mib reserved_mib unlisted_mib mode error mig_parent
 *             nvlink_group pci_group gpu_instance recovery ecc remap_failed xid minor numa name
 *             (total_mib 0: memory is not supported; error -1: calls hang until it changes)
 *   procs/*   a line for each: uuid pid mib kind util
 *             kind: C compute, G graphics, B both,
 *             M MPS client, X compute in another PID namespace
 *             (mib -1: not available). Except for X, a process shows only while it lives.
 *
 * With $STANDIN_SANDBOX set, every process is listed as PID 1, as under gVisor.
 *
 * Built with -DOLD_DRIVER, it lacks the newer versions of the functions. With -DRESERVE_IN_USED, the
 * second version of the memory query counts the driver's reserve as used too, as some nvml.h say it does.
 */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10, LOST = 15, HANGS = -1, MAX = 256 };
typedef unsigned long long u64;
typedef struct { char uuid[96], name[96]; long total, reserved, unlisted; 
                 int mode, error, parent, link, pci, instance, recovery, ecc, remap, xid, minor, numa; } Gpu;
typedef struct { unsigned pid; long mib; char kind; unsigned util; } Proc;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } ProcessInfo;
typedef struct { unsigned pid; u64 time; unsigned sm, mem, enc, dec; } Sample;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory2;
typedef struct { unsigned id, scope; long time, latency; int type, result; u64 value; } Field;
typedef struct { long handle; int told; } Events;
typedef struct { long handle; u64 kind, data; unsigned gpu_instance, compute_instance; } Event;

static FILE *open_in(const char *folder, const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s%s", getenv("STANDIN"), folder, name);
    return fopen(path, "re");
}

static int read_gpus(Gpu *all) {
    FILE *file = open_in("", "gpus");
    int n = 0;
    for (Gpu *c = all; file && n < MAX; c++, n++)
        if (fscanf(file, "%95s %ld %ld %ld %d %d %d %d %d %d %d %d %d %d %d %d %95[^\n]", c->uuid, &c->total, &c->reserved,
                   &c->unlisted, &c->mode, &c->error, &c->parent, &c->link, &c->pci, &c->instance, &c->recovery,
                   &c->ecc, &c->remap, &c->xid, &c->minor, &c->numa, c->name) != 17) break;
    if (file) fclose(file);
    return n;
}

/* A handle is a line number, from 1. */
static int read_gpu(long handle, Gpu *gpu) {
    Gpu all[MAX];
    do {
        if (handle > read_gpus(all)) return LOST;
        *gpu = all[handle - 1];
    } while (gpu->error == HANGS && (usleep(50000), 1));
    return gpu->error;
}
#define GPU(c, handle) Gpu c; { int error = read_gpu(handle, &c); if (error) return error; }

static int lives(unsigned pid) {
    char path[64], state = 'Z';
    snprintf(path, sizeof path, "/proc/%u/stat", pid);
    FILE *file = fopen(path, "re");
    if (file && fscanf(file, "%*d (%*[^)]) %c", &state) != 1) state = 'Z';
    if (file) fclose(file);
    return state != 'Z';
}

static unsigned read_procs(const Gpu *gpu, const char *kinds, Proc *all) {
    char path[4096], uuid[96];
    snprintf(path, sizeof path, "%s/procs", getenv("STANDIN"));
    DIR *folder = opendir(path);
    unsigned n = 0;
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        FILE *file = entry->d_name[0] == '.' ? NULL : open_in("procs/", entry->d_name);
        Proc p;
        while (file && n < MAX && fscanf(file, "%95s %u %ld %c %u", uuid, &p.pid, &p.mib, &p.kind, &p.util) == 5)
            if (!strcmp(uuid, gpu->uuid) && strchr(kinds, p.kind) && (p.kind == 'X' || lives(p.pid))) all[n++] = p;
        if (file) fclose(file);
    }
    if (folder) closedir(folder);
    return n;
}

/* The nth GPU whose MIG parent is `parent`, where 0 is none. */
static int find(int parent, unsigned nth, long *handle) {
    Gpu all[MAX];
    for (int i = 0, n = read_gpus(all); i < n; i++)
        if (all[i].parent == parent && !nth--) return *handle = i + 1, all[i].error == HANGS ? OK : all[i].error;
    return NOT_FOUND;
}

int nvmlInitWithFlags(unsigned flags) {
    int error;
    do {
        FILE *file = open_in("", "driver");
        if (!file || fscanf(file, "%d", &error) != 1) error = OK;
        if (file) fclose(file);
    } while (error == HANGS && (usleep(50000), 1));
    return error;
}
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int error) { return "Stand-in error"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    long handle;
    for (*count = 0; find(0, *count, &handle) != NOT_FOUND;) ++*count;
    return OK;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { return find(0, index, handle); }
int nvmlDeviceGetMigDeviceHandleByIndex(long h, unsigned index, long *handle) { return find(h, index, handle); }
int nvmlDeviceGetMaxMigDeviceCount(long h, unsigned *count) { return *count = 7, OK; }
int nvmlDeviceGetMigMode(long h, unsigned *current, unsigned *pending) {
    long instance;
    return find(h, 0, &instance) == NOT_FOUND ? NOT_SUPPORTED : (*current = *pending = 1, OK);
}
int nvmlDeviceGetUUID(long h, char *out, unsigned size) { GPU(c, h) snprintf(out, size, "%s", c.uuid); return OK; }
int nvmlDeviceGetName(long h, char *out, unsigned size) { GPU(c, h) snprintf(out, size, "%s", c.name); return OK; }
int nvmlDeviceGetComputeMode(long h, int *mode) { GPU(c, h) *mode = c.mode; return OK; }

int nvmlDeviceGetMemoryInfo(long h, Memory *out) {
    GPU(c, h)
    Proc all[MAX];
    u64 used = c.reserved + c.unlisted;
    for (unsigned i = 0, n = read_procs(&c, "CGMXB", all); i < n; i++) used += all[i].mib > 0 ? all[i].mib : 0;
    Gpu others[MAX];  /* the compute instances of one GPU instance have one memory */
    for (int i = 0, n = c.instance ? read_gpus(others) : 0; i < n; i++)
        if (i != h - 1 && others[i].parent == c.parent && others[i].instance == c.instance)
            for (unsigned k = read_procs(&others[i], "CGMXB", all); k--;) used += all[k].mib;
    *out = (Memory){(u64)c.total << 20, (c.total - used) << 20, used << 20};
    return c.total ? OK : NOT_SUPPORTED;
}

static int list(long h, const char *kinds, unsigned *count, ProcessInfo *out) {
    GPU(c, h)
    Proc all[MAX];
    unsigned room = *count;
    if ((*count = read_procs(&c, kinds, all)) > room) return TOO_SMALL;
    for (unsigned i = 0; getenv("STANDIN_SANDBOX") && i < *count; i++) all[i].pid = 1;
    for (unsigned i = 0; i < *count; i++) {
        u64 total = 0;  /* Each row of a PID has the total of all its rows. */
        for (unsigned k = 0; k < *count; k++) total += all[k].pid == all[i].pid ? all[k].mib : 0;
        out[i] = (ProcessInfo){all[i].pid, all[i].mib < 0 ? ~0ULL : total << 20, ~0U, ~0U};
    }
    return OK;
}
#define LISTS(v) \
    int nvmlDeviceGetComputeRunningProcesses_##v(long h, unsigned *n, void *o) { return list(h, "CXB", n, o); } \
    int nvmlDeviceGetGraphicsRunningProcesses_##v(long h, unsigned *n, void *o) { return list(h, "GB", n, o); } \
    int nvmlDeviceGetMPSComputeRunningProcesses_##v(long h, unsigned *n, void *o) { return list(h, "M", n, o); }
LISTS(v2)

int nvmlDeviceGetUtilizationRates(long h, unsigned *out) {
    GPU(c, h)
    Proc all[MAX];
    unsigned sum = 0;
    for (unsigned i = 0, n = read_procs(&c, "CGMXB", all); i < n; i++) sum += all[i].util;
    out[0] = out[1] = sum > 100 ? 100 : sum;
    return c.parent ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetTopologyCommonAncestor(long a, long b, unsigned *level) {
    GPU(x, a) GPU(y, b)
    return *level = x.pci == y.pci ? 10 : 50, OK;
}

#ifndef OLD_DRIVER
LISTS(v3)

int nvmlSystemGetDriverVersion(char *out, unsigned size) { return snprintf(out, size, "999.99"), OK; }
int nvmlDeviceGetMinorNumber(long h, unsigned *out) { GPU(c, h) return *out = c.minor, OK; }
int nvmlDeviceGetNumaNodeId(long h, int *out) { GPU(c, h) return *out = c.numa, c.numa ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetGpuInstanceId(long h, unsigned *out) { GPU(c, h) return *out = c.instance ? c.instance : 100 + h, OK; }
int nvmlDeviceGetTotalEccErrors(long h, int kind, int counter, u64 *out) { GPU(c, h) return *out = c.ecc, OK; }
int nvmlDeviceGetRemappedRows(long h, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    GPU(c, h)
    return *corrected = 0, *uncorrected = c.ecc, *pending = c.ecc > 0, *failed = c.remap, OK;
}
int nvmlDeviceGetFieldValues(long h, int count, Field *out) {
    GPU(c, h)
    return out->result = out->id == 230 ? OK : NOT_SUPPORTED, out->value = c.recovery, OK;
}

/* An event set tells of each change of its GPU's Xid once. */
int nvmlEventSetCreate(Events **set) { return *set = calloc(1, sizeof **set), OK; }
int nvmlDeviceRegisterEvents(long h, u64 kinds, Events *set) { GPU(c, h) return *set = (Events){h, c.xid}, OK; }
int nvmlEventSetWait_v2(Events *set, Event *out, unsigned milliseconds) {
    GPU(c, set->handle)
    if (c.xid == set->told) return TIMEOUT;
    return *out = (Event){set->handle, 8, set->told = c.xid}, OK;
}

int nvmlDeviceGetMemoryInfo_v2(long h, Memory2 *out) {
    GPU(c, h)
    Memory m;
    int error = nvmlDeviceGetMemoryInfo(h, &m);
    u64 reserved = (u64)c.reserved << 20;
    *out = (Memory2){out->version, m.total, reserved, m.free, m.used - reserved};
#ifdef RESERVE_IN_USED
    out->used = m.used;
#endif
    return error;
}

int nvmlDeviceGetP2PStatus(long a, long b, int capability, unsigned *status) {
    GPU(x, a) GPU(y, b)
    return *status = capability == 2 && x.link && x.link == y.link ? 0 : 5, OK;
}

int nvmlDeviceGetProcessUtilization(long h, Sample *out, unsigned *count, u64 since) {
    GPU(c, h)
    Proc all[MAX];
    unsigned room = *count, busy = 0;
    if (c.parent) return NOT_SUPPORTED;
    if (!out) return *count = MAX, TOO_SMALL;
    for (unsigned i = 0, n = read_procs(&c, "CMXB", all); i < n && busy < room; i++)
        if (all[i].util) out[busy++] = (Sample){all[i].pid, since, all[i].util};
    return (*count = busy) ? OK : NOT_FOUND;
}
#endif
