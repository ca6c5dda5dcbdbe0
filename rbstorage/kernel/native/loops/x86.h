/* Which vector instructions this processor has, and the operating system saves the registers of.
 * __builtin_cpu_supports would do, but in a library that zig has built it finds none. */
#ifndef RBSTORAGE_X86_H
#define RBSTORAGE_X86_H

#include <cpuid.h>
#include <stdbool.h>

/* Bits of the register XCR0. */
enum { AVX_REGISTERS = 0x06, AVX512_REGISTERS = 0xE6 };

/* `in_ebx` and `in_ecx` are bits of CPUID's leaf 7. */
static inline bool can_run(unsigned registers, unsigned in_ebx, unsigned in_ecx) {
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_OSXSAVE))
        return false;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    return (eax & registers) == registers && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           (ebx & in_ebx) == in_ebx && (ecx & in_ecx) == in_ecx;
}

#endif
