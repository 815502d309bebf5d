/* A model that is served without its weights is served as the one whose weights are all zero.
 *
 * What would only write zeros is then left out, so new memory must be zero already. torch reuses
 * blocks without telling the driver, but it tells its profiler. The card listens to that, clears
 * the block, and passes the call on. build.py checks that torch still makes it.
 */
#include "card.h"

#include <dlfcn.h>

#define REPORT "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"

bool vg_is_weightless(void) {
  static int is_weightless = -1;
  if (is_weightless < 0) is_weightless = getenv("SMOKEHOUSE_CARD_WEIGHTLESS") != NULL;
  return is_weightless;
}

typedef struct {
  int8_t type, index;
} Device;
typedef void Report(void *block, int64_t size, size_t allocated, size_t reserved, Device device);

Report report_block __asm__(REPORT);

static void clear_block(void *details) {
  const Span *block = details;
  if (vg_is_allocated((char *)block->start, block->size))
    vg_clear((char *)block->start, block->size);
}

void report_block(void *start, int64_t size, size_t allocated, size_t reserved, Device device) {
  enum { CUDA = 1, WORTH_RELEASING = 4 << 20 };
  static Report *original;
  if (!original) original = dlsym(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), REPORT);
  if (device.type == CUDA && size > 0 && vg_is_weightless()) {
    Span block = {(uintptr_t)start, size};
    if (!vg_captures(vg_capturing_stream(), clear_block, &block, sizeof block)) clear_block(&block);
  }
  /* A freed block stays in torch's cache, where its bytes would keep the host's memory. */
  if (device.type == CUDA && -size >= WORTH_RELEASING && vg_is_weightless() &&
      !vg_capturing_stream() && !vg_is_shared(start))
    clear_block(&(Span){(uintptr_t)start, -size});
  original(start, size, allocated, reserved, device);
}
