/* The driver's functions by name. Source: the Driver API, cuGetProcAddress. */
#include "card.h"

#include <dlfcn.h>

/* Each with the CUDA that brought it. Older variants come first. */
static const struct {
  const char *name, *variant;
  int since;
} FUNCTIONS[] = {DRIVER_FUNCTIONS};

enum { FOUND, NO_SUCH_SYMBOL, VERSION_NOT_SUFFICIENT };

Status vg_cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                              int *result) {
  *function = NULL;
  if (version > DRIVER_CUDA) return INVALID_VALUE;
  int outcome = NO_SUCH_SYMBOL;
  const char *variant = NULL;
  for (size_t i = 0; i < COUNT(FUNCTIONS); i++) {
    if (strcmp(FUNCTIONS[i].name, name) || FUNCTIONS[i].since > DRIVER_CUDA) continue;
    if (FUNCTIONS[i].since <= version) variant = FUNCTIONS[i].variant;
    outcome = variant ? FOUND : VERSION_NOT_SUFFICIENT;
  }
  if (variant) *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), variant);
  if (result) *result = outcome;
  return SUCCESS;
}

Status vg_cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
  Status status = vg_cuGetProcAddress_v2(name, function, version, flags, NULL);
  return status || *function ? status : NOT_FOUND;
}
