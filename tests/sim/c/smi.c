/* A stand-in for nvidia-smi. Like the real one it needs the driver's libnvidia-ml, and lists
 * the GPUs whose nodes it can open. Without a module it prints LIST, if it can open NODE. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>

int main(void)
{
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    if (!nvml) {
        fprintf(stderr, "nvidia-smi: %s\n", dlerror());
        return 1;
    }
    printf("Simulated driver: %s\n", (const char *)dlsym(nvml, "sim_identity"));
#ifdef NODE
    if (open(NODE, O_RDWR) < 0 && errno == ENXIO)
        fputs(LIST, stdout);
#endif
    glob_t found;
    if (glob("/proc/driver/nvidia/gpus/*/information", 0, NULL, &found) != 0)
        return 0;
    int index = 0;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char line[256], model[96] = "", uuid[96] = "", node[64];
        int minor = -1;
        FILE *file = fopen(found.gl_pathv[i], "r");
        if (!file)
            continue;
        while (fgets(line, sizeof line, file)) {
            sscanf(line, "Model: %95[^\n]", model);
            sscanf(line, "GPU UUID: %95s", uuid);
            sscanf(line, "Device Minor: %d", &minor);
        }
        fclose(file);
        snprintf(node, sizeof node, "/dev/nvidia%d", minor);
        if (open(node, O_RDWR) < 0 && errno == ENXIO)
            printf("GPU %d: %s (UUID: %s)\n", index++, model, uuid);
    }
    return 0;
}
