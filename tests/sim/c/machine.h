/* The simulated NVIDIA GPUs, for the stand-in NVML and for the emulated kernel module.
 *
 * hardware.rs writes them to /run/sim/nvml. /run/sim/use/<uuid> says how busy a GPU is, in percent,
 * and how many MiB are in use. Without that file, the GPU does not tell. If either number is above
 * 0, there is a process on the GPU. A GPU with 0 bytes has no memory of its own.
 */
#pragma once
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

/* The values of `Health` in hardware.rs. */
enum { SOUND, OFF_THE_BUS, SILENTLY_LOST, LOST_LATER, NOT_STARTED, DENIED };
enum { MAX_GPUS = 32, MAX_MIGS = 7, MAX_LINKS = 18, SWITCH = 99 };
/* A process that /run/sim/use implies has no pid that a test knows, so it is one that draws. */
enum { DRAWING_PID = 0x7fffffff };

struct device {
    char uuid[64], name[96], bus[32];
    unsigned index, minor, brand, arch[2], health, mig_mode, instance[2], process;
    unsigned long long memory;
    /* For each NVLink the GPU at its far end, or SWITCH. */
    unsigned links[MAX_LINKS], link_count;
    unsigned pcie_switch, socket;
};

struct machine {
    struct device gpus[MAX_GPUS], migs[MAX_GPUS][MAX_MIGS];
    unsigned count, delay_ms, persistent;
    int cuda;
};

struct use {
    unsigned percent;
    unsigned long long bytes;
};

static inline void parse_machine_line(struct machine *machine, const char *line)
{
    struct device d = {0};
    unsigned gpu, other;
    if (sscanf(line, "gpu %u %63s %31s %u %u.%u %llu %u %u %u %u %u %95[^\n]", &d.minor, d.uuid,
               d.bus, &d.brand, &d.arch[0], &d.arch[1], &d.memory, &d.health, &d.mig_mode,
               &d.pcie_switch, &d.socket, &d.process, d.name) == 13) {
        d.index = machine->count;
        machine->gpus[machine->count++] = d;
    } else if (sscanf(line, "mig %u %u %u %u %63s %llu %95[^\n]", &gpu, &other, &d.instance[0],
                      &d.instance[1], d.uuid, &d.memory, d.name) == 7) {
        machine->migs[gpu][other] = d;
    } else if (sscanf(line, "link %u %u", &gpu, &other) == 2) {
        struct device *near = &machine->gpus[gpu];
        near->links[near->link_count++] = other;
    } else {
        sscanf(line, "driver %d %u %u", &machine->cuda, &machine->delay_ms, &machine->persistent);
    }
}

static inline bool read_machine(struct machine *machine)
{
    char line[512];
    FILE *file = fopen("/run/sim/nvml", "r");
    if (!file)
        return false;
    machine->count = 0;
    while (fgets(line, sizeof line, file))
        parse_machine_line(machine, line);
    fclose(file);
    return true;
}

/* Says whether the GPU tells. If not, both numbers are 0. */
static inline bool read_use(const struct device *gpu, struct use *use)
{
    char path[96];
    *use = (struct use){0};
    snprintf(path, sizeof path, "/run/sim/use/%s", gpu->uuid);
    FILE *file = fopen(path, "r");
    if (!file)
        return false;
    int fields = fscanf(file, "%u %llu", &use->percent, &use->bytes);
    fclose(file);
    use->bytes <<= 20;
    return fields == 2;
}

struct process {
    unsigned pid;
    unsigned long long bytes;
};

enum { MAX_PROCESSES = 64 };

/* Each line of /run/sim/processes/<uuid> has a pid, its MiB, and letters for what it does: c computes,
 * g draws, m is a client of MPS. Returns how many have that letter, or with 0 any. */
static inline unsigned read_processes(const struct device *gpu, char letter, struct process *found)
{
    char path[96], letters[8];
    unsigned count = 0;
    struct use use;
    read_use(gpu, &use);
    if (gpu->process && (!letter || letter == 'c'))
        found[count++] = (struct process){gpu->process, use.bytes};
    snprintf(path, sizeof path, "/run/sim/processes/%s", gpu->uuid);
    FILE *file = fopen(path, "r");
    if (!file) {
        if (!gpu->process && (use.percent || use.bytes) && (!letter || letter == 'g'))
            found[count++] = (struct process){DRAWING_PID, use.bytes};
        return count;
    }
    struct process next;
    while (count < MAX_PROCESSES && fscanf(file, "%u %llu %7s", &next.pid, &next.bytes, letters) == 3) {
        next.bytes <<= 20;
        if (!letter || strchr(letters, letter))
            found[count++] = next;
    }
    fclose(file);
    return count;
}

static inline bool has_process(const struct device *gpu)
{
    struct process found[MAX_PROCESSES];
    return read_processes(gpu, 0, found) > 0;
}

/* Tests count the bytes of this file, to know how often the driver was started. */
static inline void count_a_start(void)
{
    FILE *file = fopen("/run/sim/nvml-loads", "a");
    if (file) {
        fputc('.', file);
        fclose(file);
    }
}
