/* The CUDA runtime. It is compiled for each one that the stack has, with its LIBRARY_VERSION. */
#include "card.h"

static _Thread_local Status last_error;

/* Source: CUDA Compatibility, "Minor Version Compatibility". */
static Status start(void) {
  if (LIBRARY_VERSION / 1000 > DRIVER_CUDA / 1000)
    return vg_refuse((Refusal){.rule = "driver", .library = LIBRARY_PATH}, INSUFFICIENT_DRIVER,
                     "the runtime is CUDA %d's, and driver %s is for CUDA %d",
                     LIBRARY_VERSION / 1000, DRIVER_NAME, DRIVER_CUDA / 1000);
  return vg_fault ? vg_fault : vg_driver_status();
}

static Status remember(Status status) {
  if (status) last_error = status;
  return status;
}

/* Every call first starts the runtime, and leaves its error for cudaGetLastError. */
#define ANSWER(call) ({ Status started = start(); remember(started ? started : (call)); })

Status cudaPeekAtLastError(void) { return vg_fault ? vg_fault : last_error; }

Status cudaGetLastError(void) {
  Status status = cudaPeekAtLastError();
  last_error = SUCCESS;
  return status;
}

const char *cudaGetErrorName(Status status) { return vg_error(status)->runtime_name; }
const char *cudaGetErrorString(Status status) { return vg_error(status)->text; }

Status cudaRuntimeGetVersion(int *version) {
  *version = LIBRARY_VERSION;
  return SUCCESS;
}

Status cudaDriverGetVersion(int *version) {
  *version = DRIVER_CUDA;
  return SUCCESS;
}

Status vg_cuGetProcAddress_v2(const char *, void **, int, uint64_t, int *);

Status cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                        unsigned long long flags, int *result) {
  return ANSWER(vg_cuGetProcAddress_v2(name, function, version, flags, result));
}

Status cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                               int *result) {
  int version = LIBRARY_VERSION < DRIVER_CUDA ? LIBRARY_VERSION : DRIVER_CUDA;
  if (LIBRARY_VERSION < 12000) result = NULL; /* CUDA 11 has no such argument. */
  return cudaGetDriverEntryPointByVersion(name, function, version, flags, result);
}

/* The device. To ask which it is, or to choose it, works after a fault too. */

#define OF_DEVICE(call) (vg_fault ? (call) : ANSWER(call))

Status cudaGetDeviceCount(int *count) {
  Status status = OF_DEVICE(SUCCESS);
  *count = status ? 0 : vg_visible_devices();
  return status;
}

Status cudaGetDevice(int *device) {
  *device = vg_current_device();
  return OF_DEVICE(SUCCESS);
}

Status cudaSetDevice(int device) { return OF_DEVICE(vg_set_device(device)); }

Status cudaDeviceCanAccessPeer(int *can, int device, int peer) {
  return ANSWER(vg_cuDeviceCanAccessPeer(can, device, peer));
}

Status cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return ANSWER(CARD_HAS_NVLINK ? SUCCESS : PEER_ACCESS_UNSUPPORTED);
}

Status cudaDeviceGetAttribute(int *value, int attribute, int device) {
  return ANSWER(vg_device_attribute(value, attribute, device, CALLER));
}

void write_properties(void *properties, int card); /* properties.c */

Status cudaGetDeviceProperties(void *properties, int device) {
  write_properties(properties, vg_card_of(device));
  return ANSWER(vg_card_of(device) >= 0 ? SUCCESS : INVALID_DEVICE);
}
Status cudaGetDeviceProperties_v2(void *, int) SAME_AS(cudaGetDeviceProperties);

Status cudaDeviceGetPCIBusId(char *text, int room, int device) {
  snprintf(text, room, "0000:%02X:00.0", vg_attribute(DEVICE_PCI_BUS_ID) + vg_card_of(device));
  return ANSWER(SUCCESS);
}

Status cudaDeviceSynchronize(void) { return ANSWER(vg_cuCtxSynchronize()); }

/* Memory. */

Status cudaMalloc(void **address, size_t size) {
  vg_activate_context();
  return ANSWER(vg_cuMemAlloc_v2(address, size));
}

Status cudaFree(void *address) {
  vg_activate_context();
  return ANSWER(vg_cuMemFree_v2(address));
}
Status cudaFreeHost(void *) SAME_AS(cudaFree);

Status cudaHostAlloc(void **address, size_t size, unsigned flags) {
  return ANSWER(vg_cuMemHostAlloc(address, size, flags));
}

Status cudaMallocHost(void **address, size_t size) { return cudaHostAlloc(address, size, 0); }

Status cudaHostRegister(void *address, size_t size, unsigned flags) {
  return ANSWER(vg_cuMemHostRegister_v2(address, size, flags));
}

Status cudaHostUnregister(void *address) { return ANSWER(vg_cuMemHostUnregister(address)); }

Status cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned flags) {
  return ANSWER(vg_cuMemHostGetDevicePointer_v2(on_device, on_host, flags));
}

Status cudaIpcGetMemHandle(SharedMemory *handle, void *address) {
  return ANSWER(vg_cuIpcGetMemHandle(handle, address));
}

Status cudaIpcOpenMemHandle(void **address, SharedMemory handle, unsigned flags) {
  return ANSWER(vg_cuIpcOpenMemHandle_v2(address, handle, flags));
}
Status cudaIpcCloseMemHandle(void *) SAME_AS(cudaFree);

Status cudaMemGetInfo(size_t *available, size_t *total) {
  return ANSWER(vg_cuMemGetInfo_v2(available, total));
}

typedef struct {
  MemoryKind kind;
  int device;
  void *on_device, *on_host;
} PointerAttributes;

Status cudaPointerGetAttributes(PointerAttributes *attributes, void *address) {
  MemoryKind kind = vg_kind_of_memory(address);
  *attributes =
      (PointerAttributes){.kind = kind, .device = kind ? vg_device_of_memory(address) : -2};
  if (kind != UNKNOWN_MEMORY) attributes->on_device = address;
  if (kind != DEVICE_MEMORY) attributes->on_host = address;
  return ANSWER(SUCCESS);
}

Status cudaMemcpyAsync(void *to, const void *from, size_t size, int direction, Stream *stream) {
  return ANSWER(vg_cuMemcpyAsync(to, from, size, stream));
}

Status cudaMemcpy(void *to, const void *from, size_t size, int direction) {
  return cudaMemcpyAsync(to, from, size, direction, NULL);
}

Status cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                           Stream *stream) {
  return ANSWER(vg_cuMemcpyAsync(to, from, size, stream));
}

Status cudaMemcpy2DAsync(char *to, size_t to_pitch, const char *from, size_t from_pitch,
                         size_t width, size_t height, int direction, Stream *stream) {
  for (size_t row = 0; row < height; row++)
    vg_cuMemcpyAsync(to + row * to_pitch, from + row * from_pitch, width, stream);
  return ANSWER(SUCCESS);
}

Status cudaMemsetAsync(void *start_address, int value, size_t size, Stream *stream) {
  return ANSWER(vg_cuMemsetD8Async(start_address, value, size, stream));
}

Status cudaMemset(void *start_address, int value, size_t size) {
  return cudaMemsetAsync(start_address, value, size, NULL);
}

/* Streams, events and graphs. */

Status cudaStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) {
  return ANSWER(vg_cuStreamCreateWithPriority(stream, flags, priority));
}

Status cudaStreamCreateWithFlags(Stream **stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

Status cudaStreamCreate(Stream **stream) { return cudaStreamCreateWithFlags(stream, 0); }
Status cudaStreamDestroy(Stream *stream) { return ANSWER(vg_cuStreamDestroy_v2(stream)); }
Status cudaStreamSynchronize(Stream *stream) { return ANSWER(vg_cuStreamSynchronize(stream)); }
Status cudaStreamQuery(Stream *) SAME_AS(cudaStreamSynchronize);

Status cudaStreamGetPriority(Stream *stream, int *priority) {
  return ANSWER(vg_cuStreamGetPriority(stream, priority));
}

Status cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  return ANSWER(vg_cuCtxGetStreamPriorityRange(least, greatest));
}

Status cudaStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
  return ANSWER(vg_cuStreamWaitEvent(stream, event, flags));
}

Status cudaLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
  return ANSWER(vg_cuLaunchHostFunc(stream, function, argument));
}

Status cudaEventCreateWithFlags(Event **event, unsigned flags) {
  return ANSWER(vg_cuEventCreate(event, flags));
}

Status cudaEventCreate(Event **event) { return cudaEventCreateWithFlags(event, 0); }
Status cudaEventDestroy(Event *event) { return ANSWER(vg_cuEventDestroy_v2(event)); }

Status cudaEventRecord(Event *event, Stream *stream) {
  return ANSWER(vg_cuEventRecord(event, stream));
}
Status cudaEventRecordWithFlags(Event *, Stream *) SAME_AS(cudaEventRecord);

Status cudaEventSynchronize(Event *event) { return ANSWER(vg_cuEventSynchronize(event)); }
Status cudaEventQuery(Event *) SAME_AS(cudaEventSynchronize);

Status cudaEventElapsedTime(float *milliseconds, Event *first, Event *last) {
  return ANSWER(vg_cuEventElapsedTime(milliseconds, first, last));
}
Status cudaEventElapsedTime_v2(float *, Event *, Event *) SAME_AS(cudaEventElapsedTime);

Status cudaStreamBeginCapture(Stream *stream, int mode) {
  return ANSWER(vg_cuStreamBeginCapture_v2(stream, mode));
}

Status cudaStreamEndCapture(Stream *stream, Graph **graph) {
  return ANSWER(vg_cuStreamEndCapture(stream, graph));
}

Status cudaThreadExchangeStreamCaptureMode(int *mode) {
  return ANSWER(vg_cuThreadExchangeStreamCaptureMode(mode));
}

Status cudaStreamGetCaptureInfo_v3(Stream *stream, int *status, uint64_t *id, Graph **graph,
                                   void **nodes, void **edges, size_t *node_count) {
  return ANSWER(vg_cuStreamGetCaptureInfo_v3(stream, status, id, graph, nodes, edges, node_count));
}

Status cudaStreamGetCaptureInfo_v2(Stream *stream, int *status, uint64_t *id, Graph **graph,
                                   void **nodes, size_t *node_count) {
  return cudaStreamGetCaptureInfo_v3(stream, status, id, graph, nodes, NULL, node_count);
}

#if LIBRARY_VERSION >= 13000
Status cudaStreamGetCaptureInfo(Stream *, int *, uint64_t *, Graph **, void **, void **, size_t *)
    SAME_AS(cudaStreamGetCaptureInfo_v3);
#else
Status cudaStreamGetCaptureInfo(Stream *stream, int *status, uint64_t *id) {
  return cudaStreamGetCaptureInfo_v2(stream, status, id, NULL, NULL, NULL);
}
#endif

Status cudaStreamIsCapturing(Stream *stream, int *status) {
  return cudaStreamGetCaptureInfo_v2(stream, status, NULL, NULL, NULL, NULL);
}

Status cudaGraphGetNodes(Graph *graph, void **nodes, size_t *count) {
  return ANSWER(vg_cuGraphGetNodes(graph, nodes, count));
}

Status cudaGraphInstantiate(Graph **runnable, Graph *graph) {
  return ANSWER(vg_cuGraphInstantiateWithFlags(runnable, graph, 0));
}
Status cudaGraphInstantiateWithFlags(Graph **, Graph *) SAME_AS(cudaGraphInstantiate);

Status cudaGraphLaunch(Graph *graph, Stream *stream) {
  return ANSWER(vg_cuGraphLaunch(graph, stream));
}

/* Kernels. nvcc writes the calls that begin with two underscores into every program. */

Module *__cudaRegisterFatBinary(const void *image) { return vg_register_module(image); }

void __cudaRegisterFunction(Module *module, const void *host_function, char *unused,
                            const char *name) {
  vg_register_kernel(module, host_function, name);
}

/* The arguments of a <<<...>>> may themselves launch kernels. */
static _Thread_local Launch pending[16];
static _Thread_local size_t pending_count;

unsigned __cudaPushCallConfiguration(Shape grid, Shape block, size_t shared_memory,
                                     Stream *stream) {
  if (pending_count == COUNT(pending)) return vg_unimplemented(CALLER, "launches nested so deep");
  pending[pending_count++] = (Launch){grid, block, shared_memory, stream, NULL, 0};
  return SUCCESS;
}

Status __cudaPopCallConfiguration(Shape *grid, Shape *block, size_t *shared_memory,
                                  Stream **stream) {
  if (!pending_count) return remember(MISSING_CONFIGURATION);
  Launch launch = pending[--pending_count];
  *grid = launch.grid;
  *block = launch.block;
  *shared_memory = launch.shared_memory;
  *stream = launch.stream;
  return SUCCESS;
}

/* A function that is unknown here was registered with a runtime that its library carries along. */
#define WITH_KERNEL(handle, call)                                                 \
  ANSWER(({                                                                       \
    Kernel *kernel = vg_kernel_of(handle);                                        \
    kernel ? (call) : vg_unimplemented(CALLER, "a kernel of another runtime's"); \
  }))

Status cudaGetKernel(Kernel **found, const void *function) {
  return WITH_KERNEL(function, (*found = kernel, SUCCESS));
}
Status cudaGetFuncBySymbol(Kernel **, const void *) SAME_AS(cudaGetKernel);

Status __cudaGetKernel(Kernel **found, const void *function) {
  *found = vg_kernel_of(function);
  return *found ? SUCCESS : INVALID_DEVICE_FUNCTION;
}

Status cudaLaunchKernelExC(const Launch *launch, const void *function, void **arguments) {
  return WITH_KERNEL(function, vg_launch(kernel, launch, arguments, INVALID_CONFIGURATION));
}

Status cudaLaunchKernel(const void *function, Shape grid, Shape block, void **arguments,
                        size_t shared_memory, Stream *stream) {
  Launch launch = {grid, block, shared_memory, stream, NULL, 0};
  return cudaLaunchKernelExC(&launch, function, arguments);
}
Status __cudaLaunchKernel(const void *, Shape, Shape, void **, size_t, Stream *)
    SAME_AS(cudaLaunchKernel);

Status cudaLaunchCooperativeKernel(const void *function, Shape grid, Shape block, void **arguments,
                                   size_t shared_memory, Stream *stream) {
  LaunchAttribute cooperative = {.id = LAUNCH_COOPERATIVE, .value.number = 1};
  Launch launch = {grid, block, shared_memory, stream, &cooperative, 1};
  return cudaLaunchKernelExC(&launch, function, arguments);
}

Status cudaFuncSetAttribute(const void *function, int attribute, int value) {
  return WITH_KERNEL(function, vg_cuFuncSetAttribute(kernel, attribute, value));
}
Status cudaKernelSetAttributeForDevice(const void *, int, int) SAME_AS(cudaFuncSetAttribute);

typedef struct {
  size_t sizes[3];
  int numbers[13]; /* CUDA 11 has the first seven. */
} FunctionAttributes;

static Status read_attributes(FunctionAttributes *into, Kernel *kernel) {
  static const int SIZES[] = {FUNCTION_SHARED_SIZE_BYTES, FUNCTION_CONST_SIZE_BYTES,
                              FUNCTION_LOCAL_SIZE_BYTES};
  Status status = vg_cuFuncGetAttribute(&into->numbers[0], FUNCTION_MAX_THREADS_PER_BLOCK, kernel);
  if (status) return status;
  for (size_t i = 0; i < COUNT(SIZES); i++) {
    int size;
    vg_cuFuncGetAttribute(&size, SIZES[i], kernel);
    into->sizes[i] = size;
  }
  /* The fields then follow the driver's numbering, but for the last two, which are swapped. */
  int last = LIBRARY_VERSION < 12000 ? 6 : 10;
  for (int i = 1; i <= last; i++)
    vg_cuFuncGetAttribute(&into->numbers[i], FUNCTION_NUM_REGS + i - 1, kernel);
  if (LIBRARY_VERSION >= 12000) {
    into->numbers[11] = kernel->cluster_policy;
    into->numbers[12] = kernel->allows_large_clusters;
  }
  return SUCCESS;
}

Status cudaFuncGetAttributes(FunctionAttributes *attributes, const void *function) {
  return WITH_KERNEL(function, read_attributes(attributes, kernel));
}

Status cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function, int threads,
                                                     size_t shared_memory) {
  return WITH_KERNEL(function, vg_cuOccupancyMaxActiveBlocksPerMultiprocessor(
                                   blocks, kernel, threads, shared_memory));
}
Status cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *, const void *, int, size_t)
    SAME_AS(cudaOccupancyMaxActiveBlocksPerMultiprocessor);

Status cudaOccupancyMaxActiveClusters(int *clusters, const void *function, const Launch *launch) {
  return WITH_KERNEL(function, vg_active_clusters(clusters, kernel, launch));
}

Status cudaOccupancyMaxPotentialClusterSize(int *blocks, const void *function) {
  return WITH_KERNEL(function, vg_largest_cluster(blocks, kernel));
}

Status cudaLibraryLoadData(Module **library, const void *image) {
  return ANSWER(vg_load_library(library, image, CALLER));
}

Status cudaLibraryGetKernel(Kernel **kernel, Module *library, const char *name) {
  return ANSWER(vg_cuLibraryGetKernel(kernel, library, name));
}
