/* The matrix products that the kernels call. */
{% include "hints.h" %}
{% if processor.is_plain %}
#define PLAIN
{% endif %}
{% if cores[core][1] %}
#define {{ cores[core][1] }}
{% endif %}
{{ pasted("matmul.h", *routines.values() | select) }}
const struct core_{{ cores[core][0] }} {{ name }}_core_{{ core }} = {
{% for routine in routines %}
    .{{ routine }} = {{ routine }},
{% endfor %}
};
