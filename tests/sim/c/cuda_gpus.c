/* Starts the libcuda that the loader finds, as any CUDA program does. It prints the version of CUDA
 * that this library has, and then the UUID of each GPU that it sees. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static void *libcuda;

static void *function(const char *name)
{
    void *found = libcuda ? dlsym(libcuda, name) : NULL;
    if (!found) {
        fprintf(stderr, "%s\n", dlerror());
        exit(1);
    }
    return found;
}

static void check(const char *name, int error)
{
    if (error) {
        fprintf(stderr, "%s: error %d\n", name, error);
        exit(1);
    }
}

int main(void)
{
    libcuda = dlopen("libcuda.so.1", RTLD_NOW);
    int (*get_version)(int *) = function("cuDriverGetVersion");
    int (*start)(unsigned) = function("cuInit");
    int (*get_count)(int *) = function("cuDeviceGetCount");
    int (*get_uuid)(unsigned char *, int) = function("cuDeviceGetUuid");

    int version = 0, count = 0;
    check("cuDriverGetVersion", get_version(&version));
    printf("CUDA %d.%d\n", version / 1000, version % 1000 / 10);
    check("cuInit", start(0));
    check("cuDeviceGetCount", get_count(&count));
    for (int device = 0; device < count; device++) {
        unsigned char uuid[16] = {0};
        check("cuDeviceGetUuid", get_uuid(uuid, device));
        printf("GPU");
        for (int i = 0; i < 16; i++)
            printf(i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", uuid[i]);
        putchar('\n');
    }
    return 0;
}
