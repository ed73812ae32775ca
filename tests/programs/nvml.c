/* A libnvidia-ml.so.1 whose GPUs are files: see tests/fake_gpus.py. It has NVML's own structures and
 * error codes, and like a driver it refuses a call before nvmlInit, a bad handle or a short buffer.
 *
 * In the folder $FAKE_GPUS/HOST, or else $FAKE_GPUS:
 *   count, hang, calls    how many GPUs; a file that makes every call wait; a line for each call
 *   xids                  lines of GPU, Xid and GPU instance
 *   N.lost, N.repair, N.throttling, N.memory, N.users (lines of pid and bytes)
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, UNINITIALIZED, INVALID, UNSUPPORTED, NOT_FOUND = 6, TOO_SMALL, TIMEOUT = 10, LOST = 15 };
typedef unsigned long long u64;
typedef struct { int gpu, instance; } Device;
typedef struct { char legacy[16]; unsigned domain, bus, device, ids[2]; char bus_id[32]; } Pci;
typedef struct { unsigned pid; u64 memory; unsigned instances[2]; } User;
typedef struct { unsigned id, scope; long long times[2]; int type, status; u64 value; } Field;
typedef struct { Device *device; u64 type, data; unsigned instance, compute_instance; } Event;

static Device devices[8][3];  /* each whole GPU, and two MIG devices of it */
static int is_initialized;
static long xids_read[8];     /* for each GPU: 1 + where its events begin, once it is registered */
static long position;

static FILE *open_file(int gpu, const char *name, const char *mode) {
    char host[64], path[4096];
    gethostname(host, sizeof host);
    int end = sprintf(path, "%s/%s", getenv("FAKE_GPUS"), host);
    if (access(path, F_OK)) end = sprintf(path, "%s", getenv("FAKE_GPUS"));
    gpu < 0 ? sprintf(path + end, "/%s", name) : sprintf(path + end, "/%d.%s", gpu, name);
    return fopen(path, mode);
}

static long long number(int gpu, const char *name, long long otherwise) {
    FILE *file = open_file(gpu, name, "r");
    if (file) fscanf(file, "%lld", &otherwise), fclose(file);
    return otherwise;
}

static int enter(const char *call, Device *device, int has_device) {
    FILE *log = open_file(-1, "calls", "a");
    fprintf(log, "%d %s\n", getpid(), call), fclose(log);
    while (number(-1, "hang", 0)) usleep(10000);
    if (!is_initialized) return UNINITIALIZED;
    if (has_device && (device < devices[0] || device > &devices[7][2])) return INVALID;
    return has_device && number(device->gpu, "lost", 0) ? LOST : OK;
}
#define ENTER(device, has) do { int e = enter(__func__, device, has); if (e) return e; } while (0)

static int handle(int gpu, int instance, Device **device) {
    if (number(gpu, "lost", 0)) return LOST;
    *(*device = &devices[gpu][instance]) = (Device){gpu, instance};
    return OK;
}

int nvmlInitWithFlags(unsigned flags) { is_initialized = 1; ENTER(0, 0); return OK; }
int nvmlShutdown(void) { ENTER(0, 0); is_initialized = 0; return OK; }
const char *nvmlErrorString(int error) { return "an error of the fake driver's"; }
int nvmlDeviceGetCount_v2(unsigned *count) { ENTER(0, 0); *count = number(-1, "count", 0); return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
    ENTER(0, 0);
    return index < number(-1, "count", 0) ? handle(index, 0, device) : INVALID;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device **device) {
    int gpu, instance;
    ENTER(0, 0);
    return sscanf(uuid, "MIG-%d-%d", &gpu, &instance) == 2 ? handle(gpu, instance, device) : NOT_FOUND;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device *part, Device **whole) {
    ENTER(part, 1);
    return part->instance ? handle(part->gpu, 0, whole) : INVALID;
}

int nvmlDeviceGetGpuInstanceId(Device *device, unsigned *id) {
    ENTER(device, 1);
    return (*id = device->instance) ? OK : UNSUPPORTED;
}

int nvmlDeviceGetUUID(Device *device, char *uuid, unsigned size) {
    ENTER(device, 1);
    if (size < 41) return TOO_SMALL;
    return sprintf(uuid, "GPU-%dabcdef0-1111-2222-3333-444444444444", device->gpu), OK;
}

int nvmlDeviceGetName(Device *device, char *name, unsigned size) {
    ENTER(device, 1);
    return snprintf(name, size, "Fake H100"), OK;
}

int nvmlDeviceGetPciInfo_v3(Device *device, Pci *pci) {
    ENTER(device, 1);
    return sprintf(pci->bus_id, "00000000:%02X:00.0", 0x1A + device->gpu), OK;
}

int nvmlDeviceGetMemoryInfo(Device *device, u64 memory[3]) {
    ENTER(device, 1);
    memory[0] = 80ULL << 30, memory[2] = number(device->gpu, "memory", 0);
    return memory[1] = memory[0] - memory[2], OK;
}

int nvmlDeviceGetUtilizationRates(Device *device, unsigned rates[2]) {
    ENTER(device, 1);
    return device->instance ? UNSUPPORTED : (rates[0] = 87, OK);
}

int nvmlDeviceGetCurrentClocksEventReasons(Device *device, u64 *reasons) {
    ENTER(device, 1);
    return *reasons = number(device->gpu, "throttling", 0x4), OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, User *users) {
    ENTER(device, 1);
    FILE *file = open_file(device->gpu, "users", "r");
    unsigned room = *count, found = 0;
    for (User one = {0}; file && fscanf(file, "%u %llu", &one.pid, &one.memory) == 2; found++)
        if (found < room) users[found] = one;
    if (file) fclose(file);
    return (*count = found) > room ? TOO_SMALL : OK;
}

int nvmlDeviceGetFieldValues(Device *device, int count, Field *fields) {
    ENTER(device, 1);
    long long repair = number(device->gpu, "repair", 0); /* below 0: a driver before 570 */
    for (Field *field = fields; field < fields + count; field++) {
        field->status = field->id != 230 || repair < 0 || device->instance ? UNSUPPORTED : OK;
        field->type = 1, field->value = repair;
    }
    return OK;
}

int nvmlEventSetCreate(void **set) { ENTER(0, 0); return *set = xids_read, OK; }

int nvmlDeviceRegisterEvents(Device *device, u64 types, void *set) {
    ENTER(device, 1);
    if (set != xids_read || device->instance) return INVALID;
    FILE *file = open_file(-1, "xids", "a"); /* earlier events are not kept */
    if (types & 0x8) xids_read[device->gpu] = 1 + ftell(file);
    return fclose(file), OK;
}

int nvmlEventSetWait_v2(void *set, Event *event, unsigned milliseconds) {
    ENTER(0, 0);
    if (set != xids_read) return INVALID;
    FILE *file = open_file(-1, "xids", "r");
    int gpu, status = TIMEOUT;
    fseek(file, position, SEEK_SET);
    while (status && fscanf(file, "%d %llu %u\n", &gpu, &event->data, &event->instance) == 3) {
        if (xids_read[gpu] && position >= xids_read[gpu] - 1)
            event->device = devices[gpu], event->type = 0x8, status = OK;
        position = ftell(file);
    }
    fclose(file);
    if (status) usleep(1000 * milliseconds);
    return status;
}
