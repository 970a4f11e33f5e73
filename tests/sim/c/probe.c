/* Reports what the kernel and the loader answer inside a container.
 *
 *   probe open PATH...    for each, the error of opening it
 *   probe gpus MAJOR      the minors that it can open through nodes of its own making
 *     [DRM FIRST]         and then those of the major DRM, from the render minor FIRST on
 *   probe load NAME...    for each, the identity of the library that is loaded
 *   probe where NAME...   for each, the path that the loader takes it from
 *   probe hold MODE MS    locks /locks/<minor> for each GPU node, as a second holder would notice
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

/* With no driver behind a node, ENXIO says that the cgroup let us through. */
static const char *try_open(const char *path)
{
    int fd = open(path, O_RDWR);
    if (fd >= 0) {
        close(fd);
        return "open";
    }
    switch (errno) {
    case ENXIO:
        return "allowed";
    case EPERM:
        return "denied";
    case ENOENT:
        return "missing";
    default:
        return strerror(errno);
    }
}

static int print_minors(unsigned major, unsigned first, unsigned end, const char **separator)
{
    const char *node = "/dev/probe";
    for (unsigned minor = first; minor < end; minor++) {
        if (mknod(node, S_IFCHR | 0600, makedev(major, minor)) != 0) {
            perror("mknod");
            return 1;
        }
        const char *answer = try_open(node);
        unlink(node);
        /* Under the emulated module a GPU really opens. */
        if (strcmp(answer, "allowed") == 0 || strcmp(answer, "open") == 0) {
            printf("%s%u", *separator, minor);
            *separator = ",";
        } else if (strcmp(answer, "denied") != 0) {
            fprintf(stderr, "minor %u: %s\n", minor, answer);
            return 1;
        }
    }
    return 0;
}

static unsigned number(const char *text)
{
    return (unsigned)strtoul(text, NULL, 10);
}

static int gpus(int count, char *const *arguments)
{
    const char *separator = "";
    if (print_minors(number(arguments[0]), 0, 32, &separator) != 0)
        return 1;
    if (count == 3 && print_minors(number(arguments[1]), number(arguments[2]), 256, &separator) != 0)
        return 1;
    puts(*separator ? "" : "none");
    return 0;
}

/* Whether it has the node of this GPU, and may open it. AMD's minors are those of render nodes. */
static int has_gpu(unsigned minor)
{
    char path[32];
    if (minor >= 128 && access("/dev/kfd", F_OK) != 0)
        return 0;
    snprintf(path, sizeof path, minor < 128 ? "/dev/nvidia%u" : "/dev/dri/renderD%u", minor);
    return strcmp(try_open(path), "allowed") == 0;
}

/* The kernel drops the locks exactly when this process and its child have ended. */
static int hold(int mode, unsigned milliseconds)
{
    unsigned held = 0;
    for (unsigned minor = 0; minor < 160; minor++) {
        char path[32];
        if (!has_gpu(minor))
            continue;
        held++;
        snprintf(path, sizeof path, "/locks/%u", minor);
        if (mode && flock(open(path, O_RDWR | O_CREAT, 0600), mode | LOCK_NB) != 0) {
            snprintf(path, sizeof path, "/locks/shared-%u", minor);
            close(creat(path, 0600));
        }
    }
    /* Where the container shares the host's pids, this child outlives it. */
    if (fork() == 0) {
        usleep(milliseconds * 2000);
        return 0;
    }
    printf("%u\n", held);
    usleep(milliseconds * 1000);
    return 0;
}

static const char *load(const char *name, int want_path)
{
    void *library = dlopen(name, RTLD_NOW);
    if (!library) {
        fprintf(stderr, "%s\n", dlerror());
        return "unloadable";
    }
    struct link_map *map = NULL;
    if (want_path)
        return dlinfo(library, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : "unknown";
    const char *identity = dlsym(library, "sim_identity");
    return identity ? identity : "loaded";
}

/* Takes `need` of the `total` locks that have this name, or leaves a file. */
static void take_slots(const char *name, unsigned total, unsigned need)
{
    char path[96];
    /* A lock that was passed over may have become free. */
    for (unsigned turn = 0; need && turn < 3 * total; turn++) {
        snprintf(path, sizeof path, "/locks/%s.%u", name, turn % total);
        need -= flock(open(path, O_RDWR | O_CREAT, 0600), LOCK_EX | LOCK_NB) == 0;
    }
    snprintf(path, sizeof path, "/locks/shared-%s", name);
    if (need)
        close(creat(path, 0600));
}

/* Takes that many of the two halves of its GPU, and of the four that its owner's quota has. */
static int halves(const char *owner, unsigned need)
{
    for (unsigned minor = 0; minor < 160; minor++) {
        char name[16];
        snprintf(name, sizeof name, "gpu%u", minor);
        if (has_gpu(minor))
            take_slots(name, 2, need);
    }
    take_slots(owner, 4, need);
    return usleep(60000);
}

int main(int argc, char **argv)
{
    if (argc < 3)
        return 2;
    if (strcmp(argv[1], "gpus") == 0)
        return gpus(argc - 2, argv + 2);
    if (strcmp(argv[1], "halves") == 0 && argc == 4)
        return halves(argv[2], number(argv[3]));
    if (strcmp(argv[1], "hold") == 0 && argc == 4) {
        int mode = strcmp(argv[2], "exclusive") == 0 ? LOCK_EX : strcmp(argv[2], "shared") == 0 ? LOCK_SH : 0;
        return hold(mode, number(argv[3]));
    }
    for (int i = 2; i < argc; i++) {
        if (strcmp(argv[1], "open") == 0)
            puts(try_open(argv[i]));
        else
            puts(load(argv[i], strcmp(argv[1], "where") == 0));
    }
    return 0;
}
