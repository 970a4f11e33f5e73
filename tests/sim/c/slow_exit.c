/* Preloaded, this keeps a process that has loaded NVML from exiting, as a driver does while it
 * shuts its GPUs down. It leaves a file to show that it has. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

void _exit(int status)
{
    if (dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
        close(creat("/run/sim/exit-was-slow", 0600));
        sleep(3600);
    }
    for (;;)
        syscall(SYS_exit_group, status);
}
