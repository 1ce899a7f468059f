/* A tile's 1.5 MiB. The host loads the image, and puts the mailbox and the routines (abi.h) between it and the buffers.
 * Routines can reach only the first MiB. The stack is in the core's own 4 KiB. */
ENTRY(start)
MEMORY {
    image : ORIGIN = 0, LENGTH = 0x2f000
    buffers : ORIGIN = 0x80000, LENGTH = 0x80000
}
SECTIONS {
    .text : { KEEP(*(.start)) *(.text* .rodata* .srodata* .data* .sdata*) . = ALIGN(4); } > image
    .bss (NOLOAD) : { zeroed_start = .; *(.bss* .sbss*) . = ALIGN(4); zeroed_end = .; } > buffers
    /DISCARD/ : { *(.eh_frame* .comment .riscv.attributes) }
}
