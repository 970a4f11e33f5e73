/* Preloaded, this makes bpf(2) hide a program's instructions as a hardened kernel does: it
 * answers with a null pointer in their place. It leaves a file to show that it has. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

long syscall(long number, ...)
{
    long (*real)(long, ...) = (long (*)(long, ...))dlsym(RTLD_NEXT, "syscall");
    long a[6];
    va_list arguments;
    va_start(arguments, number);
    for (int i = 0; i < 6; i++)
        a[i] = va_arg(arguments, long);
    va_end(arguments);

    long result = real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
    if (number == SYS_bpf && (int)a[0] == BPF_OBJ_GET_INFO_BY_FD && result == 0) {
        struct bpf_prog_info *info = (void *)(long)((union bpf_attr *)a[1])->info.info;
        info->xlated_prog_insns = 0;
        close(creat("/run/sim/program-was-hidden", 0600));
    }
    return result;
}
