/* Copies and fills, which are carried out on the host. */
#include "card.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LARGE = 16 * PAGE, PIECE = 256 * PAGE };

/* Whole pages go back to the host, so that clearing a cache of many gigabytes takes no memory. */
static void clear(char *start, size_t size) {
  char *first = (char *)round_up((uintptr_t)start, PAGE);
  char *last = (char *)((uintptr_t)(start + size) / PAGE * PAGE);
  if (first >= last || vg_kind_of_memory(start) != DEVICE_MEMORY) {
    memset(start, 0, size);
    return;
  }
  memset(start, 0, first - start);
  madvise(first, last - first, MADV_DONTNEED);
  memset(last, 0, start + size - last);
}

void vg_fill(void *start, size_t count, const void *value, size_t width) {
  static const char zeros[16];
  if (!memcmp(value, zeros, width)) {
    clear(start, count * width);
    return;
  }
  for (size_t i = 0; i < count; i++) memcpy((char *)start + i * width, value, width);
}

/* Whether nothing was ever written there. Source: Linux's admin guide, "Examining Process Page
 * Tables", where the two highest bits say that a page is present, or swapped out. */
static bool is_untouched(int page_map, const char *start, size_t size) {
  uint64_t entries[PIECE / PAGE + 1];
  size_t first = (uintptr_t)start / PAGE, count = (uintptr_t)(start + size - 1) / PAGE - first + 1;
  ssize_t wanted = count * sizeof *entries;
  if (pread(page_map, entries, wanted, first * sizeof *entries) != wanted) return false;
  for (size_t i = 0; i < count; i++)
    if (entries[i] >> 62) return false;
  return true;
}

/* A model's weights are copied as they load, and must take no memory afterwards either. */
static void copy_what_was_written(char *to, const char *from, size_t size) {
  int page_map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  for (size_t at = 0, length; at < size; at += length) {
    length = PIECE - (uintptr_t)(to + at) % PIECE;
    if (length > size - at) length = size - at;
    if (is_untouched(page_map, from + at, length))
      clear(to + at, length);
    else
      memmove(to + at, from + at, length);
  }
  close(page_map);
}

Status vg_cuMemcpyAsync(void *to, const void *from, size_t size, Stream *stream) {
  if (vg_captures_work(stream)) return SUCCESS;
  bool from_device = vg_kind_of_memory(from) == DEVICE_MEMORY;
  if (from_device && size >= LARGE)
    copy_what_was_written(to, from, size);
  else
    memmove(to, from, size);
  if (from_device && vg_kind_of_memory(to) != DEVICE_MEMORY) {
    vg_note_reading();
    vg_answer_question(to, size);
  }
  return SUCCESS;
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
  if (!vg_captures_work(stream)) vg_fill(start, size, &value, sizeof value);
  return SUCCESS;
}

Status vg_cuMemsetD32Async(void *start, unsigned value, size_t count, Stream *stream) {
  if (!vg_captures_work(stream)) vg_fill(start, count, &value, sizeof value);
  return SUCCESS;
}

Status vg_cuMemsetD8_v2(void *start, unsigned char value, size_t size) {
  return vg_cuMemsetD8Async(start, value, size, NULL);
}

Status vg_cuMemsetD32_v2(void *start, unsigned value, size_t count) {
  return vg_cuMemsetD32Async(start, value, count, NULL);
}
