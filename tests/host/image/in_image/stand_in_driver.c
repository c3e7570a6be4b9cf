/* Answers the doctor's driver and NVML calls as four linked H200s would. Variables change the answers. */
#include <stdio.h>
#include <stdlib.h>

static int setting(const char *name, int otherwise) {
    const char *value = getenv(name);
    return value ? atoi(value) : otherwise;
}

int cuInit(unsigned flags) { return setting("STAND_IN_INIT_ERROR", 0); }
int cuDriverGetVersion(int *version) { return *version = setting("STAND_IN_VERSION", 13000), 0; }
int cuDeviceGetCount(int *count) { return *count = setting("STAND_IN_GPUS", 4), 0; }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Stand-in"), 0; }
int cuDeviceGetPCIBusId(char *bus, int size, int device) { return snprintf(bus, size, "%d", device), 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    const int capability_major = 75;
    return *value = attribute == capability_major ? setting("STAND_IN_MAJOR", 9) : 0, 0;
}

int nvmlInit_v2(void) { return setting("STAND_IN_NVML_ERROR", 0); }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, long *device) { return *device = atol(bus), 0; }

int nvmlDeviceGetMemoryInfo(long device, unsigned long long total_free_used[3]) {
    total_free_used[0] = 143771ULL << 20;
    total_free_used[1] = total_free_used[0] / 100 * setting("STAND_IN_FREE_PERCENT", 99);
    return 0;
}

int nvmlDeviceGetP2PStatus(long one, long other, int capability, int *status) {
    return *status = other == setting("STAND_IN_UNLINKED_GPU", -1), 0;
}
