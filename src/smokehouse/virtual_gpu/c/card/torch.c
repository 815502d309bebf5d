/* The three things that the card knows of torch. No kernel computes, so a result must read as zeros
 * or as the constant that it was filled with. Anything else would steer the program astray. */
#include "card.h"

#include <dlfcn.h>

/* By the type in the kernel's mangled name. */
static const struct {
  const char *type;
  size_t width;
} WIDTHS[] = {
    {"b", 1}, {"a", 1}, {"h", 1}, {"s", 2}, {"t", 2}, {"i", 4}, {"j", 4}, {"f", 4},
    {"l", 8}, {"m", 8}, {"d", 8}, {"N3c104Half", 2}, {"N3c108BFloat16", 2},
};

/* torch.ones, torch.full and fill_ come to this kernel, and servers count with such tensors. */
static void carry_out_fill(const char *kernel, void **arguments) {
  static const char FUNCTOR[] = "11FillFunctorI";
  const char *functor = strstr(kernel, FUNCTOR);
  if (!functor) return;
  if (!strstr(kernel, "vectorized_elementwise_kernel") &&
      !strstr(kernel, "unrolled_elementwise_kernel"))
    return; /* A strided fill has other arguments. */
  const char *type = functor + strlen(FUNCTOR);
  for (size_t i = 0; i < COUNT(WIDTHS); i++)
    if (!strncmp(type, WIDTHS[i].type, strlen(WIDTHS[i].type)))
      vg_fill(*(void **)arguments[2], *(int *)arguments[0], arguments[1], WIDTHS[i].width);
}

/* Programs check their tensors with `.all()`, and read its one byte at once. Zero would fail each
 * such check, so the answer is yes. */
static _Thread_local bool was_asked_whether_all;

void vg_carry_out(const char *kernel, void **arguments) {
  was_asked_whether_all = strstr(kernel, "and_kernel_cuda") && strstr(kernel, "reduce_kernel");
  carry_out_fill(kernel, arguments);
}

void vg_answer_question(void *answer, size_t size) {
  if (was_asked_whether_all && size == sizeof(bool)) *(bool *)answer = true;
}

/* torch's allocator reuses blocks without telling the driver, and their stale bytes would pass for
 * results. It does tell its profiler of each block that it hands out. The card listens, clears the
 * block, and passes the call on. build.py checks that torch still makes it. */
#define REPORT "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"

typedef struct {
  int8_t type, index;
} Device;
typedef void Report(void *block, int64_t size, size_t allocated, size_t reserved, Device device);

Report report_block __asm__(REPORT);

void report_block(void *block, int64_t size, size_t allocated, size_t reserved, Device device) {
  enum { CUDA = 1 };
  static Report *original;
  if (!original) original = dlsym(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), REPORT);
  if (device.type == CUDA && size > 0) vg_fill(block, size, &(char){0}, 1);
  original(block, size, allocated, reserved, device);
}
