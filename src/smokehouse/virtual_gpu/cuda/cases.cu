// Asks a card for things that it must refuse, each beside a twin that it must accept, and prints a
// line for each: its name, a tab, and the answer. It is safe to run on a real card.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <string>

void (*units[32])();
int unit_count;

static void report(const char *name) {
  printf("%s\t%s\n", name, cudaGetErrorName(cudaGetLastError()));
}

static void report(const char *name, long value) { printf("%s\t%ld\n", name, value); }

// Every kernel is given a null pointer, and so does nothing.
__global__ void plain(float *data) {
  extern __shared__ float shared[];
  if (data) *data = shared[threadIdx.x];
}

__global__ void __launch_bounds__(128) bounded(float *data) {
  if (data) *data = 0;
}

__global__ void with_16_kib(float *data) {
  __shared__ float own[4096];
  if (!data) return;
  own[threadIdx.x] = *data;
  __syncthreads();
  *data = own[(int)data[1]];
}

__global__ void many_registers(volatile float *data) {
  if (!data) return;
  float held[100];
#pragma unroll
  for (int i = 0; i < 100; i++) held[i] = data[i];
#pragma unroll
  for (int i = 0; i < 100; i++) data[i] = held[99 - i];
}

static void limits(const cudaDeviceProp &card) {
  report("capability", 10 * card.major + card.minor);
  report("multiprocessors", card.multiProcessorCount);
  report("threads of a multiprocessor", card.maxThreadsPerMultiProcessor);
  report("blocks of a multiprocessor", card.maxBlocksPerMultiProcessor);
  report("shared memory of a multiprocessor", card.sharedMemPerMultiprocessor);
  report("shared memory of a block", card.sharedMemPerBlockOptin);
  report("reserved shared memory", card.reservedSharedMemPerBlock);
  report("has clusters", card.clusterLaunch);
  cudaFuncAttributes attributes = {};
  cudaFuncGetAttributes(&attributes, with_16_kib);
  report("static shared memory", attributes.sharedSizeBytes);
  cudaFuncGetAttributes(&attributes, many_registers);
  report("registers", attributes.numRegs);
  report("threads that the registers allow", attributes.maxThreadsPerBlock);
  int blocks = 0;
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, with_16_kib, 128, 1000);
  report("blocks by shared memory", blocks);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, many_registers, 128, 0);
  report("blocks by registers", blocks);
  cudaGetLastError();
}

static void shapes() {
  plain<<<dim3(1, 65535), 1024>>>(nullptr), report("the largest grid and block");
  plain<<<dim3(1, 65536), 1>>>(nullptr), report("a grid too tall");
  plain<<<0, 1>>>(nullptr), report("an empty grid");
  plain<<<1, 1025>>>(nullptr), report("too many threads");
  plain<<<1, dim3(1, 1, 65)>>>(nullptr), report("a block too deep");
  bounded<<<1, 128>>>(nullptr), report("within its launch bounds");
  bounded<<<1, 129>>>(nullptr), report("past its launch bounds");
  many_registers<<<1, 256>>>(nullptr), report("enough registers");
  many_registers<<<1, 1024>>>(nullptr), report("too many registers");
}

static void shared_memory(int most) {
  auto opt_in = [](int bytes) {
    cudaFuncSetAttribute(with_16_kib, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  };
  int dynamic = most - 16384;
  with_16_kib<<<1, 1, 32768>>>(nullptr), report("48 KiB unasked");
  with_16_kib<<<1, 1, 32769>>>(nullptr), report("more than 48 KiB unasked");
  opt_in(dynamic + 1), report("opting in to too much");
  opt_in(dynamic), report("opting in to the most");
  with_16_kib<<<1, 1, dynamic>>>(nullptr), report("the most shared memory");
  with_16_kib<<<1, 1, dynamic + 1>>>(nullptr), report("too much shared memory");
}

static void launch_with(cudaLaunchAttribute attribute, unsigned blocks) {
  cudaLaunchConfig_t launch = {dim3(blocks), dim3(1024), 0, nullptr, &attribute, 1};
  cudaLaunchKernelEx(&launch, plain, nullptr);
}

static void groups_of_blocks(int multiprocessors) {
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {2, 1, 1};
  launch_with(cluster, 4), report("clusters of 2");
  launch_with(cluster, 3), report("a grid that clusters do not fill");
  cluster.val.clusterDim = {16, 1, 1};
  launch_with(cluster, 16), report("clusters of 16 unasked");
  cudaLaunchAttribute cooperative = {cudaLaunchAttributeCooperative};
  cooperative.val.cooperative = 1;
  launch_with(cooperative, multiprocessors), report("a cooperative launch");
  launch_with(cooperative, 3 * multiprocessors), report("a cooperative launch too large");
}

static void memory(size_t total) {
  void *block = nullptr;
  cudaMalloc(&block, total + 1), report("more than the card's memory");
  cudaMalloc(&block, total / 8), report("an eighth of its memory");
  int sent = 42, received = 0;
  cudaMemcpy(block, &sent, sizeof sent, cudaMemcpyHostToDevice);
  cudaMemcpy(&received, block, sizeof sent, cudaMemcpyDeviceToHost);
  report("a number copied there and back", received);
  cudaFree(block), report("freeing it");
}

static void capture(const char *name, bool waits) {
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaStreamCreate(&stream);
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  plain<<<1, 1, 0, stream>>>(nullptr);
  if (waits) cudaStreamSynchronize(stream), report("waiting during a capture");
  cudaStreamEndCapture(stream, &graph), report(name);
}

static void ptx_versions() {
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
  auto load = (decltype(&cuModuleLoadData))dlsym(driver, "cuModuleLoadData");
  for (std::string version : {"9.0", "9.2"}) {
    std::string ptx = ".version " + version + "\n.target sm_75\n.address_size 64\n";
    ptx += ".visible .entry nothing() { ret; }\n";
    CUmodule module;
    report(("PTX " + version).c_str(), load(&module, ptx.c_str()));
  }
}

// cuBLASLt's header is in no wheel that nvcc needs, so its functions are called by name.
template <typename... Arguments>
static int blas(const char *name, Arguments... arguments) {
  static void *library = dlopen("libcublasLt.so.13", RTLD_LAZY);
  auto function = (int (*)(Arguments...))(library ? dlsym(library, name) : nullptr);
  return function ? function(arguments...) : -1;
}

static void matrix_product(const char *name, cudaDataType input) {
  const int COMPUTE_32F = 68, TRANSPOSE_A = 3, transposed = 1;
  void *handle, *product, *factor, *result, *preference;
  blas("cublasLtCreate", &handle);
  blas("cublasLtMatmulDescCreate", &product, COMPUTE_32F, CUDA_R_32F);
  blas("cublasLtMatmulDescSetAttribute", product, TRANSPOSE_A, &transposed, sizeof transposed);
  blas("cublasLtMatrixLayoutCreate", &factor, input, 64L, 64L, 64L);
  blas("cublasLtMatrixLayoutCreate", &result, CUDA_R_32F, 64L, 64L, 64L);
  blas("cublasLtMatmulPreferenceCreate", &preference);
  long algorithm[16];
  int count;
  report(name, blas("cublasLtMatmulAlgoGetHeuristic", handle, product, factor, factor, result,
                    result, preference, 1, algorithm, &count));
}

int main() {
  cudaDeviceProp card;
  cudaError_t status = cudaGetDeviceProperties(&card, 0);
  report("starting");
  if (status) return 0;
  limits(card);
  for (int i = 0; i < unit_count; i++) units[i]();
  shapes();
  shared_memory(card.sharedMemPerBlockOptin);
  groups_of_blocks(card.multiProcessorCount);
  memory(card.totalGlobalMem);
  capture("a capture", false);
  capture("a capture that waited", true);
  ptx_versions();
  matrix_product("a product in float16", CUDA_R_16F);
  matrix_product("a product in bfloat16", CUDA_R_16BF);
  matrix_product("a product in fp8", CUDA_R_8F_E4M3);
}
