/* Default CUDA memory can be shared with another process, as CUDA-aware MPI does. */
#include "pressure.h"

#include <fake_cuda.h>
#include <stdio.h>
#include <unistd.h>

enum { SHARED_BYTES = 1000, BLOCKS = 4, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1 };

/* A handle names a whole allocation of the driver's, so an offset goes with it. */
typedef struct shared_block {
  ipc_handle handle;
  size_t offset;
} shared_block;

static shared_block share(const target *t, co_mem mem) {
  char *address = raw_memory(t, mem, CO_READ_WRITE, CO_BLOCKING);
  void *base;
  size_t size;
  shared_block shared;
  CUDA_OK(t, CU(cuMemGetAddressRange_v2)(&base, &size, address));
  CUDA_OK(t, CU(cuIpcGetMemHandle)(&shared.handle, base));
  shared.offset = address - (char *)base;
  CHECK_LE(shared.offset + info_of(mem).size, size);
  return shared;
}

/* Small, middling and large memory, and a tensor's loan. Block i starts with noise i. */
static void new_blocks(const target *t, co_mem blocks[BLOCKS]) {
  new_mem(t->backend, SHARED_BYTES);
  blocks[0] = new_mem(t->backend, SHARED_BYTES);
  blocks[1] = new_mem(t->backend, 3 * MIB + 1);
  blocks[2] = new_mem(t->backend, 200 * MIB);
  blocks[3] = new_loan(new_tensor(MIB), t->backend, CO_READ_WRITE);
  for (size_t i = 0; i < BLOCKS; i++) OK(co_sync_in(blocks[i], 0, noise(SHARED_BYTES, i), SHARED_BYTES));
}

TEST_ON(ON_CUDA, ipc_handles_can_be_made_of_default_memory) {
  co_mem blocks[BLOCKS];
  new_blocks(t, blocks);
  for (size_t i = 0; i < BLOCKS; i++) share(t, blocks[i]);
}

static void read_and_overwrite(const target *t) {
  shared_block shared[BLOCKS];
  FILE *file = fopen(getenv("SHARED_BLOCKS"), "re");
  CHECK(file && fread(shared, sizeof shared, 1, file) == 1 && fclose(file) == 0);
  void *stream = new_foreign_stream(t), *base;
  for (size_t i = 0; i < BLOCKS; i++) {
    uint8_t found[SHARED_BYTES];
    CUDA_OK(t, CU(cuIpcOpenMemHandle_v2)(&base, shared[i].handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    foreign_read(t, stream, base, shared[i].offset, found, SHARED_BYTES);
    CHECK_BYTES(found, noise(SHARED_BYTES, i), SHARED_BYTES);
    foreign_write(t, stream, base, shared[i].offset, noise(SHARED_BYTES, BLOCKS + i), SHARED_BYTES);
    CUDA_OK(t, CU(cuIpcCloseMemHandle)(base));
  }
}

CHILD(open_shared_blocks) { return run_as_test(read_and_overwrite, device); }

TEST_ON(ON_CUDA, ipc_handles_open_in_another_process) {
  if (fake_cuda_find()) SKIP("the fake driver shares nothing between processes");
  co_mem blocks[BLOCKS];
  shared_block shared[BLOCKS];
  new_blocks(t, blocks);
  for (size_t i = 0; i < BLOCKS; i++) shared[i] = share(t, blocks[i]);
  temp_file file = new_temp_file();
  CHECK_EQ(write(file.fd, shared, sizeof shared), sizeof shared);
  require_child("open_shared_blocks", t, new_text("SHARED_BLOCKS=%s", file.path));
  for (size_t i = 0; i < BLOCKS; i++) CHECK_MEM(blocks[i], 0, noise(SHARED_BYTES, BLOCKS + i), SHARED_BYTES);
}
