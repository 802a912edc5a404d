/* The sources are embedded, so that the test programs run from any folder. */
#define EMBED(symbol, file)                                                                                  \
  __asm__(".pushsection .rodata\n.global " #symbol "\n" #symbol ":\n"                                        \
          ".incbin \"" KERNEL_FOLDER "/" file "\"\n.byte 0\n.popsection")

EMBED(opencl_source, "kernels.cl");
EMBED(cuda_source, "kernels.cu");
EMBED(ptx_source, "kernels.ptx");
