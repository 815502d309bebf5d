/* NCCL, over the card's own messages. Source: nccl.h. */
#include "card.h"
#include "ptx/formats.c"

#include <sys/random.h>

typedef enum { DONE = 0, CUDA_FAILED = 1, INVALID_ARGUMENT = 4 } NcclStatus;

typedef struct {
  char name[128];
} UniqueId;

NcclStatus ncclGetVersion(int *version) {
  *version = LIBRARY_VERSION;
  return DONE;
}

const char *ncclGetErrorString(NcclStatus status) {
  if (status == CUDA_FAILED) return "unhandled cuda error";
  if (status == INVALID_ARGUMENT) return "invalid argument";
  return status ? "invalid usage" : "no error";
}

const char *ncclGetLastError(void *communicator) { return ""; }

NcclStatus ncclGetUniqueId(UniqueId *id) {
  uint64_t number;
  *id = (UniqueId){""};
  if (getrandom(&number, sizeof number, 0) != sizeof number) return CUDA_FAILED;
  sprintf(id->name, "nccl-%lx", number);
  return DONE;
}

NcclStatus ncclCommInitRank(Communicator **made, int size, UniqueId id, int rank) {
  return (*made = vg_join(id.name, rank, size)) ? DONE : INVALID_ARGUMENT;
}
NcclStatus ncclCommInitRankConfig(Communicator **, int, UniqueId, int) SAME_AS(ncclCommInitRank);

#define PROPERTY(function, expression) \
  NcclStatus function(Communicator *own, int *value) { return *value = expression, DONE; }

PROPERTY(ncclCommCount, own->size)
PROPERTY(ncclCommUserRank, own->rank)
PROPERTY(ncclCommCuDevice, own->device)
PROPERTY(ncclCommGetAsyncError, DONE)

/* Reductions. */

static const Type TYPES[] = {S8, U8, S32, U32, S64, U64, F16, F32, F64, BF16, E4M3, E5M2};
enum { SUM, PRODUCT, MOST, LEAST, MEAN, NO_REDUCTION };

#define COMBINED(operation, a, b)         \
  (operation == PRODUCT ? a * b           \
   : operation == MOST  ? (a > b ? a : b) \
   : operation == LEAST ? (a < b ? a : b) \
                        : a + b)

static uint64_t combined(uint64_t a, uint64_t b, Type type, int operation, int divisor) {
  if (is_float(type)) {
    double x = type == F64 ? double_of(a) : value_of(a, type),
           y = type == F64 ? double_of(b) : value_of(b, type);
    double result = COMBINED(operation, x, y) / divisor;
    return type == F64 ? bits_of_double(result) : bits_for(result, type, TO_NEAREST, false);
  }
  if (!FORMATS[type].is_signed) return COMBINED(operation, a, b) / divisor;
  int unused = 64 - FORMATS[type].bits;
  __int128 x = (int64_t)(a << unused) >> unused, y = (int64_t)(b << unused) >> unused;
  return COMBINED(operation, x, y) / divisor;
}

/* Each collective is a set of messages. A rank sends all of its own, and then receives. */

enum { EVERY_RANK = -1, NO_RANK = -2 };

typedef struct {
  Communicator *own;
  const char *from;
  char *to;
  size_t count;
  int type, operation;
  int receivers, senders;   /* a rank, or one of the two above */
  bool scatters, gathers;   /* whether each rank has its own piece of `from`, or of `to` */
} Exchange;

static size_t bytes_of(const Exchange *exchange) {
  return exchange->count * FORMATS[TYPES[exchange->type]].bits / 8;
}
static bool is_among(int rank, int ranks) { return ranks == EVERY_RANK || ranks == rank; }

static void send_all(void *details) {
  const Exchange *exchange = details;
  size_t size = bytes_of(exchange);
  for (int peer = 0; peer < exchange->own->size; peer++)
    if (is_among(peer, exchange->receivers))
      vg_send(exchange->own, peer, exchange->from + exchange->scatters * peer * size, size);
}

static void reduce_from(const Exchange *exchange, int peer) {
  Type type = TYPES[exchange->type];
  size_t size = bytes_of(exchange), width = FORMATS[type].bits / 8;
  int divisor = exchange->operation == MEAN && peer == exchange->own->size - 1 ? peer + 1 : 1;
  char *theirs = calloc(1, size);
  if (vg_receive(exchange->own, peer, theirs, size) || exchange->operation != SUM)
    for (size_t at = 0; at < size; at += width) {
      uint64_t a = 0, b = 0;
      memcpy(&a, exchange->to + at, width);
      memcpy(&b, theirs + at, width);
      a = combined(a, b, type, exchange->operation, divisor);
      memcpy(exchange->to + at, &a, width);
    }
  free(theirs);
}

static void receive_all(void *details) {
  const Exchange *exchange = details;
  size_t size = bytes_of(exchange);
  for (int peer = 0; peer < exchange->own->size; peer++) {
    char *to = exchange->to + exchange->gathers * peer * size;
    if (!is_among(peer, exchange->senders)) continue;
    if (peer && exchange->operation != NO_REDUCTION)
      reduce_from(exchange, peer);
    else if (!vg_receive(exchange->own, peer, to, size))
      vg_clear(to, size);
  }
}

/* In a group every send comes before any receive, or two ranks might wait for each other. */
typedef struct {
  Exchange exchange;
  Stream *stream;
} Receipt;

static _Thread_local LIST(Receipt) receipts;
static _Thread_local int open_groups;

NcclStatus ncclGroupStart(void) { return open_groups++, DONE; }

NcclStatus ncclGroupEnd(void) {
  if (--open_groups) return DONE;
  for (Receipt *each = receipts.items; each < receipts.items + receipts.count; each++)
    vg_submit(each->stream, receive_all, &each->exchange, sizeof each->exchange);
  receipts.count = 0;
  return vg_fault ? CUDA_FAILED : DONE;
}

static NcclStatus submit(Exchange exchange, int peer, Stream *stream) {
  if (!exchange.own || peer < 0 || peer >= exchange.own->size) return INVALID_ARGUMENT;
  if ((unsigned)exchange.type >= COUNT(TYPES) || exchange.operation > NO_REDUCTION)
    return INVALID_ARGUMENT;
  vg_count_launch();
  ncclGroupStart();
  vg_submit(stream, send_all, &exchange, sizeof exchange);
  APPEND(receipts, (Receipt){exchange, stream});
  return ncclGroupEnd();
}

static int if_root(const Communicator *own, int root) {
  return own && own->rank == root ? EVERY_RANK : NO_RANK;
}

NcclStatus ncclAllGather(void *from, void *to, size_t count, int type, Communicator *own,
                         Stream *stream) {
  return submit(
      (Exchange){own, from, to, count, type, NO_REDUCTION, EVERY_RANK, EVERY_RANK, false, true}, 0,
      stream);
}

NcclStatus ncclAlltoAll(void *from, void *to, size_t count, int type, Communicator *own,
                        Stream *stream) {
  Exchange all = {own, from, to, count, type, NO_REDUCTION, EVERY_RANK, EVERY_RANK, true, true};
  return submit(all, 0, stream);
}

NcclStatus ncclAllReduce(void *from, void *to, size_t count, int type, int operation,
                         Communicator *own, Stream *stream) {
  return submit(
      (Exchange){own, from, to, count, type, operation, EVERY_RANK, EVERY_RANK, false, false}, 0,
      stream);
}

NcclStatus ncclReduceScatter(void *from, void *to, size_t count, int type, int operation,
                             Communicator *own, Stream *stream) {
  return submit(
      (Exchange){own, from, to, count, type, operation, EVERY_RANK, EVERY_RANK, true, false}, 0,
      stream);
}

NcclStatus ncclBroadcast(void *from, void *to, size_t count, int type, int root, Communicator *own,
                         Stream *stream) {
  return submit(
      (Exchange){own, from, to, count, type, NO_REDUCTION, if_root(own, root), root, false, false},
      root, stream);
}

NcclStatus ncclBcast(void *buffer, size_t count, int type, int root, Communicator *own,
                     Stream *stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, own, stream);
}

NcclStatus ncclReduce(void *from, void *to, size_t count, int type, int operation, int root,
                      Communicator *own, Stream *stream) {
  return submit(
      (Exchange){own, from, to, count, type, operation, root, if_root(own, root), false, false},
      root, stream);
}

NcclStatus ncclSend(void *from, size_t count, int type, int peer, Communicator *own,
                    Stream *stream) {
  return submit((Exchange){own, from, NULL, count, type, NO_REDUCTION, peer, NO_RANK, false, false},
                peer, stream);
}

NcclStatus ncclRecv(void *to, size_t count, int type, int peer, Communicator *own, Stream *stream) {
  return submit((Exchange){own, NULL, to, count, type, NO_REDUCTION, NO_RANK, peer, false, false},
                peer, stream);
}
