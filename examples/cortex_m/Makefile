# Trains the demo's network on an emulated Cortex-M4F with 256 KiB of RAM, and compares it with Python.
# On Debian it needs gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
PYTHON ?= python3
BUILD ?= ../../build/cortex_m
TOOLS = arm-none-eabi-
FLAGS = -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -O2 -Wall -Wextra -Werror

compare: $(BUILD)/learned.state
	$(PYTHON) digits.py compare $(BUILD)

$(BUILD)/learned.state: $(BUILD)/firmware.elf
	cd $(BUILD) && qemu-system-arm -M mps2-an386 -display none -monitor none -serial none -semihosting -kernel firmware.elf

$(BUILD)/firmware.elf: main.c board.c board.h board.ld $(BUILD)/digits.h
	$(MAKE) -C $(BUILD)/model CC=$(TOOLS)gcc AR=$(TOOLS)ar CFLAGS="$(FLAGS)"
	$(TOOLS)gcc $(FLAGS) -I$(BUILD) -nostartfiles -T board.ld -Wl,--gc-sections,--print-memory-usage \
		main.c board.c $(BUILD)/model/libmodel.a -lm -o $@

$(BUILD)/digits.h: digits.py
	mkdir -p $(BUILD)
	$(PYTHON) digits.py export $(BUILD)

.PHONY: compare
