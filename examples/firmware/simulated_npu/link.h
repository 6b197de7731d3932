/* Messages to and from the computer that runs QEMU, over semihosting. See run_on_qemu.py. */
#include <stdint.h>

void send_message(uint32_t kind, const void *data, uint32_t size);
void receive(void *data, uint32_t size);
