/* The words of a module, each with its line. */
#include "decoder.h"

#include <ctype.h>

static LIST(void *) pieces;
static LIST(Token) tokens;
static Name **names; /* a hash table */
static size_t name_count, name_room;

void *scratch(size_t size) {
  enum { PIECE = 1 << 16 };
  static size_t left;
  size = round_up(size, 8);
  if (!pieces.count || size > left) {
    left = size > PIECE ? size : PIECE;
    APPEND(pieces, calloc(1, left));
  }
  left -= size;
  return (char *)pieces.items[pieces.count - 1] + left;
}

void forget_text(void) {
  while (pieces.count) free(pieces.items[--pieces.count]);
  tokens.count = name_count = name_room = 0;
}

static Name **slot_for(const char *text, size_t length) {
  uint32_t hash = 2166136261; /* FNV-1a */
  for (size_t i = 0; i < length; i++) hash = (hash ^ text[i]) * 16777619;
  for (;; hash++) {
    Name **slot = &names[hash & (name_room - 1)];
    if (!*slot || (!strncmp((*slot)->text, text, length) && !(*slot)->text[length])) return slot;
  }
}

static void grow_names(void) {
  Name **old = names;
  size_t old_room = name_room;
  name_room = name_room ? 4 * name_room : 1024;
  names = scratch(name_room * sizeof *names);
  for (size_t i = 0; i < old_room; i++)
    if (old[i]) *slot_for(old[i]->text, strlen(old[i]->text)) = old[i];
}

Name *name_for(const char *text, size_t length) {
  if (2 * name_count >= name_room) grow_names();
  Name **slot = slot_for(text, length);
  if (!*slot) {
    *slot = scratch(sizeof(Name) + length + 1);
    memcpy((*slot)->text, text, length);
    name_count++;
  }
  return *slot;
}

static bool is_letter(char c) { return isalnum((unsigned char)c) || (c && strchr("_$%.", c)); }

static const char *end_of_token(const char *start) {
  const char *at = start + 1;
  if (*start == '"') return *(at += strcspn(at, "\"\n")) == '"' ? at + 1 : at;
  if (!is_letter(*start)) return at;
  bool is_decimal = isdigit((unsigned char)*start) && !isalpha((unsigned char)start[1]);
  for (;;) {
    bool is_exponent = is_decimal && at[-1] == 'e' && (*at == '-' || *at == '+');
    if (at[0] == ':' && at[1] == ':')
      at += 2;
    else if (is_letter(*at) || is_exponent)
      at++;
    else
      return at;
  }
}

static bool starts_with(const char *text, const char *prefix) {
  return !strncmp(text, prefix, strlen(prefix));
}

/* These have no semicolon, and no meaning for a run. */
static bool is_for_debuggers(const char *at) {
  return (starts_with(at, ".loc") && isspace(at[4])) || starts_with(at, ".file");
}

Token *read_tokens(const char *at) {
  int line = 1;
  while (*at && !starts_with(at, ".section")) { /* Only tables for debuggers follow. */
    if (isspace((unsigned char)*at)) {
      line += *at++ == '\n';
    } else if (starts_with(at, "//") || is_for_debuggers(at)) {
      at += strcspn(at, "\n");
    } else if (starts_with(at, "/*")) {
      for (at += 2; *at && !starts_with(at, "*/"); at++) line += *at == '\n';
      at += *at ? 2 : 0;
    } else {
      const char *end = end_of_token(at);
      APPEND(tokens, (Token){name_for(at, end - at), line});
      at = end;
    }
  }
  for (int i = 0; i < 4; i++) APPEND(tokens, (Token){name_for("", 0), line}); /* to look ahead */
  return tokens.items;
}
