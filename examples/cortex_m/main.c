/* Trains the digits network with no operating system, no heap and no Python. */
#include <string.h>

#include "board.h"
#include "model/model.h"

struct digit { uint8_t pixels[64], label; };
#include "digits.h"

#define BATCHES(rows) ((int)(sizeof rows / sizeof *rows / BATCH))

/* The first state stays in flash. */
__asm__(".pushsection .rodata\n first_state: .incbin \"model/model.state\"\n .popsection");
extern const char first_state[];

static _Alignas(MODEL_ALIGNMENT) char state[MODEL_STATE_BYTES], arena[MODEL_ARENA_BYTES];
static float images[BATCH][64], logits[BATCH][10];
static int64_t labels[BATCH];
static const struct model_batch batch = {.images = *images, .labels = labels};

static void fill_batch(const struct digit *rows) {
    for (int row = 0; row < BATCH; row++) {
        for (int pixel = 0; pixel < 64; pixel++) images[row][pixel] = rows[row].pixels[pixel] / 16.0f;
        labels[row] = rows[row].label;
    }
}

static void require(int code) {
    if (code) print(model_error(code)), stop(1);
}

static int count_hits(void) {
    int hits = 0;
    for (int number = 0; number < BATCHES(held_out); number++) {
        fill_batch(held_out + number * BATCH);
        require(model_predict(state, arena, &batch, &(struct model_outputs){.logits = *logits}));
        for (int row = 0; row < BATCH; row++) {
            int best = 0;
            for (int class = 1; class < 10; class++) best = logits[row][class] > logits[row][best] ? class : best;
            hits += best == labels[row];
        }
    }
    return hits;
}

int main(void) {
    const int steps = EPOCHS * BATCHES(training);
    memcpy(state, first_state, sizeof state);
    for (int step = 0; step < steps; step++) {
        fill_batch(training + step % BATCHES(training) * BATCH);
        require(model_step(state, arena, &batch, MODEL_LEARNING_RATE * (1 - (float)step / steps), NULL));
        if ((step + 1) % BATCHES(training) == 0) print("Epoch "), print_number((step + 1) / BATCHES(training)), print("\n");
    }
    const int hits = count_hits();
    print("Bytes of stack used: "), print_number(stack_used()), print("\n");
    return save("hits", &hits, sizeof hits) || save("learned.state", state, sizeof state);
}
