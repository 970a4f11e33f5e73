/* AMD's kernel module: /dev/kfd, which all GPUs have in common, and each GPU's render node.
 *
 * ROCm learns what the GPUs are from sysfs, which amd.rs writes. These calls only let it start.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "emulated.h"

/* KFD */

/* amd.rs has made a second device node for each GPU, since a container lacks the others' nodes. */
static bool is_denied(unsigned node)
{
    char path[64];
    snprintf(path, sizeof path, "/run/sim/kfd-nodes/%u", node);
    return access(path, R_OK) != 0 && errno == EPERM;
}

bool kfd_hides(const char *path)
{
    const char *rest = strstr(path, "/kfd/topology/nodes/");
    unsigned node;
    return rest && sscanf(rest, "/kfd/topology/nodes/%u/", &node) == 1 && is_denied(node);
}

/* Says whether KFD has that node. The id is 0 for a processor, and for a GPU that is hidden. */
static bool read_gpu_id(unsigned node, uint32_t *id)
{
    char path[96];
    snprintf(path, sizeof path, "/sys/class/kfd/kfd/topology/nodes/%u/gpu_id", node);
    FILE *file = fopen(path, "r");
    if (!file)
        return false;
    if (fscanf(file, "%u", id) != 1)
        *id = 0;
    fclose(file);
    return true;
}

struct range {
    uint64_t first, last;
};

/* Where a GPU's kinds of memory are in the address space of the process. */
struct apertures {
    struct range local, scratch, virtual;
    uint32_t gpu_id;
};

struct aperture_list {
    struct apertures *gpus;
    uint32_t count;
};

static int list_apertures(struct aperture_list *call)
{
    const struct range local = {1ULL << 48, (1ULL << 48) + UINT32_MAX};
    const struct range scratch = {2ULL << 48, (2ULL << 48) + UINT32_MAX};
    const struct range virtual = {1 << 24, (1ULL << 47) - 1};
    uint32_t room = call->count, id;
    call->count = 0;
    for (unsigned node = 0; call->count < room && read_gpu_id(node, &id); node++)
        if (id != 0)
            call->gpus[call->count++] = (struct apertures){local, scratch, virtual, id};
    return 0;
}

struct clocks {
    uint64_t gpu, processor, system, ticks_per_second;
};

static int read_clocks(struct clocks *call)
{
    const uint64_t billion = 1000000000;
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    uint64_t ticks = (uint64_t)now.tv_sec * billion + (uint64_t)now.tv_nsec;
    *call = (struct clocks){ticks, ticks, ticks, billion};
    return 0;
}

static uint32_t next_id(void)
{
    static uint32_t last;
    return __atomic_add_fetch(&last, 1, __ATOMIC_RELAXED);
}

struct new_event {
    uint64_t page_offset;
    uint32_t settings[4], id, slot;
};

static int create_event(struct new_event *call)
{
    call->id = call->slot = next_id();
    call->page_offset = 1 << 20;
    return 0;
}

struct wait {
    void *events;
    uint32_t settings[3], result;
};

/* No event ever comes. Each caller also looks at its signals in memory, and asks again. */
static int wait_for_events(struct wait *call)
{
    enum { TIMED_OUT = 1 };
    usleep(1000);
    call->result = TIMED_OUT;
    return 0;
}

struct new_memory {
    uint64_t address, size, handle, offset;
};

/* The caller maps it from the node, so each piece gets a place of its own in that memfd. */
static int allocate_memory(struct new_memory *call)
{
    call->handle = next_id();
    call->offset = call->handle << 32;
    return 0;
}

struct mapping {
    uint64_t handle;
    uint32_t *gpu_ids;
    uint32_t count, done;
};

static int map_memory(struct mapping *call)
{
    call->done = call->count;
    return 0;
}

int kfd_ioctl(unsigned long request, void *argument)
{
    enum { GET_VERSION = 0x01, CLOCKS = 0x05, CREATE_EVENT = 0x08, WAIT = 0x0c, APERTURES = 0x14 };
    enum { ALLOCATE = 0x16, MAP = 0x18, UNMAP = 0x19 };
    trace("KFD's call %#lx", _IOC_NR(request));
    switch (_IOC_NR(request)) {
    case GET_VERSION:
        memcpy(argument, (uint32_t[]){1, 11}, sizeof(uint32_t[2]));
        return 0;
    case CLOCKS:
        return read_clocks(argument);
    case CREATE_EVENT:
        return create_event(argument);
    case WAIT:
        return wait_for_events(argument);
    case APERTURES:
        return list_apertures(argument);
    case ALLOCATE:
        return allocate_memory(argument);
    case MAP:
    case UNMAP:
        return map_memory(argument);
    default:
        return 0;
    }
}

/* The render nodes */

struct text {
    size_t length;
    char *characters;
};

/* libdrm asks twice: for the length, and then with room for it. */
static void answer_text(struct text *text, const char *value)
{
    if (text->characters)
        strncpy(text->characters, value, text->length);
    text->length = strlen(value);
}

struct driver_version {
    int numbers[3];
    struct text name, date, description;
};

static int driver_version(struct driver_version *call)
{
    memcpy(call->numbers, (int[]){3, 57, 0}, sizeof call->numbers);
    answer_text(&call->name, "amdgpu");
    answer_text(&call->date, "0");
    answer_text(&call->description, "emulated");
    return 0;
}

struct question {
    uint32_t *answer;
    uint32_t size, subject;
};

static int amdgpu_info(const struct question *call)
{
    enum { ACCELERATION_WORKS = 0x00, DEVICE = 0x16 };
    enum { MI210 = 0x740f, ITS_FAMILY = 141 };
    trace("  subject %#x", call->subject);
    memset(call->answer, 0, call->size);
    if (call->subject == ACCELERATION_WORKS) {
        call->answer[0] = 1;
    } else if (call->subject == DEVICE) {
        call->answer[0] = MI210;
        call->answer[4] = ITS_FAMILY;
    }
    return 0;
}

int drm_ioctl(unsigned long request, void *argument)
{
    enum { GET_VERSION = 0x00, AMDGPU_INFO = 0x45 };
    trace("DRM's call %#lx", _IOC_NR(request));
    switch (_IOC_NR(request)) {
    case GET_VERSION:
        return driver_version(argument);
    case AMDGPU_INFO:
        return amdgpu_info(argument);
    default:
        return 0;
    }
}
