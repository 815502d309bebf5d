/* A kernel's attributes, and how many of its blocks fit a multiprocessor. */
#include "card.h"

/* Source: cuda_occupancy.h. Registers go to a warp in units of 256, from one of four partitions. */
static int warps_by_registers(const Kernel *kernel) {
  if (!kernel->demands.registers) return vg_attribute(DEVICE_MAX_THREADS_PER_MULTIPROCESSOR) / 32;
  int partitions = CARD_CAPABILITY == 60 ? 2 : 4;
  int per_warp = round_up(32 * kernel->demands.registers, 256);
  return vg_attribute(DEVICE_MAX_REGISTERS_PER_MULTIPROCESSOR) / partitions / per_warp * partitions;
}

static int lesser(int one, int other) { return one < other ? one : other; }

int vg_most_threads(const Kernel *kernel) {
  int most = lesser(vg_attribute(DEVICE_MAX_THREADS_PER_BLOCK), 32 * warps_by_registers(kernel));
  if (kernel->demands.most_threads) most = lesser(most, kernel->demands.most_threads);
  if (volume(kernel->demands.block)) most = lesser(most, volume(kernel->demands.block));
  return most;
}

/* Source: cuda_occupancy.h. */
int vg_blocks_per_multiprocessor(const Kernel *kernel, uint64_t threads, size_t shared_memory) {
  if (!threads || threads > (uint64_t)vg_most_threads(kernel)) return 0;
  if (shared_memory > (size_t)kernel->most_dynamic_shared_memory) return 0;
  int warps = round_up(threads, 32) / 32;
  int blocks = vg_attribute(DEVICE_MAX_BLOCKS_PER_MULTIPROCESSOR);
  blocks = lesser(blocks, vg_attribute(DEVICE_MAX_THREADS_PER_MULTIPROCESSOR) / 32 / warps);
  blocks = lesser(blocks, warps_by_registers(kernel) / warps);
  shared_memory += kernel->demands.shared_memory;
  shared_memory += vg_attribute(DEVICE_RESERVED_SHARED_MEMORY_PER_BLOCK);
  if (!shared_memory) return blocks;
  shared_memory = round_up(shared_memory, CARD_CAPABILITY < 80 ? 256 : 128);
  return lesser(blocks, vg_attribute(DEVICE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) / shared_memory);
}

Status vg_cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, Kernel *kernel, int threads,
                                                      size_t shared_memory) {
  Status status = vg_load_kernel(kernel, false);
  if (!status) *blocks = vg_blocks_per_multiprocessor(kernel, threads, shared_memory);
  return status;
}
Status vg_cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *, Kernel *, int, size_t)
    SAME_AS(vg_cuOccupancyMaxActiveBlocksPerMultiprocessor);

static Refusal refusal_of(const Kernel *kernel, const char *rule) {
  return (Refusal){.rule = rule, .library = kernel->module->library, .kernel = kernel->name};
}

static Status load_for_attribute(Kernel *kernel, int attribute) {
  Status status = vg_load_kernel(kernel, false);
  if (status || (attribute >= 0 && DRIVER_KNOWS_FUNCTION_ATTRIBUTE(attribute))) return status;
  return vg_refuse(refusal_of(kernel, "driver"), INVALID_VALUE,
                   "driver %s does not know the function attribute %d", DRIVER_NAME, attribute);
}

Status vg_cuFuncGetAttribute(int *value, int attribute, Kernel *kernel) {
  Status status = load_for_attribute(kernel, attribute);
  if (status) return status;
  const Demands *demands = &kernel->demands;
  const Code *code = &kernel->module->code;
  switch (attribute) {
    case FUNCTION_MAX_THREADS_PER_BLOCK: *value = vg_most_threads(kernel); break;
    case FUNCTION_SHARED_SIZE_BYTES: *value = demands->shared_memory; break;
    case FUNCTION_NUM_REGS: *value = demands->registers; break;
    case FUNCTION_PTX_VERSION: *value = code->architecture; break;
    case FUNCTION_BINARY_VERSION:
      *value = code->is_ptx ? CARD_CAPABILITY : code->architecture;
      break;
    case FUNCTION_MAX_DYNAMIC_SHARED_SIZE_BYTES: *value = kernel->most_dynamic_shared_memory; break;
    case FUNCTION_PREFERRED_SHARED_MEMORY_CARVEOUT: *value = kernel->carveout; break;
    case FUNCTION_CLUSTER_SIZE_MUST_BE_SET: *value = volume(demands->cluster) != 0; break;
    case FUNCTION_REQUIRED_CLUSTER_WIDTH: *value = demands->cluster.x; break;
    case FUNCTION_REQUIRED_CLUSTER_HEIGHT: *value = demands->cluster.y; break;
    case FUNCTION_REQUIRED_CLUSTER_DEPTH: *value = demands->cluster.z; break;
    case FUNCTION_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: *value = kernel->allows_large_clusters; break;
    case FUNCTION_CLUSTER_SCHEDULING_POLICY_PREFERENCE: *value = kernel->cluster_policy; break;
    /* These steer only tuning and statistics. */
    case FUNCTION_CONST_SIZE_BYTES:
    case FUNCTION_LOCAL_SIZE_BYTES:
    case FUNCTION_CACHE_MODE_CA: *value = 0; break;
    default: return vg_unimplemented(CALLER, "the function attribute %d", attribute);
  }
  return SUCCESS;
}
Status vg_cuKernelGetAttribute(int *, int, Kernel *) SAME_AS(vg_cuFuncGetAttribute);

/* Source: the Driver API, cuFuncSetAttribute. */
static Status opt_in_to_shared_memory(Kernel *kernel, int bytes) {
  int most = vg_attribute(DEVICE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  long wanted = (long)bytes + kernel->demands.shared_memory;
  if (bytes < 0 || wanted > most)
    return vg_refuse(refusal_of(kernel, "shared-memory"), INVALID_VALUE,
                     "it asks for %ld bytes of shared memory, and the card gives a block %d",
                     wanted, most);
  kernel->most_dynamic_shared_memory = bytes;
  return SUCCESS;
}

Status vg_cuFuncSetAttribute(Kernel *kernel, int attribute, int value) {
  Status status = load_for_attribute(kernel, attribute);
  if (status) return status;
  switch (attribute) {
    case FUNCTION_MAX_DYNAMIC_SHARED_SIZE_BYTES: return opt_in_to_shared_memory(kernel, value);
    case FUNCTION_PREFERRED_SHARED_MEMORY_CARVEOUT: kernel->carveout = value; break;
    case FUNCTION_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: kernel->allows_large_clusters = value; break;
    case FUNCTION_CLUSTER_SCHEDULING_POLICY_PREFERENCE: kernel->cluster_policy = value; break;
    default: return vg_unimplemented(CALLER, "setting the function attribute %d", attribute);
  }
  return SUCCESS;
}

Status vg_cuKernelSetAttribute(int attribute, int value, Kernel *kernel, int device) {
  return vg_cuFuncSetAttribute(kernel, attribute, value);
}
