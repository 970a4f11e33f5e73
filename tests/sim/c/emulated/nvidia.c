/* NVIDIA's kernel module: its nodes, and the objects that a client allocates through them.
 *
 * A client allocates a tree of objects: a device for each GPU, a subdevice beneath that, and so on.
 * All that is kept of an object is the GPU that it belongs to.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "nvidia.h"

enum { FIRST_CONTROL_MINOR = 254 };
enum escape { FREE = 0x29, CONTROL = 0x2a, ALLOCATE = 0x2b, LIST_CARDS = 200, WHY_OPEN_FAILED = 209, CHECK_VERSION = 210 };
enum { DEVICE_CLASS = 0x80 };

struct machine machine;
char module_version[64];

static struct object {
    uint32_t client, parent, handle;
    const struct device *gpu;
} objects[4096];
static uint32_t last_handle = 0xc1d00000;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

unsigned bus_of(const struct device *gpu)
{
    return (unsigned)strtoul(strchr(gpu->bus, ':') + 1, NULL, 16);
}

uint32_t id_of(const struct device *gpu)
{
    return bus_of(gpu) << 8;
}

const struct device *gpu_with_id(uint32_t id)
{
    for (unsigned i = 0; i < machine.count; i++)
        if (id_of(&machine.gpus[i]) == id)
            return &machine.gpus[i];
    return NULL;
}

bool has_node_open(const struct device *gpu)
{
    return has_open(makedev(NVIDIA_MAJOR, gpu->minor));
}

static bool load(void)
{
    FILE *file = fopen("/run/sim/module-version", "r");
    if (!file)
        return false;
    bool has_version = fscanf(file, "%63s", module_version) == 1;
    fclose(file);
    return has_version && read_machine(&machine);
}

static int open_node(unsigned minor)
{
    if (!load())
        return ENXIO;
    if (minor >= FIRST_CONTROL_MINOR)
        return 0;
    for (unsigned i = 0; i < machine.count; i++) {
        const struct device *gpu = &machine.gpus[i];
        if (gpu->minor == minor)
            return gpu->health == NOT_STARTED ? EIO : 0;
    }
    return ENODEV;
}

int nvidia_open(unsigned minor)
{
    pthread_mutex_lock(&lock);
    int error = open_node(minor);
    pthread_mutex_unlock(&lock);
    return error;
}

struct version_check {
    uint32_t kind, is_accepted;
    char version[64];
};

static int check_version(struct version_check *check)
{
    enum { STRICT = 0, QUERY = '2' };
    bool is_same = strcmp(check->version, module_version) == 0;
    bool is_refused = check->kind == STRICT && !is_same;
    trace("version %s, kind %u", check->version, check->kind);
    if (check->kind == QUERY || is_refused)
        strcpy(check->version, module_version);
    check->is_accepted = 1;
    return is_refused ? EINVAL : 0;
}

struct card {
    uint8_t is_present;
    uint32_t domain;
    uint8_t bus, slot, function;
    uint16_t vendor, product;
    uint32_t id;
    uint16_t interrupt;
    uint64_t address_ranges[4];
    uint32_t minor;
    uint8_t name[10];
};
_Static_assert(sizeof(struct card) == 72, "the module's size");

static int list_cards(struct card *cards, size_t size)
{
    if (size < machine.count * sizeof *cards)
        return EINVAL;
    memset(cards, 0, size);
    for (unsigned i = 0; i < machine.count; i++) {
        const struct device *gpu = &machine.gpus[i];
        cards[i] = (struct card){.is_present = 1, .bus = (uint8_t)bus_of(gpu), .vendor = 0x10de,
                                 .product = 0x20b2, .id = id_of(gpu), .minor = gpu->minor};
    }
    count_a_start();
    sleep(machine.delay_ms / 1000);
    usleep(machine.delay_ms % 1000 * 1000);
    return 0;
}

/* The libraries ask this after EIO. Without a reason, NVML 535 would still count the GPU. */
struct open_failure {
    uint32_t domain;
    uint8_t bus, slot;
    uint32_t status;
};

static struct object *find(uint32_t client, uint32_t handle)
{
    for (size_t i = 0; i < LENGTH(objects); i++)
        if (objects[i].client == client && objects[i].handle == handle)
            return &objects[i];
    return NULL;
}

/* The beginning of both forms of the call. Each has its status at a place of its own. */
struct allocation {
    uint32_t client, parent, handle, class;
    const uint32_t *parameters;
};

static enum status allocate(struct allocation *call)
{
    const struct object *parent = find(call->client, call->parent);
    const struct device *gpu = parent ? parent->gpu : NULL;
    if (call->class == DEVICE_CLASS) {
        uint32_t instance = call->parameters[0];
        if (instance >= machine.count)
            return BAD_ARGUMENT;
        gpu = &machine.gpus[instance];
        /* This is what keeps a process that has only /dev/nvidiactl off every GPU. */
        if (!has_node_open(gpu))
            return NOT_PERMITTED;
    }
    if (!call->handle)
        call->handle = ++last_handle;
    struct object *unused = find(0, 0);
    if (!unused)
        return BAD_HANDLE;
    bool is_client = call->client == 0;
    *unused = (struct object){is_client ? call->handle : call->client, call->parent, call->handle, gpu};
    return DONE;
}

struct release {
    uint32_t client, parent, handle, status;
};

static void free_with_children(uint32_t client, uint32_t handle)
{
    struct object *object = find(client, handle);
    if (!client || !object)
        return;
    *object = (struct object){0};
    for (size_t i = 0; i < LENGTH(objects); i++)
        if (objects[i].client == client && objects[i].parent == handle)
            free_with_children(client, objects[i].handle);
}

static void release(struct release *call)
{
    free_with_children(call->client, call->handle);
    call->status = DONE;
}

struct control_call {
    uint32_t client, handle, command, flags;
    void *parameters;
    uint32_t size, status;
};

static enum status control(const struct control_call *call)
{
    const struct object *object = find(call->client, call->handle);
    if (!call->client || !object)
        return BAD_HANDLE;
    return answer_control(&(struct control){call->command, call->parameters, call->size, object->gpu});
}

static int escape(unsigned number, void *argument, size_t size)
{
    switch (number) {
    case CHECK_VERSION:
        return check_version(argument);
    case LIST_CARDS:
        return list_cards(argument, size);
    case WHY_OPEN_FAILED:
        ((struct open_failure *)argument)->status = TIMED_OUT;
        return 0;
    case ALLOCATE: {
        enum { SHORT_SIZE = 32, SHORT_STATUS = 7, LONG_STATUS = 10 };
        struct allocation *call = argument;
        enum status status = allocate(call);
        ((uint32_t *)argument)[size == SHORT_SIZE ? SHORT_STATUS : LONG_STATUS] = status;
        trace("allocate class %#x: %#x", call->class, status);
        return 0;
    }
    case FREE:
        release(argument);
        return 0;
    case CONTROL: {
        struct control_call *call = argument;
        call->status = control(call);
        trace("control %#x, %u bytes: %#x", call->command, call->size, call->status);
        return 0;
    }
    default:
        trace("escape %#x is ignored", number);
        return 0;
    }
}

int nvidia_ioctl(unsigned long request, void *argument)
{
    pthread_mutex_lock(&lock);
    int error = escape(_IOC_NR(request), argument, _IOC_SIZE(request));
    pthread_mutex_unlock(&lock);
    return error;
}

/* libcuda clears each call's status before it asks, so doing nothing is success. */
int uvm_ioctl(unsigned long request, void *argument)
{
    (void)argument;
    trace("unified memory's call %lu is ignored", request);
    return 0;
}
