/* qemu's MPS2 board has more memory. The link fails if the program needs more than this. */
MEMORY {
    FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 512K
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 256K
}
ENTRY(reset)

SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH
    /* First, so that it cannot grow into the rest. */
    .stack (NOLOAD) : { stack_start = .; . += 8K; stack_end = .; } > RAM
    .data : { data_start = .; *(.data*) data_end = .; } > RAM AT > FLASH
    data_in_flash = LOADADDR(.data);
    .bss (NOLOAD) : { zeros_start = .; *(.bss*) *(COMMON) zeros_end = .; } > RAM
}
