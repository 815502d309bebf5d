/* NVML, through which a server learns of the card without starting CUDA. */
#include "card.h"

#include <sched.h>

typedef enum { DONE = 0, INVALID_ARGUMENT = 2 } NvmlStatus;

const char *nvmlErrorString(NvmlStatus status) {
  if (status == INVALID_ARGUMENT) return "Invalid Argument";
  return status == DONE ? "Success" : "Not Supported";
}

NvmlStatus nvmlSystemGetDriverVersion(char *text, unsigned room) {
  snprintf(text, room, "%s", HOST_DRIVER_NAME);
  return DONE;
}

NvmlStatus nvmlSystemGetCudaDriverVersion(int *version) {
  *version = DRIVER_CUDA;
  return DONE;
}
NvmlStatus nvmlSystemGetCudaDriverVersion_v2(int *) SAME_AS(nvmlSystemGetCudaDriverVersion);

/* A card's handle is its place here. */
static const char cards[CARD_COUNT];

NvmlStatus nvmlDeviceGetCount_v2(unsigned *count) {
  *count = CARD_COUNT;
  return DONE;
}

NvmlStatus nvmlDeviceGetHandleByIndex_v2(unsigned index, const char **device) {
  if (index >= CARD_COUNT) return INVALID_ARGUMENT;
  *device = cards + index;
  return DONE;
}

NvmlStatus nvmlDeviceGetHandleByUUID(const char *uuid, const char **device) {
  if (strlen(uuid) < 2) return INVALID_ARGUMENT;
  return nvmlDeviceGetHandleByIndex_v2(strtol(uuid + strlen(uuid) - 2, NULL, 16), device);
}

NvmlStatus nvmlDeviceGetHandleByPciBusId_v2(const char *address, const char **device) {
  unsigned bus;
  if (sscanf(address, "%*x:%x:", &bus) != 1) return INVALID_ARGUMENT;
  return nvmlDeviceGetHandleByIndex_v2(bus - vg_attribute(DEVICE_PCI_BUS_ID), device);
}

NvmlStatus nvmlDeviceGetIndex(const char *device, unsigned *index) {
  *index = device - cards;
  return DONE;
}

typedef struct {
  char short_address[16];
  unsigned domain, bus, device, product, subsystem;
  char address[32];
} PciInfo;

NvmlStatus nvmlDeviceGetPciInfo_v3(const char *device, PciInfo *info) {
  *info = (PciInfo){.bus = (vg_attribute(DEVICE_PCI_BUS_ID) + (device - cards)) & 0xFF};
  snprintf(info->short_address, sizeof info->short_address, "0000:%02X:00.0", info->bus);
  snprintf(info->address, sizeof info->address, "00000000:%02X:00.0", info->bus);
  return DONE;
}

/* The machine has one NUMA node, and every card is near every processor. */

NvmlStatus nvmlDeviceGetNumaNodeId(void *device, unsigned *node) {
  *node = 0;
  return DONE;
}

NvmlStatus nvmlDeviceGetCpuAffinity(void *device, unsigned words, unsigned long *processors) {
  memset(processors, 0, words * sizeof *processors);
  sched_getaffinity(0, words * sizeof *processors, (cpu_set_t *)processors);
  return DONE;
}

NvmlStatus nvmlDeviceGetTopologyCommonAncestor(void *device, void *peer, int *level) {
  enum { NUMA_NODE = 40 };
  *level = NUMA_NODE;
  return DONE;
}

NvmlStatus nvmlDeviceGetP2PStatus(void *device, void *peer, int capability, int *status) {
  enum { OK = 0, NOT_SUPPORTED_BY_THE_CARD = 5 };
  *status = CARD_HAS_NVLINK ? OK : NOT_SUPPORTED_BY_THE_CARD;
  return DONE;
}

/* There is no fabric between machines: its cluster, status, clique and state are all 0. */
NvmlStatus nvmlDeviceGetGpuFabricInfoV(void *device, unsigned version_then_facts[9]) {
  memset(version_then_facts + 1, 0, 8 * sizeof *version_then_facts);
  return DONE;
}

NvmlStatus nvmlDeviceGetName(void *device, char *text, unsigned room) {
  snprintf(text, room, "%s", CARD_NAME);
  return DONE;
}

NvmlStatus nvmlDeviceGetUUID(const char *device, char *text, unsigned room) {
  unsigned char bytes[16];
  vg_write_uuid(bytes, device - cards);
  char uuid[48] = "GPU";
  for (size_t i = 0; i < sizeof bytes; i++) {
    bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    sprintf(uuid + strlen(uuid), "%s%02x", starts_group ? "-" : "", bytes[i]);
  }
  snprintf(text, room, "%s", uuid);
  return DONE;
}

NvmlStatus nvmlDeviceGetCudaComputeCapability(void *device, int *major, int *minor) {
  *major = CARD_CAPABILITY / 10;
  *minor = CARD_CAPABILITY % 10;
  return DONE;
}

typedef struct {
  size_t total, available, used;
} Memory;

NvmlStatus nvmlDeviceGetMemoryInfo(void *device, Memory *memory) {
  vg_cuMemGetInfo_v2(&memory->available, &memory->total);
  memory->used = memory->total - memory->available;
  return DONE;
}

NvmlStatus nvmlDeviceGetMemoryInfo_v2(void *device, size_t version_then_sizes[5]) {
  Memory memory;
  nvmlDeviceGetMemoryInfo(device, &memory);
  size_t sizes[] = {memory.total, 0 /* reserved */, memory.available, memory.used};
  memcpy(version_then_sizes + 1, sizes, sizeof sizes);
  return DONE;
}

/* No other process has the card. torch asks on its way to reporting that memory has run out. */
NvmlStatus nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, void *processes) {
  *count = 0;
  return DONE;
}
NvmlStatus nvmlDeviceGetComputeRunningProcesses_v2(void *, unsigned *, void *)
    SAME_AS(nvmlDeviceGetComputeRunningProcesses);
NvmlStatus nvmlDeviceGetComputeRunningProcesses_v3(void *, unsigned *, void *)
    SAME_AS(nvmlDeviceGetComputeRunningProcesses);

NvmlStatus nvmlDeviceGetMaxClockInfo(void *device, int clock, unsigned *megahertz) {
  enum { MEMORY_CLOCK = 2 };
  int attribute = clock == MEMORY_CLOCK ? DEVICE_MEMORY_CLOCK_RATE : DEVICE_CLOCK_RATE;
  *megahertz = vg_attribute(attribute) / 1000;
  return DONE;
}
NvmlStatus nvmlDeviceGetClockInfo(void *, int, unsigned *) SAME_AS(nvmlDeviceGetMaxClockInfo);

/* Confidential computing is off: its environment, feature and developer's mode are all 0. */
NvmlStatus nvmlSystemGetConfComputeState(unsigned state[3]) {
  memset(state, 0, 3 * sizeof *state);
  return DONE;
}

NvmlStatus nvmlSystemGetConfComputeSettings(unsigned version_then_settings[5]) {
  memset(version_then_settings + 1, 0, 4 * sizeof *version_then_settings);
  return DONE;
}
