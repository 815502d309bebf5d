/* Memory. The card's is the host's, mapped and untouched, so it is free until it is written. */
#include "card.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { GRANULE = 2 << 20 };

/* What cuMemCreate makes. It lives until it is released and no longer mapped. */
typedef struct {
  size_t size;
  int references, device;
  bool is_lent; /* by another process */
  int file;      /* that has its bytes, once they outlive one mapping; or 0 */
  char *mapping; /* that has them until then */
} Physical;

typedef struct Region {
  char *start;
  size_t size;
  MemoryKind kind;
  int device;
  bool is_lent;       /* by another process */
  Physical *physical; /* if cuMemMap made it */
  size_t offset;      /* in that */
  int file;           /* that has its bytes, once they are shared; or 0 */
  struct Region *next;
} Region;

static Region *regions;
static size_t used[CARD_COUNT]; /* by device, and by this process alone */
static pthread_mutex_t memory_lock = PTHREAD_MUTEX_INITIALIZER;

static void add(Region region) {
  Region *added = malloc(sizeof *added);
  *added = region;
  added->device = vg_current_device();
  pthread_mutex_lock(&memory_lock);
  added->next = regions;
  regions = added;
  pthread_mutex_unlock(&memory_lock);
}

/* The region around an address, or one of UNKNOWN_MEMORY. Only its start removes a region. */
static Region look_up(const void *address, bool remove) {
  Region found = {0};
  pthread_mutex_lock(&memory_lock);
  for (Region **link = &regions; *link; link = &(*link)->next) {
    Region *region = *link;
    if ((uintptr_t)address - (uintptr_t)region->start >= (remove ? 1 : region->size)) continue;
    found = *region;
    if (remove) {
      *link = region->next;
      free(region);
    }
    break;
  }
  pthread_mutex_unlock(&memory_lock);
  return found;
}

MemoryKind vg_kind_of_memory(const void *address) { return look_up(address, false).kind; }
int vg_device_of_memory(const void *address) { return look_up(address, false).device; }
bool vg_is_shared(const void *address) { return look_up(address, false).file; }

Span vg_allocation_at(uint64_t address) {
  Region region = look_up((void *)address, false);
  return (Span){(uintptr_t)region.start, region.size};
}

bool vg_is_allocated(const char *start, size_t size) {
  for (const char *end = start + size; start < end;) {
    Region region = look_up(start, false);
    if (!region.kind) return false;
    start = region.start + region.size;
  }
  return true;
}

static void *map(void *at, size_t size, int protection) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  void *start = mmap(at, size, protection, flags, -1, 0);
  if (start != MAP_FAILED) return start;
  vg_unimplemented(NULL, "%zu bytes of address space, which this machine does not give", size);
  return NULL;
}

/* Source: the Driver API, cuMemAlloc and cuMemCreate. */
static Status take(size_t size) {
  pthread_mutex_lock(&memory_lock);
  size_t available = CARD_MEMORY - used[vg_current_device()];
  if (size <= available) used[vg_current_device()] += size;
  pthread_mutex_unlock(&memory_lock);
  if (size <= available) return SUCCESS;
  return vg_refuse((Refusal){.rule = "memory"}, OUT_OF_MEMORY,
                   "%zu MiB were asked for, and %zu of the card's %zu are free", size >> 20,
                   available >> 20, (size_t)CARD_MEMORY >> 20);
}

static void give_back(int device, size_t size) {
  pthread_mutex_lock(&memory_lock);
  used[device] -= size;
  pthread_mutex_unlock(&memory_lock);
}

Status vg_cuMemGetInfo_v2(size_t *available, size_t *total) {
  *available = CARD_MEMORY - used[vg_current_device()];
  *total = CARD_MEMORY;
  return SUCCESS;
}

static Status allocate(void **address, size_t size, MemoryKind kind) {
  *address = NULL;
  if (!size) return SUCCESS;
  Status status = kind == DEVICE_MEMORY ? take(size) : SUCCESS;
  if (status) return status;
  if (!(*address = map(NULL, size, PROT_READ | PROT_WRITE))) return OUT_OF_MEMORY;
  add((Region){.start = *address, .size = size, .kind = kind});
  return SUCCESS;
}

Status vg_cuMemAlloc_v2(void **address, size_t size) {
  return allocate(address, size, DEVICE_MEMORY);
}

Status vg_cuMemHostAlloc(void **address, size_t size, unsigned flags) {
  return allocate(address, size, HOST_MEMORY);
}

Status vg_cuMemAllocHost_v2(void **address, size_t size) {
  return allocate(address, size, HOST_MEMORY);
}

Status vg_cuMemFree_v2(void *address) {
  if (!address) return SUCCESS;
  Region region = look_up(address, true);
  if (!region.kind) return INVALID_VALUE;
  if (region.kind == DEVICE_MEMORY && !region.is_lent) give_back(region.device, region.size);
  munmap(region.start, region.size);
  if (region.file) close(region.file);
  return SUCCESS;
}
Status vg_cuMemFreeHost(void *) SAME_AS(vg_cuMemFree_v2);

Status vg_cuMemHostRegister_v2(void *address, size_t size, unsigned flags) {
  add((Region){.start = address, .size = size, .kind = HOST_MEMORY});
  return SUCCESS;
}

Status vg_cuMemHostUnregister(void *address) {
  return look_up(address, true).kind ? SUCCESS : MEMORY_NOT_REGISTERED;
}

Status vg_cuMemHostGetDevicePointer_v2(void **on_device, void *on_host, unsigned flags) {
  *on_device = on_host;
  return vg_kind_of_memory(on_host) == HOST_MEMORY ? SUCCESS : INVALID_VALUE;
}

Status vg_cuPointerGetAttribute(void *value, int attribute, void *address) {
  enum { MEMORY_TYPE = 2, DEVICE_POINTER = 3, DEVICE_ORDINAL = 9, RANGE_START = 11, RANGE_SIZE };
  Region region = look_up(address, false);
  if (!region.kind) return INVALID_VALUE;
  switch (attribute) {
    case MEMORY_TYPE: *(int *)value = region.kind; break;
    case DEVICE_POINTER: *(void **)value = address; break;
    case DEVICE_ORDINAL: *(int *)value = region.device; break;
    case RANGE_START: *(void **)value = region.start; break;
    case RANGE_SIZE: *(size_t *)value = region.size; break;
    default: return vg_unimplemented(CALLER, "the pointer attribute %d", attribute);
  }
  return SUCCESS;
}

Status vg_cuMemGetAddressRange_v2(void **start, size_t *size, void *address) {
  Region region = look_up(address, false);
  if (start) *start = region.start;
  if (size) *size = region.size;
  return region.kind ? SUCCESS : NOT_FOUND;
}

/* Memory moves into a file when another process, or a later mapping, must see its bytes. */

static int new_file(size_t size) {
  int file = memfd_create("virtual-card", MFD_CLOEXEC);
  if (file >= 0 && !ftruncate(file, size)) return file;
  vg_unimplemented(NULL, "%zu bytes of shared memory, which this machine does not give", size);
  return 0;
}

static void *map_file(void *at, size_t size, int file, size_t offset) {
  void *start =
      mmap(at, size, PROT_READ | PROT_WRITE, MAP_SHARED | (at ? MAP_FIXED : 0), file, offset);
  return start == MAP_FAILED ? NULL : start;
}

static Status move_to_file(const void *start, int file) {
  Region region = look_up(start, false);
  for (size_t at = 0; at < region.size; at += GRANULE) {
    ssize_t length = region.size - at < GRANULE ? region.size - at : GRANULE;
    if (vg_is_zero(region.start + at, length, 0)) continue;
    if (pwrite(file, region.start + at, length, region.offset + at) != length) return OUT_OF_MEMORY;
  }
  if (!map_file(region.start, region.size, file, region.offset)) return OUT_OF_MEMORY;
  pthread_mutex_lock(&memory_lock);
  for (Region *each = regions; each; each = each->next)
    if (each->start == region.start) each->file = file;
  pthread_mutex_unlock(&memory_lock);
  return SUCCESS;
}

static Status give_file(Physical *physical) {
  if (physical->file) return SUCCESS;
  if (!(physical->file = new_file(physical->size))) return OUT_OF_MEMORY;
  return physical->mapping ? move_to_file(physical->mapping, physical->file) : SUCCESS;
}

/* Virtual memory management, with which a server grows a cache in place. */

Status vg_cuMemGetAllocationGranularity(size_t *granularity, const void *properties, int option) {
  *granularity = GRANULE;
  return SUCCESS;
}

Status vg_cuMemAddressReserve(void **address, size_t size, size_t alignment, void *hint,
                              unsigned long long flags) {
  if (alignment < GRANULE) alignment = GRANULE;
  char *start = map(NULL, size + alignment, PROT_NONE);
  *address = (void *)round_up((uintptr_t)start, alignment);
  return start ? SUCCESS : OUT_OF_MEMORY;
}

Status vg_cuMemAddressFree(void *address, size_t size) {
  return munmap(address, size) ? INVALID_VALUE : SUCCESS;
}

Status vg_cuMemCreate(Physical **physical, size_t size, const int *properties,
                      unsigned long long flags) {
  enum { LOCATION_TYPE = 2, ON_DEVICE = 1 };
  if (properties[LOCATION_TYPE] != ON_DEVICE)
    return vg_unimplemented(CALLER, "cuMemCreate for the host's memory");
  if (!size || size % GRANULE) return INVALID_VALUE;
  Status status = take(size);
  if (status) return status;
  *physical = malloc(sizeof **physical);
  **physical = (Physical){.size = size, .references = 1, .device = vg_current_device()};
  return SUCCESS;
}

Status vg_cuMemRelease(Physical *physical) {
  if (__atomic_sub_fetch(&physical->references, 1, __ATOMIC_SEQ_CST) == 0) {
    if (!physical->is_lent) give_back(physical->device, physical->size);
    if (physical->file) close(physical->file);
    free(physical);
  }
  return SUCCESS;
}

Status vg_cuMemMap(void *address, size_t size, size_t offset, Physical *physical,
                   unsigned long long flags) {
  if ((uintptr_t)address % GRANULE || size % GRANULE || offset + size > physical->size)
    return INVALID_VALUE;
  if (physical->mapping && give_file(physical)) return OUT_OF_MEMORY;
  int file = physical->file;
  if (!(file ? map_file(address, size, file, offset) : map(address, size, PROT_READ | PROT_WRITE)))
    return OUT_OF_MEMORY;
  physical->mapping = address;
  __atomic_add_fetch(&physical->references, 1, __ATOMIC_SEQ_CST);
  add((Region){.start = address, .size = size, .kind = DEVICE_MEMORY, .physical = physical,
               .offset = offset, .file = file});
  return SUCCESS;
}

Status vg_cuMemUnmap(char *start, size_t size) {
  for (char *at = start; at < start + size;) {
    Region region = look_up(at, false);
    if (!region.physical || region.start != at) return INVALID_VALUE;
    bool outlives =
        region.physical->references > 1 && !region.file && !vg_is_zero(at, region.size, 0);
    if (outlives && give_file(region.physical)) return OUT_OF_MEMORY;
    region.physical->mapping = NULL;
    look_up(at, true);
    map(region.start, region.size, PROT_NONE);
    vg_cuMemRelease(region.physical);
    at += region.size;
  }
  return SUCCESS;
}

/* Memory that the processes of several cards share. */

Status vg_cuIpcGetMemHandle(SharedMemory *handle, void *address) {
  Region region = look_up(address, false);
  if (region.kind != DEVICE_MEMORY || region.physical) return INVALID_VALUE;
  *handle = (SharedMemory){.size = region.size, .process = getpid(), .file = region.file};
  if (region.file) return SUCCESS;
  return (handle->file = new_file(region.size)) ? move_to_file(address, handle->file)
                                                : OUT_OF_MEMORY;
}

Status vg_cuIpcOpenMemHandle_v2(void **address, SharedMemory handle, unsigned flags) {
  char path[60];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.process, handle.file);
  int file = open(path, O_RDWR | O_CLOEXEC);
  if (file < 0 || !(*address = map_file(NULL, handle.size, file, 0)))
    return vg_unimplemented(CALLER, "sharing memory between processes that cannot see each other");
  add((Region){.start = *address,
               .size = handle.size,
               .kind = DEVICE_MEMORY,
               .is_lent = true,
               .file = file});
  return SUCCESS;
}
Status vg_cuIpcCloseMemHandle(void *) SAME_AS(vg_cuMemFree_v2);

/* The same in each process that shares this memory. */
uint64_t vg_number_of_shared(const void *address) {
  struct stat status;
  return vg_is_shared(address) && !fstat(look_up(address, false).file, &status) ? status.st_ino : 0;
}

enum { FILE_DESCRIPTOR = 1 };

Status vg_cuMemExportToShareableHandle(int *file, Physical *physical, int type) {
  if (type != FILE_DESCRIPTOR) return NOT_SUPPORTED; /* as the card's attributes say */
  if (give_file(physical)) return OUT_OF_MEMORY;
  *file = dup(physical->file);
  return SUCCESS;
}

Status vg_cuMemImportFromShareableHandle(Physical **physical, intptr_t file, int type) {
  struct stat status;
  if (type != FILE_DESCRIPTOR) return NOT_SUPPORTED;
  if (fstat(file, &status)) return INVALID_VALUE;
  *physical = malloc(sizeof **physical);
  **physical =
      (Physical){.size = status.st_size, .references = 1, .is_lent = true, .file = dup(file)};
  return SUCCESS;
}
