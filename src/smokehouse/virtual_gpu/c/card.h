/* What the parts of the virtual card share.
 *
 * card/ is the driver. A function named vg_cuX is the driver's cuX: libcuda.so.1 is generated, and
 * jumps to it. The prefix keeps a function from programs whose driver version lacks it.
 * libraries/ holds the runtime, NVML and NVIDIA's libraries, which stand on the driver as NVIDIA's
 * do.
 *
 * No header of NVIDIA's is needed to compile this. The tests hold its layouts against theirs.
 */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "description.h" /* Generated: the card, its driver, and the numbers of attributes. */
#include "executor.h"

#define CALLER __builtin_return_address(0)
#define SAME_AS(function) __attribute__((alias(#function)))

/* The driver and the runtime number their errors alike. */
typedef enum {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_CONFIGURATION = 9,
  INSUFFICIENT_DRIVER = 35,
  MISSING_CONFIGURATION = 52,
  INVALID_DEVICE_FUNCTION = 98,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  NO_BINARY_FOR_GPU = 209,
  PEER_ACCESS_UNSUPPORTED = 217,
  UNSUPPORTED_PTX_VERSION = 222,
  FILE_NOT_FOUND = 301,
  INVALID_HANDLE = 400,
  ILLEGAL_STATE = 401,
  NOT_FOUND = 500,
  ILLEGAL_ADDRESS = 700,
  LAUNCH_OUT_OF_RESOURCES = 701,
  ASSERT = 710,
  MEMORY_NOT_REGISTERED = 713,
  MISALIGNED_ADDRESS = 716,
  LAUNCH_FAILED = 719,
  COOPERATIVE_LAUNCH_TOO_LARGE = 720,
  NOT_SUPPORTED = 801,
  SYSTEM_DRIVER_MISMATCH = 803,
  COMPAT_NOT_SUPPORTED_ON_DEVICE = 804,
  CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED = 901,
  INVALID_CLUSTER_SIZE = 912,
} Status;

/* compat.c */
extern bool vg_uses_compat;
Status vg_driver_status(void);

/* errors.c */

typedef struct {
  Status status;
  const char *driver_name, *runtime_name, *text;
} Error;

const Error *vg_error(Status status);

/* log.c */

typedef struct {
  const char *rule;    /* which of the card's rules was broken; log.py knows them */
  const char *library; /* the file that holds the kernel, or that made the call */
  const char *kernel;
  bool is_launch; /* Work was lost, where another refusal may only answer a question. */
} Refusal;

const char *vg_library_at(const void *address);
void vg_log_kernel(const char *library, const char *name);
void vg_log_work(const char *how, const char *name); /* executed, by_reference or only_launched */
void vg_count_launch(void);
bool vg_is_warming_up(void);
const char *vg_log_folder(void);
void vg_log_refusal(Refusal refusal, const char *error, const char *reason);
Status vg_refuse(Refusal refusal, Status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
Status vg_unimplemented(const void *caller, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* device.c */

int vg_attribute(int attribute);
int vg_visible_devices(void);
int vg_card_of(int device);
void vg_write_uuid(unsigned char uuid[16], int card);
int vg_current_device(void);
Status vg_set_device(int device);
void vg_activate_context(void);
Status vg_cuDeviceCanAccessPeer(int *can, int device, int peer);
Status vg_device_attribute(int *value, int attribute, int device, const void *caller);

/* memory.c */

typedef enum { UNKNOWN_MEMORY, HOST_MEMORY, DEVICE_MEMORY } MemoryKind;

typedef struct {
  size_t size;
  int process, file;
  char room[48];
} SharedMemory; /* CUipcMemHandle */

MemoryKind vg_kind_of_memory(const void *address);
Span vg_allocation_at(uint64_t address);
bool vg_is_allocated(const char *start, size_t size);
bool vg_is_shared(const void *address); /* with another process */
int vg_device_of_memory(const void *address);
Status vg_cuIpcGetMemHandle(SharedMemory *handle, void *address);
Status vg_cuIpcOpenMemHandle_v2(void **address, SharedMemory handle, unsigned flags);
Status vg_cuMemAlloc_v2(void **address, size_t size);
Status vg_cuMemFree_v2(void *address);
Status vg_cuMemGetInfo_v2(size_t *available, size_t *total);
Status vg_cuMemHostAlloc(void **address, size_t size, unsigned flags);
Status vg_cuMemHostRegister_v2(void *address, size_t size, unsigned flags);
Status vg_cuMemHostUnregister(void *address);
Status vg_cuMemHostGetDevicePointer_v2(void **on_device, void *on_host, unsigned flags);

/* copies.c */

void vg_clear(char *start, size_t size);
bool vg_is_zero(const char *start, size_t size, uint64_t ignored_bits);
void vg_copy(char *to, const char *from, size_t size);

/* work.c */

typedef struct Stream Stream;
typedef void Work(void *details);

extern Status vg_fault; /* Once a kernel has faulted, every later call gives its error. */

Status vg_submit(Stream *stream, Work *work, const void *details, size_t size);
Status vg_only_launch(Stream *stream, const char *name);
bool vg_is_answered(void);
void vg_note_reading(void);
void vg_note_refusal(void);
void vg_raise_fault(Status status, const char *kernel, const char *reason);

/* weightless.c */

bool vg_is_weightless(void);

/* collectives.c */

typedef struct Communicator {
  int size, rank, device;
  char name[64];
  uint64_t sent[CARD_COUNT], received[CARD_COUNT];
} Communicator;

Communicator *vg_join(const char *name, int rank, int size);
void vg_send(Communicator *own, int peer, const void *bytes, size_t size);
bool vg_receive(Communicator *own, int peer, void *bytes, size_t size); /* false for all zeros */

/* streams.c */

typedef struct Event Event;
typedef struct Graph Graph;

bool vg_captures(Stream *stream, Work *work, const void *details, size_t size);
Stream *vg_capturing_stream(void); /* of this thread, or NULL */
Status vg_cuGraphLaunch(Graph *graph, Stream *stream);
Status vg_cuEventSynchronize(Event *event);
Status vg_cuStreamCreateWithPriority(Stream **stream, unsigned flags, int priority);
Status vg_cuStreamDestroy_v2(Stream *stream);
Status vg_cuStreamGetPriority(Stream *stream, int *priority);
Status vg_cuCtxGetStreamPriorityRange(int *least, int *greatest);
Status vg_cuStreamSynchronize(Stream *stream);
Status vg_cuCtxSynchronize(void);
Status vg_cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags);
Status vg_cuEventCreate(Event **event, unsigned flags);
Status vg_cuEventDestroy_v2(Event *event);
Status vg_cuEventRecord(Event *event, Stream *stream);
Status vg_cuEventElapsedTime(float *milliseconds, Event *start, Event *end);
Status vg_cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument);
Status vg_cuStreamBeginCapture_v2(Stream *stream, int mode);
Status vg_cuStreamEndCapture(Stream *stream, Graph **graph);
Status vg_cuThreadExchangeStreamCaptureMode(int *mode);
Status vg_cuStreamGetCaptureInfo_v3(Stream *stream, int *status, uint64_t *id, Graph **graph,
                                    void **nodes, void **edges, size_t *node_count);
Status vg_cuGraphGetNodes(Graph *graph, void **nodes, size_t *count);
Status vg_cuGraphInstantiateWithFlags(Graph **runnable, Graph *graph, unsigned long long flags);
Status vg_cuMemcpyAsync(void *to, const void *from, size_t size, Stream *stream);
Status vg_cuMemsetD8Async(void *start, unsigned char value, size_t size, Stream *stream);

/* What the compiler recorded of a kernel. A shape that it does not demand is all zeros. */
typedef struct {
  int registers; /* 0 in PTX, which has yet to be compiled */
  int shared_memory;
  int most_threads;
  Shape block, cluster;
  int toolkit; /* 13000 for CUDA 13.0; 0 where it is not recorded */
} Demands;

/* One build of a source file, for one architecture. */
typedef struct {
  bool is_ptx, is_from_fatbin;
  int architecture;
  char suffix; /* 'a', 'f' or 0 */
  int ptx_version;
  char *bytes;
  size_t size;
} Code;

/* fatbin.c, cubin.c and ptx.c */

Status vg_choose_code(const void *image, Code *chosen, char *reason, size_t room);
Code vg_describe_cubin(const void *cubin);
bool vg_demands_in_cubin(const Code *code, const char *kernel, Demands *demands);
const char *vg_kernel_in_cubin(const Code *code, unsigned number);
Span vg_section_of(const Code *cubin, const char *name);
Code vg_describe_ptx(const char *text);
bool vg_demands_in_ptx(const Code *code, const char *kernel, Demands *demands);

/* modules.c */

typedef struct Kernel Kernel;

typedef struct {
  const char *library;
  const void *image;
  bool is_loaded;
  Status status; /* of its loading */
  char *reason;  /* why it did not load */
  Code code;
  Kernel *fetched; /* by name, through the driver */
} Module;

struct Kernel {
  Module *module;
  const char *name;
  Kernel *next;
  bool is_loaded, is_logged, is_decoded;
  Program *program; /* if Triton compiled it */
  Status decoding, compiling;
  Demands demands;
  int most_dynamic_shared_memory, carveout, cluster_policy;
  bool allows_large_clusters;
};

Module *vg_register_module(const void *image);
void vg_register_kernel(Module *module, const void *host_function, const char *name);
Kernel *vg_kernel_of(const void *handle);
Status vg_load_kernel(Kernel *kernel, bool is_launch);
Status vg_load_library(Module **module, const void *image, const void *caller);
Status vg_cuLibraryGetKernel(Kernel **kernel, Module *module, const char *name);
Status vg_cuModuleLoad(Module **module, const char *path);

/* lazy.c */

const char *vg_lazy_command(const Code *code);
Status vg_compile_kernel(Kernel *kernel, const char *program);

/* kernels.c */

int vg_most_threads(const Kernel *kernel);
int vg_blocks_per_multiprocessor(const Kernel *kernel, uint64_t threads, size_t shared_memory);
Status vg_cuFuncGetAttribute(int *value, int attribute, Kernel *kernel);
Status vg_cuFuncSetAttribute(Kernel *kernel, int attribute, int value);
Status vg_cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, Kernel *kernel, int threads,
                                                      size_t shared_memory);

/* launch.c */

typedef struct {
  int id;
  _Alignas(8) union {
    Shape shape;
    int number;
    char room[64];
  } value;
} LaunchAttribute;

typedef struct {
  Shape grid, block;
  size_t shared_memory;
  Stream *stream;
  const LaunchAttribute *attributes;
  unsigned attribute_count;
} Launch; /* laid out as the runtime's cudaLaunchConfig_t */

/* `bad_shape` is the error for a grid or a block out of bounds. Driver and runtime differ there. */
Status vg_launch(Kernel *kernel, const Launch *launch, void **arguments, Status bad_shape);
Status vg_largest_cluster(int *blocks, Kernel *kernel);
Status vg_active_clusters(int *clusters, Kernel *kernel, const Launch *launch);

/* execution.c */

Status vg_execute(Kernel *kernel, const Launch *launch, Shape cluster, void **arguments);

/* source_lines.c */

bool vg_find_source(const Code *cubin, int ptx_line, char *place, size_t room);
