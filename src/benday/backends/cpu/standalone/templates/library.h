/* Trains and runs one model. Benday wrote it for {{ processor.description }}. */
#ifndef {{ NAME }}_H
#define {{ NAME }}_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The caller owns both blocks. The state is the bytes of {{ name }}.state, and may be saved as it is after any call.
 * The arena needs no contents, and keeps none. Calls may run at the same time if they share nothing that they write. */
#define {{ NAME }}_STATE_BYTES {{ library.state_bytes }}
#define {{ NAME }}_ARENA_BYTES {{ library.arena_bytes }}
#define {{ NAME }}_ALIGNMENT {{ processor.target.alignment }}
/* The optimizer's, when this was written. */
#define {{ NAME }}_LEARNING_RATE ((float){{ library.learning_rate }})

{% macro declare(places, members, qualifier) %}
{% for tensor, place in places.items() %}
    {{ qualifier }}{{ place.dtype | c_type }} *{{ members[tensor] }}; /* {{ place.dtype.name }}{{ place.shape | list }}{% if members[tensor] != tensor %} {{ tensor | literal }}{% endif %} */
{% else %}
    char nothing;
{% endfor %}
{% endmacro %}
/* Row-major arrays of exactly these shapes. One that a call does not read may be null. */
struct {{ name }}_batch {
{{ declare(library.inputs, members, "const ") -}}
};

/* Zero is success. After any other code, no weight has changed. */
enum {
    {{ NAME }}_BAD_ARGUMENT = 1,
    {{ NAME }}_BAD_STATE,
    {{ NAME }}_NOT_FINITE,
    {{ NAME }}_SKIPPED,
    {{ NAME }}_BAD_DATA /* and every higher code: a label or an index is out of range */
};
const char *{{ name }}_error(int code);

/* One update. The loss is from before it, and `loss` may be null. */
int {{ name }}_step(void *state, void *arena, const struct {{ name }}_batch *batch, float learning_rate, float *loss);

/* The loss in inference mode. */
int {{ name }}_evaluate(const void *state, void *arena, const struct {{ name }}_batch *batch, float *loss);
{% if library.outputs %}

/* Where the outputs go. One that is not wanted may be null. */
struct {{ name }}_outputs {
{{ declare(library.outputs, output_members, "") -}}
};

/* The outputs in inference mode, which need no labels. */
int {{ name }}_predict(const void *state, void *arena, const struct {{ name }}_batch *batch,
    const struct {{ name }}_outputs *outputs);
{% endif %}

#ifdef __cplusplus
}
#endif
#endif
