/* What the package lazy/ left out is compiled when it is first asked for. */
#include "card.h"

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DOES_NOT_COMPILE = 10, LOOKUP_FAILED = 127 };

static char *line_of(FILE *output) {
  char *line = NULL;
  size_t room;
  if (getline(&line, &room, output) < 0) return strdup("");
  line[strcspn(line, "\n")] = 0;
  return line;
}

/* The program answers with a file, and the name that the thing has in it. */
static Status ask_compiler(const char *program, const char *library, const char **name,
                           char **file) {
  char *command;
  if (asprintf(&command, "%s '%s'", program, *name) < 0) abort();
  FILE *output = popen(command, "re");
  free(command);
  if (!output) return vg_unimplemented(NULL, "compiling a kernel with no process to spare");
  char *first = line_of(output), *second = line_of(output);
  int ending = pclose(output);
  if (WIFEXITED(ending) && WEXITSTATUS(ending) == DOES_NOT_COMPILE)
    return vg_refuse((Refusal){"compile", library, *name, true}, INVALID_IMAGE,
                     "nvcc does not compile it: %s", first);
  if (!*second) return vg_unimplemented(NULL, "compiling %s apart from its module", *name);
  *file = first;
  *name = second;
  return SUCCESS;
}

/* The command that compiles one kernel of this code. There is none if it has all its bodies. */
const char *vg_lazy_command(const Code *code) {
  static const char MARK[] = "smokehouse-lazy:";
  if (code->is_ptx) return NULL;
  Span variables = vg_section_of(code, ".nv.global.init");
  if (!variables.size) return NULL;
  const char *found = memmem((const char *)variables.start, variables.size, MARK, strlen(MARK));
  return found ? found + strlen(MARK) : NULL;
}

/* The kernel then belongs to a module of its own. */
Status vg_compile_kernel(Kernel *kernel, const char *program) {
  const char *library = kernel->module->library;
  char *file = NULL;
  Module *module;
  Status status = ask_compiler(program, library, &kernel->name, &file);
  if (!status) status = vg_cuModuleLoad(&module, file);
  if (status == FILE_NOT_FOUND) return vg_unimplemented(NULL, "reading a kernel that it compiled");
  if (status) return status;
  module->library = library;
  kernel->module = module;
  return SUCCESS;
}

void vg_note_lazy_module(const char *name) { vg_log_work("partly_compiled", name); }

typedef struct {
  void *function;
  const char *name, *program;
} Stub;

/* A function that no file defines ends the process, as it would in the whole library. */
void *vg_function_of(Stub *stub) {
  if (!stub->function) stub->function = dlsym(RTLD_DEFAULT, stub->name);
  if (stub->function) return stub->function;
  char *file = NULL;
  if (ask_compiler(stub->program, vg_library_at(stub), &stub->name, &file)) _exit(LOOKUP_FAILED);
  void *library = dlopen(file, RTLD_LAZY);
  if (library && (stub->function = dlsym(library, stub->name))) return stub->function;
  const char *reason = dlerror();
  if (!library) vg_unimplemented(NULL, "loading a part of a module (%s)", reason);
  fprintf(stderr, "symbol lookup error: %s\n", reason);
  _exit(LOOKUP_FAILED);
}

/* A stub jumps here by assembly.h's with_record. The registers of its arguments are kept. */
__asm__(
    ".pushsection .text\n"
    ".balign 4\n"
    ".globl vg_call_lazily\n"
    ".type vg_call_lazily,%function\n"
    "vg_call_lazily:\n"
#ifdef __aarch64__
    "sub sp, sp, 208\n"
    ".irp n,0,1,2,3,4,5,6,7\n str q\\n, [sp, 16*\\n]\n .endr\n"
    ".irp n,0,1,2,3,4,5,6,7,8\n str x\\n, [sp, 128+8*\\n]\n .endr\n"
    "str x30, [sp, 200]\n"
    "mov x0, x17\n"
    "bl vg_function_of\n"
    "mov x17, x0\n"
    "ldr x30, [sp, 200]\n"
    ".irp n,0,1,2,3,4,5,6,7,8\n ldr x\\n, [sp, 128+8*\\n]\n .endr\n"
    ".irp n,0,1,2,3,4,5,6,7\n ldr q\\n, [sp, 16*\\n]\n .endr\n"
    "add sp, sp, 208\n"
    "br x17\n"
#else
    ".irp name,rax,rdi,rsi,rdx,rcx,r8,r9\n push %\\name\n .endr\n"
    "sub $128,%rsp\n"
    ".irp n,0,1,2,3,4,5,6,7\n movups %xmm\\n,16*\\n(%rsp)\n .endr\n"
    "mov %r11,%rdi\n"
    "call vg_function_of@PLT\n"
    "mov %rax,%r11\n"
    ".irp n,0,1,2,3,4,5,6,7\n movups 16*\\n(%rsp),%xmm\\n\n .endr\n"
    "add $128,%rsp\n"
    ".irp name,r9,r8,rcx,rdx,rsi,rdi,rax\n pop %\\name\n .endr\n"
    "jmp *%r11\n"
#endif
    ".popsection");
