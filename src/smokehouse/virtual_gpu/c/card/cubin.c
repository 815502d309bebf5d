/* What a file of machine code says of itself and its kernels. The tests compare with cuobjdump. */
#include "card.h"

#include <elf.h>

/* The records of the .nv.info and .nv.compat sections, as `cuobjdump -elf` names them. */
enum { MAX_THREADS = 0x05, REQNTID = 0x10, REGCOUNT = 0x2F, API_VERSION = 0x37, CLUSTER = 0x3D };
enum { ACCELERATOR_TARGET = 0x09, FORMAT_WITH_LENGTH = 4 };

typedef struct {
  uint8_t format, attribute;
  uint16_t value; /* or the length of `words` */
  uint32_t words[];
} Record;

static const Elf64_Shdr *sections_of(const char *cubin) {
  return (const Elf64_Shdr *)(cubin + ((const Elf64_Ehdr *)cubin)->e_shoff);
}

/* ELF keeps a count too large for its header in the first section. */
static size_t count_sections(const char *cubin) {
  size_t count = ((const Elf64_Ehdr *)cubin)->e_shnum;
  return count ? count : sections_of(cubin)[0].sh_size;
}

static const Elf64_Shdr *section(const char *cubin, const char *prefix, const char *rest) {
  const Elf64_Shdr *sections = sections_of(cubin);
  size_t index = ((const Elf64_Ehdr *)cubin)->e_shstrndx, length = strlen(prefix);
  const char *names = cubin + sections[index == SHN_XINDEX ? sections[0].sh_link : index].sh_offset;
  for (size_t i = 0; i < count_sections(cubin); i++) {
    const char *name = names + sections[i].sh_name;
    if (!strncmp(name, prefix, length) && !strcmp(name + length, rest)) return &sections[i];
  }
  return NULL;
}

Span vg_section_of(const Code *cubin, const char *name) {
  const Elf64_Shdr *found = section(cubin->bytes, name, "");
  return found ? (Span){(uintptr_t)cubin->bytes + found->sh_offset, found->sh_size} : (Span){0};
}

/* The next record with an attribute, or the first if `after` is NULL. */
static const Record *record(const char *cubin, const Elf64_Shdr *in, int attribute,
                            const Record *after) {
  if (!in) return NULL;
  const char *at = after ? (const char *)after : cubin + in->sh_offset;
  while (at < cubin + in->sh_offset + in->sh_size) {
    const Record *each = (const Record *)at;
    if (each != after && each->attribute == attribute) return each;
    at += sizeof *each + (each->format == FORMAT_WITH_LENGTH ? each->value : 0);
  }
  return NULL;
}

Code vg_describe_cubin(const void *cubin) {
  const Elf64_Ehdr *header = cubin;
  Code code = {0};
  if (header->e_machine != EM_CUDA) return code;
  if (header->e_ident[EI_ABIVERSION] <= 7) { /* CUDA 12, for the cards before Blackwell */
    code.architecture = header->e_flags & 0xFF;
    code.suffix = header->e_flags & 0x800 ? 'a' : 0;
  } else {
    const Elf64_Shdr *compatibility = section(cubin, ".nv.compat", "");
    const Record *target = record(cubin, compatibility, ACCELERATOR_TARGET, NULL);
    code.architecture = header->e_flags >> 8 & 0xFF;
    code.suffix = (target ? target->value : header->e_flags & 0x8) ? 'a' : 0;
  }
  size_t sections_end = header->e_shoff + count_sections(cubin) * header->e_shentsize;
  size_t segments_end = header->e_phoff + header->e_phnum * header->e_phentsize;
  code.size = sections_end > segments_end ? sections_end : segments_end;
  return code;
}

static int registers_of(const char *cubin, const char *kernel) {
  const Elf64_Shdr *table = section(cubin, ".symtab", ""), *info = section(cubin, ".nv.info", "");
  const Elf64_Sym *symbols = (const Elf64_Sym *)(cubin + table->sh_offset);
  const char *names = cubin + sections_of(cubin)[table->sh_link].sh_offset;
  for (const Record *each = NULL; (each = record(cubin, info, REGCOUNT, each));)
    if (!strcmp(names + symbols[each->words[0]].st_name, kernel)) return each->words[1];
  return 0;
}

/* The name of the kernel with this number, or NULL after the last. */
const char *vg_kernel_in_cubin(const Code *code, unsigned number) {
  enum { IS_ENTRY = 0x10 };
  const Elf64_Shdr *table = section(code->bytes, ".symtab", "");
  const Elf64_Sym *symbols = (const Elf64_Sym *)(code->bytes + table->sh_offset);
  const char *names = code->bytes + sections_of(code->bytes)[table->sh_link].sh_offset;
  for (size_t i = 0; i < table->sh_size / sizeof *symbols; i++)
    if (ELF64_ST_TYPE(symbols[i].st_info) == STT_FUNC && symbols[i].st_other & IS_ENTRY)
      if (number-- == 0) return names + symbols[i].st_name;
  return NULL;
}

static Shape shape_in(const Record *found) {
  return found ? (Shape){found->words[0], found->words[1], found->words[2]} : (Shape){0};
}

bool vg_demands_in_cubin(const Code *code, const char *kernel, Demands *demands) {
  const char *cubin = code->bytes;
  if (!section(cubin, ".text.", kernel)) return false;
  const Elf64_Shdr *info = section(cubin, ".nv.info.", kernel);
  const Elf64_Shdr *shared = section(cubin, ".nv.shared.", kernel);
  const Record *toolkit = record(cubin, info, API_VERSION, NULL);
  *demands = (Demands){
      .registers = registers_of(cubin, kernel),
      .shared_memory = shared ? shared->sh_size : 0,
      .most_threads = volume(shape_in(record(cubin, info, MAX_THREADS, NULL))),
      .block = shape_in(record(cubin, info, REQNTID, NULL)),
      .cluster = shape_in(record(cubin, info, CLUSTER, NULL)),
      .toolkit = toolkit ? toolkit->words[0] / 10 * 1000 + toolkit->words[0] % 10 * 10 : 0,
  };
  /* From sm90 on, the section includes the KiB that the driver keeps for itself in every block. */
  if (code->architecture >= 90 && demands->shared_memory >= 1024) demands->shared_memory -= 1024;
  return true;
}
