/* Reports what the kernel and the loader answer inside a container.
 *
 *   probe open PATH...    for each, the error of opening it
 *   probe gpus MAJOR      the minors that it can open through nodes of its own making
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

static int gpus(unsigned major)
{
    const char *node = "/dev/probe";
    const char *separator = "";
    for (unsigned minor = 0; minor < 32; minor++) {
        if (mknod(node, S_IFCHR | 0600, makedev(major, minor)) != 0) {
            perror("mknod");
            return 1;
        }
        const char *answer = try_open(node);
        unlink(node);
        if (strcmp(answer, "allowed") == 0) {
            printf("%s%u", separator, minor);
            separator = ",";
        } else if (strcmp(answer, "denied") != 0) {
            fprintf(stderr, "minor %u: %s\n", minor, answer);
            return 1;
        }
    }
    puts(*separator ? "" : "none");
    return 0;
}

/* The kernel drops the locks exactly when this process and its child have ended. */
static int hold(int mode, unsigned milliseconds)
{
    unsigned held = 0;
    for (unsigned minor = 0; minor < 32; minor++) {
        char path[32];
        snprintf(path, sizeof path, "/dev/nvidia%u", minor);
        if (strcmp(try_open(path), "allowed") != 0)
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
    for (unsigned minor = 0; minor < 32; minor++) {
        char path[32];
        snprintf(path, sizeof path, "/dev/nvidia%u", minor);
        if (strcmp(try_open(path), "allowed") == 0)
            take_slots(path + strlen("/dev/"), 2, need);
    }
    take_slots(owner, 4, need);
    return usleep(60000);
}

int main(int argc, char **argv)
{
    if (argc < 3)
        return 2;
    if (strcmp(argv[1], "gpus") == 0)
        return gpus((unsigned)strtoul(argv[2], NULL, 10));
    if (strcmp(argv[1], "halves") == 0 && argc == 4)
        return halves(argv[2], (unsigned)strtoul(argv[3], NULL, 10));
    if (strcmp(argv[1], "hold") == 0 && argc == 4) {
        int mode = strcmp(argv[2], "exclusive") == 0 ? LOCK_EX : strcmp(argv[2], "shared") == 0 ? LOCK_SH : 0;
        return hold(mode, (unsigned)strtoul(argv[3], NULL, 10));
    }
    for (int i = 2; i < argc; i++) {
        if (strcmp(argv[1], "open") == 0)
            puts(try_open(argv[i]));
        else
            puts(load(argv[i], strcmp(argv[1], "where") == 0));
    }
    return 0;
}
