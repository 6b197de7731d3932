/* A board for QEMU, whose inputs and reports go to and from the test. */
#include <stdlib.h>

#include "link.h"

extern void _start(void);
static void fault(void) { _Exit(3); }
static void reset(void) {
    *(volatile uint32_t *)0xE000ED88u |= 0xFu << 20; /* The floating-point and vector unit. */
    __asm__ volatile("dsb; isb" ::: "memory");
    _start();
}
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {
    (void (*)(void))0x20080000, reset, fault, fault};

void report(const void *data, uint32_t size) { send_message('R', data, size); }

void read_input(void *data, uint32_t size) {
    send_message('I', &size, sizeof size);
    receive(data, size);
}
