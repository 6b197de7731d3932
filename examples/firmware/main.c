/* Two models that take turns in one arena. */
#include <stdio.h>

#include "keywords.h"
#include "spots.h"

#define LARGER(a, b) ((a) > (b) ? (a) : (b))

static uint8_t arena[LARGER(KEYWORDS_ARENA_BYTES, SPOTS_ARENA_BYTES)] __attribute__((aligned(32)));

/* The simulated NPU uses stdout, so text goes to stderr. */
static int failed(const char *what, int status) {
    fprintf(stderr, "%s: %s (%d)\n", what, status == 0 ? "ok" : "FAILED", status);
    return status != 0;
}

int main(void) {
    /* On a real board, call ethosu_init() and enable the NPU's interrupt here. */
    if (keywords_set_arena(arena, sizeof arena) || spots_set_arena(arena, sizeof arena)) return 1;
    if (failed("keywords self-test", keywords_self_test())) return 1;
    if (failed("spots self-test", spots_self_test())) return 1;

    for (size_t i = 0; i < KEYWORDS_INPUT_INPUT_BYTES / sizeof(KEYWORDS_INPUT_INPUT_TYPE); i++)
        keywords_input_input()[i] = keywords_quantize_input_input(0.5f);
    if (failed("keywords start", keywords_start())) return 1;
    while (keywords_poll() == KEYWORDS_RUNNING) {
        /* The processor is free for other work. */
    }
    if (failed("keywords result", keywords_wait())) return 1;
    float score = keywords_dequantize_output_0(keywords_output_0()[0]);
    fprintf(stderr, "the first word scores %d/1000\n", (int)(score * 1000));
    return 0;
}
