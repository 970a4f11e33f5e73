/* A stand-in for libcuda.so.1 that interprets PTX, as far as a kernel without branches goes.
 *
 * So the numbers that come back depend on the text of the kernel and on how it is launched. It
 * needs a GPU whose node it may open. /run/sim/... is out of reach in a container, so faults are
 * compiled in: with IDLE a launch does nothing, and with CRASH it raises SIGSEGV. With HANG it never
 * starts. With NODE, that is the only node that it needs.
 */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char sim_identity[] = "libcuda " VERSION;

enum { OK = 0, INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_CONTEXT = 201, INVALID_PTX = 218, NOT_FOUND = 500 };
enum { REGISTERS = 16, NAME = 32 };

static int context, *current;
static struct { char name[NAME]; uint64_t value; } registers[REGISTERS];

int cuGetErrorName(int error, const char **name)
{
    *name = error == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : NULL;
    return *name ? OK : INVALID_VALUE;
}

int cuInit(unsigned flags)
{
#ifdef HANG
    pause();
#endif
#ifdef NODE
    if (open(NODE, O_RDWR) < 0 && errno == ENXIO)
        return OK;
#endif
    for (int minor = 0; minor < 32 && !flags; minor++) {
        char node[NAME];
        snprintf(node, sizeof node, "/dev/nvidia%d", minor);
        if (open(node, O_RDWR) < 0 && errno == ENXIO && open("/dev/nvidia-uvm", O_RDWR) < 0 && errno == ENXIO)
            return OK;
    }
    return NO_DEVICE;
}

/* rungpu asks these only where there is no NVML, so they describe a Jetson Xavier. */
int cuDriverGetVersion(int *version) { return *version = 11040, OK; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, (size_t)size, "Xavier"), device; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = (size_t)31 << 30, device; }
int cuDeviceGetAttribute(int *out, int which, int device) { return *out = which == 75 ? 7 : which == 76 ? 2 : 0, device; }

int cuDeviceGetUuid(char *uuid, int device)
{
    for (char i = 0; i < 16; i++)
        uuid[(int)i] = i;
    return device;
}

int cuDeviceGet(int *device, int ordinal) { return (*device = ordinal) ? INVALID_VALUE : OK; }
int cuDevicePrimaryCtxRetain(int **out, int device) { return *out = &context, device ? INVALID_VALUE : OK; }
int cuCtxSetCurrent(int *chosen) { return (current = chosen) == &context ? OK : INVALID_CONTEXT; }
int cuCtxSynchronize(void) { return current ? OK : INVALID_CONTEXT; }
int cuModuleLoadData(char **module, const char *ptx) { return *module = strdup(ptx), cuCtxSynchronize(); }
int cuMemAlloc_v2(void **memory, size_t size) { return *memory = calloc(1, size), cuCtxSynchronize(); }
int cuMemcpyHtoD_v2(void *to, const void *from, size_t size) { return memcpy(to, from, size), OK; }
int cuMemcpyDtoH_v2(void *to, const void *from, size_t size) { return memcpy(to, from, size), OK; }

int cuModuleGetFunction(const char **body, const char *module, const char *name)
{
    char entry[64];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    const char *found = strstr(module, entry);
    *body = found ? strchr(found, '{') : NULL;
    return *body ? OK : NOT_FOUND;
}

static uint64_t *named(const char *name)
{
    int i = 0;
    while (i < REGISTERS - 1 && registers[i].name[0] && strcmp(registers[i].name, name) != 0)
        i++;
    snprintf(registers[i].name, NAME, "%s", name);
    return &registers[i].value;
}

static uint64_t value(const char *operand)
{
    return operand[0] == '%' ? *named(operand) : strtoull(operand, NULL, 0);
}

static int execute(char *statement, uint64_t parameter)
{
    const char *word[5];
    for (int i = 0; i < 5; i++) {
        const char *next = strtok(i ? NULL : statement, " \n,[]");
        word[i] = next ? next : "0";
    }
    uint64_t a = value(word[2]), b = value(word[3]), c = value(word[4]);
    if (strcmp(word[0], "ld.param.u64") == 0)
        *named(word[1]) = parameter;
    else if (strcmp(word[0], "cvta.to.global.u64") == 0 || strcmp(word[0], "mov.u32") == 0)
        *named(word[1]) = a;
    else if (strcmp(word[0], "mul.wide.u32") == 0)
        *named(word[1]) = a * b;
    else if (strcmp(word[0], "add.u64") == 0)
        *named(word[1]) = a + b;
    else if (strcmp(word[0], "mad.lo.u32") == 0)
        *named(word[1]) = (uint32_t)(a * b + c);
    else if (strcmp(word[0], "ld.global.u32") == 0)
        *named(word[1]) = *(uint32_t *)a;
    else if (strcmp(word[0], "st.global.u32") == 0)
        *(uint32_t *)value(word[1]) = (uint32_t)a;
    else if (strcmp(word[0], ".reg") != 0 && strcmp(word[0], "ret") != 0)
        return INVALID_PTX;
    return OK;
}

int cuLaunchKernel(const char *body, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared, const void *stream,
                   uint64_t *const *parameters, const void *extra)
{
    if (grid_x * grid_y * grid_z * block_y * block_z != 1 || shared || stream || extra)
        return INVALID_VALUE;
#ifdef IDLE
    block_x = 0;
#endif
#ifdef CRASH
    signal(SIGSEGV, SIG_DFL);
    raise(SIGSEGV);
#endif
    for (unsigned thread = 0; thread < block_x; thread++) {
        *named("%tid.x") = thread;
        for (const char *at = body + 1, *end; (end = strchr(at, ';')); at = end + 1) {
            char statement[128];
            snprintf(statement, sizeof statement, "%.*s", (int)(end - at), at);
            if (execute(statement, *parameters[0]) != OK)
                return INVALID_PTX;
        }
    }
    return OK;
}
