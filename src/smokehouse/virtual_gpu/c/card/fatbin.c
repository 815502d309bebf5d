/* Which build of a source file the driver would take for this card.
 *
 * Source of the rules: the Programming Guide, "Binary Compatibility", "PTX Compatibility" and
 * "Feature Set Compiler Targets". NVIDIA does not document the layout; the tests use nvcc's own.
 */
#include "card.h"

#include <dlfcn.h>
#include <elf.h>

enum { WRAPPER_MAGIC = 0x466243B1, PTX = 1, MACHINE_CODE = 2 };
enum { LZ4 = 0x2000, ZSTD = 0x8000, ONLY_THIS_CHIP = 0x100000, ONLY_THIS_FAMILY = 0x200000 };
static const uint32_t UNIT_MAGIC = 0xBA55ED50;

typedef struct {
  uint32_t magic, version;
  const void *unit;
} Wrapper;

typedef struct __attribute__((packed)) {
  uint32_t magic;
  uint16_t version, header_size;
  uint64_t size;
} Unit;

typedef struct __attribute__((packed)) {
  uint16_t kind, version;
  uint32_t header_size;
  uint64_t size;
  uint32_t compressed_size, unused;
  uint16_t minor, major;
  uint32_t architecture;
  uint64_t name, flags, reserved, full_size;
} Entry;

static bool runs_here(Code code) {
  if (code.suffix == 'a') return code.architecture == CARD_CAPABILITY;
  bool is_same_major = code.architecture / 10 == CARD_CAPABILITY / 10;
  return code.architecture <= CARD_CAPABILITY && (is_same_major || (code.is_ptx && !code.suffix));
}

static bool is_too_new(Code code) { return code.is_ptx && code.ptx_version > DRIVER_PTX; }

/* Machine code before PTX, and the nearest architecture before others. 0 if it cannot run. */
static int preference(Code code) {
  if (!runs_here(code)) return 0;
  return (code.is_ptx ? 0 : 10000) + 2 * code.architecture + (code.suffix != 0);
}

static void add_code(Code code, char *list, size_t room) {
  size_t length = strlen(list);
  snprintf(list + length, room - length, "%s%ssm%d%.1s", length ? ", " : "",
           code.is_ptx ? "PTX for " : "", code.architecture, &code.suffix);
}

static Status judge(Code best, const char *builds, char *reason, size_t room) {
  if (!runs_here(best)) {
    snprintf(reason, room, "it has code for %s, and the card is sm%d", builds, CARD_CAPABILITY);
    return NO_BINARY_FOR_GPU;
  }
  if (is_too_new(best)) { /* Source: the Driver API, CUDA_ERROR_UNSUPPORTED_PTX_VERSION. */
    snprintf(reason, room, "for sm%d it has only PTX %d.%d, and driver %s compiles up to %d.%d",
             CARD_CAPABILITY, best.ptx_version / 10, best.ptx_version % 10, DRIVER_NAME,
             DRIVER_PTX / 10, DRIVER_PTX % 10);
    return UNSUPPORTED_PTX_VERSION;
  }
  return SUCCESS;
}

static Code describe(const Entry *entry) {
  Code code = {.is_ptx = entry->kind == PTX, .architecture = entry->architecture};
  code.is_from_fatbin = true;
  if (entry->flags & ONLY_THIS_FAMILY) code.suffix = 'f';
  if (entry->flags & ONLY_THIS_CHIP) code.suffix = 'a';
  if (code.is_ptx) code.ptx_version = 10 * entry->major + entry->minor;
  return code;
}

static void *function_of(const char *library, const char *name) {
  void *handle = dlopen(library, RTLD_LAZY);
  return handle ? dlsym(handle, name) : NULL;
}

/* The bytes end with a zero, which makes PTX a string. */
static Status unpack(const Entry *entry, Code *code) {
  const char *payload = (const char *)entry + entry->header_size;
  code->size = entry->flags & (LZ4 | ZSTD) ? entry->full_size : entry->size;
  code->bytes = calloc(1, code->size + 1);
  if (entry->flags & ZSTD) {
    size_t (*zstd)(void *, size_t, const void *, size_t) =
        function_of("libzstd.so.1", "ZSTD_decompress");
    if (!zstd || zstd(code->bytes, code->size, payload, entry->compressed_size) > code->size)
      return vg_unimplemented(NULL, "unpacking a kernel without a working libzstd.so.1");
  } else if (entry->flags & LZ4) {
    int (*lz4)(const void *, void *, int, int) = function_of("liblz4.so.1", "LZ4_decompress_safe");
    if (!lz4 || lz4(payload, code->bytes, entry->compressed_size, code->size) < 0)
      return vg_unimplemented(NULL, "unpacking a kernel without a working liblz4.so.1");
  } else {
    memcpy(code->bytes, payload, code->size);
  }
  return SUCCESS;
}

static Status choose_in_unit(const Unit *unit, Code *chosen, char *reason, size_t room) {
  const Entry *best = NULL;
  int other_kind = 0;
  char builds[400] = "";
  const char *at = (const char *)unit + unit->header_size, *end = at + unit->size;
  while (at < end) {
    const Entry *entry = (const Entry *)at;
    if (entry->header_size < sizeof *entry) return vg_unimplemented(NULL, "this fatbin's layout");
    at += entry->header_size + entry->size;
    if (entry->kind != PTX && entry->kind != MACHINE_CODE) {
      if ((int)entry->architecture <= CARD_CAPABILITY) other_kind = entry->kind;
      continue;
    }
    add_code(describe(entry), builds, sizeof builds);
    if (!best || preference(describe(entry)) > preference(describe(best))) best = entry;
  }
  if (other_kind && !(best && runs_here(describe(best))))
    return vg_unimplemented(NULL, "fatbin entries of kind %d", other_kind);
  if (!best) {
    snprintf(reason, room, "it has no code for sm%d", CARD_CAPABILITY);
    return NO_BINARY_FOR_GPU;
  }
  *chosen = describe(best);
  Status status = judge(*chosen, builds, reason, room);
  return status ? status : unpack(best, chosen);
}

/* An image is a fatbin, a cubin or PTX. The chosen code is a copy, so the image may be freed. */
Status vg_choose_code(const void *image, Code *chosen, char *reason, size_t room) {
  if (((const Unit *)image)->magic == WRAPPER_MAGIC) image = ((const Wrapper *)image)->unit;
  if (((const Unit *)image)->magic == UNIT_MAGIC)
    return choose_in_unit(image, chosen, reason, room);
  *chosen = memcmp(image, ELFMAG, SELFMAG) ? vg_describe_ptx(image) : vg_describe_cubin(image);
  if (!chosen->architecture) return vg_unimplemented(NULL, "loading code of an unknown format");
  char builds[40] = "";
  add_code(*chosen, builds, sizeof builds);
  chosen->bytes = memcpy(calloc(1, chosen->size + 1), image, chosen->size);
  return judge(*chosen, builds, reason, room);
}
