/* The part of the Ethos-U driver's interface that generated code uses. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct ethosu_driver;
struct ethosu_driver *ethosu_reserve_driver(void);
struct ethosu_driver *ethosu_reserve_driver_ex(uint32_t product, uint32_t log2_macs);
void ethosu_release_driver(struct ethosu_driver *driver);
int ethosu_invoke_v3(struct ethosu_driver *driver, const void *payload, const int payload_bytes,
                     uint64_t *const bases, const size_t *sizes, const int count, void *argument);
int ethosu_invoke_async(struct ethosu_driver *driver, const void *payload, const int payload_bytes,
                        uint64_t *const bases, const size_t *sizes, const int count, void *argument);
int ethosu_wait(struct ethosu_driver *driver, bool block);
void ethosu_inference_begin(struct ethosu_driver *driver, void *argument);
