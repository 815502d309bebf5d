/* NCCL. Only its kernels would carry data between cards, so a collective is counted, like any
 * other launch, and computes nothing. No process waits for another. Source: nccl.h. */
#include "card.h"

typedef enum { DONE = 0, INVALID_ARGUMENT = 4 } NcclStatus;

typedef struct {
  char bytes[128];
} UniqueId;

typedef struct {
  int size, rank, device;
} Communicator;

NcclStatus ncclGetVersion(int *version) {
  *version = LIBRARY_VERSION;
  return DONE;
}

const char *ncclGetErrorString(NcclStatus status) {
  if (status == INVALID_ARGUMENT) return "invalid argument";
  return status ? "invalid usage" : "no error";
}

const char *ncclGetLastError(void *communicator) { return ""; }

NcclStatus ncclGetUniqueId(UniqueId *id) {
  *id = (UniqueId){"virtual"};
  return DONE;
}

NcclStatus ncclCommInitRank(Communicator **made, int size, UniqueId id, int rank) {
  if (rank < 0 || rank >= size) return INVALID_ARGUMENT;
  *made = malloc(sizeof **made);
  **made = (Communicator){size, rank, vg_current_device()};
  return DONE;
}
NcclStatus ncclCommInitRankConfig(Communicator **, int, UniqueId, int) SAME_AS(ncclCommInitRank);

#define PROPERTY(function, expression) \
  NcclStatus function(Communicator *own, int *value) { return *value = expression, DONE; }

PROPERTY(ncclCommCount, own->size)
PROPERTY(ncclCommUserRank, own->rank)
PROPERTY(ncclCommCuDevice, own->device)
PROPERTY(ncclCommGetAsyncError, DONE)

static NcclStatus launch(int peer, const Communicator *communicator, Stream *stream) {
  if (!communicator || peer < 0 || peer >= communicator->size) return INVALID_ARGUMENT;
  vg_captures_work(stream);
  vg_count_launch();
  return DONE;
}

NcclStatus ncclAllGather(void *from, void *to, size_t count, int type, Communicator *communicator,
                         Stream *stream) {
  return launch(0, communicator, stream);
}

NcclStatus ncclAllReduce(void *from, void *to, size_t count, int type, int operation,
                         Communicator *communicator, Stream *stream) {
  return launch(0, communicator, stream);
}
NcclStatus ncclReduceScatter(void *, void *, size_t, int, int, Communicator *, Stream *)
    SAME_AS(ncclAllReduce);

NcclStatus ncclBroadcast(void *from, void *to, size_t count, int type, int root,
                         Communicator *communicator, Stream *stream) {
  return launch(root, communicator, stream);
}

NcclStatus ncclReduce(void *from, void *to, size_t count, int type, int operation, int root,
                      Communicator *communicator, Stream *stream) {
  return launch(root, communicator, stream);
}

NcclStatus ncclSend(void *buffer, size_t count, int type, int peer, Communicator *communicator,
                    Stream *stream) {
  return launch(peer, communicator, stream);
}
NcclStatus ncclRecv(void *, size_t, int, int, Communicator *, Stream *) SAME_AS(ncclSend);
NcclStatus ncclBcast(void *, size_t, int, int, Communicator *, Stream *) SAME_AS(ncclSend);
