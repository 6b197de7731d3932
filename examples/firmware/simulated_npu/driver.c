/* QEMU has no NPU. This stands in for Arm's driver, and sends each job to tosakit's simulator. */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "ethosu_driver.h"
#include "link.h"

struct ethosu_driver {
    bool reserved, polled;
    const void *payload;
    int payload_bytes, count;
    const uint64_t *bases;
    const size_t *sizes;
};

static struct ethosu_driver npu;

static void send(const void *data, uint32_t size) {
    static int file;
    if (!file) file = open("/dev/stdout", O_WRONLY | O_TRUNC);
    for (int done; size; size -= done, data = (const char *)data + done)
        if ((done = write(file, data, size)) <= 0) _Exit(4);
}

void receive(void *data, uint32_t size) {
    static int file;
    if (!file) file = open("/dev/stdin", O_RDONLY);
    for (int done; size; size -= done, data = (char *)data + done)
        if ((done = read(file, data, size)) <= 0) _Exit(4);
}

void send_message(uint32_t kind, const void *data, uint32_t size) {
    uint32_t header[2] = {kind, size};
    send(header, sizeof header);
    send(data, size);
}

struct ethosu_driver *ethosu_reserve_driver(void) {
    if (npu.reserved) _Exit(5); /* Arm's driver would wait for ever. */
    npu.reserved = true;
    return &npu;
}

void ethosu_release_driver(struct ethosu_driver *driver) { driver->reserved = false; }

__attribute__((weak)) void ethosu_inference_begin(struct ethosu_driver *driver, void *argument) {
    (void)driver, (void)argument;
}

int ethosu_invoke_async(struct ethosu_driver *driver, const void *payload, const int payload_bytes,
                        uint64_t *const bases, const size_t *sizes, const int count, void *argument) {
    /* Arm's driver refuses these too. */
    if (driver->payload || (uintptr_t)payload % 16 || payload_bytes % 4) return -1;
    for (int i = 0; i < count; i++)
        if (bases[i] % 16) return -1;
    *driver = (struct ethosu_driver){true, false, payload, payload_bytes, count, bases, sizes};
    ethosu_inference_begin(driver, argument);
    return 0;
}

int ethosu_wait(struct ethosu_driver *driver, bool block) {
    int32_t status;
    if (!driver->payload) return -2;
    /* A real NPU takes time, so the first poll finds it busy. */
    if (!block && !driver->polled) return driver->polled = true;
    for (int i = 0; i < driver->count; i++)
        send_message('M', (void *)(uintptr_t)driver->bases[i], driver->sizes[i]);
    send_message('C', driver->payload, driver->payload_bytes);
    receive((void *)(uintptr_t)driver->bases[1], driver->sizes[1]);
    receive(&status, sizeof status);
    driver->payload = NULL;
    return status;
}

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *payload, const int payload_bytes,
                     uint64_t *const bases, const size_t *sizes, const int count, void *argument) {
    int status = ethosu_invoke_async(driver, payload, payload_bytes, bases, sizes, count, argument);
    return status < 0 ? status : ethosu_wait(driver, true);
}
