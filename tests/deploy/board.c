/* A board for QEMU. Its driver sends the NPU's memory to the test, which runs the simulator. */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "ethosu_driver.h"

extern void _start(void);
static void fault(void) { _Exit(3); }
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {
    (void (*)(void))0x20080000, _start, fault, fault};

static int to_test, from_test, reserved;

static void send(const void *data, uint32_t size) {
    if (!to_test) to_test = open("/dev/stdout", O_WRONLY | O_TRUNC);
    for (int done; size; size -= done, data = (const char *)data + done)
        if ((done = write(to_test, data, size)) <= 0) _Exit(4);
}

static void receive(void *data, uint32_t size) {
    if (!from_test) from_test = open("/dev/stdin", O_RDONLY);
    for (int done; size; size -= done, data = (char *)data + done)
        if ((done = read(from_test, data, size)) <= 0) _Exit(4);
}

static void send_message(uint32_t kind, const void *data, uint32_t size) {
    uint32_t header[2] = {kind, size};
    send(header, sizeof header);
    send(data, size);
}

void report(const void *data, uint32_t size) { send_message('R', data, size); }

void read_input(void *data, uint32_t size) {
    send_message('I', &size, sizeof size);
    receive(data, size);
}

struct ethosu_driver *ethosu_reserve_driver(void) {
    if (reserved++) _Exit(5);
    return (struct ethosu_driver *)&reserved;
}

void ethosu_release_driver(struct ethosu_driver *driver) { --*(int *)driver; }

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *payload, const int payload_bytes,
                     uint64_t *const bases, const size_t *sizes, const int count, void *argument) {
    int32_t status;
    (void)driver, (void)argument;
    /* Arm's driver refuses these too. */
    if ((uintptr_t)payload % 16 || payload_bytes % 4) return -2;
    for (int i = 0; i < count; i++)
        if (bases[i] % 16) return -2;
    for (int i = 0; i < count; i++) send_message('M', (void *)(uintptr_t)bases[i], sizes[i]);
    send_message('C', payload, payload_bytes);
    receive((void *)(uintptr_t)bases[1], sizes[1]);
    receive(&status, sizeof status);
    return status;
}
