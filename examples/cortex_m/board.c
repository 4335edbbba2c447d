/* Starts a Cortex-M4F, and reaches the host through a debugger's semihosting calls. */
#include "board.h"

#include <stdint.h>
#include <string.h>

enum { OPEN = 1, CLOSE = 2, WRITE_TEXT = 4, WRITE = 5, EXIT = 0x20 };
#define WRITE_BINARY 5
#define APPLICATION_EXIT 0x20026
#define COPROCESSOR_ACCESS (*(volatile uint32_t *)0xe000ed88)

extern char stack_start[], stack_end[], data_start[], data_end[], data_in_flash[], zeros_start[], zeros_end[];
int main(void);

static int call_host(int operation, const void *arguments) {
    register int result __asm__("r0") = operation;
    register const void *block __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xab" : "+r"(result) : "r"(block) : "memory");
    return result;
}

void print(const char *text) { call_host(WRITE_TEXT, text); }

void print_number(int number) {
    if (number > 9) print_number(number / 10);
    print((char[]){(char)('0' + number % 10), 0});
}

int save(const char *name, const void *bytes, int size) {
    const int file = call_host(OPEN, (intptr_t[]){(intptr_t)name, WRITE_BINARY, (intptr_t)strlen(name)});
    return file < 0 || call_host(WRITE, (intptr_t[]){file, (intptr_t)bytes, size}) || call_host(CLOSE, &file);
}

/* qemu's memory starts as zeros. */
int stack_used(void) {
    const char *lowest = stack_start;
    while (!*lowest) lowest++;
    return stack_end - lowest;
}

void stop(int status) {
    for (;;) call_host(EXIT, (int[]){APPLICATION_EXIT, status});
}

void reset(void) {
    COPROCESSOR_ACCESS |= 0xf << 20; /* turns the floating-point unit on */
    __asm__ volatile("dsb\n isb");
    memcpy(data_start, data_in_flash, data_end - data_start);
    memset(zeros_start, 0, zeros_end - zeros_start);
    stop(main());
}

static void fault(void) { print("The processor met a fault.\n"), stop(1); }

__attribute__((section(".vectors"), used)) static void *const vectors[] = {stack_end, reset, fault, fault};
