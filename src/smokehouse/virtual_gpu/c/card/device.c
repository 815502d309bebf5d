/* The cards, which are all alike, and the one context of each.
 * A card is one of the machine's. A device is one of those that a process is shown. */
#include "card.h"

static const struct {
  bool is_known;
  int value;
} ATTRIBUTES[] = {CARD_ATTRIBUTES};

int vg_attribute(int attribute) { return ATTRIBUTES[attribute].value; }

/* Its last byte is the card's number. */
void vg_write_uuid(unsigned char uuid[16], int card) {
  memcpy(uuid, "virtual-card-00", 15);
  uuid[15] = card;
}

/* -1 if there is no such device. Source: the Programming Guide, "CUDA Environment Variables". */
int vg_card_of(int device) {
  const char *entry = getenv("CUDA_VISIBLE_DEVICES");
  if (device < 0 || device >= CARD_COUNT) return -1;
  if (!entry) return device;
  for (;; device--) {
    size_t length = strcspn(entry, ",");
    bool is_uuid = !strncmp(entry, "GPU-", 4);
    char *end;
    long card = is_uuid ? strtol(entry + length - 2, &end, 16) : strtol(entry, &end, 10);
    if (end == entry || card < 0 || card >= CARD_COUNT) return -1;
    if (device == 0) return card;
    if (!entry[length]) return -1;
    entry += length + 1;
  }
}

int vg_visible_devices(void) {
  int count = 0;
  while (vg_card_of(count) >= 0) count++;
  return count;
}

Status vg_cuInit(unsigned flags) { return vg_driver_status(); }

Status vg_cuDriverGetVersion(int *version) {
  *version = DRIVER_CUDA;
  return SUCCESS;
}

Status vg_cuDeviceGetCount(int *count) {
  *count = vg_visible_devices();
  return SUCCESS;
}

Status vg_cuDeviceGet(int *device, int number) {
  *device = number;
  return vg_card_of(number) >= 0 ? SUCCESS : INVALID_DEVICE;
}

Status vg_cuDeviceGetName(char *name, int room, int device) {
  snprintf(name, room, "%s", CARD_NAME);
  return SUCCESS;
}

Status vg_cuDeviceGetUuid(void *uuid, int device) {
  vg_write_uuid(uuid, vg_card_of(device));
  return SUCCESS;
}
Status vg_cuDeviceGetUuid_v2(void *, int) SAME_AS(vg_cuDeviceGetUuid);

Status vg_cuDeviceTotalMem_v2(size_t *bytes, int device) {
  *bytes = CARD_MEMORY;
  return SUCCESS;
}

Status vg_device_attribute(int *value, int attribute, int device, const void *caller) {
  if (vg_card_of(device) < 0) return INVALID_DEVICE;
  if (attribute < 1 || !DRIVER_KNOWS_DEVICE_ATTRIBUTE(attribute))
    return vg_refuse((Refusal){.rule = "driver", .library = vg_library_at(caller)}, INVALID_VALUE,
                     "driver %s does not know the device attribute %d", DRIVER_NAME, attribute);
  if ((size_t)attribute >= COUNT(ATTRIBUTES) || !ATTRIBUTES[attribute].is_known)
    return vg_unimplemented(caller, "the device attribute %d", attribute);
  *value = vg_attribute(attribute);
  if (attribute == DEVICE_PCI_BUS_ID) *value += vg_card_of(device);
  return SUCCESS;
}

Status vg_cuDeviceGetAttribute(int *value, int attribute, int device) {
  return vg_device_attribute(value, attribute, device, CALLER);
}

/* Cards that NVLink joins reach each other's memory. Over PCIe that depends on the host, and the
 * virtual one does not allow it. */
Status vg_cuDeviceCanAccessPeer(int *can, int device, int peer) {
  *can = CARD_HAS_NVLINK && device != peer;
  return vg_card_of(device) >= 0 && vg_card_of(peer) >= 0 ? SUCCESS : INVALID_DEVICE;
}

/* A thread always has a primary context, so a call that is made without one is not refused.
 * A context is the address of its flag. */
static bool context_is_active[CARD_COUNT];
static _Thread_local int current, pushed_over;

int vg_current_device(void) { return current; }

void vg_activate_context(void) { context_is_active[current] = true; }

Status vg_set_device(int device) {
  if (vg_card_of(device) < 0) return INVALID_DEVICE;
  current = device;
  vg_activate_context();
  return SUCCESS;
}

Status vg_cuCtxGetCurrent(void **context) {
  *context = &context_is_active[current];
  return SUCCESS;
}

Status vg_cuCtxSetCurrent(bool *context) {
  return context ? vg_set_device(context - context_is_active) : SUCCESS;
}

Status vg_cuCtxPushCurrent_v2(bool *context) {
  pushed_over = current;
  return vg_cuCtxSetCurrent(context);
}

Status vg_cuCtxPopCurrent_v2(void **context) {
  if (context) vg_cuCtxGetCurrent(context);
  current = pushed_over;
  return SUCCESS;
}

Status vg_cuStreamGetCtx(Stream *stream, void **context) { return vg_cuCtxGetCurrent(context); }

Status vg_cuDevicePrimaryCtxRetain(void **context, int device) {
  if (vg_card_of(device) < 0) return INVALID_DEVICE;
  context_is_active[device] = true;
  *context = &context_is_active[device];
  return SUCCESS;
}

Status vg_cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  if (vg_card_of(device) < 0) return INVALID_DEVICE;
  *flags = 0;
  *is_active = context_is_active[device];
  return SUCCESS;
}

Status vg_cuCtxGetDevice(int *device) { return vg_cuDeviceGet(device, current); }

Status vg_cuCtxGetDevice_v2(int *device, bool *context) {
  return vg_cuDeviceGet(device, context ? context - context_is_active : current);
}

/* The sizes of a thread's stack, of printf's buffer and of the heap. Kernels alone use them. */
static size_t limits[] = {1024, 1 << 20, 8 << 20};

Status vg_cuCtxGetLimit(size_t *value, unsigned limit) {
  if (limit >= COUNT(limits)) return vg_unimplemented(CALLER, "the context's limit %u", limit);
  *value = limits[limit];
  return SUCCESS;
}

Status vg_cuCtxSetLimit(unsigned limit, size_t value) {
  if (limit >= COUNT(limits)) return vg_unimplemented(CALLER, "the context's limit %u", limit);
  limits[limit] = value;
  return SUCCESS;
}
