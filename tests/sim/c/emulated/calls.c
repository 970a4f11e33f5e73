/* Takes over libc's calls on a GPU's device node.
 *
 * The real `open` is always made first, so the node, its mode and the cgroup's device filter decide
 * who gets a GPU. Only ENXIO, which says that all of those agreed and that no driver is there,
 * becomes a descriptor. That is a memfd with the device's number in its name, so it can be mapped,
 * and is still known after `dup`, `fork` and `exec`.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "emulated.h"

/* The unified-memory driver takes an address as the offset of a mapping. */
static const off_t ADDRESS_SPACE = (off_t)1 << 48;

void trace(const char *format, ...)
{
    if (!getenv("EMULATED_TRACE"))
        return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
}

static int fail(int error)
{
    errno = error;
    return -1;
}

/* The device that a descriptor stands for, or 0. */
static dev_t device_of(int fd)
{
    char link[32], target[64] = "";
    unsigned device_major, device_minor;
    int saved = errno;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    bool is_ours = readlink(link, target, sizeof target - 1) > 0 &&
                   sscanf(target, "/memfd:emulated %u:%u", &device_major, &device_minor) == 2;
    errno = saved;
    return is_ours ? makedev(device_major, device_minor) : 0;
}

bool has_open(dev_t device)
{
    DIR *descriptors = opendir("/proc/self/fd");
    bool found = false;
    for (const struct dirent *entry; descriptors && !found && (entry = readdir(descriptors));)
        found = entry->d_name[0] != '.' && device_of(atoi(entry->d_name)) == device;
    if (descriptors)
        closedir(descriptors);
    return found;
}

static int open_device(dev_t device, int flags)
{
    switch (major(device)) {
    case NVIDIA_MAJOR: {
        int error = nvidia_open(minor(device));
        if (error)
            return fail(error);
        break;
    }
    case UVM_MAJOR:
    case CAPS_MAJOR:
    case DRM_MAJOR:
    case KFD_MAJOR:
        break;
    default:
        return fail(ENXIO);
    }
    char name[32];
    snprintf(name, sizeof name, "emulated %u:%u", major(device), minor(device));
    int fd = memfd_create(name, (flags & O_CLOEXEC) ? MFD_CLOEXEC : 0);
    return fd >= 0 && ftruncate(fd, ADDRESS_SPACE) == 0 ? fd : -1;
}

/* A container has a procfs of its own, to which a real module would have added its majors. */
static const char *with_our_majors(const char *path)
{
    return strcmp(path, "/proc/devices") == 0 ? "/run/sim/devices" : path;
}

static int open_at(int dir, const char *path, int flags, va_list rest)
{
    bool creates = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
    mode_t mode = creates ? va_arg(rest, mode_t) : 0;
    int fd = (int)syscall(SYS_openat, dir, with_our_majors(path), flags, mode);
    if (fd >= 0 || errno != ENXIO)
        return fd;
    struct stat node;
    if (fstatat(dir, path, &node, 0) != 0 || !S_ISCHR(node.st_mode))
        return fail(ENXIO);
    trace("open %s", path);
    return open_device(node.st_rdev, flags);
}

int open(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    int fd = open_at(AT_FDCWD, path, flags, rest);
    va_end(rest);
    return fd;
}

int openat(int dir, const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    int fd = open_at(dir, path, flags, rest);
    va_end(rest);
    return fd;
}

static ssize_t refuse_to_read(void *cookie, char *buffer, size_t size)
{
    (void)cookie, (void)buffer, (void)size;
    return fail(EPERM);
}

FILE *fopen(const char *path, const char *mode)
{
    if (kfd_hides(path))
        return fopencookie(NULL, mode, (cookie_io_functions_t){.read = refuse_to_read});
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    return real(with_our_majors(path), mode);
}

/* libdrm finds a descriptor's card by its device number. */
int fstat(int fd, struct stat *status)
{
    int result = (int)syscall(SYS_fstat, fd, status);
    dev_t device = result == 0 && status->st_size == ADDRESS_SPACE ? device_of(fd) : 0;
    if (device) {
        status->st_mode = S_IFCHR | 0666;
        status->st_rdev = device;
    }
    return result;
}

/* NVIDIA's libraries take the major 195 for granted, and replace a node that has another. The
 * simulated host avoids that number, so that no real module can answer a test. Of the programs here
 * only those libraries are old enough to use the next three calls, so the number is changed in them. */
enum { REAL_NVIDIA_MAJOR = 195 };

int __xstat(int abi, const char *path, struct stat *status)
{
    (void)abi;
    int result = stat(path, status);
    if (result == 0 && S_ISCHR(status->st_mode) && major(status->st_rdev) == NVIDIA_MAJOR)
        status->st_rdev = makedev(REAL_NVIDIA_MAJOR, minor(status->st_rdev));
    return result;
}

int __xstat64(int abi, const char *path, struct stat *status) __attribute__((alias("__xstat")));

int __xmknod(int abi, const char *path, mode_t mode, const dev_t *device)
{
    (void)abi;
    bool is_nvidias = major(*device) == REAL_NVIDIA_MAJOR;
    return mknod(path, mode, is_nvidias ? makedev(NVIDIA_MAJOR, minor(*device)) : *device);
}

static int answer(dev_t device, unsigned long request, void *argument)
{
    switch (major(device)) {
    case NVIDIA_MAJOR:
        return nvidia_ioctl(request, argument);
    case UVM_MAJOR:
        return uvm_ioctl(request, argument);
    case KFD_MAJOR:
        return kfd_ioctl(request, argument);
    case DRM_MAJOR:
        return drm_ioctl(request, argument);
    default:
        return ENOTTY;
    }
}

int ioctl(int fd, unsigned long request, ...)
{
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    dev_t device = device_of(fd);
    if (!device)
        return (int)syscall(SYS_ioctl, fd, request, argument);
    /* The kernel takes 32 bits, and some callers extend their sign. */
    int error = answer(device, (uint32_t)request, argument);
    return error ? fail(error) : 0;
}

/* On a 64-bit machine these are only other names. */
int open64(const char *path, int flags, ...) __attribute__((alias("open")));
int openat64(int dir, const char *path, int flags, ...) __attribute__((alias("openat")));
FILE *fopen64(const char *path, const char *mode) __attribute__((alias("fopen")));
int fstat64(int fd, struct stat64 *status) { return fstat(fd, (struct stat *)status); }
