/* From a line of PTX to the line of Python that it came from.
 *
 * A cubin has two tables of lines by address, one for each language.
 * Source: DWARF 2, "Line Number Information".
 */
#include "card.h"

typedef struct __attribute__((packed)) {
  uint32_t length;
  uint16_t version;
  uint32_t header_length;
  uint8_t address_unit, starts_statements;
  int8_t line_base;
  uint8_t line_range, first_special;
  uint8_t argument_counts[];
} LineTable;

typedef struct {
  const LineTable *table;
  const uint8_t *at, *end;
  uint64_t address;
  int64_t line, file;
} LineReader;

static int64_t read_leb(const uint8_t **at, bool is_signed) {
  uint64_t value = 0, shift = 0, byte;
  do {
    byte = *(*at)++;
    value |= (byte & 0x7F) << shift % 64;
    shift += 7;
  } while (byte & 0x80);
  return is_signed && byte & 0x40 && shift < 64 ? value | UINT64_MAX << shift : value;
}

static LineReader reader_of(const Code *cubin, const char *section) {
  const LineTable *table = (const LineTable *)vg_section_of(cubin, section).start;
  if (!table || table->version > 3) return (LineReader){0};
  const uint8_t *end = (const uint8_t *)&table->version + table->length;
  return (LineReader){table, &table->address_unit + table->header_length, end, 0, 1, 1};
}

static bool read_row(LineReader *reader) {
  enum { EXTENDED, COPY, ADVANCE_ADDRESS, ADVANCE_LINE, SET_FILE, ADD_CONSTANT = 8 };
  const LineTable *table = reader->table;
  while (reader->at < reader->end) {
    int opcode = *reader->at++, special = opcode - table->first_special;
    if (special >= 0 || opcode == ADD_CONSTANT) {
      int step = special >= 0 ? special : 255 - table->first_special;
      reader->address += step / table->line_range * table->address_unit;
      if (special >= 0) reader->line += table->line_base + special % table->line_range;
    } else if (opcode == EXTENDED) {
      int64_t length = read_leb(&reader->at, false);
      reader->at += length;
    } else if (opcode == ADVANCE_ADDRESS) {
      reader->address += read_leb(&reader->at, false) * table->address_unit;
    } else if (opcode == ADVANCE_LINE) {
      reader->line += read_leb(&reader->at, true);
    } else if (opcode == SET_FILE) {
      reader->file = read_leb(&reader->at, false);
    } else {
      for (int i = 0; i < table->argument_counts[opcode - 1]; i++) read_leb(&reader->at, false);
    }
    if (special >= 0 || opcode == COPY) return true;
  }
  return false;
}

/* The folders come first. Each file has three numbers after its name. */
static const char *file_name(const LineTable *table, int64_t number) {
  const uint8_t *at = table->argument_counts + table->first_special - 1;
  while (*at) at += strlen((const char *)at) + 1;
  for (at++; *at && --number;) {
    at += strlen((const char *)at) + 1;
    for (int i = 0; i < 3; i++) read_leb(&at, false);
  }
  return (const char *)at;
}

bool vg_find_source(const Code *cubin, int ptx_line, char *place, size_t room) {
  if (cubin->is_ptx) return false;
  LineReader ptx = reader_of(cubin, ".nv_debug_line_sass"),
             python = reader_of(cubin, ".debug_line");
  bool has_address = false;
  while (!has_address && read_row(&ptx)) has_address = ptx.line == ptx_line;
  LineReader found = {0};
  while (has_address && read_row(&python) && python.address <= ptx.address) found = python;
  if (found.line) snprintf(place, room, "%s:%ld", file_name(found.table, found.file), found.line);
  return found.line;
}
