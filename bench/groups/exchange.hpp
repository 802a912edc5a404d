// DLPack hand-overs, as another library would make them.
#pragma once

#include "harness/bench.hpp"

#include <dlpack_abi.h>

struct EndExport {
  void operator()(DLManagedTensorVersioned *managed) const { managed->deleter(managed); }
};
using Export = std::unique_ptr<DLManagedTensorVersioned, EndExport>;

inline Export export_of(co_tensor tensor, co_backend backend, co_access access, co_stream stream) {
  DLManagedTensorVersioned *managed;
  check(co_tensor_to_dlpack(tensor, backend, access, stream, &managed));
  return Export(managed);
}

// A tensor of the words at data, which must outlive it.
inline coaster::Tensor import_words(co_backend backend, void *data, size_t size) {
  struct Producer {
    DLManagedTensorVersioned managed;
    int64_t length;
  };
  auto producer = std::make_unique<Producer>();
  producer->length = size / 4;
  producer->managed = {
      .version = {1, 0},
      .manager_ctx = producer.get(),
      .deleter = [](DLManagedTensorVersioned *self) { delete static_cast<Producer *>(self->manager_ctx); },
      .flags = 0,
      .dl_tensor = {data, {kDLCPU, 0}, 1, {kDLUInt, 32, 1}, &producer->length, nullptr, 0}};
  co_tensor tensor;
  check(co_tensor_from_dlpack(&producer->managed, backend, CO_BLOCKING, &tensor));
  producer.release();
  return coaster::Tensor(tensor);
}
