/* Whether a process runs on the host's driver, or on NVIDIA's forward-compatible libraries.
 * It is whichever libcuda.so.1 the loader would find first. redirect.c then gives ours of it. */
#include "card.h"

#include <limits.h>
#include <unistd.h>

bool vg_uses_compat;

static __attribute__((constructor)) void find_the_driver(void) {
  const char *folders = getenv("LD_LIBRARY_PATH");
  while (folders && *folders) {
    int length = strcspn(folders, ":");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s/libcuda.so.1", length, folders);
    if (length && !access(path, F_OK)) {
      vg_uses_compat = !strcmp(path, COMPAT_FOLDER "/libcuda.so.1");
      return;
    }
    folders += length + (folders[length] == ':');
  }
}

Status vg_driver_status(void) {
  if (vg_uses_compat && COMPAT_STATUS != SUCCESS) return COMPAT_STATUS;
  return vg_visible_devices() ? SUCCESS : NO_DEVICE;
}
