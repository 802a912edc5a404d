// The forwarded calls. One template serves them all, and learns from the signature which objects a call
// uses and which it makes.
#include "shim.hpp"
#include <algorithm>
#include <tuple>
#include <type_traits>

namespace {
template <size_t N> struct Name {
  char text[N];
  constexpr Name(const char (&literal)[N]) { std::copy_n(literal, N, text); }
};

template <class T, class... Any> constexpr bool is_any_of = (std::is_same_v<T, Any> || ...);
template <class T>
constexpr bool is_counted = is_any_of<T, cl_mem, cl_command_queue, cl_event, cl_program, cl_kernel>;

template <class Argument> bool is_usable(const char *call, Argument argument, int reference_change) {
  if constexpr (is_counted<Argument>) return note_use(call, argument, reference_change);
  return true;
}

template <class Argument> void note_event(const char *call, Argument argument) {
  if constexpr (std::is_same_v<Argument, cl_event *>)
    if (argument) note_created(call, *argument);
}

// A call that fails hands out no event.
template <class Argument> Argument without_event(Argument argument) {
  if constexpr (std::is_same_v<Argument, cl_event *>) return nullptr;
  return argument;
}

// Calls that return a pointer have their status as the last parameter.
template <class Result, class... Arguments> Result refuse(cl_int status, Arguments... arguments) {
  if constexpr (std::is_pointer_v<Result>) {
    if (cl_int *out = std::get<sizeof...(arguments) - 1>(std::tuple(arguments...))) *out = status;
    return nullptr;
  } else {
    return status;
  }
}

template <Name name, CallKind kind, int reference_change, class Result, class... Arguments>
Result forward(Arguments... arguments) {
  static const auto real = reinterpret_cast<Result (*)(Arguments...)>(loader_symbol(name.text));
  if (!(is_usable(name.text, arguments, reference_change) && ...))
    return refuse<Result>(CL_INVALID_VALUE, arguments...);
  if (call_fails(name.text, kind)) {
    if (kind == CallKind::Wait || kind == CallKind::Release) real(without_event(arguments)...);
    return refuse<Result>(kind == CallKind::Create ? CL_OUT_OF_HOST_MEMORY : CL_OUT_OF_RESOURCES,
                          arguments...);
  }
  Result result = real(arguments...);
  if ((result == Result{}) == std::is_pointer_v<Result>) return result; // null, or not CL_SUCCESS
  if constexpr (is_counted<Result>) note_created(name.text, result);
  (note_event(name.text, arguments), ...);
  return result;
}
} // namespace

// An indirect function takes its signature from the header, so none is written out again here.
#define EXPORT(name, kind, reference_change)                                                                 \
  extern "C" decltype(&name) resolve_##name() { return forward<#name, CallKind::kind, reference_change>; }   \
  extern "C" decltype(name) name __attribute__((ifunc("resolve_" #name)))
#define FORWARD(name, kind) EXPORT(name, kind, 0)
#define OBJECT(Kind)                                                                                         \
  EXPORT(clRetain##Kind, Query, 1);                                                                          \
  EXPORT(clRelease##Kind, Release, -1);                                                                      \
  FORWARD(clGet##Kind##Info, Query)

OBJECT(Context);
OBJECT(CommandQueue);
OBJECT(MemObject);
OBJECT(Event);
OBJECT(Program);
OBJECT(Kernel);

FORWARD(clRetainDevice, Query);
FORWARD(clReleaseDevice, Query);
FORWARD(clGetEventProfilingInfo, Query);
FORWARD(clGetProgramBuildInfo, Query);
FORWARD(clGetKernelArgInfo, Query);
FORWARD(clGetKernelWorkGroupInfo, Query);
FORWARD(clSetUserEventStatus, Query);

FORWARD(clCreateContext, Create);
FORWARD(clCreateCommandQueue, Create);
FORWARD(clCreateCommandQueueWithProperties, Create);
FORWARD(clCreateBufferWithProperties, Create);
FORWARD(clCreateSubBuffer, Create);
FORWARD(clCreateUserEvent, Create);
FORWARD(clCreateProgramWithSource, Create);
FORWARD(clCreateProgramWithBinary, Create);
FORWARD(clBuildProgram, Create);
FORWARD(clCreateKernel, Create);
FORWARD(clSetEventCallback, Create);
FORWARD(clSetMemObjectDestructorCallback, Create);

FORWARD(clSetKernelArg, Queue);
FORWARD(clEnqueueReadBuffer, Queue);
FORWARD(clEnqueueWriteBuffer, Queue);
FORWARD(clEnqueueCopyBuffer, Queue);
FORWARD(clEnqueueReadBufferRect, Queue);
FORWARD(clEnqueueWriteBufferRect, Queue);
FORWARD(clEnqueueCopyBufferRect, Queue);
FORWARD(clEnqueueFillBuffer, Queue);
FORWARD(clEnqueueMapBuffer, Queue);
FORWARD(clEnqueueMigrateMemObjects, Queue);
FORWARD(clEnqueueNDRangeKernel, Queue);
FORWARD(clEnqueueMarkerWithWaitList, Queue);
FORWARD(clEnqueueBarrierWithWaitList, Queue);
FORWARD(clEnqueueUnmapMemObject, Release);

FORWARD(clFlush, Wait);
FORWARD(clFinish, Wait);
FORWARD(clWaitForEvents, Wait);

cl_mem clCreateBuffer(cl_context context, cl_mem_flags flags, size_t size, void *host, cl_int *status) {
  cl_mem buffer = forward<"clCreateBuffer", CallKind::Create, 0, cl_mem>(context, flags, size, host, status);
  if (buffer && (flags & (CL_MEM_ALLOC_HOST_PTR | CL_MEM_USE_HOST_PTR))) note_pinned(buffer, size);
  return buffer;
}
