/* Controls of an OpenCL driver that takes signals over, as those built on LLVM do. */
#ifndef HOST_RUDE_DRIVER_H
#define HOST_RUDE_DRIVER_H

typedef struct rude_driver {
  /* If set, runs inside each clGetPlatformIDs, clCreateContext and clBuildProgram. */
  void (*during_call)(const char *name);
  /* Installs a handler whose code lies in the driver. */
  void (*take_over)(int signal_number);
} rude_driver;
#endif
