/* A stand-in for libnvidia-ml.so.1, with the calls that rungpu makes.
 *
 * It takes the GPUs from machine.h. tests/e2e/makers/ compares its answers with the real one's.
 *
 * The time of /run/sim/samples/<uuid> is that of a short piece of work which is still among the
 * GPU's samples. /run/sim/process-samples/<uuid> is the same for those of its processes.
 *
 * With SPARSE it is that of WSL2 or a Jetson: it needs no module, and knows no minor of a GeForce.
 * A GPU on bus 0 has no PCI address.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "machine.h"

const char sim_identity[] = "libnvidia-ml " VERSION;

#ifndef SPARSE
#define SPARSE 0
#endif

enum { OK = 0, INVALID = 2, UNSUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, NOT_LOADED = 9 };
enum { LOST = 15, VERSION_MISMATCH = 18 };

/* Of nvmlPciInfo_t, only the bus id at its end is filled in. */
enum { BUS_ID_OFFSET = 36, BUS_ID_SIZE = 32 };

static struct machine machine;

/* As the real one does, we count only the GPUs that have started and that we may open. */
static struct device *counted(unsigned index)
{
    for (struct device *d = machine.gpus; d < machine.gpus + machine.count; d++) {
        char node[32];
        snprintf(node, sizeof node, "/dev/nvidia%u", d->minor);
        /* For root the real one makes a node that is missing. */
        int needs_no_node = SPARSE || geteuid() == 0;
        int is_hidden = access(node, R_OK) != 0 && !(errno == ENOENT && needs_no_node);
        if (d->health != NOT_STARTED && !is_hidden && index-- == 0)
            return d;
    }
    return NULL;
}

int nvmlInit_v2(void)
{
    if (access("/dev/nvidiactl", R_OK) != 0 && errno != ENOENT)
        return NO_PERMISSION;
    FILE *file = fopen("/proc/driver/nvidia/version", "r");
    if (file) {
        char line[512] = "";
        int matches = fgets(line, sizeof line, file) && strstr(line, " " VERSION " ");
        fclose(file);
        if (!matches)
            return VERSION_MISMATCH;
    } else if (!SPARSE && access("/proc/driver/nvidia", F_OK) != 0) {
        return NOT_LOADED;
    }
    if (access("/run/sim/when-nvml-starts", F_OK) == 0 && system("sh /run/sim/when-nvml-starts") != 0)
        return NOT_LOADED;
    count_a_start();
    if (!read_machine(&machine))
        return NOT_LOADED;
    sleep(machine.delay_ms / 1000);
    usleep(machine.delay_ms % 1000 * 1000);
    return OK;
}

static int text(char *out, unsigned size, const char *value)
{
    return (unsigned)snprintf(out, size, "%s", value) < size ? OK : TOO_SMALL;
}

static int number(unsigned *out, unsigned value)
{
    *out = value;
    return OK;
}

int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(out, size, VERSION); }
int nvmlSystemGetCudaDriverVersion_v2(unsigned *out) { return number(out, (unsigned)machine.cuda); }

int nvmlDeviceGetCount_v2(unsigned *out)
{
    for (*out = 0; counted(*out);)
        ++*out;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct device **out)
{
    if (!(*out = counted(index)))
        return INVALID;
    unsigned health = (*out)->health;
    return health == OFF_THE_BUS || health == SILENTLY_LOST ? LOST : health == DENIED ? NO_PERMISSION : OK;
}

int nvmlDeviceGetPersistenceMode(const struct device *d, unsigned *out) { return d ? number(out, machine.persistent) : INVALID; }
int nvmlDeviceGetUUID(const struct device *d, char *out, unsigned n) { return text(out, n, d->uuid); }
int nvmlDeviceGetName(const struct device *d, char *out, unsigned n) { return text(out, n, d->name); }
int nvmlDeviceGetMinorNumber(const struct device *d, unsigned *out) { return SPARSE && d->brand == 5 ? UNSUPPORTED : number(out, d->minor); }
int nvmlDeviceGetBrand(const struct device *d, unsigned *out) { return number(out, d->brand); }

int nvmlDeviceGetPciInfo_v3(const struct device *d, char *out)
{
    return strcmp(d->bus, "00000000:00:00.0") == 0 ? UNSUPPORTED : text(out + BUS_ID_OFFSET, BUS_ID_SIZE, d->bus);
}

int nvmlDeviceGetCudaComputeCapability(const struct device *d, unsigned *major, unsigned *minor)
{
    return number(major, d->arch[0]) | number(minor, d->arch[1]);
}

static int usage(const struct device *d, unsigned *percent, unsigned long long *bytes)
{
    struct use told;
    int status = read_use(d, &told) ? OK : UNSUPPORTED;
    *percent = told.percent;
    *bytes = told.bytes;
    return status;
}

/* Nothing kept the GPU started, so our own nvmlInit has it scrub its ECC memory. */
static int is_scrubbing(const struct device *d)
{
    return !machine.persistent && !has_process(d);
}

int nvmlDeviceGetUtilizationRates(const struct device *d, unsigned *gpu_and_memory)
{
    unsigned long long bytes;
    int status = usage(d, gpu_and_memory, &bytes);
    if (is_scrubbing(d))
        *gpu_and_memory = 97;
    return status;
}

static unsigned long long microseconds(struct timespec time)
{
    return (unsigned long long)time.tv_sec * 1000000 + (unsigned long long)time.tv_nsec / 1000;
}

/* When the work that /run/sim/<buffer> has for this GPU was done, or 0. */
static unsigned long long worked(const struct device *d, const char *buffer)
{
    char path[128];
    struct stat file;
    snprintf(path, sizeof path, "/run/sim/%s/%s", buffer, d->uuid);
    return stat(path, &file) == 0 ? microseconds(file.st_mtim) : 0;
}

enum { GPU_UTILIZATION_SAMPLES = 1, UNSIGNED_INT = 1 };

struct sample {
    unsigned long long time, value;
};

int nvmlDeviceGetSamples(const struct device *d, unsigned type, unsigned long long after, unsigned *value_type,
                         unsigned *room, struct sample *out)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    unsigned percent, found = 0;
    if (nvmlDeviceGetUtilizationRates(d, &percent) != OK)
        return UNSUPPORTED;
    if (type != GPU_UTILIZATION_SAMPLES)
        return NOT_FOUND;
    const struct sample all[] = {{worked(d, "samples"), 4}, {microseconds(now), percent}};
    for (unsigned i = 0; i < 2; i++) {
        if (all[i].time <= after)
            continue;
        if (out && found < *room)
            out[found] = all[i];
        found++;
    }
    *value_type = UNSIGNED_INT;
    if (!out || found < *room)
        *room = found;
    return found ? OK : NOT_FOUND;
}

/* An nvmlProcessUtilizationSample_t is four words: the pid, the time, SM and memory, the codecs. */
int nvmlDeviceGetProcessUtilization(const struct device *d, unsigned long long *out, unsigned *room, unsigned long long after)
{
    unsigned long long time = worked(d, "process-samples");
    if (time <= after)
        return NOT_FOUND;
    unsigned had = *room;
    *room = 1;
    if (!out || had == 0)
        return TOO_SMALL;
    const unsigned long long sample[] = {d->process, time, 4, 0};
    memcpy(out, sample, sizeof sample);
    return OK;
}

/* An nvmlProcessInfo_t is three words: the pid, the bytes, and the ids of a MIG device. */
static int list_processes(const struct device *d, char letter, unsigned *room, unsigned long long *out)
{
    struct process found[MAX_PROCESSES];
    unsigned had = *room;
    *room = read_processes(d, letter, found);
    if (had < *room)
        return TOO_SMALL;
    for (unsigned i = 0; i < *room; i++) {
        out[3 * i] = found[i].pid;
        out[3 * i + 1] = found[i].bytes;
    }
    return OK;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(const struct device *d, unsigned *room, unsigned long long *out)
{
    unsigned percent;
    unsigned long long bytes;
    return usage(d, &percent, &bytes) == OK ? list_processes(d, 'g', room, out) : UNSUPPORTED;
}

#if HAS_MEMORY_LIMITS
struct limits {
    const char *cgroup;
    unsigned long long soft, hard;
};

/* With the kernel's dmem controller, a soft limit is added to dmem.min of the cgroup's parents, and
 * stays there when the cgroup is removed. /run/sim/dmem.min, if it exists, gets a line for each such
 * addition. With /run/sim/no-dmem-files, the parent has not passed the controller on. */
int nvmlDeviceSetMemoryLimits_v1(const struct device *d, const struct limits *limits)
{
    FILE *file;
    if (access("/run/sim/no-dmem-files", F_OK) == 0)
        return NOT_FOUND;
    if (limits->soft && access("/run/sim/dmem.min", F_OK) == 0 && (file = fopen("/run/sim/dmem.min", "a"))) {
        fprintf(file, "+%llu\n", limits->soft >> 20);
        fclose(file);
    }
    file = fopen("/run/sim/memory-limits", "a");
    if (!file)
        return NO_PERMISSION;
    fprintf(file, "%u %llu %llu %s\n", d->index, limits->soft >> 20, limits->hard >> 20, limits->cgroup);
    fclose(file);
    return OK;
}
#endif

/* Drivers before 510 have only the first version of this call. */
int nvmlDeviceGetMemoryInfo(const struct device *d, unsigned long long *total_free_used)
{
    unsigned percent;
    total_free_used[0] = d->memory;
    usage(d, &percent, total_free_used + 2);
    return d->memory ? OK : UNSUPPORTED;
}

int nvmlDeviceGetMemoryInfo_v2(const struct device *d, unsigned long long *version_total_reserved_free_used)
{
    unsigned percent;
    version_total_reserved_free_used[1] = d->memory;
    usage(d, &percent, version_total_reserved_free_used + 4);
    return strcmp(VERSION, "510") < 0 || !d->memory ? UNSUPPORTED : OK;
}

int nvmlDeviceGetMigMode(const struct device *d, unsigned *current, unsigned *pending)
{
    return d->arch[0] < 8 ? UNSUPPORTED : number(current, d->mig_mode) | number(pending, d->mig_mode);
}

int nvmlDeviceGetMaxMigDeviceCount(const struct device *d, unsigned *out)
{
    return number(out, d->mig_mode ? MAX_MIGS : 0);
}

int nvmlDeviceGetMigDeviceHandleByIndex(const struct device *d, unsigned slot, struct device **out)
{
    *out = &machine.migs[d->index][slot];
    return (*out)->uuid[0] ? OK : NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(const struct device *d, unsigned *out) { return number(out, d->instance[0]); }
int nvmlDeviceGetComputeInstanceId(const struct device *d, unsigned *out) { return number(out, d->instance[1]); }

int nvmlDeviceGetNvLinkState(const struct device *d, unsigned link, unsigned *out)
{
    return link < d->link_count ? number(out, 1) : UNSUPPORTED;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(const struct device *d, unsigned link, char *out)
{
    unsigned far = d->links[link];
    return text(out + BUS_ID_OFFSET, BUS_ID_SIZE, far == SWITCH ? "00000000:F0:00.0" : machine.gpus[far].bus);
}

int nvmlDeviceGetNvLinkRemoteDeviceType(const struct device *d, unsigned link, unsigned *out)
{
    return number(out, d->links[link] == SWITCH ? 2 : 0);
}

int nvmlDeviceGetTopologyCommonAncestor(const struct device *a, const struct device *b, unsigned *out)
{
    return number(out, a->socket != b->socket ? 50 : a->pcie_switch != b->pcie_switch ? 30 : 10);
}

int nvmlDeviceGetComputeRunningProcesses_v3(const struct device *d, unsigned *room, unsigned long long *out)
{
    if (d->health == LOST_LATER)
        return LOST;
    return access("/run/sim/lists-no-processes", F_OK) == 0 ? UNSUPPORTED : list_processes(d, 'c', room, out);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(const struct device *d, unsigned *room, unsigned long long *out)
{
    return list_processes(d, 'm', room, out);
}

/* rungpu makes none of the rest. They let `make bench` run other runtimes on this host. */

int nvmlDeviceGetIndex(const struct device *d, unsigned *out) { return number(out, d->index); }
int nvmlDeviceIsMigDeviceHandle(const struct device *d, unsigned *out) { return number(out, d->instance[0] != 0); }
const char *nvmlErrorString(int error) { return error ? "error" : "success"; }

int nvmlDeviceGetHandleByUUID(const char *uuid, struct device **out)
{
    for (*out = machine.gpus; *out < machine.gpus + machine.count; ++*out)
        if (strcmp((*out)->uuid, uuid) == 0)
            return OK;
    for (unsigned gpu = 0; gpu < machine.count; gpu++)
        for (*out = machine.migs[gpu]; *out < machine.migs[gpu] + MAX_MIGS; ++*out)
            if (strcmp((*out)->uuid, uuid) == 0)
                return OK;
    return NOT_FOUND;
}
