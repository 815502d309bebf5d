/* The one device, and its one context. */
#include "card.h"

static const struct {
  bool is_known;
  int value;
} ATTRIBUTES[] = {CARD_ATTRIBUTES};

const unsigned char vg_uuid[16] = "virtual-card-000";

int vg_attribute(int attribute) { return ATTRIBUTES[attribute].value; }

bool vg_is_visible(void) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return !visible || visible[0] == '0' || !strncmp(visible, "GPU-", 4);
}

Status vg_cuInit(unsigned flags) { return vg_is_visible() ? SUCCESS : NO_DEVICE; }

Status vg_cuDriverGetVersion(int *version) {
  *version = DRIVER_CUDA;
  return SUCCESS;
}

Status vg_cuDeviceGetCount(int *count) {
  *count = vg_is_visible();
  return SUCCESS;
}

Status vg_cuDeviceGet(int *device, int number) {
  *device = 0;
  return number == 0 ? SUCCESS : INVALID_DEVICE;
}

Status vg_cuDeviceGetName(char *name, int room, int device) {
  snprintf(name, room, "%s", CARD_NAME);
  return SUCCESS;
}

Status vg_cuDeviceGetUuid(void *uuid, int device) {
  memcpy(uuid, vg_uuid, sizeof vg_uuid);
  return SUCCESS;
}
Status vg_cuDeviceGetUuid_v2(void *, int) SAME_AS(vg_cuDeviceGetUuid);

Status vg_cuDeviceTotalMem_v2(size_t *bytes, int device) {
  *bytes = CARD_MEMORY;
  return SUCCESS;
}

Status vg_device_attribute(int *value, int attribute, int device, const void *caller) {
  if (device != 0) return INVALID_DEVICE;
  if (attribute < 1 || !DRIVER_KNOWS_DEVICE_ATTRIBUTE(attribute))
    return vg_refuse((Refusal){.rule = "driver", .library = vg_library_at(caller)}, INVALID_VALUE,
                     "driver %s does not know the device attribute %d", DRIVER_NAME, attribute);
  if ((size_t)attribute >= COUNT(ATTRIBUTES) || !ATTRIBUTES[attribute].is_known)
    return vg_unimplemented(caller, "the device attribute %d", attribute);
  *value = vg_attribute(attribute);
  return SUCCESS;
}

Status vg_cuDeviceGetAttribute(int *value, int attribute, int device) {
  return vg_device_attribute(value, attribute, device, CALLER);
}

/* A thread always has the primary context, so a call that is made without one is not refused. */
static bool context_is_active;

void vg_activate_context(void) { context_is_active = true; }

Status vg_cuCtxGetCurrent(void **context) {
  *context = &context_is_active;
  return SUCCESS;
}
Status vg_cuCtxPopCurrent_v2(void **context) {
  return context ? vg_cuCtxGetCurrent(context) : SUCCESS;
}

Status vg_cuStreamGetCtx(Stream *stream, void **context) { return vg_cuCtxGetCurrent(context); }

Status vg_cuDevicePrimaryCtxRetain(void **context, int device) {
  vg_activate_context();
  return vg_cuCtxGetCurrent(context);
}

Status vg_cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = context_is_active;
  return SUCCESS;
}

Status vg_cuCtxGetDevice(int *device) { return vg_cuDeviceGet(device, 0); }
Status vg_cuCtxGetDevice_v2(int *device, void *context) { return vg_cuDeviceGet(device, 0); }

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
