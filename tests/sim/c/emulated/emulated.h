/* A preloaded library that stands in for the GPUs' kernel modules, so that the makers' own
 * libraries and programs run without hardware. See docs/testing.md.
 *
 *   calls.c             takes over libc's calls on a GPU's device node
 *   nvidia.c            NVIDIA's module: its nodes, clients and objects
 *   nvidia_controls.c   the questions that a client asks of those objects
 *   amd.c               KFD, and amdgpu's render nodes
 *
 * Each structure here ends at the last field that is used. With EMULATED_TRACE set, every call is
 * printed, which shows what a new driver wants.
 */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* The same as `majors` in hardware.rs. */
enum { NVIDIA_MAJOR = 120, UVM_MAJOR = 121, CAPS_MAJOR = 122, DRM_MAJOR = 124, KFD_MAJOR = 126 };

#define LENGTH(array) (sizeof(array) / sizeof(array)[0])

#pragma GCC visibility push(hidden)

/* Whether this process has a descriptor of that device. */
bool has_open(dev_t device);

__attribute__((format(printf, 1, 2))) void trace(const char *format, ...);

/* Whether this file describes one of AMD's GPUs that the caller's cgroup denies. */
bool kfd_hides(const char *path);

/* Each of these returns 0 or an errno. */
int nvidia_open(unsigned minor);
int nvidia_ioctl(unsigned long request, void *argument);
int uvm_ioctl(unsigned long request, void *argument);
int kfd_ioctl(unsigned long request, void *argument);
int drm_ioctl(unsigned long request, void *argument);

#pragma GCC visibility pop
