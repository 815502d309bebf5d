/* The few instructions that generated assembly needs, for x86-64 and for aarch64.
 *
 * jump F              goes on in F, with the caller's arguments
 * answer N            returns N
 * unimplemented F, N  logs that F was called, and returns N
 * with_text L, F      jumps to F, with the text at the label L as its argument
 * with_record L, F    jumps to F, with the caller's arguments, and L in a register beside them
 *
 * The last two go through no PLT, whose first call would overwrite that register.
 */
.section .note.GNU-stack, "", %progbits
.text

.macro function name
  .balign 4
  .type \name, %function
\name:
.endm

#ifdef __aarch64__

.macro jump name
  b \name
.endm

.macro answer number
  mov w0, \number
  ret
.endm

.macro unimplemented name, error
  adr x0, 1f
  mov w1, \error
  b vg_stub
1: .asciz "\name"
.endm

.macro through_table register, label, name
  adrp \register, \label
  add \register, \register, :lo12:\label
  adrp x16, :got:\name
  ldr x16, [x16, :got_lo12:\name]
  br x16
.endm

.macro with_text label, name
  through_table x0, \label, \name
.endm

.macro with_record label, name
  through_table x17, \label, \name
.endm

#else

.macro jump name
  jmp \name@PLT
.endm

.macro answer number
  mov $\number, %eax
  ret
.endm

.macro unimplemented name, error
  lea 1f(%rip), %rdi
  mov $\error, %esi
  jmp vg_stub@PLT
1: .asciz "\name"
.endm

.macro with_text label, name
  lea \label(%rip), %rdi
  jmp *\name@GOTPCREL(%rip)
.endm

.macro with_record label, name
  lea \label(%rip), %r11
  jmp *\name@GOTPCREL(%rip)
.endm

#endif
