/* Copies and fills. Zeros take no memory, so that a model of many gigabytes fits a small host. */
#include "card.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE ((size_t)getpagesize()) /* 64 KiB beside most Grace processors */
#define LARGE (16 * PAGE)
#define PIECE (256 * PAGE)

/* Whole pages go back to the host. */
void vg_clear(char *start, size_t size) {
  if (size < LARGE || vg_kind_of_memory(start) != DEVICE_MEMORY) {
    memset(start, 0, size);
    return;
  }
  char *first = (char *)round_up((uintptr_t)start, PAGE);
  char *last = (char *)((uintptr_t)(start + size) / PAGE * PAGE);
  memset(start, 0, first - start);
#ifdef __aarch64__
  *first = 1; /* QEMU takes some of this advice in silence, and does nothing. */
#endif
  if (vg_is_shared(start)) madvise(first, last - first, MADV_REMOVE);
  madvise(first, last - first, MADV_DONTNEED);
#ifdef __aarch64__
  if (*first) memset(first, 0, last - first);
#endif
  memset(last, 0, start + size - last);
}

static bool has_only_zeros(const char *start, size_t size, uint64_t ignored_bits) {
  uint64_t bits = 0, word;
  size_t at = 0;
  for (; at + sizeof word <= size; at += sizeof word) {
    memcpy(&word, start + at, sizeof word);
    bits |= word;
  }
  word = 0;
  memcpy(&word, start + at, size - at);
  return !((bits | word) & ~ignored_bits);
}

/* A page that was never written is not read. Source: Linux's admin guide, "Examining Process Page
 * Tables", where the two highest bits say that a page is present, or swapped out. */
bool vg_is_zero(const char *start, size_t size, uint64_t ignored_bits) {
  bool is_private =
      size >= LARGE && vg_kind_of_memory(start) == DEVICE_MEMORY && !vg_is_shared(start);
  int page_map = is_private ? open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC) : -1;
  uint64_t entries[1024];
  ssize_t known = 0, used = 0;
  bool is_zero = true;
  for (size_t at = 0, length; is_zero && at < size; at += length, used++) {
    uintptr_t address = (uintptr_t)start + at;
    length = PAGE - address % PAGE < size - at ? PAGE - address % PAGE : size - at;
    if (page_map >= 0 && used >= known) {
      size_t pages =
          (size - at) / PAGE + 2 < COUNT(entries) ? (size - at) / PAGE + 2 : COUNT(entries);
      known =
          pread(page_map, entries, pages * sizeof *entries, address / PAGE * sizeof *entries) / 8;
      used = 0;
    }
    if (used >= known || entries[used] >> 62)
      is_zero = has_only_zeros(start + at, length, ignored_bits);
  }
  if (page_map >= 0) close(page_map);
  return is_zero;
}

void vg_copy(char *to, const char *from, size_t size) {
  bool overlap = to < from + size && from < to + size;
  if (size < LARGE || overlap) {
    memmove(to, from, size);
    return;
  }
  for (size_t at = 0, length; at < size; at += length) {
    length = PIECE - (uintptr_t)(to + at) % PIECE;
    if (length > size - at) length = size - at;
    if (vg_is_zero(from + at, length, 0))
      vg_clear(to + at, length);
    else
      memcpy(to + at, from + at, length);
  }
}

/* A graph may be replayed after its memory was freed. */
typedef struct {
  char *start;
  bool was_allocated;
} Place;

static Place place_at(const void *start) {
  return (Place){(char *)start, vg_kind_of_memory(start)};
}

static bool is_usable(Place place, size_t size) {
  if (!place.was_allocated || vg_is_allocated(place.start, size)) return true;
  vg_raise_fault(ILLEGAL_ADDRESS, "a copy or a fill", "it accesses memory that is not allocated");
  return false;
}

typedef struct {
  Place to, from;
  size_t size;
} Copy;

static void do_copy(void *details) {
  const Copy *copy = details;
  if (is_usable(copy->to, copy->size) && is_usable(copy->from, copy->size))
    vg_copy(copy->to.start, copy->from.start, copy->size);
}

typedef struct {
  Place to;
  size_t count, width;
  uint32_t value;
} Fill;

static void do_fill(void *details) {
  const Fill *fill = details;
  if (!is_usable(fill->to, fill->count * fill->width)) return;
  if (!fill->value)
    vg_clear(fill->to.start, fill->count * fill->width);
  else if (fill->width == 1)
    memset(fill->to.start, fill->value, fill->count);
  else
    for (size_t i = 0; i < fill->count; i++) ((uint32_t *)fill->to.start)[i] = fill->value;
}

Status vg_cuMemcpyAsync(void *to, const void *from, size_t size, Stream *stream) {
  if (vg_is_answered() && vg_kind_of_memory(to) != DEVICE_MEMORY) {
    vg_note_reading();
    memset(to, 0, size);
  }
  return vg_submit(stream, do_copy, &(Copy){place_at(to), place_at(from), size}, sizeof(Copy));
}
Status vg_cuMemcpyHtoDAsync_v2(void *, const void *, size_t, Stream *) SAME_AS(vg_cuMemcpyAsync);
Status vg_cuMemcpyDtoHAsync_v2(void *, const void *, size_t, Stream *) SAME_AS(vg_cuMemcpyAsync);
Status vg_cuMemcpyDtoDAsync_v2(void *, const void *, size_t, Stream *) SAME_AS(vg_cuMemcpyAsync);

Status vg_cuMemcpy(void *to, const void *from, size_t size) {
  return vg_cuMemcpyAsync(to, from, size, NULL);
}
Status vg_cuMemcpyHtoD_v2(void *, const void *, size_t) SAME_AS(vg_cuMemcpy);
Status vg_cuMemcpyDtoH_v2(void *, const void *, size_t) SAME_AS(vg_cuMemcpy);
Status vg_cuMemcpyDtoD_v2(void *, const void *, size_t) SAME_AS(vg_cuMemcpy);

Status vg_cuMemsetD8Async(void *start, unsigned char value, size_t size, Stream *stream) {
  return vg_submit(stream, do_fill, &(Fill){place_at(start), size, sizeof value, value},
                   sizeof(Fill));
}

Status vg_cuMemsetD32Async(void *start, unsigned value, size_t count, Stream *stream) {
  return vg_submit(stream, do_fill, &(Fill){place_at(start), count, sizeof value, value},
                   sizeof(Fill));
}

Status vg_cuMemsetD8_v2(void *start, unsigned char value, size_t size) {
  return vg_cuMemsetD8Async(start, value, size, NULL);
}

Status vg_cuMemsetD32_v2(void *start, unsigned value, size_t count) {
  return vg_cuMemsetD32Async(start, value, count, NULL);
}
