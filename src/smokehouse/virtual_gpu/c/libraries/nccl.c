/* NCCL. An engine on one card asks only for its version; whatever else it asks is unimplemented. */
#include "card.h"

int ncclGetVersion(int *version) {
  *version = LIBRARY_VERSION;
  return 0;
}

const char *ncclGetErrorString(int status) { return status ? "invalid usage" : "no error"; }
const char *ncclGetLastError(void *communicator) { return ""; }
