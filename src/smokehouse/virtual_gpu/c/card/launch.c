/* Whether the card would accept a launch.
 *
 * The limits are in the Programming Guide, "Technical Specifications per Compute Capability", and
 * the errors in the Driver API, cuLaunchKernelEx and CUresult. A rule with another source names it.
 */
#include "card.h"

#define REFUSE(broken_rule, ...) \
  vg_refuse((Refusal){broken_rule, kernel->module->library, kernel->name, true}, __VA_ARGS__)

enum { PORTABLE_CLUSTER = 8, LARGEST_CLUSTER = 16 };

static const LaunchAttribute *attribute_of(const Launch *launch, int id) {
  for (unsigned i = 0; i < launch->attribute_count; i++)
    if (launch->attributes[i].id == id) return &launch->attributes[i];
  return NULL;
}

static Status judge_attributes(const Kernel *kernel, const Launch *launch) {
  for (unsigned i = 0; i < launch->attribute_count; i++) {
    int id = launch->attributes[i].id;
    if (!DRIVER_KNOWS_LAUNCH_ATTRIBUTE(id))
      return REFUSE("driver", INVALID_VALUE, "driver %s does not know the launch attribute %d",
                    DRIVER_NAME, id);
    /* The earlier ones are judged below, or only order and place work. */
    if (id > LAUNCH_NVLINK_UTIL_CENTRIC_SCHEDULING)
      return vg_unimplemented(NULL, "the launch attribute %d", id);
  }
  return SUCCESS;
}

/* The three limits of a shape are attributes in a row. */
static bool fits(Shape shape, int first_limit) {
  return shape.x && shape.x <= (unsigned)vg_attribute(first_limit) && shape.y &&
         shape.y <= (unsigned)vg_attribute(first_limit + 1) && shape.z &&
         shape.z <= (unsigned)vg_attribute(first_limit + 2);
}

static Status judge_shapes(const Kernel *kernel, const Launch *launch, Status bad_shape) {
  Shape grid = launch->grid, block = launch->block;
  int most = vg_attribute(DEVICE_MAX_THREADS_PER_BLOCK);
  if (!fits(grid, DEVICE_MAX_GRID_DIM_X))
    return REFUSE("grid", bad_shape,
                  "its grid is %u x %u x %u, and the card takes 1 to %d x %d x %d", grid.x, grid.y,
                  grid.z, vg_attribute(DEVICE_MAX_GRID_DIM_X), vg_attribute(DEVICE_MAX_GRID_DIM_Y),
                  vg_attribute(DEVICE_MAX_GRID_DIM_Z));
  if (!fits(block, DEVICE_MAX_BLOCK_DIM_X) || volume(block) > (uint64_t)most)
    return REFUSE("threads", bad_shape,
                  "its block is %u x %u x %u, and the card takes 1 to %d threads, at most %d deep",
                  block.x, block.y, block.z, most, vg_attribute(DEVICE_MAX_BLOCK_DIM_Z));
  return SUCCESS;
}

static Status judge_threads(const Kernel *kernel, Shape block) {
  const Demands *demands = &kernel->demands;
  int threads = volume(block);
  /* Source: the PTX ISA, .maxntid and .reqntid. */
  if (demands->most_threads && threads > demands->most_threads)
    return REFUSE("threads", INVALID_VALUE, "it was compiled for at most %d threads, and gets %d",
                  demands->most_threads, threads);
  if (volume(demands->block) && memcmp(&block, &demands->block, sizeof block))
    return REFUSE("threads", INVALID_VALUE, "it was compiled for a block of %u x %u x %u alone",
                  demands->block.x, demands->block.y, demands->block.z);
  if (threads > vg_most_threads(kernel))
    return REFUSE("registers", LAUNCH_OUT_OF_RESOURCES,
                  "its %d threads take %d registers each, and the card has enough for %d", threads,
                  demands->registers, vg_most_threads(kernel));
  return SUCCESS;
}

/* Source: the Programming Guide, "Shared Memory" of compute capability 7.x and later. */
static Status judge_shared_memory(const Kernel *kernel, size_t dynamic) {
  size_t fixed = kernel->demands.shared_memory, allowed = kernel->most_dynamic_shared_memory;
  size_t most = vg_attribute(DEVICE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  if (fixed + dynamic > most)
    return REFUSE("shared-memory", INVALID_VALUE,
                  "it takes %zu bytes of shared memory, and the card gives a block %zu",
                  fixed + dynamic, most);
  if (dynamic > allowed)
    return REFUSE("opt-in", INVALID_VALUE,
                  "it takes %zu bytes of shared memory, and has not opted in to more than %zu",
                  fixed + dynamic, fixed + allowed);
  return SUCCESS;
}

static Shape cluster_of(const Kernel *kernel, const Launch *launch) {
  const LaunchAttribute *given = attribute_of(launch, LAUNCH_CLUSTER_DIMENSION);
  return given ? given->value.shape : kernel->demands.cluster;
}

/* Source: the Programming Guide, "Thread Block Clusters", and Hopper's tuning guide. */
static Status judge_cluster(const Kernel *kernel, const Launch *launch) {
  Shape cluster = cluster_of(kernel, launch), grid = launch->grid;
  unsigned blocks = volume(cluster);
  unsigned most = kernel->allows_large_clusters ? LARGEST_CLUSTER : PORTABLE_CLUSTER;
  if (blocks <= 1) return SUCCESS;
  if (!vg_attribute(DEVICE_CLUSTER_LAUNCH))
    return REFUSE("cluster", INVALID_CLUSTER_SIZE,
                  "it runs in clusters of %u blocks, which take sm90, and the card is sm%d", blocks,
                  CARD_CAPABILITY);
  if (blocks > most)
    return REFUSE("cluster", INVALID_CLUSTER_SIZE,
                  "its clusters have %u blocks, and the card allows it %u", blocks, most);
  if (grid.x % cluster.x || grid.y % cluster.y || grid.z % cluster.z)
    return REFUSE("cluster", INVALID_CLUSTER_SIZE,
                  "its grid of %u x %u x %u is not made of clusters of %u x %u x %u", grid.x,
                  grid.y, grid.z, cluster.x, cluster.y, cluster.z);
  return SUCCESS;
}

static uint64_t resident_blocks(const Kernel *kernel, const Launch *launch) {
  int each = vg_blocks_per_multiprocessor(kernel, volume(launch->block), launch->shared_memory);
  return each * vg_attribute(DEVICE_MULTIPROCESSOR_COUNT);
}

static Status judge_cooperation(const Kernel *kernel, const Launch *launch) {
  const LaunchAttribute *cooperative = attribute_of(launch, LAUNCH_COOPERATIVE);
  if (!cooperative || !cooperative->value.number) return SUCCESS;
  if (volume(launch->grid) <= resident_blocks(kernel, launch)) return SUCCESS;
  return REFUSE("grid", COOPERATIVE_LAUNCH_TOO_LARGE,
                "its %lu blocks must all run at once, and the card holds %lu", volume(launch->grid),
                resident_blocks(kernel, launch));
}

Status vg_launch(Kernel *kernel, const Launch *launch, void **arguments, Status bad_shape) {
  Status status = vg_fault ? vg_fault : vg_load_kernel(kernel, true);
  if (!status) status = judge_attributes(kernel, launch);
  if (!status) status = judge_shapes(kernel, launch, bad_shape);
  if (!status) status = judge_threads(kernel, launch->block);
  if (!status) status = judge_shared_memory(kernel, launch->shared_memory);
  if (!status) status = judge_cluster(kernel, launch);
  if (!status) status = judge_cooperation(kernel, launch);
  if (status) return status;

  if (!kernel->is_logged) vg_log_kernel(kernel->module->library, kernel->name);
  kernel->is_logged = true;
  vg_count_launch();
  Shape cluster = cluster_of(kernel, launch);
  return vg_execute(kernel, launch, volume(cluster) ? cluster : (Shape){1, 1, 1}, arguments);
}

Status vg_largest_cluster(int *blocks, Kernel *kernel) {
  Status status = vg_load_kernel(kernel, false);
  if (status) return status;
  int most = kernel->allows_large_clusters ? LARGEST_CLUSTER : PORTABLE_CLUSTER;
  *blocks = vg_attribute(DEVICE_CLUSTER_LAUNCH) ? (int)volume(kernel->demands.cluster) ?: most : 0;
  return SUCCESS;
}

/* A real card may hold fewer, since a cluster must lie within one group of multiprocessors. */
Status vg_active_clusters(int *clusters, Kernel *kernel, const Launch *launch) {
  Status status = vg_load_kernel(kernel, false);
  if (status) return status;
  uint64_t blocks = volume(cluster_of(kernel, launch));
  *clusters = resident_blocks(kernel, launch) / (blocks ? blocks : 1);
  return SUCCESS;
}

/* The driver's ways to launch. */

typedef struct {
  Shape grid, block;
  unsigned shared_memory;
  Stream *stream;
  const LaunchAttribute *attributes;
  unsigned attribute_count;
} Configuration;

static Launch launch_of(const Configuration *given) {
  return (Launch){given->grid,   given->block,      given->shared_memory,
                  given->stream, given->attributes, given->attribute_count};
}

Status vg_cuLaunchKernelEx(const Configuration *given, Kernel *kernel, void **arguments) {
  Launch launch = launch_of(given);
  return vg_launch(kernel, &launch, arguments, INVALID_VALUE);
}

Status vg_cuOccupancyMaxActiveClusters(int *clusters, Kernel *kernel, const Configuration *given) {
  Launch launch = launch_of(given);
  return vg_active_clusters(clusters, kernel, &launch);
}

Status vg_cuOccupancyMaxPotentialClusterSize(int *blocks, Kernel *kernel) {
  return vg_largest_cluster(blocks, kernel);
}

Status vg_cuLaunchKernel(Kernel *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                         unsigned block_x, unsigned block_y, unsigned block_z,
                         unsigned shared_memory, Stream *stream, void **arguments) {
  Shape grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
  Launch launch = {grid, block, shared_memory, stream, NULL, 0};
  return vg_launch(kernel, &launch, arguments, INVALID_VALUE);
}

Status vg_cuLaunchCooperativeKernel(Kernel *kernel, unsigned grid_x, unsigned grid_y,
                                    unsigned grid_z, unsigned block_x, unsigned block_y,
                                    unsigned block_z, unsigned shared_memory, Stream *stream,
                                    void **arguments) {
  Shape grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
  LaunchAttribute cooperative = {.id = LAUNCH_COOPERATIVE, .value.number = 1};
  Launch launch = {grid, block, shared_memory, stream, &cooperative, 1};
  return vg_launch(kernel, &launch, arguments, INVALID_VALUE);
}
