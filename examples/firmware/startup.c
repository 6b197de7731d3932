/* Starts the Cortex-M55 of QEMU's MPS3 board. A real board's SDK has its own start-up code. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define CPACR (*(volatile uint32_t *)0xE000ED88u)

extern uint8_t data_image[], data_start[], data_end[], bss_start[], bss_end[], stack_top[];
extern void initialise_monitor_handles(void);
extern int main(void);

void reset(void) {
    CPACR |= 0xFu << 20; /* This turns on the floating-point and vector unit. */
    __asm__ volatile("dsb; isb" ::: "memory");
    memcpy(data_start, data_image, (uintptr_t)data_end - (uintptr_t)data_start);
    memset(bss_start, 0, (uintptr_t)bss_end - (uintptr_t)bss_start);
    initialise_monitor_handles();
    _Exit(main());
}

static void fault(void) { _Exit(3); }

__attribute__((section(".vectors"), used)) static const struct {
    void *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
