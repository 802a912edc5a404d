/* A CUDA program keeps its own stream and runs cuBLAS on Coaster's memory. Uploads, the matrix product and
 * the download are ordered without a call to cudaStreamSynchronize. */
#include "example.h"

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

enum { N = 256 };

/* Column-major, as in BLAS. Small whole numbers make every sum exact. */
static float a[N * N], b[N * N], c[N * N];

static co_mem upload(co_backend backend, const float *matrix, co_stream stream) {
  co_mem memory;
  check(co_alloc(backend, sizeof a, &memory));
  check(co_sync_in_async(memory, 0, matrix, sizeof a, stream));
  return memory;
}

static float *on_stream(co_mem memory, co_access access, co_stream stream) {
  void *pointer;
  check(co_mem_as_cuda(memory, access, stream, &pointer));
  return pointer;
}

static void compare_with_loops(void) {
  for (int column = 0; column < N; column++) {
    for (int row = 0; row < N; row++) {
      float sum = 0;
      for (int k = 0; k < N; k++) sum += a[k * N + row] * b[column * N + k];
      expect(c[column * N + row] == sum, "cuBLAS agrees with three loops");
    }
  }
}

int main(void) {
  const co_backend backend = open_backend(CO_CUDA);
  print_device(backend);

  /* Coaster and the CUDA runtime both use the device's primary context. */
  cudaStream_t own_stream;
  cublasHandle_t blas;
  expect(cudaSetDevice((int)device_of(backend).ordinal) == cudaSuccess, "the CUDA runtime starts");
  expect(cudaStreamCreateWithFlags(&own_stream, cudaStreamNonBlocking) == cudaSuccess, "CUDA makes a stream");
  expect(cublasCreate(&blas) == CUBLAS_STATUS_SUCCESS, "cuBLAS starts");
  expect(cublasSetStream(blas, own_stream) == CUBLAS_STATUS_SUCCESS, "cuBLAS takes the stream");
  co_stream stream;
  check(co_stream_from_raw(backend, own_stream, &stream));

  for (int i = 0; i < N * N; i++) a[i] = (float)(i % 7), b[i] = (float)(i % 5 - 2);
  const co_mem left = upload(backend, a, stream), right = upload(backend, b, stream);
  co_mem product;
  check(co_alloc(backend, sizeof c, &product));

  const float one = 1, zero = 0;
  const cublasStatus_t status =
      cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, N, N, N, &one, on_stream(left, CO_READ, stream), N,
                  on_stream(right, CO_READ, stream), N, &zero, on_stream(product, CO_DISCARD, stream), N);
  expect(status == CUBLAS_STATUS_SUCCESS, "cuBLAS queues the product");
  check(co_free(left)); /* safe while the product still reads them */
  check(co_free(right));

  check(co_sync_out(product, 0, c, sizeof c));
  compare_with_loops();
  printf("cuBLAS multiplied two %d x %d matrices.\n", N, N);

  check(co_free(product));
  check(co_stream_free(stream)); /* before the stream that it borrows goes */
  check(co_backend_free(backend));
  cublasDestroy(blas);
  cudaStreamDestroy(own_stream);
  return 0;
}
