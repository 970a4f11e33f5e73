/* The questions that NVML and libcuda ask of NVIDIA's module.
 *
 * A question that is not in the table at the end succeeds, and its answer is left as the caller
 * sent it, which is zeros.
 */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "nvidia.h"

static const uint32_t NO_ID = UINT32_MAX;
/* Every GPU has this small shape. */
enum { GPCS = 2, TPCS_PER_GPC = 2, SMS_PER_TPC = 2 };

/* Many answers are lists in which the caller has chosen the keys. */
struct item {
    uint32_t key, value;
};

struct inline_items {
    uint32_t count;
    struct item items[];
};

struct pointed_items {
    uint32_t count;
    struct item *items;
};

typedef uint32_t lookup(const struct device *gpu, uint32_t key);

static enum status fill(const struct device *gpu, struct item *items, uint32_t count, lookup *value_of)
{
    for (uint32_t i = 0; i < count; i++) {
        items[i].value = value_of(gpu, items[i].key);
        trace("  key %#x is %u", items[i].key, items[i].value);
    }
    return DONE;
}

static enum status fill_inline(const struct control *control, lookup *value_of)
{
    struct inline_items *list = control->parameters;
    return fill(control->gpu, list->items, list->count, value_of);
}

static enum status fill_pointed(const struct control *control, lookup *value_of)
{
    const struct pointed_items *list = control->parameters;
    return fill(control->gpu, list->items, list->count, value_of);
}

/* For an answer of which only one 32-bit field matters. */
static enum status write_word(const struct control *control, unsigned word, uint32_t value)
{
    ((uint32_t *)control->parameters)[word] = value;
    return DONE;
}

/* The machine */

static enum status version(const struct control *control)
{
    struct {
        uint32_t room;
        char *driver, *build, *title;
    } *answer = control->parameters;
    if (answer->driver) {
        snprintf(answer->driver, answer->room, "%s", module_version);
        snprintf(answer->build, answer->room, "emulated");
        snprintf(answer->title, answer->room, "emulated");
    } else {
        answer->room = sizeof module_version;
    }
    return DONE;
}

static enum status version_v2(const struct control *control)
{
    strcpy(control->parameters, module_version);
    return DONE;
}

/* A second list follows, of the GPUs that the admin has excluded. */
static enum status probed_ids(const struct control *control)
{
    uint32_t *ids = memset(control->parameters, 0xff, control->size);
    for (unsigned i = 0; i < machine.count; i++)
        ids[i] = id_of(&machine.gpus[i]);
    return DONE;
}

static enum status attached_ids(const struct control *control)
{
    uint32_t *ids = memset(control->parameters, 0xff, control->size);
    for (unsigned i = 0; i < machine.count; i++)
        if (has_node_open(&machine.gpus[i]))
            *ids++ = id_of(&machine.gpus[i]);
    return DONE;
}

/* The questions about one GPU that need no object begin with its id. */
static const struct device *named_gpu(const struct control *control)
{
    return gpu_with_id(*(const uint32_t *)control->parameters);
}

struct place {
    uint32_t sli_status, board, gpu_instance;
    int32_t numa_node;
};

static struct place place_of(const struct device *gpu)
{
    return (struct place){.board = id_of(gpu), .gpu_instance = gpu->index, .numa_node = -1};
}

static enum status id_info(const struct control *control)
{
    struct {
        uint32_t id, flags, device_instance, subdevice_instance;
        char *name;
        struct place place;
    } *answer = control->parameters;
    const struct device *gpu = named_gpu(control);
    if (!gpu)
        return BAD_ARGUMENT;
    answer->device_instance = gpu->index;
    answer->place = place_of(gpu);
    return DONE;
}

static enum status id_info_v2(const struct control *control)
{
    struct {
        uint32_t id, flags, device_instance, subdevice_instance;
        struct place place;
    } *answer = control->parameters;
    const struct device *gpu = named_gpu(control);
    if (!gpu)
        return BAD_ARGUMENT;
    answer->device_instance = gpu->index;
    answer->place = place_of(gpu);
    return DONE;
}

static enum status pci_address(const struct control *control)
{
    struct {
        uint32_t id, domain;
        uint16_t bus, slot;
    } *answer = control->parameters;
    const struct device *gpu = named_gpu(control);
    if (!gpu)
        return BAD_ARGUMENT;
    answer->bus = (uint16_t)bus_of(gpu);
    return DONE;
}

/* Writes it as text or as 16 bytes, and returns its length. */
static uint32_t write_uuid(const struct device *gpu, uint32_t flags, uint8_t *out)
{
    enum { AS_BYTES = 2, BYTES = 16 };
    if (!(flags & AS_BYTES))
        return (uint32_t)sprintf((char *)out, "%s", gpu->uuid) + 1;
    const char *digits = gpu->uuid + strlen("GPU");
    for (int i = 0; i < BYTES; i++, digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", &out[i]);
    }
    return BYTES;
}

static enum status uuid_by_id(const struct control *control)
{
    struct {
        uint32_t id, flags;
        uint8_t uuid[256];
        uint32_t length;
    } *answer = control->parameters;
    const struct device *gpu = named_gpu(control);
    if (!gpu)
        return BAD_ARGUMENT;
    answer->length = write_uuid(gpu, answer->flags, answer->uuid);
    return DONE;
}

/* What a GPU is */

static enum status subdevice_count(const struct control *control)
{
    return write_word(control, 0, 1);
}

static enum status uuid(const struct control *control)
{
    struct {
        uint32_t index, flags, length;
        uint8_t uuid[256];
    } *answer = control->parameters;
    answer->length = write_uuid(control->gpu, answer->flags, answer->uuid);
    return DONE;
}

static enum status name(const struct control *control)
{
    struct {
        uint32_t flags;
        char name[64];
    } *answer = control->parameters;
    snprintf(answer->name, sizeof answer->name, "%.63s", control->gpu->name);
    return DONE;
}

/* Whatever the simulated GPU's `arch` says, the chip is that of an A100. */
static enum status chip(const struct control *control)
{
    enum { AMPERE = 0x170 };
    return write_word(control, 0, AMPERE);
}

/* NVML makes a brand of these bits, and calls a GPU with none of them a GeForce. How it tells the
 * data centre's brands is not in the module's headers. */
static enum status brand(const struct control *control)
{
    enum { NVS = 3, TITAN = 6, NVIDIA_RTX = 13 };
    unsigned wanted = control->gpu->brand;
    return write_word(control, 0, wanted == NVIDIA_RTX ? 1 : wanted == NVS ? 2 : wanted == TITAN ? 4 : 0);
}

static uint32_t feature_value(const struct device *gpu, uint32_t key)
{
    enum { MIG_MODE = 0x2a, MIG_IS_OFF = 2 };
    return key == MIG_MODE && gpu->arch[0] >= 8 ? MIG_IS_OFF : 0;
}

static enum status features(const struct control *control) { return fill_inline(control, feature_value); }

/* The kinds of object that an A100 has. libcuda looks for its compute, copy and channel classes. */
static const uint32_t CLASSES[] = {0x80, 0x2080, 0x9067, 0x90f1, 0xa06c, 0xc361, 0xc461,
                                   0xc561, 0xc56f, 0xc697, 0xc6b5, 0xc6c0};

static enum status classes(const struct control *control)
{
    struct {
        uint32_t count, classes[];
    } *answer = control->parameters;
    answer->count = LENGTH(CLASSES);
    memcpy(answer->classes, CLASSES, sizeof CLASSES);
    return DONE;
}

static enum status engines(const struct control *control)
{
    enum { GRAPHICS = 1, FIRST_COPY = 9 };
    const uint32_t count_and_engines[] = {4, GRAPHICS, FIRST_COPY, FIRST_COPY + 1, FIRST_COPY + 2};
    memcpy(control->parameters, count_and_engines, sizeof count_and_engines);
    return DONE;
}

static uint32_t graphics_value(const struct device *gpu, uint32_t key)
{
    enum { GPC_COUNT = 0x07, TPC_COUNT = 0x09, SM_VERSION = 0x0c, WARPS_PER_SM = 0x0d, WARP_SIZE = 0x0e };
    enum { MOST_GPCS = 0x14, MOST_TPCS_PER_GPC = 0x17, MOST_SMS_PER_TPC = 0x20, SUBCONTEXTS = 0x2c };
    switch (key) {
    case GPC_COUNT:
    case MOST_GPCS:
        return GPCS;
    case TPC_COUNT:
        return GPCS * TPCS_PER_GPC;
    case MOST_TPCS_PER_GPC:
        return TPCS_PER_GPC;
    case MOST_SMS_PER_TPC:
        return SMS_PER_TPC;
    case SM_VERSION:
        /* The module knows the A100's 8.0 as 8.2. */
        return gpu->arch[0] << 8 | (gpu->arch[0] == 8 && gpu->arch[1] == 0 ? 2 : gpu->arch[1]);
    case WARPS_PER_SM:
    case SUBCONTEXTS:
        return 64;
    case WARP_SIZE:
        return 32;
    default:
        return 0;
    }
}

static enum status graphics_info(const struct control *control) { return fill_pointed(control, graphics_value); }
static enum status graphics_info_v2(const struct control *control) { return fill_inline(control, graphics_value); }

/* Some of these questions begin with a route to a MIG instance, which takes four words. */
static enum status gpc_mask(const struct control *control) { return write_word(control, 0, (1 << GPCS) - 1); }
static enum status routed_gpc_mask(const struct control *control) { return write_word(control, 4, (1 << GPCS) - 1); }
static enum status tpc_mask(const struct control *control) { return write_word(control, 1, (1 << TPCS_PER_GPC) - 1); }
static enum status routed_tpc_mask(const struct control *control) { return write_word(control, 5, (1 << TPCS_PER_GPC) - 1); }

static enum status sm_order(const struct control *control)
{
    struct {
        struct sm {
            uint16_t gpc, tpc_in_gpc, sm_in_tpc, tpc, virtual_gpc, migratable_tpc;
        } sms[512];
        uint16_t sm_count, tpc_count;
    } *answer = control->parameters;
    answer->tpc_count = GPCS * TPCS_PER_GPC;
    answer->sm_count = GPCS * TPCS_PER_GPC * SMS_PER_TPC;
    for (uint16_t sm = 0; sm < answer->sm_count; sm++) {
        uint16_t tpc = sm / SMS_PER_TPC;
        uint16_t gpc = tpc / TPCS_PER_GPC;
        answer->sms[sm] = (struct sm){gpc, tpc % TPCS_PER_GPC, sm % SMS_PER_TPC, tpc, gpc, tpc % TPCS_PER_GPC};
    }
    return DONE;
}

static enum status address_space(const struct control *control)
{
    enum { SYSTEM_MEMORY = 1 };
    return write_word(control, 2, SYSTEM_MEMORY);
}

/* What a GPU is doing */

static uint32_t memory_value(const struct device *gpu, uint32_t key)
{
    enum { RAM = 0x07, TOTAL_RAM = 0x08, HEAP = 0x09, FREE_HEAP = 0x16, USABLE_RAM = 0x20 };
    struct use use;
    switch (key) {
    case RAM:
    case TOTAL_RAM:
    case USABLE_RAM:
    case HEAP:
        return (uint32_t)(gpu->memory >> 10);
    case FREE_HEAP:
        read_use(gpu, &use);
        return (uint32_t)((gpu->memory - use.bytes) >> 10);
    default:
        return 0;
    }
}

static enum status memory_info(const struct control *control) { return fill_pointed(control, memory_value); }
static enum status memory_info_v2(const struct control *control) { return fill_inline(control, memory_value); }

static enum status persistence(const struct control *control)
{
    enum { ON, OFF };
    return write_word(control, 0, machine.persistent ? ON : OFF);
}

/* Processes are listed by a class of object that they have allocated. */
static enum status processes(const struct control *control)
{
    enum { DRAWING_CLASS = 0xc697 };
    struct {
        uint32_t kind, class, count, pids[];
    } *answer = control->parameters;
    while (access("/run/sim/hangs-at-processes", F_OK) == 0)
        sleep(1);
    if (access("/run/sim/lists-no-processes", F_OK) == 0)
        return UNSUPPORTED;
    struct process found[MAX_PROCESSES];
    answer->count = read_processes(control->gpu, answer->class == DRAWING_CLASS ? 'g' : 'c', found);
    for (uint32_t i = 0; i < answer->count; i++)
        answer->pids[i] = found[i].pid;
    return DONE;
}

static enum status process_memory(const struct control *control)
{
    struct {
        uint32_t count;
        struct {
            uint32_t pid, question, status;
            uint64_t private_bytes, other_bytes[5];
            uint32_t compute_instance, gpu_instance;
        } processes[];
    } *answer = control->parameters;
    struct process found[MAX_PROCESSES];
    unsigned count = read_processes(control->gpu, 0, found);
    for (uint32_t i = 0; i < answer->count; i++) {
        for (unsigned known = 0; known < count; known++)
            if (found[known].pid == answer->processes[i].pid)
                answer->processes[i].private_bytes = found[known].bytes;
        answer->processes[i].compute_instance = answer->processes[i].gpu_instance = NO_ID;
    }
    return DONE;
}

static uint64_t nanoseconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* The GPU's clock is the same as the processor's, which is read in microseconds. */
static enum status clocks(const struct control *control)
{
    struct {
        uint8_t clock, count;
        struct {
            uint64_t processor, gpu;
        } readings[];
    } *answer = control->parameters;
    for (unsigned i = 0; i < answer->count; i++) {
        answer->readings[i].gpu = nanoseconds_now();
        answer->readings[i].processor = answer->readings[i].gpu / 1000;
    }
    return DONE;
}

/* A ring of the load in the last seconds. A sample has more engines in newer drivers. */
static enum status load_samples(const struct control *control)
{
    enum { SAMPLES = 72, INTERVAL_NS = 167000000, COMPUTE_ENGINE = 1 };
    struct sample {
        uint64_t time;
        struct {
            uint32_t hundredths_of_percent, scale, pid, subprocess;
            char name[100];
        } engines[];
    };
    struct {
        uint32_t kind, size, count, oldest;
        char samples[];
    } *answer = control->parameters;
    struct use use;
    if (!read_use(control->gpu, &use))
        return UNSUPPORTED;
    size_t sample_size = (control->size - sizeof *answer) / SAMPLES;
    uint64_t now = nanoseconds_now();
    answer->count = SAMPLES;
    answer->oldest = 0;
    for (unsigned i = 0; i < SAMPLES; i++) {
        struct sample *sample = memset(answer->samples + i * sample_size, 0, sample_size);
        sample->time = now - (uint64_t)(SAMPLES - 1 - i) * INTERVAL_NS;
        sample->engines[COMPUTE_ENGINE].hundredths_of_percent = use.percent * 100;
        sample->engines[COMPUTE_ENGINE].pid = control->gpu->process ? control->gpu->process : NO_ID;
    }
    return DONE;
}

/* The module's headers have neither of the next two questions. Their fields were found by trying
 * each byte. Without these bits, NVML does not ask for the load. */
static enum status load_counters(const struct control *control)
{
    return write_word(control, 1, 0xff);
}

static enum status load(const struct control *control)
{
    struct use use;
    return read_use(control->gpu, &use) ? write_word(control, 2, use.percent) : UNSUPPORTED;
}

/* The video engines are idle. NVML needs the microseconds that this was measured over. */
static enum status codec_load(const struct control *control)
{
    return write_word(control, 2, 167000);
}

/* For a sensor, which NVML would call broken if it read zeros. */
static enum status unsupported(const struct control *control)
{
    (void)control;
    return UNSUPPORTED;
}

static const struct {
    uint32_t command;
    enum status (*answer)(const struct control *);
} ANSWERS[] = {
    {0x00000101, version},
    {0x0000013e, version_v2},
    {0x00000201, attached_ids},
    {0x00000202, id_info},
    {0x00000205, id_info_v2},
    {0x00000214, probed_ids},
    {0x0000021b, pci_address},
    {0x00000275, uuid_by_id},
    {0x00000d01, address_space},
    {0x00800280, subdevice_count},
    {0x00800288, persistence},
    {0x00800292, classes},
    {0x00800294, brand},
    {0x20800102, features},
    {0x20800110, name},
    {0x20800137, gpc_mask},
    {0x20800138, tpc_mask},
    {0x2080014a, uuid},
    {0x20800170, engines},
    {0x2080018d, processes},
    {0x2080018e, process_memory},
    {0x20800406, clocks},
    {0x20801201, graphics_info},
    {0x2080121b, sm_order},
    {0x20801228, graphics_info_v2},
    {0x2080122a, routed_gpc_mask},
    {0x2080122b, routed_tpc_mask},
    {0x20801301, memory_info},
    {0x20801303, memory_info_v2},
    {0x20801701, chip},
    {0x20802087, codec_load},
    {0x20802096, load_samples},
    {0x20808513, unsupported},
    {0x20809009, load_counters},
    {0x2080a087, codec_load},
    {0x2080a097, load},
};

enum status answer_control(const struct control *control)
{
    const struct device *gpu = control->gpu;
    if (gpu && (gpu->health == OFF_THE_BUS || gpu->health == SILENTLY_LOST))
        return GPU_LOST;
    for (size_t i = 0; i < LENGTH(ANSWERS); i++)
        if (ANSWERS[i].command == control->command)
            return ANSWERS[i].answer(control);
    trace("control %#x is ignored", control->command);
    return DONE;
}
