/* What the two parts of NVIDIA's emulated module share. */
#pragma once
#include "../machine.h"
#include "emulated.h"

/* What the module writes into a call's `status`. The `ioctl` itself succeeds. */
enum status {
    DONE = 0,
    GPU_LOST = 0x0f,
    NOT_PERMITTED = 0x1b,
    BAD_ARGUMENT = 0x1f,
    BAD_HANDLE = 0x33,
    UNSUPPORTED = 0x56,
    TIMED_OUT = 0x65,
};

/* A question about the whole machine, or about the GPU of the object that it is put to. */
struct control {
    uint32_t command;
    void *parameters;
    uint32_t size;
    const struct device *gpu;
};

#pragma GCC visibility push(hidden)

extern struct machine machine;
/* That of the loaded module, such as 550.163.01. */
extern char module_version[64];

uint32_t id_of(const struct device *gpu);
const struct device *gpu_with_id(uint32_t id);
unsigned bus_of(const struct device *gpu);
bool has_node_open(const struct device *gpu);
enum status answer_control(const struct control *control);

#pragma GCC visibility pop
