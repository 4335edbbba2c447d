# Builds lib{{ name }}.a, which a program links with -lm. To cross-compile, set CC, AR and CFLAGS.
{% if library.target == "host" %}
NATIVE_FLAGS ?= $(if $(filter x86_64% amd64%,$(shell $(CC) -dumpmachine)),-march=native -mprefer-vector-width=512,$(NOT_X86))
NOT_X86 = $(if $(findstring linux,$(shell $(CC) -dumpmachine)),-mcpu=native)
{% endif %}
CFLAGS ?= -O2 -Wall -Wextra
# The results depend on these. Never add -ffast-math.
NEEDED = -std=c11 {{ flags | join(" ") }}
{% if library.target == "microcontroller" %}
NEEDED += -ffunction-sections -fdata-sections
{% else %}
NEEDED += -fPIC
{% endif %}
{% if library.threads > 1 %}
# With OPENMP=1, a call runs on {{ library.threads }} threads, and the program links with -fopenmp too.
NEEDED += $(if $(filter 1,$(OPENMP)),-fopenmp)
{% endif %}
CONTRACTION = off

lib{{ name }}.a: {{ stems | join(".o ") }}.o
	$(AR) rcs $@ $^

{% for core in cores %}
{{ name }}_core_{{ core }}.o: CONTRACTION = fast
{% endfor %}
%.o: %.c {{ name }}.h
	$(CC) $(NEEDED) -ffp-contract=$(CONTRACTION) $(NATIVE_FLAGS) $(CFLAGS) -c $< -o $@

clean:
	rm -f lib{{ name }}.a {{ stems | join(".o ") }}.o

.PHONY: clean
