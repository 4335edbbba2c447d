/* The model's kernels. Each does one task, on operands and with arguments that {{ name }}.c has in its commands. */
{% include "hints.h" %}
{% if processor.is_plain %}
#define PLAIN
{% endif %}
{{ pasted(*headers) }}
/* Kernels leave it to the compiler to drop what nothing reads, and to settle a test of a constant. */
#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"
#ifndef __clang__ /* gcc cannot see that the loops which fill an array and read it have the same length */
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#endif
{% for text in texts %}
{{ text }}
{%- endfor %}
{% for function, program in programs.items() %}

kernel *const {{ name }}_{{ function }}_kernels[] = {
{% for source in program.sources %}
    {{ kernels[source] }},
{% endfor %}
};
{% endfor %}
