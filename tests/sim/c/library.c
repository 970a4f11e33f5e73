/* A library that can only say which one it is. It needs no libc, so any loader takes it. */

const char sim_identity[] = IDENTITY;

#ifdef NOTE
/* What a forward-compatibility libcuda says of itself, in a section that is not loaded. */
__asm__(".pushsection .note.cuda.fwd_compatibility, \"\", %note\n"
        ".balign 4\n"
        ".long 19, 2f - 1f, 0\n"
        ".asciz \"NVIDIA Corporation\"\n"
        ".balign 4\n"
        "1: .asciz " NOTE "\n"
        "2: .balign 4\n"
        ".popsection");
#endif
