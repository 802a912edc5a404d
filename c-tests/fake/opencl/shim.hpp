// What the parts of the OpenCL shim share.
#pragma once
#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include "../fault_plan.hpp"
#include <CL/cl.h>

// loader.cpp
void *loader_symbol(const char *name);
#define REAL(name) reinterpret_cast<decltype(&name)>(loader_symbol(#name))

// ledger.cpp
bool call_fails(const char *call, CallKind kind);
void note_created(const char *call, const void *object);
void note_pinned(cl_mem buffer, size_t size);
// False, with a violation, unless the caller holds a reference. Adds `change` to the references.
bool note_use(const char *call, const void *object, int change = 0);
