/* The least that any shim and hook could cost, for the benchmarks. It decides and checks nothing.
 *
 *   floor hook STEPS < STATE   carries out a ready-made plan in the container
 *   floor ARGUMENT...          becomes runc
 *
 * STEPS has a line for each step: its action, its path in the container, and its source. */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

/* Replaces a file by a copy of itself, or makes an empty one. */
static int rewrite(const char *path) {
    char temporary[1024];
    snprintf(temporary, sizeof temporary, "%s~", path);
    int to = open(temporary, O_WRONLY | O_CREAT, 0644);
    if (to < 0) return -1;
    int from = open(path, O_RDONLY);
    if (from >= 0) {
        sendfile(to, from, NULL, 1 << 30);
        close(from);
    }
    close(to);
    return rename(temporary, path);
}

static int step(const char *action, const char *path, const char *source) {
    if (!strcmp(action, "link")) return symlink(source, path);
    if (!strcmp(action, "write")) return rewrite(path);
    if (!strcmp(action, "tmpfs")) return mkdir(path, 0755) || mount("floor", path, "tmpfs", 0, NULL);
    return mknod(path, S_IFREG | 0644, 0) || mount(source, path, NULL, MS_BIND, NULL) ||
           mount(NULL, path, NULL, MS_BIND | MS_REMOUNT | MS_RDONLY, NULL);
}

static void make_parents(char *path) {
    for (char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(path, 0755);
        *slash = '/';
    }
}

static int hook(const char *plan) {
    char state[4096] = "", name[1024], action[16], path[512], source[512];
    if (read(0, state, sizeof state - 1) < 0) err(1, "stdin");
    const char *pid = strstr(state, "\"pid\":"), *bundle = strstr(state, "\"bundle\":\"");
    if (!pid || !bundle) errx(1, "not a state: %s", state);
    FILE *steps = fopen(plan, "r");
    if (!steps) err(1, "%s", plan);
    snprintf(name, sizeof name, "/proc/%d/ns/mnt", atoi(pid + 6));
    if (setns(open(name, O_RDONLY), CLONE_NEWNS)) err(1, "%s", name);
    snprintf(name, sizeof name, "%.*s/rootfs", (int)strcspn(bundle + 10, "\""), bundle + 10);
    if (chdir(name)) err(1, "%s", name);
    while (fscanf(steps, "%15s /%511s %511s", action, path, source) == 3) {
        if (!step(action, path, source)) continue;
        if (errno == ENOENT) make_parents(path);
        if (step(action, path, source)) err(1, "%s %s", action, path);
    }
    return fclose(steps);
}

int main(int count, char **arguments) {
    if (count == 3 && !strcmp(arguments[1], "hook")) return hook(arguments[2]);
    execvp("runc", arguments);
    err(1, "runc");
}
