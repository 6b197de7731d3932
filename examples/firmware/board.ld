/* QEMU's MPS3 AN547 board, which is a Corstone-300. */
MEMORY {
    ITCM : ORIGIN = 0x00000000, LENGTH = 512K
    SRAM : ORIGIN = 0x21000000, LENGTH = 4M
    QSPI : ORIGIN = 0x28000000, LENGTH = 8M
}
REGION_ALIAS("MODEL_FLASH", QSPI)
REGION_ALIAS("MODEL_SRAM", SRAM)

ENTRY(reset)
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) } > ITCM

    INCLUDE keywords.ld
    INCLUDE spots.ld

    .rodata : { *(.rodata*) } > ITCM
    .ARM.exidx : { *(.ARM.exidx*) } > ITCM
    .data : { data_start = .; *(.data*) data_end = .; } > SRAM AT > ITCM
    data_image = LOADADDR(.data);
    .bss (NOLOAD) : { bss_start = .; *(.bss* COMMON) bss_end = .; } > SRAM
    end = .;
    stack_top = ORIGIN(SRAM) + LENGTH(SRAM);
}
