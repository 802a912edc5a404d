// Two kernels on 32-bit words for each framework: increment(data), and add_words(sum, left, right).
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

enum class Operation { Increment, Add };

inline constexpr size_t items_per_block = 256;

inline const char *kernel_name(Operation operation) {
  return operation == Operation::Add ? "add_words" : "increment";
}

inline void increment_range(const size_t begin[3], const size_t end[3], void *const *arguments) {
  auto *data = static_cast<uint32_t *>(arguments[0]);
  for (size_t i = begin[0], last = end[0]; i < last; i++) data[i]++;
}

inline void add_range(const size_t begin[3], const size_t end[3], void *const *arguments) {
  auto *sum = static_cast<uint32_t *>(arguments[0]);
  const auto *left = static_cast<const uint32_t *>(arguments[1]);
  const auto *right = static_cast<const uint32_t *>(arguments[2]);
  for (size_t i = begin[0], last = end[0]; i < last; i++) sum[i] = left[i] + right[i];
}

inline constexpr std::string_view opencl_kernels = R"(
kernel void increment(global uint *data) { data[get_global_id(0)]++; }

kernel void add_words(global uint *sum, global const uint *left, global const uint *right) {
  size_t i = get_global_id(0);
  sum[i] = left[i] + right[i];
}
)";

inline constexpr std::string_view ptx_kernels = R"(.version 6.3
.target sm_50
.address_size 64

.visible .entry increment(.param .u64 data)
{
  .reg .u32 %block, %width, %thread, %item, %word;
  .reg .u64 %data;
  mov.u32 %block, %ctaid.x;
  mov.u32 %width, %ntid.x;
  mov.u32 %thread, %tid.x;
  mad.lo.u32 %item, %block, %width, %thread;
  ld.param.u64 %data, [data];
  mad.wide.u32 %data, %item, 4, %data;
  ld.u32 %word, [%data];
  add.u32 %word, %word, 1;
  st.u32 [%data], %word;
  ret;
}

.visible .entry add_words(.param .u64 sum, .param .u64 left, .param .u64 right)
{
  .reg .u32 %block, %width, %thread, %item, %first, %second;
  .reg .u64 %sum, %left, %right;
  mov.u32 %block, %ctaid.x;
  mov.u32 %width, %ntid.x;
  mov.u32 %thread, %tid.x;
  mad.lo.u32 %item, %block, %width, %thread;
  ld.param.u64 %sum, [sum];
  ld.param.u64 %left, [left];
  ld.param.u64 %right, [right];
  mad.wide.u32 %sum, %item, 4, %sum;
  mad.wide.u32 %left, %item, 4, %left;
  mad.wide.u32 %right, %item, 4, %right;
  ld.u32 %first, [%left];
  ld.u32 %second, [%right];
  add.u32 %first, %first, %second;
  st.u32 [%sum], %first;
  ret;
}
)";
